"""The layers of a baked INT8 engine on the CPU, with the very numbers of TensorRT's Q/DQ graph.

The products are so quick that every pass over a tensor counts. So where it can, the calibrated scale of a
layer's input goes into the constants of the layer before.
"""

import math
from collections.abc import Callable, Mapping

from .._base.precision import Precision
from .._graphs.builder import CONTRIB, UNSIGNED_ZERO, Value
from .._graphs.weight_inputs import WeightInput
from .._weights.lazy import Shape
from ._channels_last_layers import HALVES, INTEGER_PRODUCT, ChannelsLastLayers

_CHANNELS_IN_RUNS = range(256, 512)
"""The widths of the largest images' layers. Only these gain more from runs than unpacked weights cost."""

_Scaled = Callable[[Value], Value]
"""Writes a tensor again, times a factor for each channel."""


class IntegerLayers(ChannelsLastLayers):
    def __init__(self, weight_shapes: Mapping[str, Shape]) -> None:
        super().__init__(weight_shapes)
        self._rounded: dict[Value, Value] = {}
        self._scaled: dict[Value, _Scaled] = {}

    def _integer_conv(self, name: str, image: Value, stride: int) -> Value:
        return self._product(name, self._patches(name, self._round(name, image), stride, self._zero))

    def _integer_taps(self, name: str, image: Value) -> Value:
        graph, (channels, in_channels, *_) = self.graph, self.shape(f"{name}.weight")
        taps = WeightInput((f"{name}.weight",), "taps")
        weight = graph.input(taps.name, Precision.INT8, (in_channels, 9 * channels))
        scale = graph.op("Tile", self.weight(f"{name}.weight_scale"), graph.ints(9))
        return self._multiply(self._round(name, image), weight, scale)

    def linear(self, name: str, tokens: Value) -> Value:
        if not self.is_quantised(name):
            return super().linear(name, tokens)
        return self._product(name, self._round(name, tokens))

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

    def _gain_and_offset(self, x: Value, gain: Value, offset: Value) -> Value:
        plain = super()._gain_and_offset
        return self._scalable(lambda factor: plain(x, self._times(gain, factor), self._times(offset, factor)))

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

    def _product(self, name: str, rounded: Value, factor: Value = "", half: int | None = None) -> Value:
        """Writes the integer GEMM for all of the layer's outputs, or for one `half` of them."""
        graph, (channels, *rest) = self.graph, self.shape(f"{name}.weight")
        width, vectors = math.prod(rest), [f"{name}.weight_scale", f"{name}.bias"]
        scale_and_bias = [self.weight(each) for each in vectors if each in self._shapes]
        columns = WeightInput((f"{name}.weight",), "columns")
        if half is not None:
            columns, channels = WeightInput(columns.sources, HALVES[half]), channels // 2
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
        """The activations' zero point, since the fast kernels multiply unsigned bytes by signed ones."""
        return self.graph.constant(UNSIGNED_ZERO, "uint8")
