"""Recognises FreeU and tiling on a pipeline's model, and turns them into graph options.

Another thread may be running the model, so no patch is taken off it for the audit. Each one names the
attributes that it has set, and the comparison with the twin leaves those out.
"""

from numbers import Real
from typing import Any, NamedTuple

import torch

from ..._base.errors import Fallback
from ..._graphs.tiling import TILING
from ..._models.unet.options import FreeU, with_freeu
from .._server.live_module import Patches
from .twin import FREEU_FACTORS, Places

_HINT_ENCODER = "controlnet_cond_embedding."


class Reproduced(NamedTuple):
    places: Places = frozenset()
    patches: Patches | None = None


def recognise_freeu(unet: Any) -> Reproduced:
    """`enable_freeu` gives every up block all four factors, and only the two deepest use them."""
    blocks = list(getattr(unet, "up_blocks", ()))
    enabled = [x for x in blocks if all(getattr(x, name, None) for name in FREEU_FACTORS)]
    if not enabled or not hasattr(unet, "enable_freeu"):
        return Reproduced()
    factors = [_freeu_of(block) if block in enabled else None for block in blocks for _ in block.resnets]
    return Reproduced(
        {(block, name) for block in enabled for name in FREEU_FACTORS},
        Patches(extend=lambda call, architecture: with_freeu(call, architecture, factors, version=1)),
    )


def recognise_tiling(module: torch.nn.Module) -> Reproduced:
    """A convolution's mode does not count if it has no padding, or if PyTorch runs it for the engine."""
    convolutions = {name: x for name, x in module.named_modules() if isinstance(x, torch.nn.Conv2d)}
    padded = {
        x for name, x in convolutions.items() if x.padding != (0, 0) and not name.startswith(_HINT_ENCODER)
    }
    circular = {x for x in convolutions.values() if x.padding_mode == "circular"}
    is_tiling = not padded.isdisjoint(circular)
    if is_tiling and not padded <= circular:
        raise Fallback("only some of its convolutions have circular padding")
    return Reproduced(
        {(x, "padding_mode") for x in circular}, Patches(frozenset(TILING)) if is_tiling else None
    )


def _freeu_of(block: Any) -> FreeU | None:
    if (stage := block.resolution_idx) not in (0, 1):
        return None
    backbone, low = (block.b2, block.s2) if stage else (block.b1, block.s1)
    if not (isinstance(backbone, Real) and isinstance(low, Real)):
        raise Fallback("FreeU's factors are not plain numbers")
    return FreeU(float(backbone), float(low))
