"""Finds Flux's architecture from its tensors, under diffusers' names or its original ones."""

from dataclasses import replace
from typing import TypeVar

from ..._base.errors import EngineError
from ..._weights.configs import Config
from ..._weights.lazy import Weights
from ..denoiser import PREFIXES
from ..dit import count_blocks, reading_shapes, renamed_layers
from ..model import Model
from .architecture import Flux

_Flux = TypeVar("_Flux", bound=Flux)


def _measured(usual: _Flux, weights: Weights, mlp_layer: str) -> _Flux:
    """Gives `usual` the sizes of tensors that have our names. `mlp_layer` is the last layer of an MLP."""
    shapes, embedders = weights.shapes, usual.time_layer
    width, in_channels = shapes["x_embedder.weight"]
    (head_width,) = shapes["transformer_blocks.0.attn.norm_q.weight"]
    model = replace(
        usual,
        heads=max(1, width // head_width),
        head_width=head_width,
        mlp_width=shapes[f"transformer_blocks.0.{mlp_layer}.weight"][1],
        in_channels=in_channels,
        out_channels=shapes["proj_out.weight"][0],
        context_width=shapes["context_embedder.weight"][1],
        label_width=usual.label_width and shapes[f"{embedders}.text_embedder.linear_1.weight"][1],
        embeds_guidance=f"{embedders}.guidance_embedder.linear_1.weight" in shapes,
    )
    if sum(model.rope_widths) != head_width or any(each % 2 or each < 0 for each in model.rope_widths):
        raise EngineError(
            f"This {model.family} model's heads have {head_width} channels, which RoPE's axes of "
            f"{list(model.rope_widths)} do not fill.",
            remedy="Use the model's diffusers folder, whose config has the axes.",
        )
    return model


def from_library(usual: Flux, weights: Weights, config: Config, mlp_layer: str) -> Model:
    usual = replace(
        usual,
        double_depth=count_blocks(weights, "transformer_blocks"),
        single_depth=count_blocks(weights, "single_transformer_blocks"),
        rope_widths=tuple(map(int, config.get("axes_dims_rope", usual.rope_widths))),
    )
    with reading_shapes(usual.family):
        model = _measured(usual, weights, mlp_layer)
    return Model.checked(model, model.from_library(weights))


def from_original(usual: Flux, weights: Weights, mark: str, mlp_layer: str) -> Model | None:
    """Reads the model under whichever prefix has a tensor named `mark`, or returns None."""
    if (part := next((x for x in map(weights.under, PREFIXES) if mark in x), None)) is None:
        return None
    depths = (count_blocks(part, f"{kind}_blocks") for kind in ("double", "single"))
    usual = replace(usual, double_depth=next(depths), single_depth=next(depths))
    with reading_shapes(usual.family):
        model = _measured(usual, renamed_layers(part, usual.original_layers), mlp_layer)
    return Model.checked(model, model.from_original(part))


def read(weights: Weights, config: Config) -> Model:
    return from_library(Flux(), weights, config, "ff.net.2")


def read_checkpoint(weights: Weights, usual: Flux | None = None) -> Model | None:
    """Reads Flux.1 under Black Forest Labs' names, as in a single file or a host's module, or returns None.

    The tensors do not show RoPE's settings. A host whose module has its own passes them in `usual`.
    """
    return from_original(usual or Flux(), weights, "double_blocks.0.img_mod.lin.weight", "ff.net.2")
