"""Control-LoRAs: ControlNets whose layers add a low-rank product to the UNet's weights at every call.

An engine takes each sum as one weight, so the ordinary ControlNet engine serves them. Forge's layers hold the
UNet's weights as their own. Those of sd-webui-controlnet read them from the UNet's layers during a job.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ..._base.device import require_room
from ..._base.errors import Fallback
from .components import CONTROLNET, component_of

_LAYER_CLASSES = ("LinearWithLoRA", "Conv2dWithLoRA", "ControlLoraOps.Linear", "ControlLoraOps.Conv2d")


def low_rank_layers(module: nn.Module) -> dict[str, Any]:
    """Returns a Control-LoRA's linear layers and convolutions by name. Any other model has none."""
    if component_of(module) is not CONTROLNET or not hasattr(module, "zero_convs"):
        return {}
    return {name: x for name, x in module.named_modules() if type(x).__qualname__ in _LAYER_CLASSES}


def lender_of(layer: Any) -> Any:
    """Returns the UNet's layer whose weight this one reads, if there is one."""
    lenders = getattr(layer, "weight_module", None)
    return lenders[0] if lenders and layer.weight is None else None


def base_weight(layer: Any) -> torch.Tensor:
    weight: torch.Tensor | None = (lender_of(layer) or layer).weight
    if weight is None:
        raise Fallback("the Control-LoRA is not bound to a UNet", is_temporary=True)
    return weight


def factors(layer: Any) -> tuple[torch.Tensor, ...]:
    """Returns the up and down factors, or none for a layer that ignores or lacks them."""
    has_whole_weight = hasattr(layer, "weight_module") and layer.weight is not None
    return () if has_whole_weight or layer.up is None or layer.down is None else (layer.up, layer.down)


@torch.no_grad()
def merged_tensors(module: nn.Module, device: torch.device, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    """Returns the tensors of the ordinary ControlNet that computes the same."""
    layers = low_rank_layers(module)
    size = sum(base_weight(layer).numel() for layer in layers.values() if factors(layer))
    require_room(device, size * dtype.itemsize, "merging the Control-LoRA")
    own = {name: x for name, x in module.named_parameters() if not name.endswith((".up", ".down"))}
    return own | {f"{name}.weight": _merged(layer, device, dtype) for name, layer in layers.items()}


@contextlib.contextmanager
def with_plain_layers(module: nn.Module) -> Iterator[None]:
    """Puts torch's own layers, without values, in place of the low-rank ones, for an audit."""
    layers = low_rank_layers(module)
    try:
        for name, layer in layers.items():
            _replace(module, name, _plain(layer))
        yield
    finally:
        for name, layer in layers.items():
            _replace(module, name, layer)


def _merged(layer: Any, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    weight = base_weight(layer).detach().to(device)
    if not factors(layer):
        return weight
    up, down = (factor.to(device, torch.float32).flatten(1) for factor in factors(layer))
    return (weight.float() + (up @ down).view(weight.shape)).to(dtype)


def _plain(layer: Any) -> nn.Module:
    outputs, inputs, *kernel = base_weight(layer).shape
    if not kernel:
        return nn.Linear(inputs, outputs, device="meta")
    window = layer.stride, layer.padding, layer.dilation, layer.groups
    return nn.Conv2d(inputs * layer.groups, outputs, (kernel[0], kernel[1]), *window, device="meta")


def _replace(module: nn.Module, name: str, layer: nn.Module) -> None:
    parent, _, child = name.rpartition(".")
    module.get_submodule(parent)._modules[child] = layer
