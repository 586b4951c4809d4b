"""The layers of a baked INT8 or FP8 engine."""

from collections.abc import Mapping

from .._base.precision import Precision
from .._graphs.builder import QUANTISED_OPSET, Value
from .._weights.lazy import Shape
from ._layers import TrtLayers


class QuantisedLayers(TrtLayers):
    """Layers with the Q/DQ pairs by which the builder picks its quantised kernels.

    The builder keeps a product's unscaled sum in the type of the dequantising scales. That sum overflows
    fp16, so the scales are fp32 and the scaled result is cast.
    """

    def __init__(
        self, weight_shapes: Mapping[str, Shape], operands: Precision, floats: Precision = Precision.FP16
    ) -> None:
        super().__init__(weight_shapes, floats, are_inputs=False)
        self.graph.opset = QUANTISED_OPSET
        self._operands = operands
        self._rounded: dict[Value, Value] = {}

    def conv(self, name: str, image: Value, stride: int = 1, is_padded: bool = True) -> Value:
        if not self.is_quantised(name):
            return super().conv(name, image, stride, is_padded)
        shape = self._shapes[f"{name}.weight"]
        image, pads = self.padded_for(name, image, is_padded)
        operands = self._round(name, image, -1, 1, 1), self._weight(name, shape), self._fp32(f"{name}.bias")
        return self.narrow(self.graph.op("Conv", *operands, pads=pads, strides=[stride] * 2))

    def linear(self, name: str, tokens: Value) -> Value:
        if not self.is_quantised(name):
            return super().linear(name, tokens)
        weight = self._weight(name, self._shapes[f"{name}.weight"][:2])
        product = self.narrow(self.graph.op("Gemm", self._round(name, tokens, -1), weight, transB=1))
        return self.add(product, self.weight(f"{name}.bias")) if f"{name}.bias" in self._shapes else product

    def _round(self, name: str, x: Value, *scale_shape: int) -> Value:
        graph = self.graph
        if x not in self._rounded:
            scaled = graph.op("Mul", x, self.reshape(self.weight(f"{name}.input_scale"), *scale_shape))
            zero, one = graph.zero(self._operands), graph.constant(1.0, "float16")
            if self.precision is not Precision.FP16:
                scaled, one = self.widen(scaled), graph.floats(1.0)
            rounded = graph.op("QuantizeLinear", scaled, one, zero)
            self._rounded[x] = graph.op("DequantizeLinear", rounded, graph.floats(1.0), zero)
        return self._rounded[x]

    def _weight(self, name: str, shape: Shape) -> Value:
        rounded = self.graph.weight(f"{name}.weight", self._operands, shape)
        return self.graph.op("DequantizeLinear", rounded, self._fp32(f"{name}.weight_scale"), axis=0)

    def _fp32(self, name: str) -> Value:
        return self.graph.weight(name, Precision.FP32, self._shapes[name])
