"""Flux.1 (dev, schnell, Kontext and Fill), and all that Flux.2 has in common with it.

Double-stream blocks keep the text and the image apart except in attention. Single-stream blocks then treat
both as one sequence. Reference images, as Kontext has them, are more image tokens at other positions.
"""

from dataclasses import replace

from ..architecture import Role
from ..denoiser import Conditioning
from ..family import Family, PipelineType
from .architecture import Flux
from .reading import read, read_checkpoint

__all__ = ["FAMILIES", "Flux", "read", "read_checkpoint"]

_PIPELINE = PipelineType(
    "Flux.1",
    ("FluxPipeline", "FluxImg2ImgPipeline"),
    "double_blocks.0.img_mod.",
    {"text_encoder": "text_encoders.clip_l.", "text_encoder_2": "text_encoders.t5xxl."},
    denoiser="transformer",
    multiple_px=16,
    is_xl=True,
    overflows_fp16=True,
    inpainting="FluxInpaintPipeline",
    mask_channels=16 * 16,
)
_FILL = "FluxFillPipeline"

FAMILIES = (
    Family(
        "FluxTransformer2DModel",
        Role.DENOISER,
        read,
        layouts={"flux1": Flux(), "flux1-short": Flux(double_depth=1, single_depth=2)},
        read_single_file=lambda weights, _path, _like: read_checkpoint(weights),
        read_prompt=lambda _pipe, encoded: Conditioning(encoded[0], y=encoded[1]),
        rescales_timestep=True,
        pipeline_types=[
            _PIPELINE,  # A single file does not show that it is Kontext, and is taken for the first.
            replace(
                _PIPELINE, title="Flux.1 Kontext", pipelines=("FluxKontextPipeline",) * 2, inpainting=None
            ),
            replace(_PIPELINE, title="Flux.1 Fill", pipelines=(_FILL,) * 2, inpainting=_FILL),
        ],
    ),
)
