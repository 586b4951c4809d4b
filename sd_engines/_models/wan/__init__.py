"""Wan 2.1 and 2.2, for text to video and image to video.

Each block has self-attention over the whole video, cross-attention and an MLP. All blocks share one
modulation from the timestep, to which each adds a learned table. Wan 2.2's two experts are two sets of
weights for one architecture, so they share an engine.
"""

from dataclasses import replace

from ..architecture import Role
from ..denoiser import Conditioning
from ..family import Family, PipelineType
from .architecture import STEP_FRAMES, Wan
from .graph import IMAGE, RUN_TIMESTEPS
from .reading import read, read_checkpoint

__all__ = ["FAMILIES", "IMAGE", "RUN_TIMESTEPS", "Wan", "read", "read_checkpoint"]

_SMALL = Wan(heads=12, depth=30, mlp_width=8960)
_MEDIUM = Wan(heads=24, depth=30, mlp_width=14_336, in_channels=192, out_channels=192)
_FROM_IMAGE = "WanImageToVideoPipeline"
_FROM_IMAGE_CHANNELS = 144
"""A patch of 2x2 pixels of the latent, of its mask and of the first frame's latent."""
_FROM_TEXT = PipelineType(
    "Wan",
    ("WanPipeline",),
    "head.modulation",
    {"text_encoder": "text_encoders.umt5xxl."},
    denoiser="transformer",
    multiple_px=16,
    is_video=True,
    overflows_fp16=True,
    frame_step=STEP_FRAMES,
    fps=16,
    channels=(_SMALL.in_channels, _SMALL.out_channels),
)

FAMILIES = (
    Family(
        "WanTransformer3DModel",
        Role.DENOISER,
        read,
        layouts={
            "wan-1.3b": _SMALL,
            "wan-1.3b-short": replace(_SMALL, depth=6),
            "wan-5b": _MEDIUM,
            "wan-5b-short": replace(_MEDIUM, depth=3),
            "wan-14b": Wan(),
            "wan-14b-short": Wan(depth=1),
        },
        read_single_file=lambda weights, _path, _like: read_checkpoint(weights),
        read_prompt=lambda _pipe, encoded: Conditioning(encoded[0]),
        pipeline_types=[
            _FROM_TEXT,
            replace(
                _FROM_TEXT,
                title="Wan for image to video",
                pipelines=(_FROM_IMAGE, _FROM_IMAGE),
                encoders={**_FROM_TEXT.encoders, "image_encoder": "clip_vision."},
                channels=(_FROM_IMAGE_CHANNELS, _SMALL.out_channels),
                packages={"ftfy": "video"},
            ),
            replace(
                _FROM_TEXT,
                title="Wan 2.2 5B",
                pipelines=("WanPipeline", _FROM_IMAGE),
                flag="expand_timesteps",
                multiple_px=32,
                fps=24,
                channels=(_MEDIUM.in_channels, _MEDIUM.out_channels),
                packages={"ftfy": "video"},
            ),
        ],
    ),
)
