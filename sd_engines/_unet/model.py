"""Reads a UNet or a ControlNet from a checkpoint, a diffusers folder, a mapping or a live module."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from .._engine import Recipe
from .._errors import EngineError
from .._weights.files import open_diffusers_folder, open_safetensors, read_config
from .._weights.fingerprint import Fingerprint
from .._weights.lazy import Weights
from .architecture import Architecture
from .detect import Hints, detect
from .diffusers_format import checkpoint_names, hints_from_config

Source = str | os.PathLike[str] | Mapping[str, torch.Tensor]

_PREFIXES = ("model.diffusion_model.", "diffusion_model.", "unet.", "control_model.", "_orig_mod.", "")
_HINT_ENCODER = ("input_hint_block.", "controlnet_cond_embedding.")


@dataclass(frozen=True)
class Model:
    architecture: Architecture
    weights: Weights
    name: str | None = None
    """For people."""
    _fingerprints: dict[torch.dtype, Fingerprint] = field(default_factory=dict, init=False, compare=False)

    def may_run(self, recipe: Recipe) -> bool:
        """False for an engine that has other weights baked in. Weights that change make a new `Model`."""
        if recipe.fingerprint is None:
            return True
        dtype = recipe.precision.dtype
        return self._fingerprints.setdefault(dtype, Fingerprint(self.weights, dtype)).matches(
            recipe.fingerprint
        )


def read_model(source: Source, like: Architecture | None = None) -> Model:
    """`like` supplies head counts and norm settings if the source comes without a config."""
    hints = name = None
    if isinstance(source, Mapping):
        weights = Weights.of(source)
    elif not isinstance(source, str | os.PathLike):
        raise EngineError(
            f"Cannot read a model from a {type(source).__name__}. Pass a checkpoint's path, "
            "a diffusers folder, or a mapping of names to tensors such as a state_dict()."
        )
    elif (path := Path(source).expanduser()).is_dir():
        folder = path / "unet" if (path / "unet").is_dir() else path
        weights, name = open_diffusers_folder(folder), path.absolute().name
        hints = hints_from_config(read_config(folder / "config.json"))
    else:
        weights, name = open_safetensors(path), path.stem
        hints = _hints_beside(path)

    weights = _unet_of(weights)
    if weights.integers:
        raise EngineError(
            f"{len(weights.integers)} of the UNet's tensors, such as {min(weights.integers)}, hold integers. "
            "Use a checkpoint in fp32, fp16, bf16 or fp8, not a quantised one."
        )
    if hints is None and like is not None and weights.shapes == like.weight_shapes:
        return Model(like, weights, name)
    return Model(detect(weights.shapes, hints or Hints()), weights, name)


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
        f"({examples}). Use an SD 1.x, SD 2.x, SDXL, SSD-1B or Vega checkpoint, not a LoRA, a VAE or "
        "a model of another family."
    )


def _hints_beside(checkpoint: Path) -> Hints | None:
    """Reads a WebUI's `.yaml` of the same name, or the `config.json` beside diffusers' weights."""
    if checkpoint.name.startswith("diffusion_pytorch_model."):
        config = checkpoint.with_name("config.json")
        return hints_from_config(read_config(config)) if config.exists() else None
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
