"""Recognises tiling on both axes, which hosts switch on by giving every convolution circular padding."""

import functools

import torch

from ..._graphs.tiling import TILING
from .live_module import Patches
from .recognised import Recognised, attributes_set


def recognise_tiling(module: torch.nn.Module) -> Recognised | None:
    convolutions = [x for x in module.modules() if isinstance(x, torch.nn.Conv2d)]
    padded = {x.padding_mode for x in convolutions if x.padding != (0, 0)}
    if padded != {"circular"}:
        return None
    lifted = functools.partial(attributes_set, convolutions, padding_mode="zeros")
    return Recognised(Patches(frozenset(TILING)), lifted)
