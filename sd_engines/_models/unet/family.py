"""The registry's entries for the UNet and the ControlNet."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from ..._weights.lazy import Weights
from ..architecture import Architecture, Role
from ..denoiser import Conditioning
from ..family import Family, PipelineType
from ..model import Model
from .bridge import with_sizes
from .layouts import LAYOUTS
from .reading import holds_a_unet, read_unet, read_with_config
from .yaml_format import settings_beside


def _read_single_file(weights: Weights, path: Path | None, like: Architecture | None) -> Model | None:
    return (
        read_unet(weights, settings_beside(path) if path else None, like) if holds_a_unet(weights) else None
    )


def _read_prompt(pipe: Any, encoded: Sequence[Any]) -> Conditioning:
    context, _, *pooled = encoded
    if not pooled:
        return Conditioning(context)
    side = pipe.unet.config.sample_size * pipe.vae_scale_factor
    last = [6.0] if getattr(pipe.config, "requires_aesthetics_score", False) else [side, side]
    sizes = torch.tensor([[side, side, 0, 0, *last]], device=context.device)
    return Conditioning(context, with_sizes(pipe.unet, {"text_embeds": pooled[0], "time_ids": sizes}))


FAMILIES = (
    Family(
        "UNet2DConditionModel",
        Role.DENOISER,
        read_with_config,
        layouts={name: layout.architecture() for name, layout in LAYOUTS.items()},
        read_single_file=_read_single_file,
        read_prompt=_read_prompt,
        pipeline_types=[
            PipelineType(
                "SD 1.x or 2.x",
                ("StableDiffusionPipeline", "StableDiffusionImg2ImgPipeline"),
                "diffusion_model.input_blocks.",
                {"text_encoder": "cond_stage_model."},
                inpainting="StableDiffusionInpaintPipeline",
                mask_channels=1,
            ),
            PipelineType(
                "SDXL",
                ("StableDiffusionXLPipeline", "StableDiffusionXLImg2ImgPipeline"),
                "diffusion_model.label_emb.",
                {"text_encoder": "conditioner.embedders.0.", "text_encoder_2": "conditioner.embedders.1."},
                is_xl=True,
                inpainting="StableDiffusionXLInpaintPipeline",
                mask_channels=1,
            ),
        ],
    ),
    Family("ControlNetModel", Role.CONTROLNET, read_with_config),
    Family("ControlNetUnionModel", Role.CONTROLNET, read_with_config),
)
