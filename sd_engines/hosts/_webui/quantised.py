"""Finds the INT8 or FP8 engine that a job's precision asks for, and exports it if there is none."""

import copy
from collections.abc import Hashable, Sequence
from dataclasses import replace

from modules import shared

from ..._base.errors import Cancelled, EngineError, Fallback
from ..._base.precision import Precision
from ..._base.progress import Progress
from ..._models.call import ModelCall
from ..._runtime.dispatch import Choice
from ..._runtime.export import export
from ..._runtime.on_demand import preset_for
from ..._runtime.request import Request
from ..._runtime.router import NoRoute, Route
from ..._store.engine import Engine
from .._server.server import ModuleServer
from . import automatic, dropdown


class QuantisedEngines:
    """The export happens within the job, which would otherwise draw another image than it asks for."""

    def __init__(self) -> None:
        self._failures: dict[Hashable, EngineError] = {}

    def engine_for(
        self, server: ModuleServer, call: ModelCall, precision: Precision, preferred: Sequence[str]
    ) -> Engine:
        """Raises `Fallback` or `EngineError` if no engine fits the call and none can be exported."""
        for engine_id in (*preferred, None):
            picked = server.dispatcher.route(call, Choice(precision, engine_id=engine_id))
            if isinstance(picked, Route):
                return picked.engine
        assert isinstance(picked, NoRoute)
        if picked.new_engine_helps:
            self._export(server, call, precision)
            picked = server.dispatcher.route(call, Choice(precision))
        if isinstance(picked, NoRoute):
            raise Fallback.of(picked)
        return picked.engine

    def _export(self, server: ModuleServer, call: ModelCall, precision: Precision) -> None:
        binding = server.binding
        architecture = binding.model.architecture
        if not _may_export():
            raise Fallback(
                f"no {precision} engine for {architecture.family} fits this job; turn on "
                '"Build missing engines automatically" under Settings, Engines, or export one'
            )
        request = Request(preset_for(architecture, call.shape), precision=precision, options=call.options)
        shape = call.shape
        exact = server.dispatcher.route(call, Choice(binding.usual_precision, any_precision=True))
        if isinstance(exact, Route):  # the user has chosen its sizes
            request, shape = (
                replace(request, preset=Request.like(exact.engine).preset),
                exact.first_piece(shape),
            )
        if (key := (architecture.key, precision, request.preset, call.options)) in self._failures:
            raise copy.copy(self._failures[key])
        progress = _JobProgress(f"SD Engines is exporting an {precision} engine for {architecture.family}")
        try:
            export(binding, server.store, request, progress, shape)
        except EngineError as error:
            if not (isinstance(error, Cancelled) or Fallback.of(error).is_temporary):
                self._failures[key] = copy.copy(error)  # without its traceback
            raise
        finally:
            shared.state.textinfo = None
            server.dispatcher.begin_job()
        dropdown.refresh()


class _JobProgress(Progress):
    """Shows an export in the job's progress bar and on the console. Interrupt and Skip cancel it."""

    def __init__(self, title: str) -> None:
        super().__init__(lambda stage: print(f"{title}: {stage}"))
        self._title = title

    def report(self, fraction: float, stage: str) -> None:
        super().report(fraction, stage)
        shared.state.textinfo = f"{fraction:.0%} {self._title}: {stage}"  # the bar cuts off the end

    @property
    def cancelled(self) -> bool:
        return bool(shared.state.interrupted or shared.state.skipped)


def _may_export() -> bool:
    return bool(getattr(shared.opts, automatic.SETTING, True))
