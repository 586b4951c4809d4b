"""The layers that ONNX Runtime has a faster way to compute."""

from collections.abc import Mapping

from .._graphs.builder import Value
from .._graphs.layers import Layers
from .._precision import Precision
from .._weights.lazy import Shape
from ._winograd import plan_tiles, winograd_conv

_CONTRIB = "com.microsoft"


class FusedLayers(Layers):
    def __init__(self, weight_shapes: Mapping[str, Shape], precision: Precision, device: str) -> None:
        super().__init__(weight_shapes, precision)
        self._device = device
        self._tiles = plan_tiles(weight_shapes) if (device, precision) == ("cpu", Precision.FP32) else {}

    def conv(self, name: str, image: Value, stride: int = 1) -> Value:
        tile = self._tiles.get(f"{name}.weight")
        if tile is None or stride != 1:
            return super().conv(name, image, stride)
        weight, bias = self.parameters(name)
        channels, in_channels, *_ = self._shapes[f"{name}.weight"]
        tiled = winograd_conv(self.graph, image, weight, channels, in_channels, tile)
        return self.add(self.crop(tiled, like=image), self.reshape(bias, -1, 1, 1))

    def attention(self, query: Value, key: Value, value: Value, heads: int, head_width: int) -> Value:
        def fused(*operands: Value) -> Value:
            return self.graph.op("MultiHeadAttention", *operands, domain=_CONTRIB, num_heads=heads)

        # CUDA's flash and memory-efficient kernels keep scores in fp32, and take multiples of eight.
        if self._device == "cuda" and head_width % 8 == 0:
            return fused(query, key, value)
        return self.narrow(fused(*map(self.widen, (query, key, value))))

    def gelu(self, x: Value) -> Value:
        return self.graph.op("Gelu", x, domain=_CONTRIB)
