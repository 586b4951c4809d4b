"""What the CPU's INT8 engines share. Images are channels-last, as the integer products give them."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Mapping

from .._base.precision import Precision
from .._graphs.builder import Value
from .._graphs.layers import Layers
from .._graphs.weight_inputs import Form
from .._weights.lazy import Shape
from ._layers import FusedLayers
from ._upsampling import assemble
from ._winograd import FEWEST_CHANNELS

INTEGER_PRODUCT = "MatMulIntegerToFloat"
HALVES: tuple[Form, Form] = ("first_columns", "last_columns")


class ChannelsLastLayers(FusedLayers, ABC):
    axis_order = "NHWC"

    def __init__(self, weight_shapes: Mapping[str, Shape]) -> None:
        super().__init__(weight_shapes, Precision.FP32, "cpu")

    @abstractmethod
    def _integer_conv(self, name: str, image: Value, stride: int) -> Value:
        """Convolves by im2col and a GEMM, since the runtime's integer convolution would round its result."""

    @abstractmethod
    def _integer_taps(self, name: str, image: Value) -> Value:
        """Multiplies each pixel by each of a filter's nine taps."""

    @functools.cached_property
    def _planar(self) -> FusedLayers:
        """The layers that write NCHW images into the same graph."""
        planar = FusedLayers(self._shapes, Precision.FP32, "cpu")
        planar.graph, planar.wrapped_axes = self.graph, self.wrapped_axes
        return planar

    def conv(self, name: str, image: Value, stride: int = 1, is_padded: bool = True) -> Value:
        if self.shape(f"{name}.weight")[-1] == 1:
            return self.project(name, image)
        if self.is_quantised(name):
            return self._integer_conv(name, image, stride)
        return self.image_from(
            "NCHW", self._planar.conv(name, self.image_as("NCHW", image), stride, is_padded)
        )

    def upsample(self, name: str, image: Value, like: Value, crops_first: bool) -> Value:
        if not self.is_quantised(name) or self.shape(f"{name}.weight")[0] < FEWEST_CHANNELS:
            return Layers.upsample(self, name, image, like, crops_first)
        products = self.image_as("NCHW", self._integer_taps(name, image))
        return self.image_from(
            "NCHW", assemble(self._planar, name, products, self.image_size(like), crops_first)
        )

    def group_norm(self, name: str, image: Value, groups: int, eps: float, shift: Value = "") -> Value:
        """Normalises from each channel's mean and variance, so that `shift` is not added to every pixel."""
        graph, (channels,) = self.graph, self.shape(f"{name}.weight")
        op, grouped = graph.op, (groups, channels // groups)

        def by_channel(x: Value) -> Value:
            """Reduces one axis at a time, since a long sum of a flat image's equal values drifts."""
            return self.reshape(op("ReduceMean", op("ReduceMean", x, axes=[1]), axes=[2]), 0, *grouped)

        rough_mean = by_channel(image)
        centred = op("Sub", image, self.reshape(rough_mean, 0, 1, 1, channels))
        remainder = by_channel(centred)  # the rounding error of that mean
        mean = op("Add", rough_mean, remainder)
        spread = op(
            "Relu", op("Sub", by_channel(op("Mul", centred, centred)), op("Mul", remainder, remainder))
        )
        shifted = op("Add", mean, self.reshape(shift, 0, *grouped)) if shift else mean
        apart = op("Sub", shifted, op("ReduceMean", shifted, axes=[2]))
        variance = op("ReduceMean", op("Add", spread, op("Mul", apart, apart)), axes=[2])
        weight, bias = (self.reshape(each, *grouped) for each in self.parameters(name))
        gain = op("Div", weight, op("Sqrt", op("Add", variance, graph.floats(eps))))
        offset = op("Add", bias, op("Mul", gain, op("Sub", apart, remainder)))

        return self._gain_and_offset(
            centred, *(self.reshape(each, 0, 1, 1, channels) for each in (gain, offset))
        )

    def group_norm_silu(self, name: str, image: Value, groups: int, eps: float, shift: Value = "") -> Value:
        return self.silu(self.group_norm(name, image, groups, eps, shift))

    def _gain_and_offset(self, x: Value, gain: Value, offset: Value) -> Value:
        return self.graph.op("Add", self.graph.op("Mul", x, gain), offset)

    def _patches(self, name: str, pixels: Value, stride: int, zero: Value) -> Value:
        """Lays each pixel's nine neighbours side by side (im2col). Wrapping changes only the indices."""
        graph, channels = self.graph, self.shape(f"{name}.weight")[1]
        pads = [int(axis in "HW" and axis not in self.wrapped_axes) for axis in self.axis_order]
        padded = graph.op("Pad", pixels, graph.ints(*pads, *pads), zero) if any(pads) else pixels

        def reach(axis: int, *shape: int) -> Value:
            first, step = graph.constant(0, "int64"), graph.constant(stride, "int64")
            length = self.size(pixels, axis)
            centres = graph.op("Range", first, graph.op("Squeeze", length, graph.ints(0)), step)
            offsets = (0, 1, 2) if pads[axis] else (-1, 0, 1)
            places = graph.op("Add", self.reshape(centres, -1, 1), graph.ints(*offsets))
            return self.reshape(places if pads[axis] else graph.op("Mod", places, length), *shape)

        rows = graph.op("Mul", reach(1, -1, 1, 3, 1), self.size(padded, 2))
        places = graph.op("Add", rows, reach(2, 1, -1, 1, 3))
        return self.reshape(
            graph.op("Gather", self.reshape(padded, 0, -1, channels), places, axis=1), 0, 0, 0, -1
        )
