"""Fused projections, which `fuse_qkv_projections` adds beside an attention's own.

They begin as copies. While the attention has a fused processor they alone count, so a LoRA or a write that
reaches only the separate projections changes nothing. Unfusing leaves them behind, unused.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from .patches import Reproduced
from .twin import is_from_diffusers
from .unwrapping import plain_layer, plain_name

_PARTS = {
    "to_qkv": ("to_q", "to_k", "to_v"),
    "to_kv": ("to_k", "to_v"),
    "to_added_qkv": ("add_q_proj", "add_k_proj", "add_v_proj"),
    "to_added_kv": ("add_k_proj", "add_v_proj"),
}
_NORMS = ("norm_q", "norm_k", "norm_added_q", "norm_added_k")
_SWITCHING_PROCESSORS = ("FluxAttnProcessor", "Flux2AttnProcessor", "WanAttnProcessor")
"""These read the fused layers whenever their attention says that it has them."""


def recognise_fused_projections(module: torch.nn.Module) -> Reproduced:
    return Reproduced(
        {(x, name) for _, x, fused in _fused_attentions(module) for name in (*fused, "processor")}
    )


def with_projections_split(
    module: torch.nn.Module, tensors: Mapping[str, torch.Tensor]
) -> dict[str, torch.Tensor]:
    """Leaves the fused tensors out, and puts views of those that count in the place of their parts."""
    result = {name: x for name, x in tensors.items() if _PARTS.keys().isdisjoint(name.split("."))}
    for path, _, layers in _fused_attentions(module):
        for layer, kind in ((layer, kind) for layer in layers for kind in ("weight", "bias")):
            names = [f"{path}.{part}.{kind}" for part in _PARTS[layer]]
            for name in names:
                result.pop(name, None)
            if (whole := tensors.get(f"{path}.{layer}.{kind}")) is not None:
                result |= zip(names, whole.detach().chunk(len(names)), strict=False)
    return result


def _fused_attentions(module: torch.nn.Module) -> Iterator[tuple[str, torch.nn.Module, tuple[str, ...]]]:
    """Yields each attention that computes the usual result from fused layers, with those layers' names."""
    for path, attention in module.named_modules():
        names = _layers_read_by(attention)
        layers = [attention._modules.get(name) for name in names]
        if layers and all(x is not None and type(plain_layer(x)) is torch.nn.Linear for x in layers):
            yield plain_name(path), attention, names


def _layers_read_by(attention: Any) -> tuple[str, ...]:
    processor = vars(attention).get("processor")
    is_joint = "add_q_proj" in attention._modules
    if is_from_diffusers(processor, "FusedAttnProcessor2_0") and not is_joint:
        return ("to_kv",) if attention.is_cross_attention else ("to_qkv",)
    if is_from_diffusers(processor, *_SWITCHING_PROCESSORS) and attention.fused_projections:
        return tuple(name for name in _PARTS if name in attention._modules)
    # The fused processor skips the norms that SD3.5 has on its queries and keys.
    if is_from_diffusers(processor, "FusedJointAttnProcessor2_0") and attention._modules.keys().isdisjoint(
        _NORMS
    ):
        return "to_qkv", "to_added_qkv"
    return ()
