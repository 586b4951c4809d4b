"""The layers that ONNX Runtime has a faster way to compute, on the CPU and on DirectML."""

import math
from collections.abc import Mapping

from .._base.precision import Precision
from .._graphs.builder import Value
from .._graphs.layers import Layers
from .._weights.lazy import Shape
from ._upsampling import assemble
from ._winograd import FEWEST_CHANNELS, plan_tiles, winograd_conv

CONTRIB = "com.microsoft"

_RUN_LENGTHS = range(128, 513)
"""The numbers of rows that stay in the CPU's cache, and repay packing the weight for each run."""
_NARROWEST_IN_RUNS = 256


class CommonLayers(Layers):
    """The fused layers that every execution provider has a kernel for."""

    def gelu(self, x: Value) -> Value:
        return self.graph.op("Gelu", x, domain=CONTRIB)

    def gelu_tanh(self, x: Value) -> Value:
        return self.graph.op("FastGelu", x, domain=CONTRIB)

    def rms_norm(self, x: Value, scale: Value, eps: float) -> Value:
        return self.graph.op("SimplifiedLayerNormalization", x, scale, axis=-1, epsilon=eps)


class FusedLayers(CommonLayers):
    def __init__(self, weight_shapes: Mapping[str, Shape], precision: Precision, device: str) -> None:
        super().__init__(weight_shapes, precision)
        self._is_tuned = (device, precision) == ("cpu", Precision.FP32)
        self._tiles = plan_tiles(weight_shapes) if self._is_tuned else {}

    def linear(self, name: str, tokens: Value) -> Value:
        """Multiplies in runs of rows, since the kernel reads all rows for each small block of the weight."""
        graph, (channels, *rest) = self.graph, self._shapes[f"{name}.weight"]
        if not self._is_tuned or min(channels, width := math.prod(rest)) < _NARROWEST_IN_RUNS:
            return super().linear(name, tokens)
        weight, *bias = self.parameters(name)
        runs = self._in_runs(tokens, width)
        product = graph.op(
            "FusedMatMul", runs, self.reshape(weight, 1, 1, channels, width), transB=1, domain=CONTRIB
        )
        return self.tokens(self.add(product, *bias) if bias else product, channels)

    def upsample(self, name: str, image: Value, like: Value, crops_first: bool) -> Value:
        if not self._is_tuned or self._shapes[f"{name}.weight"][0] < FEWEST_CHANNELS:
            return super().upsample(name, image, like, crops_first)
        graph, (channels, in_channels, *_) = self.graph, self._shapes[f"{name}.weight"]
        taps = graph.op(
            "Transpose", self.reshape(self.weight(f"{name}.weight"), channels, -1, 9), perm=[2, 0, 1]
        )
        products = graph.op("MatMul", taps, self.reshape(image, self.size(image, 0), 1, in_channels, -1))
        products = self.reshape(products, 0, 9 * channels, self.image_size(image))
        return assemble(self, name, products, self.image_size(like), crops_first)

    def _in_runs(self, tokens: Value, width: int) -> Value:
        """Multiplies runs by a weight of four axes. With fewer, the runtime would join the runs again."""
        return self.reshape(tokens, -1, self._run_length(self.size(tokens, 0)), width)

    def _run_length(self, rows: Value) -> Value:
        """Returns the largest of `_RUN_LENGTHS` that divides the rows, or else the number of rows."""
        graph, lengths = self.graph, self.graph.ints(*_RUN_LENGTHS)
        divides = graph.op("Equal", graph.op("Mod", rows, lengths), graph.ints(0))
        best = graph.op("ReduceMax", graph.op("Where", divides, lengths, graph.ints(0)))
        return graph.op("Where", graph.op("Equal", best, graph.ints(0)), rows, best)

    def conv(self, name: str, image: Value, stride: int = 1, is_padded: bool = True) -> Value:
        tile = self._tiles.get(f"{name}.weight")
        if tile is None or stride != 1 or not is_padded:
            return super().conv(name, image, stride, is_padded)
        weight, *bias = self.parameters(name)
        channels, in_channels, *_ = self._shapes[f"{name}.weight"]
        wrapped, pads = self.padded_for(name, image)
        tiled = winograd_conv(self.graph, wrapped, weight, channels, in_channels, tile, pads)
        result = self.crop(tiled, like=image)
        return self.add(result, self.reshape(bias[0], -1, 1, 1)) if bias else result

    def attention(self, query: Value, key: Value, value: Value, heads: int, head_width: int) -> Value:
        operands = map(self.widen, (query, key, value))
        return self.narrow(self.graph.op("MultiHeadAttention", *operands, domain=CONTRIB, num_heads=heads))

    def rope(self, x: Value, cos: Value, sin: Value, head_width: int) -> Value:
        """Applies RoPE with each head as a token, since the operator has one row of angles for a token."""
        tables = (self.reshape(table, -1, head_width // 2) for table in (cos, sin))
        operands = (self.reshape(x, 1, -1, head_width), self.graph.ints(0), *tables)
        return self.reshape_like(
            self.graph.op("RotaryEmbedding", *operands, domain=CONTRIB, interleaved=1), x
        )
