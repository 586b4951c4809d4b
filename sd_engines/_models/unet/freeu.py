"""FreeU, which amplifies the backbone tensor and filters the skip tensor before each output block joins them.

Its filter scales the four Fourier coefficients at frequencies -1 and 0. The real part of what they stand for
is a projection on seven fixed sinusoids, so the graph needs no FFT.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch

from ..._base.errors import EngineError
from ..._base.precision import Precision
from ..._base.profiles import CallShape
from ..._graphs.builder import Value
from ..._graphs.layers import Layers
from ..._graphs.ports import Tensors
from ..call import Examples, Options, require
from ..denoiser import DenoiserCall
from .blocks import level_axes, level_size

if TYPE_CHECKING:
    from .architecture import UNetArchitecture

VERSIONS = {"freeu": 1, "freeu-v2": 2}
"""The options. Version 2 amplifies each pixel by the backbone's mean there, normalised from 0 to 1."""
GAINS, FILTERS = "freeu.gains", "freeu.filters"
"""The inputs: each backbone channel's factor less 1, and each output block's `low` and `high`."""

_SINUSOIDS = 7


class FreeU(NamedTuple):
    """The factors for one output block."""

    backbone: float | torch.Tensor = 1.0
    """One factor for the first half of the backbone's channels, or a tensor with one for every channel."""
    low: float = 1.0
    """The factor for the skip tensor's lowest frequencies."""
    high: float = 1.0
    """The factor for all its other frequencies."""


def with_freeu(
    call: DenoiserCall, architecture: UNetArchitecture, blocks: Sequence[FreeU | None], version: int
) -> DenoiserCall:
    """`blocks` has an entry for each output block, and None where FreeU does nothing."""
    if version_in(call.options):
        raise EngineError("Two patches both apply FreeU, which engines do not combine.")
    factors, gains = [each or FreeU() for each in blocks], []
    for (backbone, _, _), (channels, _) in zip(factors, architecture.backbones, strict=True):
        if isinstance(backbone, torch.Tensor):
            gains.append(require("FreeU's backbone factor", backbone, channels).float().cpu() - 1)
        else:
            gains.append((torch.arange(channels) < channels // 2) * (backbone - 1.0))
    filters = torch.tensor([[each.low, each.high] for each in factors], dtype=torch.float32)
    inputs = {GAINS: torch.cat(gains)[None], FILTERS: filters[None]}
    (option,) = (name for name, each in VERSIONS.items() if each == version)
    return call.with_options([option], inputs | _bases(architecture, call.shape, call.latent.device))


def version_in(options: Options) -> int | None:
    return next((version for name, version in VERSIONS.items() if name in options), None)


def draw_inputs(architecture: UNetArchitecture, draw: Examples, shape: CallShape) -> Tensors:
    gains = draw.noise(sum(channels for channels, _ in architecture.backbones)) / 8
    filters = 1 + draw.noise(len(architecture.backbones), 2) / 8
    return {GAINS: gains, FILTERS: filters, **_bases(architecture, shape, gains.device)}


def _bases(architecture: UNetArchitecture, shape: CallShape, device: torch.device) -> dict[str, torch.Tensor]:
    levels = range(architecture.levels)
    return {f"freeu.basis.{level}": _basis(*level_size(shape, level), device) for level in levels}


@functools.lru_cache(maxsize=16)
def _basis(height: int, width: int, device: torch.device) -> torch.Tensor:
    """Returns the sinusoids as [1, 7, height, width]. An axis of one pixel has no frequency -1."""
    y, x = torch.meshgrid(*(torch.arange(n) * (2 * math.pi / n) for n in (height, width)), indexing="ij")
    waves = [torch.ones_like(y)]
    for angle, exists in ((y, height > 1), (x, width > 1), (y + x, min(height, width) > 1)):
        waves += [angle.cos() * exists, angle.sin() * exists]
    return (torch.stack(waves)[None] / math.sqrt(height * width)).to(device, torch.float32)


class FreeUWriter:
    """Writes FreeU. As in the hosts, the filter computes in fp32."""

    def __init__(self, architecture: UNetArchitecture, layers: Layers, version: int) -> None:
        self._nn, self._graph, self._version = layers, layers.graph, version
        self._backbones = architecture.backbones
        self._starts = [0, *itertools.accumulate(channels for channels, _ in self._backbones)]

    def amplified(self, block: int, backbone: Value) -> Value:
        nn, graph = self._nn, self._graph
        gains = nn.span(nn.input(GAINS, "batch", self._starts[-1]), 1, *self._starts[block : block + 2])
        gains = nn.reshape(gains, 0, *(-1 if axis == "C" else 1 for axis in nn.axis_order[1:]))
        if self._version == 2:
            gains = graph.op("Mul", gains, self._normalised_mean(backbone))
        return graph.op("Mul", backbone, graph.op("Add", gains, nn.narrow(graph.floats(1.0))))

    def filtered(self, block: int, skip: Value, channels: int) -> Value:
        nn, graph, (_, level) = self._nn, self._graph, self._backbones[block]
        filters = graph.input(FILTERS, Precision.FP32, ["batch", len(self._backbones), 2])
        low, high = graph.op_with_outputs(2, "Split", nn.span(filters, 1, block, block + 1), axis=2)
        basis = graph.input(f"freeu.basis.{level}", Precision.FP32, ["batch", _SINUSOIDS, *level_axes(level)])
        rows = nn.reshape(basis, 0, _SINUSOIDS, -1)
        columns, change = graph.op("Transpose", rows, perm=[0, 2, 1]), graph.op("Sub", low, high)
        if nn.axis_order == "NCHW":
            x = nn.reshape(nn.widen(skip), 0, channels, -1)
            lowest = graph.op("MatMul", graph.op("Mul", graph.op("MatMul", x, columns), change), rows)
        else:
            x = nn.reshape(nn.widen(skip), 0, -1, channels)
            lowest = graph.op("MatMul", columns, graph.op("Mul", graph.op("MatMul", rows, x), change))
        return nn.reshape_like(nn.narrow(graph.op("Add", graph.op("Mul", x, high), lowest)), skip)

    def _normalised_mean(self, image: Value) -> Value:
        """A flat image gives zeros, so that a block that FreeU leaves alone cannot give NaN."""
        nn, graph = self._nn, self._graph
        mean = graph.op("ReduceMean", nn.widen(image), axes=[nn.axis_order.index("C")])
        above_least = graph.op("Sub", mean, graph.op("ReduceMin", mean, axes=[1, 2, 3]))
        span = graph.op("Max", graph.op("ReduceMax", above_least, axes=[1, 2, 3]), graph.floats(1e-30))
        return nn.narrow(graph.op("Div", above_least, span))
