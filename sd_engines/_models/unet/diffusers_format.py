"""How diffusers names and configures the same UNet."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

from ..._base.errors import EngineError
from ..._weights.configs import require_reproduced
from ..._weights.lazy import Weights
from .blocks import Block, Downsample, ResBlock, Transformer, UNetSettings, Upsample

if TYPE_CHECKING:
    from .architecture import UNetArchitecture

_OUTER_LAYERS = {
    "time_embedding.linear_1": "time_embed.0",
    "time_embedding.linear_2": "time_embed.2",
    "time_embedding.cond_proj": "time_embed.cond_proj",
    "add_embedding.linear_1": "label_emb.0.0",
    "add_embedding.linear_2": "label_emb.0.2",
    "class_embedding.linear_1": "label_emb.0.0",
    "class_embedding.linear_2": "label_emb.0.2",
    "conv_in": "input_blocks.0.0",
    "conv_norm_out": "out.0",
    "conv_out": "out.2",
    "controlnet_mid_block": "middle_block_out.0",
}
_RES_BLOCK_LAYERS = {
    "norm1": "in_layers.0",
    "conv1": "in_layers.2",
    "time_emb_proj": "emb_layers.1",
    "norm2": "out_layers.0",
    "conv2": "out_layers.3",
    "conv_shortcut": "skip_connection",
}
_GROUPS = {ResBlock: "resnets", Transformer: "attentions", Downsample: "downsamplers", Upsample: "upsamplers"}
_INNER_LAYER = re.compile(
    r"(?:(down|up)_blocks\.(\d+)|mid_block)\.(resnets|attentions|downsamplers|upsamplers)\.(\d+)\.(.+)"
)

# The values that the graph reproduces, of each option that changes the maths and not the tensors.
_REPRODUCED: dict[str, tuple[object, ...]] = {
    "act_fn": ("silu", "swish"),
    "addition_embed_type": (None, "text_time"),
    "attention_type": ("default",),
    "center_input_sample": (False,),
    "class_embed_type": (None, "projection", "simple_projection", "timestep", "identity"),
    "class_embeddings_concat": (False,),
    "cross_attention_norm": (None,),
    "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
    "downsample_padding": (1,),
    "dual_cross_attention": (False,),
    "flip_sin_to_cos": (True,),
    "freq_shift": (0,),
    "mid_block_scale_factor": (1,),
    "mid_block_type": ("UNetMidBlock2DCrossAttn", "UNetMidBlock2D"),
    "only_cross_attention": (False, True),
    "resnet_out_scale_factor": (1,),
    "resnet_skip_time_act": (False,),
    "resnet_time_scale_shift": ("default",),
    "time_embedding_act_fn": (None,),
    "time_embedding_type": ("positional",),
    "timestep_post_act": (None,),
    "up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"),
}


def checkpoint_names(names: Collection[str]) -> dict[str, str]:
    """Maps a checkpoint's name for each tensor to diffusers' name. A name of no known form is kept."""
    layers = {match[0]: match for name in names if (match := _INNER_LAYER.fullmatch(name))}
    per_level = 2 + max((int(m[4]) for m in layers.values() if m[1] == "down"), default=0)
    with_attention = {(m[1], m[2]) for m in layers.values() if m[3] == "attentions"}

    def translate(name: str) -> str:
        layer, _, tensor = name.rpartition(".")
        if layer.startswith("controlnet_down_blocks."):
            return f"zero_convs.{layer.partition('.')[2]}.0.{tensor}"
        if name not in layers:
            return f"{_OUTER_LAYERS[layer]}.{tensor}" if layer in _OUTER_LAYERS else name
        side, level, kind, index, rest = layers[name].groups()
        if kind == "resnets":
            part = rest.rpartition(".")[0]
            rest = f"{_RES_BLOCK_LAYERS.get(part, part)}.{tensor}"
        place = int(kind == "attentions")
        if side is None:
            return f"middle_block.{2 * int(index) + place}.{rest}"
        first = int(level) * per_level
        if kind == "downsamplers":
            return f"input_blocks.{first + per_level}.0.op.{tensor}"
        if kind == "upsamplers":
            return f"output_blocks.{first + per_level - 1}.{1 + ((side, level) in with_attention)}.{rest}"
        if side == "down":
            return f"input_blocks.{first + int(index) + 1}.{place}.{rest}"
        return f"output_blocks.{first + int(index)}.{place}.{rest}"

    translated: dict[str, str] = {}
    for name in names:
        new = translate(name)
        translated[name if new in translated else new] = name  # a clash surfaces as an unexpected tensor
    return translated


def diffusers_layers(architecture: UNetArchitecture) -> dict[str, str]:
    """Maps diffusers' name for each layer to a checkpoint's, with no tensors of diffusers' to go by."""
    names = dict(_OUTER_LAYERS)
    inner: dict[str, list[str]] = {}
    for name in architecture.weight_shapes:
        if match := re.fullmatch(r"(middle_block\.\d+|\w+_blocks\.\d+\.\d+)\.(.+)\.weight", name):
            inner.setdefault(match[1], []).append(match[2])
    renamed = {ours: theirs for theirs, ours in _RES_BLOCK_LAYERS.items()} | {"op": "conv"}
    for side, blocks in (
        ("down_blocks.{}", architecture.encoder),
        ("mid_block", (architecture.middle,)),
        ("up_blocks.{}", architecture.decoder),
    ):
        level, counts = 0, Counter[str]()
        for layer in (layer for block in blocks for layer in block):
            group = f"{side.format(level)}.{_GROUPS[type(layer)]}"
            for part in inner[layer.name]:
                names[f"{group}.{counts[group]}.{renamed.get(part, part)}"] = f"{layer.name}.{part}"
            counts[group] += 1
            level += isinstance(layer, Downsample | Upsample)
    return {theirs: ours for theirs, ours in names.items() if f"{ours}.weight" in architecture.weight_shapes}


