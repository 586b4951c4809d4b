"""Tells which of the patches in a call's `transformer_options` reach one layer of the Forge family's UNet."""

from collections.abc import Mapping
from typing import Any

from ..._models.unet.blocks import Layer, Transformer
from .._server.audit import Audit
from .arguments import check_options

# The UNet and its blocks apply these themselves, before or after a layer.
_BETWEEN_LAYERS = frozenset({"block_inner_modifiers", "block_modifiers"})
_PATCHES_BETWEEN_LAYERS = frozenset(
    {
        "emb_patch",
        "forward_timestep_embed_patch",
        "input_block_patch",
        "input_block_patch_after_skip",
        "output_block_patch",
    }
)
_PATCHES_IN_TRANSFORMERS = frozenset(
    {"attn1_output_patch", "attn1_patch", "attn2_output_patch", "attn2_patch", "middle_patch"}
)
_ATTENTIONS = ("attn1", "attn2")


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
