"""Runs a WebUI's VAE decoder on an engine, and reports it if the user has one for that decoder."""

import contextlib
from collections.abc import Callable, Iterator

import torch

from ..._base.errors import EngineError, Fallback
from ..._models.architecture import Role
from ..._runtime.build_queue import BuildQueue
from ..._runtime.dispatch import Served
from ..._runtime.router import NoRoute
from ..._store.engine import Unreadable
from ..._store.store import Store
from .._server.server import ModuleServer
from . import automatic
from .components import DECODER, component_of
from .live import WebUITinyDecoder
from .reporting import Reporter, naming_the_model


class Decoding:
    def __init__(
        self, builds: BuildQueue, reporter: Reporter, end_job: Callable[[ModuleServer], None]
    ) -> None:
        self._builds, self._reporter, self._end_job = builds, reporter, end_job
        self._is_tiled = False

    def run(self, server: ModuleServer, latent: torch.Tensor) -> torch.Tensor | None:
        """Returns the engine's image, or None when PyTorch must run."""
        exported, unreadable = _exported_decoders(server.store)
        outcome: Served | Fallback
        if not (exported or automatic.is_on(server.store)):
            hint = f" (engine {unreadable[0]} is unreadable)" if unreadable else ""
            outcome = Fallback(f"no engine has been exported for it{hint}")
        else:
            built, outcome = self._builds.built, self._serve(server, latent)
            if self._builds.built != built:
                exported, _ = _exported_decoders(server.store)
        if isinstance(outcome, Fallback):
            self._reporter.console.tell_fallback(f"the {component_of(server.live.module).noun}", outcome)
        infotext = self._reporter.infotext
        with contextlib.suppress(EngineError):  # no engine is for a decoder that cannot be read
            if infotext and exported and server.binding.model.architecture.key in exported:
                infotext.note_decoder(outcome)
        return outcome.outputs[0] if isinstance(outcome, Served) else None

    @contextlib.contextmanager
    def in_tiles(self) -> Iterator[None]:
        """A WebUI decodes in tiles when memory is short, and has reckoned their size for PyTorch."""
        was_tiled, self._is_tiled = self._is_tiled, True
        try:
            yield
        finally:
            self._is_tiled = was_tiled

    def _serve(self, server: ModuleServer, latent: torch.Tensor) -> Served | Fallback:
        if self._is_tiled:
            return Fallback("the WebUI decodes in tiles")
        server.begin_job()
        try:
            return server.serve(lambda architecture: architecture.checked_call(latent))  # type: ignore[attr-defined]
        except Fallback as fallback:
            if isinstance(server.live, WebUITinyDecoder):  # The tab exports none for it.
                if isinstance(fallback, NoRoute) and not automatic.is_on(server.store):
                    return fallback.advising("switch automatic builds on to get one")
                return Fallback.of(fallback)
            return naming_the_model(Fallback.of(fallback), DECODER.noun)
        finally:
            self._end_job(server)


def _exported_decoders(store: Store) -> tuple[set[str], list[str]]:
    """The keys of the decoders that have an engine, even a damaged one, and any unreadable ids."""
    try:
        entries = store.scan()
    except EngineError:  # the denoiser's calls have reported it
        return set(), []
    known = {each.id: each.was if isinstance(each, Unreadable) else each for each in entries}
    decoders = (each for each in known.values() if each and each.role is Role.VAE_DECODER)
    return {each.recipe.architecture for each in decoders}, [x for x, each in known.items() if not each]
