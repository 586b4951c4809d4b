"""diffusers' UNet in a WebUI's place, for a benchmark on the command line."""

from collections.abc import Collection

import torch

from .._binding import Binding
from .._machine import torch_memory_errors
from .._precision import Precision
from .._unet.diffusers_format import checkpoint_names
from .._unet.model import Model
from .._unet.reference import diffusers_module, diffusers_reference, reference_dtype
from .._weights.lazy import Weights
from ..hosts._watch import LayerWatch, WeightWatch


class DiffusersHost:
    """The weights are in memory, both sides work from the same tensors, and they make room for a copy."""

    def __init__(self, model: Model, device: torch.device, backend: str, precision: Precision | None) -> None:
        self.binding = Binding(model, device, backend, parking=self)
        dtype = reference_dtype(device, precision or self.binding.usual_precision)
        with torch_memory_errors():
            # Copied, since a file's tensors may be mapped from the disk.
            copies = Weights(
                model.weights.shapes, lambda name: model.weights[name].to(device, dtype, copy=True)
            )
            module = diffusers_module(Model(model.architecture, copies), device, dtype)
        theirs = dict(module.named_parameters())
        self._tensors = {name: theirs[their_name] for name, their_name in checkpoint_names(theirs).items()}
        self._parked: list[str] = []
        self._layers, self._weights = LayerWatch(module), WeightWatch(theirs.values())
        self.binding.set_weights(Model(model.architecture, Weights.of(self._tensors), model.name))
        self.binding.reference_for = lambda *_: diffusers_reference(module)

    def watch(self) -> None:
        """Costs what a WebUI pays before each call. Nothing changes here, so nothing follows from it."""
        self._layers.changed()
        self._weights.changed()

    def park(self, names: Collection[str]) -> None:
        self._parked += names
        self._move(names, torch.device("cpu"))

    def bring_back(self) -> None:
        self._move(self._parked, self.binding.device)
        self._parked.clear()

    def _move(self, names: Collection[str], device: torch.device) -> None:
        for name in names:
            self._tensors[name].data = self._tensors[name].data.to(device)
