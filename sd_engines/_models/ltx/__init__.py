"""LTX-Video's transformer, and its multi-view fine-tunes.

The graph knows only a count of tokens. Their positions come in as cosines and sines, so size, length and
frame rate are free, and the angles, which reach 15,000, are rounded exactly as the model's own are.
"""

from ..architecture import Role
from ..denoiser import Conditioning
from ..family import Family, PipelineType
from .architecture import LTX, STEP_PX, USUAL_FRAMES, USUAL_LIMIT_PX
from .reading import read

__all__ = ["FAMILIES", "LTX", "USUAL_FRAMES", "USUAL_LIMIT_PX", "read"]


FAMILIES = (
    Family(
        "LTXVideoTransformer3DModel",
        Role.DENOISER,
        read,
        layouts={"ltx-2b": LTX()},
        read_prompt=lambda _pipe, encoded: Conditioning(encoded[0], mask=encoded[1]),
        pipeline_types=[
            PipelineType(
                "LTX-Video",
                ("LTXPipeline", "LTXImageToVideoPipeline", "LTXConditionPipeline"),
                "patchify_proj.",
                {"text_encoder": "text_encoders.t5xxl."},
                denoiser="transformer",
                multiple_px=STEP_PX,
                is_video=True,
            )
        ],
    ),
)
