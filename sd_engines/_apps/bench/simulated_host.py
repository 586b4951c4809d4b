"""A diffusers module that stands in for a WebUI's model, for a benchmark on the command line."""

from collections.abc import Iterable

import torch

from ..._base.device import torch_memory_errors, with_index
from ..._base.precision import Precision
from ..._models.dit import DiT, renamed_layers
from ..._models.loading.quantised_modules import quantised_layers, quantised_module
from ..._models.model import Model
from ..._models.sd3 import SD3
from ..._runtime.binding import Binding
from ..._runtime.parking import Parking
from ..._runtime.reference import library_module, library_reference, reference_dtype
from ..._weights.lazy import Weights
from ..._weights.quantised import Stored, values_of
from ..._weights.quantised_linear import with_quantised_weights
from ...hosts._server.layer_watch import LayerWatch
from ...hosts._server.weight_watch import WeightWatch


class SimulatedHost:
    """Holds a module whose tensors the engines share, and moves them to the CPU if one needs a copy."""

    def __init__(self, model: Model, device: torch.device, backend: str, precision: Precision | None) -> None:
        self.binding = Binding(model, device, backend, parking=Parking(with_index(device)))
        dtype = reference_dtype(device, precision or self.binding.usual_precision)
        with torch_memory_errors():
            module, tensors = _module_and_tensors(model, device, dtype)
        self._source = model.weights
        self._layers = LayerWatch(module)
        self.reference = library_reference(model.architecture, module)
        self.binding.set_weights(Model(model.architecture, Weights.of(tensors), model.name))
        self.binding.reference_for = lambda *_: self.reference
        self.take_weights()

    def take_weights(self) -> None:
        """Hands the current weights to the binding, as a WebUI's hook does when they have changed."""
        self.binding.set_weights(self.binding.model)
        weights = self.binding.model.weights
        self._weights = WeightWatch(values_of(weights.stored(name)) for name in weights)

    def restore(self, names: Iterable[str]) -> None:
        for name in names:
            self.binding.model.weights[name].copy_(self._source[name])

    def watch(self) -> list[torch.Tensor]:
        """Runs a WebUI's checks for their cost alone, since only the benchmark changes these weights."""
        self._layers.changed()
        self._weights.changes()
        return []


def _module_and_tensors(
    model: Model, device: torch.device, dtype: torch.dtype
) -> tuple[torch.nn.Module, dict[str, Stored]]:
    """Builds the module on a copy of the weights, since a file's tensors may be mapped from the disk."""
    architecture = model.architecture
    if isinstance(architecture, DiT | SD3) and quantised_layers(model):
        module = quantised_module(model, device, dtype)
        own = Weights.of(with_quantised_weights(module, module.state_dict(keep_vars=True)))
        own = renamed_layers(own, architecture.library_layers, architecture.weight_shapes)
        return module, {name: own.stored(name) for name in own}
    copies = Weights(model.weights.shapes, lambda name: model.weights[name].to(device, dtype, copy=True))
    if isinstance(architecture, DiT) and architecture.library_layers:  # Engines read views of fused layers.
        module = library_module(Model(architecture, copies), device, dtype)
        return module, dict(architecture.from_library(Weights.of(dict(module.named_parameters()))))
    copies = Weights.of(dict(copies))
    module = library_module(Model(architecture, copies), device, dtype)
    theirs = {x.data_ptr(): x for x in module.parameters()}
    return module, {name: theirs.get(x.data_ptr(), x) for name, x in copies.items()}
