"""diffusers' UNet in a WebUI's place, for a benchmark on the command line."""

from collections.abc import Iterable

import torch

from .._binding import Binding
from .._machine import torch_memory_errors, with_index
from .._parking import Parking
from .._precision import Precision
from .._unet.diffusers_format import checkpoint_names
from .._unet.model import Model
from .._unet.reference import diffusers_module, diffusers_reference, reference_dtype
from .._weights.lazy import Weights
from ..hosts._watch import LayerWatch, WeightWatch


class DiffusersHost:
    """The weights are in memory, both sides work from the same tensors, and they make room for a copy."""

    def __init__(self, model: Model, device: torch.device, backend: str, precision: Precision | None) -> None:
        self.binding = Binding(model, device, backend, parking=Parking(with_index(device)))
        dtype = reference_dtype(device, precision or self.binding.usual_precision)
        with torch_memory_errors():
            # Copied, since a file's tensors may be mapped from the disk.
            copies = Weights(
                model.weights.shapes, lambda name: model.weights[name].to(device, dtype, copy=True)
            )
            module = diffusers_module(Model(model.architecture, copies), device, dtype)
        theirs = dict(module.named_parameters())
        tensors = {name: theirs[their_name] for name, their_name in checkpoint_names(theirs).items()}
        self._source = model.weights
        self._layers = LayerWatch(module)
        self.reference = diffusers_reference(module)
        self.binding.model = Model(model.architecture, Weights.of(tensors), model.name)
        self.binding.reference_for = lambda *_: self.reference
        self.take_weights()

    def take_weights(self) -> None:
        """What a WebUI's hook does on seeing that they have changed."""
        self.binding.set_weights(self.binding.model)
        self._weights = WeightWatch(self.binding.model.weights.values())

    def restore(self, names: Iterable[str]) -> None:
        for name in names:
            self.binding.model.weights[name].copy_(self._source[name])

    def watch(self) -> None:
        """Costs what a WebUI pays at each call. Nothing changes here, so nothing follows from it."""
        self._layers.changed()
        self._weights.changed()
