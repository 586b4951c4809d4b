"""The layers of a shared INT8 or FP8 engine, with weights as inputs and activations scaled at run time."""

from collections.abc import Mapping, Sequence

from .._base.precision import Precision
from .._graphs.builder import Value
from .._weights.lazy import Shape
from .._weights.quantised import LARGEST, SMALLEST_SCALE
from ._layers import TrtLayers


class DynamicLayers(TrtLayers):
    """Layers with the Q/DQ pairs by which the builder picks its quantised kernels.

    It takes only constants as their scales. So those are 1, and the true scales multiply the fp32 product.
    """

    def __init__(self, weight_shapes: Mapping[str, Shape], operands: Precision, floats: Precision) -> None:
        super().__init__(weight_shapes, floats, are_inputs=True)
        self._operands = operands
        self._rounded: dict[tuple[Value, int], tuple[Value, Value]] = {}

    def is_quantised(self, layer: str) -> bool:
        return layer in self._storages and self._storages[layer].precision is self._operands

    def share_input(self, layers: Sequence[str]) -> None:
        super().share_input([layer for layer in layers if layer not in self._storages])

    def conv(self, name: str, image: Value, stride: int = 1, is_padded: bool = True) -> Value:
        if not self.is_quantised(name):
            return super().conv(name, image, stride, is_padded)
        image, pads = self.padded_for(name, image, is_padded)
        (pixels, scale), (weight, scales) = self._round(image, [1, 2, 3]), self.quantised_weight(name)
        product = self.graph.op("Conv", pixels, self._as_floats(weight), pads=pads, strides=[stride] * 2)
        by_channel = (self.reshape(x, 1, -1, 1, 1) for x in (scales, *self.bias(name)))
        return self._rescaled(product, scale, *by_channel)

    def linear(self, name: str, tokens: Value) -> Value:
        return (
            self.quantised_linear(name, tokens) if self.is_quantised(name) else super().linear(name, tokens)
        )

    def quantised_linear(self, name: str, x: Value) -> Value:
        if not self.is_quantised(name):
            return super().quantised_linear(name, x)
        if (key := (x, self._storages[name].group)) not in self._rounded:
            self._rounded[key] = self._round(self.rotated(x, self.shape(f"{name}.weight")[1], key[1]), [1])
        (tokens, scale), (weight, scales) = self._rounded[key], self.quantised_weight(name)
        product = self.graph.op("Gemm", tokens, self._as_floats(weight), transB=1)
        return self._rescaled(product, scale, scales, *self.bias(name))

    def geglu(self, name: str, tokens: Value) -> Value:
        if not self.is_quantised(name):
            return super().geglu(name, tokens)
        return self._gated(*self.graph.op_with_outputs(2, "Split", self.linear(name, tokens), axis=-1))

    def _round(self, x: Value, axes: list[int]) -> tuple[Value, Value]:
        """Returns `x` in whole steps, and the size of a step for each row of its first axis."""
        graph, wide = self.graph, self.widen(x)
        largest = graph.op("ReduceMax", graph.op("Abs", wide), axes=axes)
        scale = graph.op("Div", largest, graph.floats(LARGEST[self._operands]))
        scale = graph.op("Max", scale, graph.floats(SMALLEST_SCALE))
        operands = graph.op("Div", wide, scale), graph.floats(1.0), graph.zero(self._operands)
        return self._as_floats(graph.op("QuantizeLinear", *operands)), scale

    def _as_floats(self, x: Value) -> Value:
        return self.graph.op("DequantizeLinear", x, self.graph.floats(1.0), self.graph.zero(self._operands))

    def _rescaled(self, product: Value, scale: Value, scales: Value, *bias: Value) -> Value:
        scaled = self.narrow(self.graph.op("Mul", self.graph.op("Mul", product, scale), scales))
        return self.add(scaled, *bias) if bias else scaled
