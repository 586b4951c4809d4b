"""Quantised layers in the CPU's integer kernels, with the very numbers of TensorRT's Q/DQ graph.

The products are so quick that every pass over a tensor counts. So images are channels-last, as the products
give them, and where it can, the scale of a layer's input goes into the constants of the layer before.
"""

import functools
import math
from collections.abc import Callable, Mapping

from .._base.precision import Precision
from .._graphs.builder import CONTRIB, Value
from .._graphs.layers import Layers
from .._graphs.weight_inputs import Form, WeightInput
from .._weights.lazy import Shape
from ._layers import FusedLayers
from ._upsampling import assemble
from ._winograd import FEWEST_CHANNELS

INTEGER_PRODUCT = "MatMulIntegerToFloat"

_ZERO = 128
"""The activations' zero point, since the fast kernels multiply unsigned bytes by signed ones."""
_CHANNELS_IN_RUNS = range(256, 512)
"""The widths of the largest images' layers. Only these gain more from runs than unpacked weights cost."""

_HALVES: tuple[Form, Form] = ("first_columns", "last_columns")

_Scaled = Callable[[Value], Value]
"""Writes a tensor again, times a factor for each channel."""


class IntegerLayers(FusedLayers):
    axis_order = "NHWC"

    def __init__(self, weight_shapes: Mapping[str, Shape]) -> None:
        super().__init__(weight_shapes, Precision.FP32, "cpu")
        self._rounded: dict[Value, Value] = {}
        self._scaled: dict[Value, _Scaled] = {}

    @functools.cached_property
    def _planar(self) -> FusedLayers:
        """The layers that write NCHW images into the same graph."""
        planar = FusedLayers(self._shapes, Precision.FP32, "cpu")
        planar.graph, planar.wrapped_axes = self.graph, self.wrapped_axes
        return planar

    def conv(self, name: str, image: Value, stride: int = 1, is_padded: bool = True) -> Value:
        """Convolves by im2col and a GEMM, since the runtime's integer convolution would round its result."""
        if self.shape(f"{name}.weight")[-1] == 1:
            return self.project(name, image)
        if not self.is_quantised(name):
            return self.image_from(
                "NCHW", self._planar.conv(name, self.image_as("NCHW", image), stride, is_padded)
            )
        return self._product(name, self._patches(name, self._round(name, image), stride))

    def linear(self, name: str, tokens: Value) -> Value:
        if not self.is_quantised(name):
            return super().linear(name, tokens)
        return self._product(name, self._round(name, tokens))

    def upsample(self, name: str, image: Value, like: Value, crops_first: bool) -> Value:
        graph, (channels, in_channels, *_) = self.graph, self.shape(f"{name}.weight")
        if not self.is_quantised(name) or channels < FEWEST_CHANNELS:
            return Layers.upsample(self, name, image, like, crops_first)
        taps = WeightInput((f"{name}.weight",), "taps")
        weight = graph.input(taps.name, Precision.INT8, (in_channels, 9 * channels))
        scale = graph.op("Tile", self.weight(f"{name}.weight_scale"), graph.ints(9))
        products = self.image_as("NCHW", self._multiply(self._round(name, image), weight, scale))
        return self.image_from(
            "NCHW", assemble(self._planar, name, products, self.image_size(like), crops_first)
        )

    def geglu(self, name: str, tokens: Value) -> Value:
        if not self.is_quantised(name):
            return super().geglu(name, tokens)
        rounded = self._round(name, tokens)
        gate = self.gelu(self._product(name, rounded, half=1))
        return self._scalable(
            lambda factor: self.graph.op("Mul", self._product(name, rounded, factor, half=0), gate)
        )

    def layer_norm(self, name: str, tokens: Value, eps: float = 1e-5) -> Value:
        def write(factor: Value) -> Value:
            parameters = (self._times(each, factor) for each in self.parameters(name))
            return self.graph.op("LayerNormalization", tokens, *parameters, axis=-1, epsilon=eps)

        return self._scalable(write)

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

        def write(factor: Value) -> Value:
            a, b = (self._times(self.reshape(each, 0, 1, 1, channels), factor) for each in (gain, offset))
            return op("Add", op("Mul", centred, a), b)

        return self._scalable(write)

    def group_norm_silu(self, name: str, image: Value, groups: int, eps: float, shift: Value = "") -> Value:
        return self.silu(self.group_norm(name, image, groups, eps, shift))

    def tokens(self, x: Value, channels: int) -> Value:
        result = super().tokens(x, channels)
        if scaled := self._scaled.get(x):
            self._scaled[result] = lambda factor: self.reshape(scaled(factor), -1, channels)
        return result

    def _scalable(self, write: _Scaled) -> Value:
        """Writes a tensor that quantised layers can read in a scaled form. If all do, it drops out."""
        self._scaled[result := write("")] = write
        return result

    def _times(self, x: Value, factor: Value) -> Value:
        return self.graph.op("Mul", x, factor) if factor else x

    def _round(self, name: str, x: Value) -> Value:
        if x not in self._rounded:
            factor = self.weight(f"{name}.input_scale")
            scaled = self._scaled[x](factor) if x in self._scaled else self._times(x, factor)
            self._rounded[x] = self.graph.op("QuantizeLinear", scaled, self.graph.floats(1.0), self._zero)
        return self._rounded[x]

    def _patches(self, name: str, pixels: Value, stride: int) -> Value:
        """Lays each pixel's nine neighbours side by side (im2col). Wrapping changes only the indices."""
        graph, channels = self.graph, self.shape(f"{name}.weight")[1]
        pads = [int(axis in "HW" and axis not in self.wrapped_axes) for axis in self.axis_order]
        padded = graph.op("Pad", pixels, graph.ints(*pads, *pads), self._zero) if any(pads) else pixels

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

    def _product(self, name: str, rounded: Value, factor: Value = "", half: int | None = None) -> Value:
        """Writes the integer GEMM for all of the layer's outputs, or for one `half` of them."""
        graph, (channels, *rest) = self.graph, self.shape(f"{name}.weight")
        width, vectors = math.prod(rest), [f"{name}.weight_scale", f"{name}.bias"]
        scale_and_bias = [self.weight(each) for each in vectors if each in self._shapes]
        columns = WeightInput((f"{name}.weight",), "columns")
        if half is not None:
            columns, channels = WeightInput(columns.sources, _HALVES[half]), channels // 2
            scale_and_bias = [graph.op_with_outputs(2, "Split", each)[half] for each in scale_and_bias]
        weight = graph.input(columns.name, Precision.INT8, (width, channels))
        scale_and_bias = [self._times(each, factor) for each in scale_and_bias]
        if channels not in _CHANNELS_IN_RUNS or width < 4 * channels:
            return self._multiply(rounded, weight, *scale_and_bias)
        runs = self._in_runs(self.tokens(rounded, width), width)
        # A scale of fewer axes than the weight would be applied last, to the bias as well.
        weight, scale = (self.reshape(x, 1, 1, -1, channels) for x in (weight, scale_and_bias[0]))
        product = self._multiply(runs, weight, scale, *scale_and_bias[1:])
        return self.reshape(product, graph.op("Shape", rounded, end=-1), channels)

    def _multiply(self, rounded: Value, weight: Value, *scale_and_bias: Value) -> Value:
        scale, *bias = scale_and_bias
        operands = (
            rounded,
            weight,
            self.graph.floats(1.0),
            scale,
            self._zero,
            self.graph.zero(Precision.INT8),
            *bias,
        )
        return self.graph.op(INTEGER_PRODUCT, *operands, domain=CONTRIB)

    @property
    def _zero(self) -> Value:
        return self.graph.constant(_ZERO, "uint8")
