"""PEFT keeps a LoRA beside its layer, and adds it at every call. An engine takes the sum as one weight."""

import contextlib
import operator
import sys
from collections.abc import Iterator
from typing import Any

import torch

from ..._base.device import require_room
from ..._base.errors import EngineError
from .._server.layer_watch import Table

_window = operator.attrgetter("kernel_size", "stride", "padding", "groups")
_POINTWISE = ((1, 1), (1, 1), (0, 0), 1)


def adapted_layers(module: torch.nn.Module) -> dict[str, Any]:
    if (tuners := sys.modules.get("peft.tuners.tuners_utils")) is None:
        return {}
    return {name: each for name, each in module.named_modules() if isinstance(each, tuners.BaseTunerLayer)}


def tables(module: torch.nn.Module) -> Iterator[Table]:
    """The dictionaries and lists that PEFT changes in place when an adapter is scaled, chosen or fused."""
    for layer in adapted_layers(module).values():
        yield from (value for value in vars(layer).values() if type(value) in (dict, list))


def scale_tensors(module: torch.nn.Module) -> list[torch.Tensor]:
    """The LoRA scales that are tensors, which PEFT writes to in place for hot swapping."""
    scales = (x for layer in adapted_layers(module).values() for x in getattr(layer, "scaling", {}).values())
    return [x for x in scales if isinstance(x, torch.Tensor)]


def merged_tensors(module: torch.nn.Module) -> list[torch.Tensor]:
    """The weights and the factors from which `effective_tensors` computes its sums."""
    return [x for layer in adapted_layers(module).values() if _adapters_of(layer) for x in layer.parameters()]


def saved_tensors(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The entries of a plain `state_dict`. The module's own may have hooks that change what is saved."""
    return {
        f"{path}.{name}".lstrip("."): x
        for path, layer in module.named_modules(remove_duplicate=False)
        for name, x in (*layer._parameters.items(), *layer._buffers.items())
        if x is not None and name not in layer._non_persistent_buffers_set
    }


def base_tensors(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The module's own tensors, under the names that they have without adapters."""
    inside = tuple(f"{name}." for name in adapted_layers(module))
    return {
        name.replace(".base_layer.", "."): x
        for name, x in saved_tensors(module).items()
        if ".base_layer." in name or not name.startswith(inside)
    }


@torch.no_grad()
def effective_tensors(module: torch.nn.Module, scale: float) -> dict[str, torch.Tensor]:
    """The `base_tensors`, with a merged copy in place of each one that an active LoRA changes."""
    layers = adapted_layers(module)
    for layer in layers.values():
        if layer.disable_adapters and layer.merged:  # as its next call would
            layer.unmerge()
    tensors = base_tensors(module)
    active = {f"{name}.weight": layer for name, layer in layers.items() if _adapters_of(layer)}
    if active:
        size_bytes = sum(tensors[name].nbytes for name in active)
        require_room(tensors[next(iter(active))].device, size_bytes, "merging LoRAs, unless they are fused,")
    for name, layer in active.items():
        tensors[name] = _merged(layer, tensors[name], scale)
        if biased := [x for x in _adapters_of(layer) if layer.lora_B[x].bias is not None]:
            base = tensors[bias := f"{name.removesuffix('weight')}bias"]
            added = sum(layer.lora_B[x].bias.float() * (layer.scaling[x] * scale) for x in biased)
            tensors[bias] = (base.float() + added).to(base.dtype)
    return tensors


@contextlib.contextmanager
def scaled(module: torch.nn.Module, scale: float) -> Iterator[None]:
    """Multiplies every LoRA's scale, as a call's `scale` argument does, and restores it exactly."""
    before = [(layer.scaling, dict(layer.scaling)) for layer in adapted_layers(module).values()]
    for table, values in before:
        table.update({name: value * scale for name, value in values.items()})
    try:
        yield
    finally:
        for table, values in before:
            table.update(values)


def _adapters_of(layer: Any) -> list[str]:
    kind = type(layer)
    if kind.__module__ != "peft.tuners.lora.layer" or kind.__name__ not in ("Linear", "Conv2d"):
        raise EngineError(f"Engines do not merge an adapter of the kind {kind.__module__}.{kind.__name__}.")
    if layer.disable_adapters or layer.merged:
        return []
    adapters = [name for name in layer.active_adapters if name in layer.lora_A]
    for name in adapters:
        is_a_variant = name in getattr(layer, "lora_variant", ()) and not layer.use_dora[name]
        takes_a_bias = layer.get_base_layer().bias is not None and not layer.use_dora[name]
        if is_a_variant or (layer.lora_B[name].bias is not None and not takes_a_bias):
            raise EngineError(
                f"The adapter {name!r} is no plain LoRA or DoRA.", remedy="Call fuse_lora() first."
            )
        if not _has_usual_factors(layer, name):
            raise EngineError(f"The layers of the adapter {name!r} are not as PEFT builds them.")
    if len(adapters) > 1 and any(layer.use_dora[name] for name in adapters):
        raise EngineError("A DoRA is active beside another adapter.", remedy="Call fuse_lora() first.")
    return adapters


def _has_usual_factors(layer: Any, name: str) -> bool:
    """Whether the adapter's layers compute what the product of their weights does in the base layer."""
    base, down, up = layer.get_base_layer(), layer.lora_A[name], layer.lora_B[name]
    if type(layer.lora_dropout[name]) not in (torch.nn.Identity, torch.nn.Dropout):
        return False
    kind = torch.nn.Conv2d if isinstance(base, torch.nn.Conv2d) else torch.nn.Linear
    if type(down) is not kind or type(up) is not kind or down.bias is not None:
        return False
    return kind is torch.nn.Linear or (_window(down), _window(up)) == (_window(base), _POINTWISE)


def _merged(layer: Any, base: torch.Tensor, scale: float) -> torch.Tensor:
    weight = base.float()
    for name in _adapters_of(layer):
        down, up = (factor[name].weight.float().flatten(1) for factor in (layer.lora_A, layer.lora_B))
        weight = weight + (up @ down).view(base.shape) * (layer.scaling[name] * scale)
        if layer.use_dora[name]:
            lengths = layer.lora_magnitude_vector[name].weight.flatten() / weight.flatten(1).norm(dim=1)
            weight = (weight.flatten(1) * lengths[:, None]).view(base.shape)
    return weight.to(base.dtype)
