"""The layers of a shared INT8 engine on the CPU, whose activations are scaled at run time.

A linear layer's input gets a scale for each token, and a convolution's gets one for each image, so no result
depends on the rest of its batch.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

from .._base.precision import Precision
from .._graphs.builder import CONTRIB, UNSIGNED_ZERO, Value
from .._graphs.weight_inputs import Form, WeightInput
from .._weights.lazy import Shape
from .._weights.quantised import LARGEST, SMALLEST_SCALE
from ._channels_last_layers import HALVES, INTEGER_PRODUCT, ChannelsLastLayers

_LEAST_OF_SILU = -0.2785
_ZERO_AFTER_SILU = 16
"""SiLU is hardly ever negative, so this zero point leaves its positive values nearly twice the steps."""
_RUN_LENGTHS = range(128, 321)
"""The integer kernel is quickest on shorter runs of rows than the one for floats."""


class _Rounded(NamedTuple):
    values: Value
    scale: Value
    """The size of a step, for each row of the first axis."""
    zero: Value


class DynamicLayers(ChannelsLastLayers):
    def __init__(self, weight_shapes: Mapping[str, Shape]) -> None:
        super().__init__(weight_shapes)
        self._after_silu: set[Value] = set()
        self._rounded: dict[tuple[Value, int], _Rounded] = {}

    def is_quantised(self, layer: str) -> bool:
        return layer in self._storages and self._storages[layer].precision is Precision.INT8

    def silu(self, x: Value) -> Value:
        self._after_silu.add(result := super().silu(x))
        return result

    def quantised_linear(self, name: str, x: Value) -> Value:
        """Takes the weight in place, as PyTorch holds it, and rearranges it for the kernel at each call."""
        if not self.is_quantised(name):
            return super().quantised_linear(name, x)
        tokens, (rows, scales) = self._tokens_for(name, x), self.quantised_weight(name)
        columns = self.graph.op("Transpose", self.after(tokens.values, rows, self.shape(f"{name}.weight")))
        return self._product(name, tokens, columns, scales, *self.bias(name))

    def linear(self, name: str, tokens: Value) -> Value:
        if not self.is_quantised(name):
            return super().linear(name, tokens)
        rounded = self._tokens_for(name, tokens)
        columns = self._columns(name, "columns", rounded)
        return self._product(name, rounded, columns, self.row_scales(name), *self.bias(name))

    def geglu(self, name: str, tokens: Value) -> Value:
        if not self.is_quantised(name):
            return super().geglu(name, tokens)
        graph, rounded = self.graph, self._tokens_for(name, tokens)
        scales, biases = (
            graph.op_with_outputs(2, "Split", x) for x in (self.row_scales(name), *self.bias(name))
        )
        value = self._product(name, rounded, self._columns(name, HALVES[0], rounded), scales[0], biases[0])
        gate = self._product(name, rounded, self._columns(name, HALVES[1], rounded), scales[1])
        return graph.op("Mul", value, graph.op("BiasGelu", gate, biases[1], domain=CONTRIB))

    def _integer_conv(self, name: str, image: Value, stride: int) -> Value:
        pixels = self._round(image, [1, 2, 3])
        patches = pixels._replace(values=self._patches(name, pixels.values, stride, pixels.zero))
        columns = self._columns(name, "columns", patches)
        return self._product(name, patches, columns, self.row_scales(name), *self.bias(name))

    def _integer_taps(self, name: str, image: Value) -> Value:
        scales = self.graph.op("Tile", self.row_scales(name), self.graph.ints(9))
        pixels = self._tokens_for(name, image)
        products = self._product(name, pixels, self._columns(name, "taps", pixels), scales)
        return self.reshape(products, self.graph.op("Shape", image, end=-1), -1)

    def _tokens_for(self, name: str, x: Value) -> _Rounded:
        """Rotates and rounds a linear layer's input, once for all the layers that read it."""
        if (key := (x, self._storages[name].group)) not in self._rounded:
            self._rounded[key] = self._round(self.rotated(x, self.shape(f"{name}.weight")[1], key[1]), [1])
        return self._rounded[key]

    def _round(self, x: Value, axes: list[int]) -> _Rounded:
        graph = self.graph
        largest = graph.op("ReduceMax", x, axes=axes)
        if x in self._after_silu:
            zero, steps, least = (
                _ZERO_AFTER_SILU,
                255.0 - _ZERO_AFTER_SILU,
                -_LEAST_OF_SILU / _ZERO_AFTER_SILU,
            )
        else:
            zero, steps, least = UNSIGNED_ZERO, LARGEST[Precision.INT8], SMALLEST_SCALE
            largest = graph.op("Max", largest, graph.op("Neg", graph.op("ReduceMin", x, axes=axes)))
        scale = graph.op("Max", graph.op("Div", largest, graph.floats(steps)), graph.floats(least))
        zeros = graph.op("Expand", self._byte(zero), self.size(x, 0))
        values = graph.op("QuantizeLinear", x, self.reshape(scale, -1), zeros, axis=0)
        return _Rounded(values, scale, self._byte(zero))

    def _columns(self, name: str, form: Form, x: _Rounded) -> Value:
        """Declares the weight that multiplies `x`. It is laid out for the kernel as it is quantised."""
        channels, in_channels, *window = self.shape(f"{name}.weight")
        shape = in_channels * math.prod(window), channels // 2 if form in HALVES else channels
        shape = (in_channels, 9 * channels) if form == "taps" else shape
        weight = WeightInput((f"{name}.weight",), form, storage=self._storages[name])
        return self.after(x.values, self.graph.input(weight.name, Precision.INT8, shape), shape)

    def _product(self, name: str, x: _Rounded, columns: Value, scales: Value, *bias: Value) -> Value:
        multiply = self._multiply_in_runs if self._goes_in_runs(name) else self._multiply
        product = self.graph.op("Mul", multiply(x, columns, scales), x.scale)
        return self.add(product, *bias) if bias else product

    def _multiply(self, x: _Rounded, columns: Value, scales: Value) -> Value:
        operands = x.values, columns, self.graph.floats(1.0), scales, x.zero
        return self.graph.op(INTEGER_PRODUCT, *operands, domain=CONTRIB)

    def _multiply_in_runs(self, x: _Rounded, columns: Value, scales: Value) -> Value:
        """Gives the same sums as `_multiply`, up to twice as quickly."""
        graph, width, channels = self.graph, self.size(columns, 0), self.size(columns, 1)
        runs = self._in_runs(self.reshape(x.values, -1, width), width, _RUN_LENGTHS)
        weight_and_scales = (self.reshape(each, 1, 1, -1, channels) for each in (columns, scales))
        product = self._multiply(x._replace(values=runs), *weight_and_scales)
        shape = graph.op("Concat", graph.op("Shape", x.values, end=-1), channels, axis=0)
        return graph.op("Reshape", product, shape, allowzero=1)

    def _byte(self, value: int) -> Value:
        return self.graph.constant(value, "uint8")
