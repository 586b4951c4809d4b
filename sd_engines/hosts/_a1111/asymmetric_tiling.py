"""Recognises the Asymmetric Tiling extension, which gives every convolution a `_conv_forward` of its own.

That function pads each axis in its own mode between two steps, and pays no heed to the WebUI's Tiling.
"""

import functools
from typing import Any

import torch
from modules import shared

from ..._graphs.tiling import TILING
from ..._models.call import ModelCall
from .._server.live_module import Patches
from .._server.recognised import Recognised, attributes_set
from .._webui.components import UNET, component_of
from .origin import is_function

_MODULE = "asymmetric_tiling.py"
_SETTINGS = ("padding_modeX", "padding_modeY", "paddingStartStep", "paddingStopStep")


def recognise_asymmetric_tiling(module: torch.nn.Module) -> Recognised | None:
    convolutions = [x for x in module.modules() if isinstance(x, torch.nn.Conv2d)]
    if not all(map(_is_patched, convolutions)):
        return None
    settings = {tuple(getattr(x, name) for name in _SETTINGS) for x in convolutions}
    if len(settings) != 1:
        return None
    ((x_mode, y_mode, first_step, last_step),) = settings
    if not {x_mode, y_mode} <= {"circular", "constant"}:
        return None
    modes = {"W": x_mode, "H": y_mode}
    options = frozenset(option for option, axis in TILING.items() if modes[axis] == "circular")
    lifted = functools.partial(attributes_set, convolutions, _conv_forward=None, padding_mode="zeros")
    if not options or (first_step <= 0 and last_step < 0):
        return Recognised(Patches(options), lifted)

    def extend(call: ModelCall, _architecture: object) -> ModelCall:
        step = shared.state.sampling_step
        is_on = first_step <= step and (last_step < 0 or step <= last_step)
        return call.with_options(options, {}) if is_on else call

    # The self-check of any other model runs the patched layers, at whichever step the WebUI last took.
    return Recognised(Patches(extend=extend), lifted) if component_of(module) is UNET else None


def _is_patched(layer: Any) -> bool:
    patch = vars(layer).get("_conv_forward")
    if not is_function(patch, _MODULE, "__replacementConv2DConvForward"):
        return False
    height, width = layer.padding
    padding = vars(layer).get("paddingX"), vars(layer).get("paddingY")
    is_complete = vars(layer).keys() >= set(_SETTINGS) and getattr(patch, "__self__", None) is layer
    return is_complete and padding == ((width, width, 0, 0), (0, 0, height, height))
