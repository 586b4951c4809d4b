"""Finds LTX-Video's architecture from its config and its tensors."""

from ..._weights.configs import Config, require_reproduced
from ..._weights.lazy import Weights
from ..model import Model
from .architecture import LTX

_REPRODUCED: dict[str, tuple[object, ...]] = {
    "activation_fn": ("gelu-approximate",),
    "attention_bias": (True,),
    "attention_out_bias": (True,),
    "norm_elementwise_affine": (False,),
    "patch_size": (1,),
    "patch_size_t": (1,),
    "qk_norm": ("rms_norm_across_heads",),
}


def read(weights: Weights, config: Config) -> Model:
    require_reproduced("transformer", config, _REPRODUCED)
    # A fine-tune's expert for a robot's actions reads the video's blocks, and changes nothing in them.
    weights = weights.only(lambda name: not name.startswith("action_"))
    usual, embeds_views = LTX(), "view_embed" in weights
    is_multi_view = embeds_views or "use_view_embed" in config
    architecture = LTX(
        int(config.get("num_attention_heads", usual.heads)),
        int(config.get("attention_head_dim", usual.head_width)),
        int(config.get("num_layers", usual.depth)),
        in_channels := int(config.get("in_channels", usual.in_channels)),
        int(config.get("out_channels", usual.out_channels) or in_channels),
        int(config.get("caption_channels", usual.context_width)),
        float(config.get("norm_eps", usual.eps)),
        weights.shapes["view_embed"][0] if embeds_views else is_multi_view * int(config.get("max_view", 3)),
        embeds_views,
    )
    return Model.checked(architecture, weights)
