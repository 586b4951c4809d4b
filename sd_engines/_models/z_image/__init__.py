"""Z-Image and Z-Image Turbo: a single-stream DiT, with a norm before and after each branch.

The caption and the image are each filled up to a multiple of 32 tokens with a learned token, which is
attended to like any other. Each goes through refiner blocks of its own, and then both are one sequence.
"""

from ..architecture import Role
from ..family import Family, PipelineType
from .architecture import ZImage
from .reading import read, read_checkpoint

__all__ = ["FAMILIES", "ZImage", "read", "read_checkpoint"]


FAMILIES = (
    Family(
        "ZImageTransformer2DModel",
        Role.DENOISER,
        read,
        layouts={"z-image": ZImage(), "z-image-short": ZImage(depth=2, refiner_depth=1)},
        read_single_file=lambda weights, _path, _like: read_checkpoint(weights),
        rescales_timestep=True,
        pipeline_types=[
            PipelineType(
                "Z-Image",
                ("ZImagePipeline", "ZImageImg2ImgPipeline"),
                "cap_pad_token",
                {"text_encoder": "text_encoders.qwen3_4b."},
                denoiser="transformer",
                multiple_px=16,
                is_xl=True,
                overflows_fp16=True,
                inpainting="ZImageInpaintPipeline",
            )
        ],
    ),
)
