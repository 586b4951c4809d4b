"""Finds Z-Image's architecture from its tensors, under diffusers' names or its original ones."""

from dataclasses import replace

from ..._weights.configs import Config, require_reproduced
from ..._weights.lazy import Weights
from ..denoiser import PREFIXES
from ..dit import count_blocks, reading_shapes
from ..model import Model
from .architecture import ZImage
from .graph import FIRST

_REPRODUCED: dict[str, tuple[object, ...]] = {"qk_norm": (True,), "siglip_feat_dim": (None,)}


def _measured(usual: ZImage, weights: Weights, first_layer: str) -> ZImage:
    with reading_shapes(usual.family):
        (width, channels), head_width = weights.shapes[f"{first_layer}.weight"], sum(usual.rope_widths)
        return replace(
            usual,
            heads=max(1, width // head_width),
            head_width=head_width,
            depth=count_blocks(weights, "layers"),
            refiner_depth=count_blocks(weights, "noise_refiner"),
            mlp_width=weights.shapes["layers.0.feed_forward.w1.weight"][0],
            in_channels=channels,
            out_channels=channels,
            context_width=weights.shapes["cap_embedder.1.weight"][1],
        )


def read(weights: Weights, config: Config) -> Model:
    require_reproduced("transformer", config, _REPRODUCED)
    usual = ZImage(
        rope_widths=tuple(map(int, config.get("axes_dims", ZImage.rope_widths))),
        rope_theta=float(config.get("rope_theta", ZImage.rope_theta)),
        eps=float(config.get("norm_eps", ZImage.eps)),
    )
    return Model.checked(_measured(usual, weights, FIRST), weights)


def read_checkpoint(weights: Weights, usual: ZImage | None = None) -> Model | None:
    """Reads Z-Image under its original names, as in a single file or a host's module, or returns None.

    The tensors do not show the settings of RoPE and of the norms. A host passes its own in `usual`.
    """
    found = (x for x in map(weights.under, PREFIXES) if "cap_pad_token" in x and "x_embedder.weight" in x)
    if (part := next(found, None)) is None:
        return None
    part = part.only(lambda name: name != "norm_final.weight")  # which no forward pass reads
    model = _measured(usual or ZImage(), part, "x_embedder")
    return Model.checked(model, model.from_original(part))
