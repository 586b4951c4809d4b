"""The layers that ONNX Runtime has a faster way to compute, on the CPU and on DirectML."""

from collections.abc import Mapping

from .._graphs.builder import Value
from .._graphs.layers import Layers
from .._precision import Precision
from .._weights.lazy import Shape
from ._winograd import plan_tiles, winograd_conv

CONTRIB = "com.microsoft"


class CommonLayers(Layers):
    """Those that every provider has a kernel for."""

    def gelu(self, x: Value) -> Value:
        return self.graph.op("Gelu", x, domain=CONTRIB)

    def gelu_tanh(self, x: Value) -> Value:
        return self.graph.op("FastGelu", x, domain=CONTRIB)

    def rms_norm(self, x: Value, scale: Value, eps: float) -> Value:
        return self.graph.op("SimplifiedLayerNormalization", x, scale, axis=-1, epsilon=eps)


class FusedLayers(CommonLayers):
    def __init__(self, weight_shapes: Mapping[str, Shape], precision: Precision, device: str) -> None:
        super().__init__(weight_shapes, precision)
        self._tiles = plan_tiles(weight_shapes) if (device, precision) == ("cpu", Precision.FP32) else {}

    def conv(self, name: str, image: Value, stride: int = 1, is_padded: bool = True) -> Value:
        tile = self._tiles.get(f"{name}.weight")
        if tile is None or stride != 1 or not is_padded:
            return super().conv(name, image, stride, is_padded)
        weight, bias = self.parameters(name)
        channels, in_channels, *_ = self._shapes[f"{name}.weight"]
        tiled = winograd_conv(self.graph, image, weight, channels, in_channels, tile)
        return self.add(self.crop(tiled, like=image), self.reshape(bias, -1, 1, 1))

    def attention(self, query: Value, key: Value, value: Value, heads: int, head_width: int) -> Value:
        operands = map(self.widen, (query, key, value))
        return self.narrow(self.graph.op("MultiHeadAttention", *operands, domain=CONTRIB, num_heads=heads))

    def rotate(self, x: Value, cos: Value, sin: Value, head_width: int) -> Value:
        """The operator has one row of angles for all of a token's heads, so each head poses as a token."""
        tables = (self.reshape(table, -1, head_width // 2) for table in (cos, sin))
        operands = (self.reshape(x, 1, -1, head_width), self.graph.ints(0), *tables)
        return self.reshape_like(
            self.graph.op("RotaryEmbedding", *operands, domain=CONTRIB, interleaved=1), x
        )
