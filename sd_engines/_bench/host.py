"""diffusers' UNet in a WebUI's place, for a benchmark on the command line."""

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
        self._layers, self._weights = LayerWatch(module), WeightWatch(theirs.values())
        self.binding.set_weights(Model(model.architecture, Weights.of(tensors), model.name))
        self.binding.reference_for = lambda *_: diffusers_reference(module)

    def watch(self) -> None:
        """Costs what a WebUI pays at each call. Nothing changes here, so nothing follows from it."""
        self._layers.changed()
        self._weights.changed()
