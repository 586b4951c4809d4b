"""Finds Wan's architecture from its tensors, under diffusers' names or its original ones."""

from dataclasses import replace

from ..._weights.configs import Config, require_reproduced
from ..._weights.lazy import Weights
from ..denoiser import PREFIXES
from ..dit import count_blocks, reading_shapes
from ..latent_dit import PIXELS_PER_PATCH, require_patches_of_2x2
from ..model import Model
from .architecture import Wan
from .graph import CLIP, TEXT, TIME


def _measured(usual: Wan, weights: Weights) -> Wan:
    """Gives `usual` the sizes of tensors that have our names."""
    shapes = weights.shapes
    with reading_shapes(usual.family):
        width, channels, *_ = shapes["patch_embedding.weight"]
        model = replace(
            usual,
            heads=max(1, width // usual.head_width),
            mlp_width=shapes["blocks.0.ffn.net.2.weight"][1],
            in_channels=channels * PIXELS_PER_PATCH,
            out_channels=shapes["proj_out.weight"][0],
            context_width=shapes[f"{TEXT}.linear_1.weight"][1],
            time_width=shapes[f"{TIME}.linear_1.weight"][1],
            image_width=shapes.get(f"{CLIP}.norm1.weight", (0,))[0],
            image_positions=shapes.get(f"{CLIP}.pos_embed", (1, 0))[1],
        )
    is_apart = bool(model.image_width) and "blocks.0.attn2.add_k_proj.weight" in shapes
    return replace(model, attends_to_image_apart=is_apart)


def _without_unused(weights: Weights) -> Weights:
    """Early conversions to diffusers hold a norm that no forward pass reads."""
    return weights.only(lambda name: ".norm_added_q." not in name)


def read(weights: Weights, config: Config) -> Model:
    require_reproduced("transformer", config, {"cross_attn_norm": (True,)})
    require_patches_of_2x2(config)
    usual = Wan(
        head_width=int(config.get("attention_head_dim", Wan.head_width)),
        depth=count_blocks(weights, "blocks"),
        eps=float(config.get("eps", Wan.eps)),
    )
    model = _measured(usual, weights)
    return Model.checked(model, model.from_library(_without_unused(weights)))


def read_checkpoint(weights: Weights, usual: Wan | None = None) -> Model | None:
    """Reads Wan under its original names, as in a single file or a host's module, or returns None.

    The tensors do not show the heads' width or the norms' epsilon. A host passes its own in `usual`.
    """
    if (part := next((x for x in map(weights.under, PREFIXES) if "head.modulation" in x), None)) is None:
        return None
    usual = replace(usual or Wan(), depth=count_blocks(part, "blocks"))
    return Model.checked(_measured(usual, renamed := usual.from_original(part)), renamed)
