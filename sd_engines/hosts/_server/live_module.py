"""What a host tells the server about one of its modules."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch

from ..._models.architecture import Architecture, Upsampling
from ..._models.call import ModelCall
from ..._models.model import Model
from ..._runtime.binding import Binding
from ..._runtime.dispatch import Choice
from ..._runtime.reference import Reference
from .layer_watch import LayerWatch


class Patches(NamedTuple):
    """An audit's answer that the module is patched, and that graph options reproduce the patches."""

    options: frozenset[str] = frozenset()
    """The options that have no inputs, such as tiling."""
    extend: Callable[[Any, Any], ModelCall] = lambda call, architecture: call
    """Adds the other options to a call, with their inputs, so that a new scale needs no new audit.

    It may raise `Fallback`. It may run more than once for a call, and so must change nothing.
    """
    after_engine: Callable[[], object] = tuple
    """Runs once an engine has served a call, to leave a patch's own state as PyTorch's pass would."""


class LiveModule(ABC):
    """A host's PyTorch module, which the host may patch, move or give other LoRAs at any time.

    Any method may raise `Fallback` or `EngineError`, which sends the call to PyTorch.
    """

    upsampling = Upsampling.CROP_FIRST
    derives_weights = False
    """Whether `audit` and `read` depend on the tensors' values, so that both run again after any write."""
    may_park_weights = True
    """Whether its tensors may move to the CPU while an engine has a copy of them on the GPU."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._module = weakref.ref(module)  # a host drops a ControlNet without telling anyone

    @property
    def module(self) -> torch.nn.Module:
        module = self._module()
        assert module is not None
        return module

    def is_of(self, module: torch.nn.Module) -> bool:
        return self._module() is module

    @property
    @abstractmethod
    def device(self) -> torch.device:
        """The device on which the host computes with the module."""

    @abstractmethod
    def choice(self, binding: Binding) -> Choice:
        """The engines that the user's settings allow for the current call."""

    @abstractmethod
    def audit(self) -> Patches | None:
        """Returns None for an unpatched module. Raises `Fallback` for a patch that no graph reproduces."""

    @abstractmethod
    def watch_layers(self) -> LayerWatch:
        """The audit's verdict holds until this watch sees a change."""

    @abstractmethod
    def read(self) -> Model:
        """The model with its LoRAs applied. It shares the module's tensors wherever it can."""

    @abstractmethod
    def reference(self, architecture: Architecture) -> Reference:
        """Runs the module on PyTorch, for a self-check. A UNet that has patches is not asked."""

    def tensors(self) -> list[torch.Tensor]:
        """The tensors whose changes the server must notice."""
        return [*self.module.parameters(), *self.module.buffers()]

    def source_tensors(self) -> list[torch.Tensor]:
        """The tensors whose values `audit` or `read` has used. Each job compares all of their values."""
        return []

    def lora_state(self) -> Hashable:
        """Changes whenever the wanted LoRAs do, if the layers would not show that. Each call asks for it."""
        return None

    def merge_loras(self, before_writing: Callable[[], None]) -> bool:
        """Has the host merge the wanted LoRAs into the module's own tensors. Returns whether it wrote any."""
        return False

    def check_job(self) -> None:  # noqa: B027
        """Raises `Fallback` if the job rules engines out, whatever the layers are. Each call asks this."""

    def check_devices(self, tensors: Sequence[torch.Tensor]) -> None:  # noqa: B027
        """Raises `Fallback` if the host keeps any of these where an engine cannot read it."""
