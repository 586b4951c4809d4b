"""Reads a single-file checkpoint's denoiser and noise schedule, or says what the file is instead."""

import re
from pathlib import Path

from ..._base.errors import EngineError
from ..._weights.lazy import Weights
from ..architecture import Architecture
from ..model import Model
from ..registry import FAMILIES
from ..unet.yaml_format import prediction_type_beside

_USE_A_KNOWN_ONE = "Use a checkpoint of {}.".format(
    ", ".join(each.title for family in FAMILIES if family.read_single_file for each in family.pipeline_types)
)
_OTHER_FILES = {
    r"(^|[._])(lora|hada|lokr)[._]": (
        "a LoRA, not a checkpoint",
        "Give its base model, with the LoRA after --lora or in loras.",
    ),
    r"(^|diffusion_model\.)(double|single)_blocks\.": (
        "a relative of Flux that has no engines, such as Chroma or HunyuanVideo",
        _USE_A_KNOWN_ONE,
    ),
    r"^single_transformer_blocks\.": (
        "a transformer under diffusers' names, whose engines need its config",
        "Give the folder that has it and its config.json.",
    ),
    r"patchify_proj\.": (
        "LTX-Video, whose engines need its configs",
        "Give its pipeline's folder or hub name.",
    ),
    r"^(first_stage_model\.)?decoder\.conv_in\.": (
        "a VAE, not a checkpoint",
        "Give a checkpoint, or export the VAE itself with --parts vae-decoder.",
    ),
    r"^(emb_params|clip_[lg])$": ("an embedding, which needs no engine", "Give a checkpoint."),
    r"(^|\.)text_model\.|^encoder\.block\.": (
        "a text encoder, not a checkpoint",
        "Give a checkpoint, or the encoder's folder with its config.json.",
    ),
}
"""A file's description and the remedy, by the first pattern that one of its tensors' names matches."""
_SCHEDULE_MARKERS: dict[str, dict[str, object]] = {
    "v_pred": {"prediction_type": "v_prediction"},
    "ztsnr": {"rescale_betas_zero_snr": True, "timestep_spacing": "trailing"},
}
"""The empty tensors by which a fine-tune says that it left its base model's noise schedule."""


def read_checkpoint(weights: Weights, subject: str, path: Path | None, like: Architecture | None) -> Model:
    for family in reversed(FAMILIES):
        if family.read_single_file and (model := family.read_single_file(weights, path, like)):
            return model
    refuse_other_files(weights, subject)
    examples = ", ".join(sorted(weights)[:2]) or "none"
    raise EngineError(
        f"Unknown architecture: {subject} has no known denoiser among its {len(weights)} tensors "
        f"({examples}).",
        remedy=_USE_A_KNOWN_ONE,
    )


def refuse_other_files(weights: Weights, subject: str) -> None:
    """Raises if the tensors are recognisably those of something other than a supported checkpoint."""
    for pattern, (what, remedy) in _OTHER_FILES.items():
        if any(map(re.compile(pattern).search, weights)):
            raise EngineError(f"{subject} is {what}.", remedy=remedy)


def scheduler_overrides(path: Path, weights: Weights) -> dict[str, object]:
    """Returns the options of a diffusers scheduler that a checkpoint sets, by its tensors or its `.yaml`."""
    prediction = prediction_type_beside(path)
    overrides: dict[str, object] = {"prediction_type": prediction} if prediction else {}
    for marker, options in _SCHEDULE_MARKERS.items():
        if marker in weights:
            overrides |= options
    return overrides
