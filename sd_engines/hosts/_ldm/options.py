"""Reads the `transformer_options` through which the Forge family and ComfyUI patch a model's call."""

from collections.abc import Iterator, Mapping
from typing import Any

from ..._base.errors import Fallback
from ..._models.unet.blocks import Layer, Transformer
from .._server.audit import Audit

_HARMLESS = frozenset(
    {
        # Notes for patches to read, from the sampler and from an earlier call with the same options.
        "activations_shape",
        "block",
        "block_index",
        "block_type",
        "cond_indices",
        "cond_mark",
        "cond_or_uncond",
        "original_shape",
        "prefetch_dynamic_vbars",
        "sample_sigmas",
        "sampling_sigmas",
        "sigmas",
        "total_blocks",
        "transformer_index",
        "uncond_indices",
        "uuids",
        # These run around the call that an engine serves, as they do around PyTorch's.
        "callbacks",
        "controlnet_conditioning_modifiers",
        "controlnet_model_function_wrapper",
        "easycache",
        "wrappers",
    }
)
# The UNet and its blocks apply these themselves, before or after a layer.
_BETWEEN_LAYERS = frozenset({"block_inner_modifiers", "block_modifiers"})
_PATCHES_BETWEEN_LAYERS = frozenset(
    {
        "emb_patch",
        "forward_timestep_embed_patch",
        "input_block_patch",
        "input_block_patch_after_skip",
        "middle_block_after_patch",
        "output_block_patch",
    }
)
_PATCHES_IN_TRANSFORMERS = frozenset(
    {"attn1_output_patch", "attn1_patch", "attn2_output_patch", "attn2_patch", "middle_patch"}
)
_ATTENTIONS = ("attn1", "attn2")


def check_options(options: Mapping[str, object], audit: Audit, subject: str = "UNet") -> None:
    for name, value in options.items():
        if name not in _HARMLESS and (patches := list(_leaves(value))):
            owner = audit.owner_of(*patches) or f"the transformer option {name!r}"
            raise Fallback(f"{owner} changes the {subject} in a way that engines do not reproduce")


def _leaves(value: object) -> Iterator[object]:
    """The patches in an option. One that has been taken out may leave its empty list behind."""
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _leaves(item)
    elif value is not None:
        yield value


def check_layer_options(audit: Audit, layer: Layer, options: Mapping[str, Any]) -> None:
    """Raises `Fallback` for any patch that is not known to act elsewhere."""
    is_transformer, block = isinstance(layer, Transformer), options.get("block")
    elsewhere = (
        _PATCHES_BETWEEN_LAYERS if is_transformer else _PATCHES_BETWEEN_LAYERS | _PATCHES_IN_TRANSFORMERS
    )

    def replaces_here(part: str, place: object) -> bool:
        """A place is a block, such as ("middle", 0), and may go on to one of its transformer's own blocks."""
        if part not in _ATTENTIONS or not (block and isinstance(place, tuple)):
            return True
        return is_transformer and place[:2] == tuple(block)

    here = {name: value for name, value in options.items() if name not in _BETWEEN_LAYERS}
    here["patches"] = {name: x for name, x in options.get("patches", {}).items() if name not in elsewhere}
    here["patches_replace"] = [
        patch
        for part, patches in options.get("patches_replace", {}).items()
        for place, patch in patches.items()
        if replaces_here(part, place)
    ]
    check_options(here, audit)
