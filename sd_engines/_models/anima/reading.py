"""Finds Anima's architecture from its tensors, under diffusers' names or its original ones."""

from dataclasses import replace

from ..._base.errors import EngineError
from ..._weights.configs import Config, require_reproduced
from ..._weights.lazy import Weights
from ..denoiser import PREFIXES
from ..dit import count_blocks, reading_shapes, renamed_layers
from ..latent_dit import PIXELS_PER_PATCH, require_patches_of_2x2
from ..model import Model
from .architecture import Anima

LIBRARY_QK_EPS = 1e-5
"""diffusers differs here from the original code. Files get its value, to share engines with its folders."""
TEXT_ADAPTER = "llm_adapter."
_NOT_OF_THE_DENOISER = (TEXT_ADAPTER, "pos_embedder.", "accum_")
_REPRODUCED: dict[str, tuple[object, ...]] = {
    "extra_pos_embed_type": (None,),
    "img_context_dim_in": (None, 0),
    "use_crossattn_projection": (False,),
}


def _measured(usual: Anima, weights: Weights) -> Anima:
    """Gives `usual` the sizes of tensors that have our names."""
    shapes, block = weights.shapes, "transformer_blocks.0"
    with reading_shapes(usual.family):
        (width, in_channels), (head_width,) = (
            shapes["patch_embed.proj.weight"],
            shapes[f"{block}.attn1.norm_q.weight"],
        )
        return replace(
            usual,
            heads=max(1, width // head_width),
            head_width=head_width,
            mlp_width=shapes[f"{block}.ff.net.2.weight"][1],
            modulation_rank=shapes["norm_out.linear_1.weight"][0],
            in_channels=in_channels,
            out_channels=shapes["proj_out.weight"][0],
            context_width=shapes[f"{block}.attn2.to_k.weight"][1],
        )


def read(weights: Weights, config: Config) -> Model:
    require_reproduced("transformer", config, _REPRODUCED)
    require_patches_of_2x2(config)
    scales = tuple(map(float, config.get("rope_scale", (2, 1, 1))))
    usual = Anima(
        depth=count_blocks(weights, "transformer_blocks"), rope_scales=scales, qk_eps=LIBRARY_QK_EPS
    )
    return Model.checked(_measured(usual, weights), weights)


def read_checkpoint(weights: Weights, usual: Anima | None = None) -> Model | None:
    """Reads Anima under its original names, as in a single file or a host's module, or returns None.

    The tensors do not show RoPE's scales. A host whose module has its own passes them in `usual`.
    """
    found = (x for x in map(weights.under, ("net.", *PREFIXES)) if "blocks.0.mlp.layer1.weight" in x)
    if (part := next(found, None)) is None:
        return None
    part = part.only(
        lambda name: not (name.startswith(_NOT_OF_THE_DENOISER) or name.endswith("_extra_state"))
    )
    usual = replace(usual or Anima(), depth=count_blocks(part, "blocks"))
    model = _measured(usual, renamed_layers(part, usual.original_layers))
    if model.in_channels != model.out_channels + PIXELS_PER_PATCH:
        raise EngineError(
            "This is a Cosmos model for video, which has no engines.", remedy="Use Anima, or one for images."
        )
    return Model.checked(model, model.from_original(part))
