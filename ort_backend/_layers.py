"""The layers that ONNX Runtime has a faster way to compute, on the CPU and on DirectML."""

import math
from collections.abc import Mapping

from .._base.precision import Precision
from .._graphs.builder import CONTRIB, Value
from .._graphs.layers import Layers
from .._graphs.weight_inputs import WeightInput
from .._weights.lazy import Shape
from .._weights.quantised import hadamard
from ._upsampling import assemble
from ._winograd import FEWEST_CHANNELS, Transforms, plan_tiles, winograd_conv

_RUN_LENGTHS = range(128, 513)
"""The numbers of rows that stay in the CPU's cache, and repay packing the weight for each run."""
_NARROWEST_IN_RUNS = 256
_ROTATED_AT_ONCE = 16


class CommonLayers(Layers):
    """The fused layers that every execution provider has a kernel for."""

    def gelu(self, x: Value) -> Value:
        return self.graph.op("Gelu", x, domain=CONTRIB)

    def gelu_tanh(self, x: Value) -> Value:
        return self.graph.op("FastGelu", x, domain=CONTRIB)

    def rms_norm(self, x: Value, scale: Value, eps: float) -> Value:
        return self.graph.op("SimplifiedLayerNormalization", x, scale, axis=-1, epsilon=eps)

    def after(self, earlier: Value, weight: Value, shape: Shape) -> Value:
        """Left to itself, the runtime would convert the weights of all layers before it ran the first."""
        zero = self.graph.op("Mul", self.size(earlier, 0), self.graph.ints(0))
        return self.graph.op("Reshape", weight, self.graph.op("Add", zero, self.graph.ints(*shape)))


class FusedLayers(CommonLayers):
    def __init__(self, weight_shapes: Mapping[str, Shape], precision: Precision, device: str) -> None:
        super().__init__(weight_shapes, precision)
        self._is_tuned = (device, precision) == ("cpu", Precision.FP32)
        self._tiles = plan_tiles(weight_shapes) if self._is_tuned else {}

    def affine(self, name: str, tokens: Value, weight: Value, *bias: Value) -> Value:
        if not self._goes_in_runs(name):
            return super().affine(name, tokens, weight, *bias)
        channels, *rest = self._shapes[f"{name}.weight"]
        product = self._multiply_runs(self._in_runs(tokens, math.prod(rest)), weight, channels)
        return self.tokens(self.add(product, *bias) if bias else product, channels)

    def geglu(self, name: str, tokens: Value) -> Value:
        """Multiplies by each half of the weight apart, so that no pass is spent on splitting the product."""
        if not self._goes_in_runs(name):
            return super().geglu(name, tokens)
        graph, (both, width) = self.graph, self._shapes[f"{name}.weight"]
        runs, channels = self._in_runs(tokens, width), both // 2
        halves = (WeightInput((f"{name}.weight",), half).name for half in ("first_rows", "last_rows"))
        value, gate = (
            self._multiply_runs(runs, graph.input(half, self.precision, (channels, width)), channels)
            for half in halves
        )
        value_bias, gate_bias = graph.op_with_outputs(2, "Split", self.weight(f"{name}.bias"))
        gate = graph.op("BiasGelu", gate, gate_bias, domain=CONTRIB)
        return self.tokens(graph.op("Mul", self.add(value, value_bias), gate), channels)

    def rotated(self, x: Value, channels: int, group: int) -> Value:
        """Rotates in two passes, since a Hadamard matrix is the Kronecker product of two smaller ones."""
        if not self._is_tuned or group <= _ROTATED_AT_ONCE:
            return super().rotated(x, channels, group)
        across = self.graph.floats(hadamard(group // _ROTATED_AT_ONCE).tolist())
        within = self.reshape(
            super().rotated(x, channels, _ROTATED_AT_ONCE), -1, group // _ROTATED_AT_ONCE, _ROTATED_AT_ONCE
        )
        return self.reshape(self.graph.op("MatMul", across, within), -1, channels)

    def _goes_in_runs(self, name: str) -> bool:
        """The kernel reads all rows for each small block of the weight, so runs of rows are quicker."""
        channels, *rest = self._shapes[f"{name}.weight"]
        return self._is_tuned and min(channels, math.prod(rest)) >= _NARROWEST_IN_RUNS

    def _multiply_runs(self, runs: Value, weight: Value, channels: int) -> Value:
        weight = self.reshape(weight, 1, 1, channels, -1)
        return self.graph.op("FusedMatMul", runs, weight, transB=1, domain=CONTRIB)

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

    def _in_runs(self, tokens: Value, width: int | Value, lengths: range = _RUN_LENGTHS) -> Value:
        """Multiplies runs by a weight of four axes. With fewer, the runtime would join the runs again."""
        return self.reshape(tokens, -1, self._run_length(self.size(tokens, 0), lengths), width)

    def _run_length(self, rows: Value, choices: range) -> Value:
        """Returns the largest of the choices that divides the rows, or else the number of rows."""
        graph, lengths = self.graph, self.graph.ints(*choices)
        divides = graph.op("Equal", graph.op("Mod", rows, lengths), graph.ints(0))
        best = graph.op("ReduceMax", graph.op("Where", divides, lengths, graph.ints(0)))
        return graph.op("Where", graph.op("Equal", best, graph.ints(0)), rows, best)

    def conv(self, name: str, image: Value, stride: int = 1, is_padded: bool = True) -> Value:
        tile = self._tiles.get(f"{name}.weight")
        if tile is None or stride != 1 or not is_padded:
            return super().conv(name, image, stride, is_padded)
        return self._winograd(name, image, Transforms.for_tile(tile), self.image_size(image))

    def double_and_conv(self, name: str, image: Value) -> Value:
        if f"{name}.weight" not in self._tiles or self.axis_order != "NCHW":
            return super().double_and_conv(name, image)
        size = self.graph.op("Mul", self.image_size(image), self.graph.ints(2))
        return self._winograd(name, image, Transforms.for_doubling(), size)

    def _winograd(self, name: str, image: Value, transforms: Transforms, size: Value) -> Value:
        weight, *bias = self.parameters(name)
        channels, in_channels, *_ = self._shapes[f"{name}.weight"]
        wrapped, pads = self.padded_for(name, image)
        tiled = winograd_conv(self.graph, wrapped, weight, channels, in_channels, transforms, pads)
        result = self.crop_to(tiled, size)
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

    def rope_on_heads(
        self, x: Value, cos: Value, sin: Value, heads: int, head_width: int, is_interleaved: bool
    ) -> Value:
        """Applies RoPE with the whole batch as one sequence, since the operator has one table for it."""
        tables = (self.reshape(table, -1, head_width // 2) for table in (cos, sin))
        operands = (self.reshape(x, 1, -1, heads * head_width), self.graph.ints(0), *tables)
        turned = self.graph.op("RotaryEmbedding", *operands, domain=CONTRIB, interleaved=int(is_interleaved))
        return self.reshape_like(turned, x)
