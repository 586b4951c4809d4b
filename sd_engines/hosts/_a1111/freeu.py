"""Recognises sd-webui-freeu, which wraps the `th.cat` that joins the backbone and the skip tensor.

It does so as it loads, for good, and looks at its settings in each call. So each of our calls looks at them
too, and stays a plain one while FreeU is off.
"""

import contextlib
import functools
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch

from ..._base.errors import Fallback
from ..._base.profiles import PIXELS_PER_LATENT
from ..._models.denoiser import DenoiserCall
from ..._models.unet.architecture import UNetArchitecture
from ..._models.unet.options import FreeU, level_size, with_freeu
from .._server.live_module import Patches
from .._server.recognised import Recognised, attributes_set
from .origin import is_function

STAGE_CHANNELS = (1280, 640, 320)
"""The extension tells which stage an output block is in by the channels of its backbone."""

_MODULE = "lib_free_u.unet"
_MATHS = ("filter_skip", "get_backbone_scale", "lerp")
"""The functions that the graph stands for. The schedule and the choice of channels are still called."""
_FACTORS = ("backbone_factor", "skip_factor", "skip_high_end_factor")
_STAGE_SETTINGS = {*_FACTORS, "backbone_offset", "backbone_width", "skip_cutoff"}


def recognise_freeu(unet: torch.nn.Module) -> Recognised | None:
    found = joiners(unet)
    if not any(map(_wrappers, found)):
        return None
    times = len(_wrappers(found[-1]))
    patches = Patches(extend=functools.partial(_extend, times)) if times else None
    return Recognised(patches, functools.partial(lifted, *found))


def joiners(unet: torch.nn.Module) -> list[object]:
    """The objects named `th` whose `cat` a UNet may call. The last is the one in use.

    sd-webui-controlnet's `forward` has its own, which FreeU wraps only if it finds that extension.
    """
    code = sys.modules.get(type(unet).__module__) if hasattr(unet, "output_blocks") else None
    namespaces = getattr(code, "__dict__", {}), getattr(vars(unet).get("forward"), "__globals__", {})
    return [each["th"] for each in namespaces if hasattr(each.get("th"), "__dict__")]


@contextlib.contextmanager
def lifted(*patched: object) -> Iterator[None]:
    """Gives each `th` the `cat` that it had before FreeU."""
    with contextlib.ExitStack() as stack:
        for joiner in patched:
            if wrappers := _wrappers(joiner):
                stack.enter_context(attributes_set([joiner], cat=wrappers[-1].keywords["original_function"]))
        yield


def _wrappers(joiner: object) -> list[Any]:
    """FreeU's wrappers around a `th.cat`, from the outside in. Each "Reload UI" adds one."""
    found, cat = [], vars(joiner).get("cat")
    while isinstance(cat, functools.partial) and is_function(cat.func, _MODULE, "free_u_cat_hijack"):
        if cat.args or cat.keywords.keys() != {"original_function"}:
            break
        found.append(cat)
        cat = cat.keywords["original_function"]
    return found


def _extend(times: int, call: DenoiserCall, architecture: UNetArchitecture) -> DenoiserCall:
    extension = sys.modules[_MODULE]
    settings = extension.global_state.instance
    if not settings.enable:
        return call
    stages = settings.stage_infos
    is_known = all(is_function(getattr(extension, name, None), _MODULE, name) for name in _MATHS)
    if not is_known or any(vars(stage).keys() != _STAGE_SETTINGS for stage in stages):
        raise Fallback("this release of sd-webui-freeu has settings that engines do not reproduce")
    if all(getattr(stage, name) == 1 for stage in stages for name in _FACTORS):
        return call
    if times > 1:
        raise Fallback(f'"Reload UI" has left FreeU applied {times} times over; restart the WebUI')
    version = 1 if settings.version == "1" else 2
    # The extension normalises an upsampled backbone before the WebUI crops it, and the graph does so after.
    if version == 2 and any(
        x % 2 for level in range(architecture.levels - 1) for x in level_size(call, level)
    ):
        step_px = PIXELS_PER_LATENT * 2 ** (architecture.levels - 1)
        raise Fallback(f"FreeU's version 2 runs on engines only at sizes that are multiples of {step_px}")
    strength = extension.get_schedule_ratio()
    factors = {
        channels: _factors(extension, stage, channels, strength)
        for channels, stage in zip(STAGE_CHANNELS, stages, strict=True)
    }
    blocks = [factors.get(channels) for channels, _ in architecture.backbones]
    return with_freeu(call, architecture, blocks, version)


def _factors(extension: ModuleType, stage: Any, channels: int, strength: float) -> FreeU:
    """`strength` is the schedule's for this step, from 0 for no effect to 1 for the stage's own factors."""
    if stage.skip_cutoff and stage.skip_factor != stage.skip_high_end_factor:
        raise Fallback("FreeU's Skip Cutoff is not 0, which engines do not reproduce")
    backbone, low, high = (1 + (getattr(stage, name) - 1) * strength for name in _FACTORS)
    first, last, is_inverted = extension.ratio_to_region(
        stage.backbone_width, stage.backbone_offset, channels
    )
    inside, outside = (1.0, backbone) if is_inverted else (backbone, 1.0)
    by_channel = torch.full([channels], float(outside))
    by_channel[first : last + 1] = inside
    return FreeU(by_channel, low, high)
