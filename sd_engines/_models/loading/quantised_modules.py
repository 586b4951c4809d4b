"""Builds diffusers' module for a transformer that comes in 8 bits, without dequantising it."""

import math
from collections.abc import Sequence

import torch

from ..._base.device import require_room
from ..._base.errors import EngineError, one_line
from ..._weights.lazy import Weights
from ..._weights.quantised import QuantisedWeight
from ..._weights.quantised_linear import QuantisedLinear
from ..dit import DiT
from ..model import Model
from ..sd3 import SD3


def quantised_layers(model: Model) -> dict[str, Sequence[str]]:
    """Names the module's layers that can stay in 8 bits, each with the model's layers that it fuses."""
    architecture, weights = model.architecture, model.weights
    if not isinstance(architecture, DiT | SD3):
        return {}
    storages = {
        name.removesuffix(".weight"): storage
        for name, storage in weights.storages.items()
        if name.endswith(".weight") and len(weights.shapes[name]) == 2
    }
    fused = architecture.library_layers
    in_fused = {part for parts in fused.values() for part in parts}
    layers = {**fused, **{name: [name] for name in storages if name not in in_fused}}
    return {
        name: parts
        for name, parts in layers.items()
        if parts[0] in storages and len(set(map(storages.get, parts))) == 1
    }


def quantised_module(model: Model, device: torch.device, dtype: torch.dtype) -> torch.nn.Module:
    """Builds the module on a copy of the weights. All but its `quantised_layers` are in `dtype`."""
    layers, weights = quantised_layers(model), model.weights
    kept = {f"{part}.weight" for parts in layers.values() for part in parts}
    sizes = (math.prod(x) * (1 if name in kept else dtype.itemsize) for name, x in weights.shapes.items())
    require_room(device, sum(sizes), "loading the model")

    def in_floats(name: str) -> torch.Tensor:
        if name in kept:
            return torch.empty(weights.shapes[name], dtype=dtype, device="meta")
        return weights[name].to(device, dtype, copy=True)

    try:
        module = model.architecture.bridge.build_module(Weights(weights.shapes, in_floats))
    except ImportError as error:
        raise EngineError(
            f"A library does not import ({one_line(error)}).", remedy="Install it again."
        ) from error
    for name, parts in layers.items():
        path, _, own_name = name.rpartition(".")
        layer, weight = module.get_submodule(name), _copied(weights, parts).to(device)
        assert isinstance(layer, torch.nn.Linear)
        module.get_submodule(path).register_module(own_name, QuantisedLinear(weight, layer))
    return module.eval().requires_grad_(False)


def _copied(weights: Weights, layers: Sequence[str]) -> QuantisedWeight:
    """Joins the layers' weights by rows. It joins bytes, since old releases of torch cannot join fp8."""
    names = [f"{layer}.weight" for layer in layers]
    parts = [QuantisedWeight.of(weights.stored(name), weights.storages[name]) for name in names]
    values = torch.cat([part.values.view(torch.int8) for part in parts]).view(parts[0].values.dtype)
    return QuantisedWeight(values, torch.cat([part.row_scales for part in parts]), parts[0].group)
