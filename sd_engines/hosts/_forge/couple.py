"""Recognises Forge Couple.

One of its patches gives each cross-attention a longer batch, with a row for each region of each image. The
other adds those rows up under their masks.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ..._models.denoiser import DenoiserCall
from ..._models.unet.architecture import UNetArchitecture
from ..._models.unet.options import with_regions
from .._server.foreign_code import Findings, name_of
from .._webui.region_tracing import RegionCount, TracedRegion, attention, regions_in, trace, verify

_NAMES = [
    [f"attention_couple.py:AttentionCouple.patch_unet.<locals>.{name}"]
    for name in ("attn2_patch", "attn2_output_patch")
]


class Spread(NamedTuple):
    """How Forge Couple spreads one call over a longer batch."""

    rows: int
    regions: list[TracedRegion]


def is_couple(before: Sequence[Any], after: Sequence[Any]) -> bool:
    """Whether Forge Couple's are the only patches before and after each cross-attention."""
    return [[name_of(inspect.unwrap(each)) for each in patches] for patches in (before, after)] == _NAMES


class Couple:
    def __init__(self, split: Callable[..., Any], merge: Callable[..., Any]) -> None:
        self._split, self._merge = split, merge
        self._findings, self._count = Findings[Spread]("Forge Couple"), RegionCount()

    def extend(self, call: DenoiserCall, architecture: UNetArchitecture, spread: Spread) -> DenoiserCall:
        return with_regions(call, architecture, self._count.padded(spread.regions, call.context))

    def spread(self, call: DenoiserCall, architecture: UNetArchitecture, notes: Mapping[str, Any]) -> Spread:
        situation = call.shape, tuple(notes["cond_or_uncond"])
        return self._findings.get(situation, lambda: self._trace(call, architecture, notes))

    def _trace(self, call: DenoiserCall, architecture: UNetArchitecture, notes: Mapping[str, Any]) -> Spread:
        def attend(layer: Any, x: torch.Tensor, context: torch.Tensor) -> torch.Tensor:
            x, keys, values = self._split(x, context, context, notes)
            mixed = attention(layer, x, layer.to_k(keys), layer.to_v(values))
            result: torch.Tensor = self._merge(layer.to_out(mixed), notes)
            return result

        levels = architecture.cross_attention_levels
        traces = {level: trace(attend, call, level) for level in levels}
        regions = regions_in(traces, call.context.dtype)
        verify(attend, regions, call, levels[-1])
        return Spread(len(traces[levels[0]].attentions[0].rows), regions)
