"""Runs the denoiser's calls of one pass in the precision that its job has chosen."""

import contextlib
from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary

from ..._base.errors import EngineError, Fallback
from ..._base.precision import Precision
from ..._runtime.dispatch import Served
from ..._runtime.step_cache.schedule import Schedule, Step
from ..._store.store import Store
from .._server.control_cache import ControlCache
from .._server.report import fallback_for
from .._server.server import MakeCall, ModuleServer
from .live import WebUIModule
from .quantised import QuantisedEngines
from .speed_modes import FROM_SETTINGS, id_in_settings, listed_ids, modes_of, precision_in_settings


class PassModes:
    """A pass that cannot have its quantised engine runs exactly, and `unquantised` says why."""

    def __init__(self, job: Any, store: Store, quantised: QuantisedEngines) -> None:
        self._quantised = quantised
        self._is_hires = bool(getattr(job, "is_hr_pass", False))
        self.chosen = modes_of(job).of_pass(self._is_hires)
        self.control_cache = ControlCache()
        self.precision: Precision | None = None
        """The quantised precision that the pass asks for."""
        self.unquantised: str | None = None
        self._setting_is_quantised = precision_in_settings(store) is not None
        self._engine_ids: WeakKeyDictionary[ModuleServer, str | None] = WeakKeyDictionary()
        """The quantised engine of each checkpoint in the pass, or None where it runs exactly."""
        try:
            self.precision = self.chosen.quantised_precision(store)
        except EngineError as error:
            self.unquantised = Fallback.of(error).reason

    def serve(
        self, server: ModuleServer, make_call: MakeCall, schedule: Schedule | None, step: Step | None
    ) -> Served:
        if self.chosen.precision == FROM_SETTINGS:
            return server.serve(make_call, schedule, step)
        refusal = None
        if engine_id := self._quantised_id(server, make_call):
            try:
                with _choosing(server, engine_id=engine_id, only_faster=False):
                    served = server.serve(make_call, schedule, step)
            except Fallback as fallback:
                refusal = fallback.reason
            else:
                if served.engine.recipe.precision is not self.precision:
                    self.unquantised = "the weights or the call changed during the pass"
                return served
        with _choosing(server, engine_id=None) if self._setting_is_quantised else contextlib.nullcontext():
            served = server.serve(make_call, schedule, step)
        if refusal:
            self._engine_ids[server], self.unquantised = None, refusal
        return served

    def _quantised_id(self, server: ModuleServer, make_call: MakeCall) -> str | None:
        if self.precision and server not in self._engine_ids:
            server.prepare()
            self._engine_ids[server] = None
            pasted, named = listed_ids(self.chosen.engine_ids), id_in_settings()
            preferred = [*(reversed(pasted) if self._is_hires else pasted), *filter(None, [named])]
            try:
                call = server.call_from(make_call)
                engine = self._quantised.engine_for(server, call, self.precision, preferred)
                self._engine_ids[server] = engine.id
            except Exception as error:
                self.unquantised = fallback_for(error).reason
        return self._engine_ids.get(server)


@contextlib.contextmanager
def _choosing(server: ModuleServer, **choice: Any) -> Iterator[None]:
    live = server.live
    assert isinstance(live, WebUIModule)
    live.job_choice = choice
    try:
        yield
    finally:
        live.job_choice = {}
