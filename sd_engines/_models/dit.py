"""The base of diffusion transformers (DiTs) whose graphs take tokens, and their positions as RoPE tables.

Such a graph knows no height or width, so an engine serves any image whose number of tokens is in its range.
"""

import contextlib
import functools
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Generic, TypeVar

import torch

from .._base.precision import Precision
from .._base.profiles import PIXELS_PER_LATENT, Bounds, CallShape, Profile
from .._graphs.builder import Axes, Graph, Value
from .._graphs.dit import DiTLayers, Rope
from .._graphs.layers import Layers
from .._graphs.ports import Sizes
from .._weights.lazy import Weights
from .architecture import GraphSpec, Role, TensorShapes
from .denoiser import Denoiser
from .limits import Limits
from .model import UnusableWeights

LayerMap = Mapping[str, Sequence[str]]
"""Our layers under the name that a file or a module has for them. Several are the rows of one fused layer."""
Streams = dict[str, Value]
"""The fp32 residual streams by name."""

_KINDS = {"weight": "weight", "scale": "weight", "bias": "bias"}
"""Our name for each kind of tensor in a layer. Some files call a norm's weight its scale."""

_Model = TypeVar("_Model", bound="DiT")


@dataclass(frozen=True, kw_only=True)
class TokenLimits(Limits):
    """Adds the axes "tokens", for the image or video, and "sequence", for those and the prompt's tokens."""

    def sizes(self, shape: CallShape) -> dict[str, int]:
        sizes = super().sizes(shape)
        tokens = max(1, sizes["frames"]) * sizes["height"] * sizes["width"]
        return sizes | {"tokens": tokens, "sequence": tokens + shape.context_length}

    def corners(self, bounds: Bounds) -> list[Sizes]:
        smallest, *others = (CallShape(*corner) for corner in zip(*bounds, strict=True))
        return [self.sizes(shape) for shape in (self._rounded_down(smallest), *others)]

    def largest_batch(self, profile: Profile, shape: CallShape) -> int:
        """Goes by the number of tokens alone, whatever the image's sides."""
        if self.batch_limit(shape) < profile.bounds.unet_batch.min:
            return 0
        fewest, most = (self.sizes(each)["tokens"] for each in (self._rounded_down(shape), shape))
        spans = ((span, self.corners(span)) for span in self.spans(profile))
        fitting = (
            span for span, (low, _, high) in spans if low["tokens"] <= fewest <= most <= high["tokens"]
        )
        return max((span.unet_batch.max for span in fitting), default=0)

    def shape_of_tokens(self, tokens: int) -> CallShape:
        """Returns the shape of an image with this many tokens, for a caller that does not know its sides.

        If no plausible image has exactly so many, the width ends within a token.
        """
        side, cells = math.isqrt(tokens), self.step_px // PIXELS_PER_LATENT
        rows = next((each for each in range(side, side // 2, -1) if tokens % each == 0), side)
        return CallShape(1, rows * cells, tokens // rows * cells + bool(tokens % rows), 0)

    def _rounded_down(self, shape: CallShape) -> CallShape:
        cells = self.step_px // PIXELS_PER_LATENT
        height, width = (max(1, side // cells) * cells for side in (shape.latent_height, shape.latent_width))
        return shape._replace(latent_height=height, latent_width=width)


class DiT(Denoiser):
    """A transformer whose latent is [batch, tokens, channels]. Its tensors go by diffusers' names."""

    heads: int
    head_width: int
    eps: float

    role = Role.DENOISER
    is_flow = True
    channel_axis = -1

    @property
    def width(self) -> int:
        return self.heads * self.head_width

    @property
    def settings(self) -> Sequence[object]:
        return self.heads, self.eps

    @property
    def original_layers(self) -> LayerMap:
        """The layers that the model's makers, and so single files and most hosts, name in another way."""
        return {}

    @property
    def original_tables(self) -> Mapping[str, str]:
        """Our name for each tensor that is no layer's weight or bias, under the name that its makers use."""
        return {}

    @property
    def library_layers(self) -> LayerMap:
        """The layers that diffusers fuses, and the graph reads in parts."""
        return {}

    def from_original(self, weights: Weights) -> Weights:
        return renamed_layers(weights, self.original_layers, self.weight_shapes)

    def from_library(self, weights: Weights) -> Weights:
        return renamed_layers(weights, self.library_layers, self.weight_shapes)

    def to_library(self, weights: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Undoes `from_library`."""
        tensors = dict(weights)
        for theirs, ours in self.library_layers.items():
            for kind in ("weight", "bias"):
                if f"{ours[0]}.{kind}" in tensors:
                    tensors[f"{theirs}.{kind}"] = _fused([tensors.pop(f"{x}.{kind}") for x in ours])
        return tensors

    def readings(self, weights: Weights) -> Iterable[Weights]:
        return self.from_library(weights), self.from_original(weights)

    def layer_names(self, theirs: Collection[str]) -> Mapping[str, str]:
        layers = {**self.library_layers, **self.original_layers}
        return {ours: name for name in theirs for ours in layers.get(name, [name])}


class DiTWriter(ABC, Generic[_Model]):
    """Writes one stage of a DiT. Inputs are declared at their first use, so a stage has only its own."""

    stream_axes: ClassVar[Mapping[str, str]] = {"image": "tokens", "text": "context_length"}
    """The axis along which each residual stream's tokens lie."""
    rope_axis: ClassVar[str] = "sequence"
    is_rope_interleaved: ClassVar[bool] = True

    def __init__(self, model: _Model, nn: Layers, spec: GraphSpec) -> None:
        self.model, self.nn, self.graph, self.options = model, nn, nn.graph, spec.options
        self.dit = DiTLayers(nn, model.heads, model.head_width, model.eps)
        self.latent = nn.input("latent", "batch", "tokens", model.in_channels)
        self._positions = spec.stage or model.whole

    @abstractmethod
    def first_layer(self) -> Streams: ...

    @abstractmethod
    def block(self, index: int, streams: Streams) -> Streams:
        """Writes the one of the model's `blocks` that has this index."""

    @abstractmethod
    def last_layer(self, streams: Streams) -> Value:
        """Returns the prediction, of [batch, tokens, out_channels] in the graph's precision."""

    def streams_after(self, position: int) -> Collection[str]:
        """Names the streams that are read after this position. The last layer reads only the first one."""
        names = list(self.stream_axes)
        return names[:1] if position == len(self.model.blocks) else names

    def finish(self) -> Graph:
        model, graph, first, last = self.model, self.graph, self._positions[0], self._positions[-1]
        if first == 0:
            streams = self.first_layer()
        else:
            streams = {
                name: graph.input(f"sum.{name}.{first - 1}", Precision.FP32, self._axes_of(name))
                for name in self.streams_after(first - 1)
            }
        for index in range(len(model.blocks)):
            if index + 1 in self._positions:
                streams = self.block(index, streams)
        if last == model.whole[-1]:
            noise = self.last_layer(streams), ("batch", "tokens", model.out_channels)
            return graph.finish({"noise": noise}, self.nn.precision)
        outputs = {f"sum.{x}.{last}": (streams[x], self._axes_of(x)) for x in self.streams_after(last)}
        return graph.finish(outputs, Precision.FP32)

    @functools.cached_property
    def timesteps(self) -> Value:
        return self.graph.input("timesteps", Precision.FP32, ["batch"])

    @functools.cached_property
    def context(self) -> Value:
        return self.nn.input("context", "batch", "context_length", self.model.context_width)

    @functools.cached_property
    def rope(self) -> Rope:
        axes = "batch", self.rope_axis, self.model.head_width // 2
        cos, sin = (self.graph.input(name, Precision.FP32, axes) for name in ("cos", "sin"))
        return Rope(cos, sin, self.is_rope_interleaved)

    def _axes_of(self, stream: str) -> Axes:
        return "batch", self.stream_axes[stream], self.model.width


def linear(name: str, outputs: int, inputs: int, has_bias: bool = True) -> TensorShapes:
    yield f"{name}.weight", (outputs, inputs)
    if has_bias:
        yield f"{name}.bias", (outputs,)


def renamed_layers(
    weights: Weights, layers: LayerMap, shapes: Mapping[str, Sequence[int]] | None = None
) -> Weights:
    """Gives layers our names, as views. A fused layer is split by the rows in `shapes`, or else equally."""
    names = {
        f"{theirs}.{kind}": [f"{layer}.{our_kind}" for layer in ours]
        for theirs, ours in layers.items()
        for kind, our_kind in _KINDS.items()
        if f"{theirs}.{kind}" in weights or (kind == our_kind and f"{theirs}.scale" not in weights)
    }
    known = shapes or {}
    rows = {old: [known[x][0] for x in new] for old, new in names.items() if len(new) > 1 and new[0] in known}
    return weights.split(names, rows)


def count_blocks(weights: Weights, name: str) -> int:
    """Counts the numbered blocks in a list, whose `name` is a regular expression."""
    pattern = re.compile(rf"{name}\.(\d+)\.")
    return len({match[1] for each in weights if (match := pattern.match(each))})


@contextlib.contextmanager
def reading_shapes(family: str) -> Iterator[None]:
    try:
        yield
    except (ArithmeticError, LookupError, ValueError) as error:
        raise UnusableWeights(
            f"A tensor of this {family} model is missing or misshapen ({error}).",
            remedy="Use a complete one.",
        ) from error


def _fused(parts: Sequence[torch.Tensor]) -> torch.Tensor:
    """Joins tensors by rows, without a copy if they are consecutive views of one tensor."""
    first, offset = parts[0], parts[0].storage_offset()
    for x in parts:
        is_alike = x.untyped_storage().data_ptr() == first.untyped_storage().data_ptr() and x.is_contiguous()
        if not is_alike or x.storage_offset() != offset:
            return torch.cat(list(parts))
        offset += x.numel()
    return first.as_strided((sum(map(len, parts)), *first.shape[1:]), first.stride())