def from_diffusers(architecture: UNetArchitecture, weights: Weights) -> Weights:
    """Renames diffusers' tensors to a checkpoint's. Unlike `checkpoint_names`, it needs no complete set."""
    layers = diffusers_layers(architecture)
    layers |= {f"controlnet_down_blocks.{i}": x for i, x in enumerate(architecture.residual_layers[:-1])}
    ours = {f"{old}.{kind}": f"{new}.{kind}" for old, new in layers.items() for kind in ("weight", "bias")}
    usual = {new: old for old, new in reversed(ours.items())}
    found = {name if ours.get(name, name) in weights else ours[name]: name for name in weights}
    return weights.renamed(usual | found)


def settings_from_config(config: Mapping[str, Any]) -> UNetSettings:
    require_reproduced("UNet", config, _REPRODUCED)
    # Despite its name, `attention_head_dim` holds head counts.
    heads = config.get("num_attention_heads") or config.get("attention_head_dim", 8)
    per_level, only_cross = _as_list(heads), _as_list(config.get("only_cross_attention") or False)
    groups, eps = config.get("norm_num_groups", 32), config.get("norm_eps", 1e-5)
    if not (
        per_level
        and all(isinstance(n, int) and n > 0 for n in (*per_level, groups))
        and isinstance(eps, float)
    ):
        raise EngineError(
            f"The UNet's config has heads {heads!r}, norm_num_groups {groups!r} and norm_eps {eps!r}, which "
            "must be positive numbers.",
            remedy="Restore its config.json.",
        )
    return UNetSettings(
        lambda _name, _channels, level: per_level[min(level, len(per_level) - 1)],
        groups,
        eps,
        lambda level: bool(only_cross[min(level, len(only_cross) - 1)]),
        has_class_embedding(config),
    )


def has_class_embedding(config: Mapping[str, Any]) -> bool:
    """Whether the model has one that PyTorch computes. A lone projection is the graph's own, of `y`."""
    kind = config.get("class_embed_type")
    if kind == "projection":
        return config.get("addition_embed_type") is not None
    return kind is not None or config.get("num_class_embeds") is not None


def _as_list(option: Any) -> list[Any]:
    return list(option) if isinstance(option, list | tuple) else [option]


def config_for(architecture: UNetArchitecture) -> dict[str, Any]:
    """Returns the architecture's arguments for diffusers' `UNet2DConditionModel` or `ControlNetModel`."""
    down = _by_level(architecture.encoder, Downsample)
    middle = architecture.middle[1] if len(architecture.middle) > 1 else None
    channels = [level[0][0].channels for level in down]
    heads = {transformer.channels: transformer.heads for transformer in architecture.transformers}

    down_depths = list(map(_depths, down))
    if isinstance(middle, Transformer) and not any(down_depths[-1]):
        down_depths[-1] = [middle.depth] * len(down[-1])  # the middle block reads the last level's depth
    config = {
        "in_channels": architecture.in_channels,
        "block_out_channels": channels,
        "layers_per_block": len(down[0]),
        "down_block_types": [f"{'CrossAttn' * any(_depths(level))}DownBlock2D" for level in down],
        "mid_block_type": "UNetMidBlock2DCrossAttn" if middle else "UNetMidBlock2D",
        "transformer_layers_per_block": down_depths,
        "attention_head_dim": [heads.get(width, 1) for width in channels],
        "use_linear_projection": any(each.linear_projection for each in architecture.transformers),
        "only_cross_attention": [
            any(each.only_cross_attention for each in level[0] if isinstance(each, Transformer))
            for level in down
        ],
        "cross_attention_dim": architecture.context_width,
        "norm_num_groups": architecture.norm_groups,
        "norm_eps": architecture.norm_eps,
        # A projected class label is exactly a checkpoint's `y`, which SDXL's config builds from parts.
        "class_embed_type": "projection" if architecture.label_width else None,
        "projection_class_embeddings_input_dim": architecture.label_width,
    }
    if architecture.is_controlnet:
        return config
    up = _by_level(architecture.decoder, Upsample)
    return config | {
        "out_channels": architecture.out_channels,
        "layers_per_block": [len(level) for level in down],
        "up_block_types": [f"{'CrossAttn' * any(_depths(level))}UpBlock2D" for level in up],
        "reverse_transformer_layers_per_block": list(map(_depths, up)),
        "time_embedding_dim": architecture.time_width,
        "time_cond_proj_dim": architecture.guidance_width,
    }


def _by_level(blocks: tuple[Block, ...], border: type[Downsample | Upsample]) -> list[list[Block]]:
    levels: list[list[Block]] = [[]]
    for block in blocks:
        if isinstance(block[0], ResBlock):
            levels[-1].append(block)
        if isinstance(block[-1], border):
            levels.append([])
    return levels


def _depths(level: list[Block]) -> list[int]:
    return [sum(layer.depth for layer in block if isinstance(layer, Transformer)) for block in level]
