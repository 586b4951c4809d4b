"""Serves a WebUI's VAE decoder from an engine, if the user has exported one."""

import contextlib
from collections.abc import Iterator

import torch

from ..._dispatch import Choice, Served
from ..._engine import Role
from ..._errors import EngineError
from ..._router import Refusal
from .adapter import Adapter
from .live import LiveModel
from .live_decoder import LiveDecoder


class Decoding:
    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter
        self._is_tiled = False

    @contextlib.contextmanager
    def in_tiles(self) -> Iterator[None]:
        """A host decodes in tiles when memory is short, and has reckoned their size for PyTorch."""
        was_tiled, self._is_tiled = self._is_tiled, True
        try:
            yield
        finally:
            self._is_tiled = was_tiled

    def run(self, decoder: torch.nn.Module, latent: torch.Tensor) -> torch.Tensor | None:
        """The engine's picture, or None when PyTorch must run."""
        adapter = self._adapter
        # During a pass it is a preview, perhaps on another thread, and the denoiser's engine has the room.
        if adapter.sampling or torch.is_grad_enabled() or decoder is not adapter.host.loaded_decoder():
            return None
        with adapter.lock:
            if (choice := adapter.choice(decoder)) is None or not (exported := self._exported()):
                return None
            outcome = adapter.attempt(decoder, lambda live: self._decode(live, latent, choice))
            live = adapter.live.get(decoder)
            if outcome and adapter.picture and live and live.binding.model.architecture.key in exported:
                adapter.picture.note_decoder(outcome)
            return outcome.outputs[0] if isinstance(outcome, Served) else None

    def _exported(self) -> set[str]:
        """The architectures that have an engine. For any other, PyTorch is what the user expects."""
        try:
            engines = self._adapter.store.engines()
        except EngineError:  # the denoiser's calls have reported it
            return set()
        return {engine.recipe.architecture for engine in engines if engine.role is Role.VAE_DECODER}

    def _decode(self, live: LiveModel, latent: torch.Tensor, choice: Choice) -> Served | Refusal:
        assert isinstance(live, LiveDecoder)
        if self._is_tiled:
            return Refusal("the WebUI decodes in tiles")
        return live.decode(latent, choice.only_faster)
