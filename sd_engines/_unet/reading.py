"""Finds a UNet or a ControlNet among a checkpoint's tensors, in diffusers' form, or in a live module."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from .._architecture import Architecture
from .._errors import EngineError
from .._model import Model
from .._weights.files import read_config
from .._weights.lazy import Weights
from .detect import detect
from .diffusers_format import checkpoint_names, hints_from_config
from .hints import Hints

_PREFIXES = ("model.diffusion_model.", "diffusion_model.", "unet.", "control_model.", "_orig_mod.", "")
_HINT_ENCODER = ("input_hint_block.", "controlnet_cond_embedding.")


def read_unet(weights: Weights, hints: Hints | None, like: Architecture | None = None) -> Model:
    """`like` supplies head counts and norm settings where there are no hints."""
    weights = _unet_of(weights)
    if hints is None and like is not None and weights.shapes == like.weight_shapes:
        return Model.checked(like, weights)
    return Model.checked(detect(weights.shapes, hints or Hints()), weights)


def read_with_config(weights: Weights, config: Mapping[str, Any]) -> Model:
    return read_unet(weights, hints_from_config(config))


def read_module(unet: torch.nn.Module, name: str | None = None) -> Model:
    """A host's live model, in the module layout of checkpoints. Its parameters are used in place."""

    def heads(transformer: str, _channels: int, _level: int) -> int:
        return int(getattr(unet.get_submodule(f"{transformer}.transformer_blocks.0.attn1"), "heads", 0))

    weights = _unet_of(Weights.of(dict(unet.named_parameters())))
    norm = dict(unet.named_modules()).get("middle_block.0.in_layers.0")
    hints = Hints(heads, norm.num_groups, norm.eps) if isinstance(norm, torch.nn.GroupNorm) else Hints(heads)
    return Model(detect(weights.shapes, hints), weights, name)


def _unet_of(weights: Weights) -> Weights:
    if "lora_controlnet" in weights or "difference" in weights:
        raise EngineError(
            "This ControlNet holds only its difference from a checkpoint. Export any whole ControlNet of its "
            "family, or use the Engines tab: one engine serves them all."
        )
    for prefix in _PREFIXES:
        part = weights.under(prefix)
        part = part.renamed({name: name for name in part if not name.startswith(_HINT_ENCODER)})
        if "input_blocks.0.0.weight" in part or "time_embed.0.weight" in part:
            return part
        if "conv_in.weight" in part or "time_embedding.linear_1.weight" in part:
            return part.renamed(checkpoint_names(part))
    examples = ", ".join(sorted(weights)[:2]) or "none"
    raise EngineError(
        f"Unknown architecture: there is no Stable Diffusion UNet among these {len(weights)} tensors "
        f"({examples}). Use an SD 1.x, SD 2.x, SDXL, SSD-1B, Vega or SD3 checkpoint, not a LoRA, a VAE "
        "or a model of another family."
    )


def hints_beside(checkpoint: Path) -> Hints | None:
    """Reads a WebUI's `.yaml` of the same name."""
    if not (config := checkpoint.with_suffix(".yaml")).exists():
        return None
    try:
        model: Any = read_config(config)["model"]["params"]
        unet = (model.get("control_stage_config") or model.get("unet_config") or model["network_config"])[
            "params"
        ]
        count, head_width = int(unet.get("num_heads", -1)), int(unet.get("num_head_channels", -1))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise EngineError(f"{config} does not describe a UNet. Restore that file or move it away.") from error
    return Hints(lambda _name, channels, _level: channels // head_width if head_width > 0 else count)
