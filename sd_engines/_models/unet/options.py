"""The UNet's graph options, and the functions by which a host adds them to a call.

Every strength and mask is an input, so only the kinds of patch and their number decide which engine runs.
A tensor may have one row, which then stands for the whole batch.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from ..._graphs.tiling import TILING
from ..architecture import LAYERWISE, DrawInputs
from . import cross_attention, freeu
from .blocks import level_size
from .cross_attention import ImagePrompt, Region, with_image_prompts, with_regions
from .freeu import FreeU, with_freeu

if TYPE_CHECKING:
    from .architecture import UNetArchitecture

__all__ = [
    "FreeU",
    "ImagePrompt",
    "Region",
    "level_size",
    "options_of",
    "with_freeu",
    "with_image_prompts",
    "with_regions",
]


def options_of(architecture: UNetArchitecture) -> dict[str, DrawInputs]:
    options: dict[str, DrawInputs] = dict.fromkeys(TILING, lambda *_: {})
    if architecture.is_controlnet:
        return options
    options[LAYERWISE] = lambda *_: {}
    for name in freeu.VERSIONS:
        options[name] = functools.partial(freeu.draw_inputs, architecture)
    return options | cross_attention.options_of(architecture)
