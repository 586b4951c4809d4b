"""The layers as TensorRT's builder needs them written, to give each its fused kernel."""

import math
from collections.abc import Iterator, Mapping, Sequence

import torch

from .._base.precision import Precision
from .._graphs.builder import INDEX_TYPE, Value
from .._graphs.layers import Layers
from .._graphs.weight_inputs import Form, WeightInput
from .._weights.lazy import Shape

_VECTOR_WIDTH = 8
_HALVES: tuple[Form, Form] = ("first_rows", "last_rows")
_MOST_JOINED = 0.12
"""The share of the weights that may be copied to join products. It leaves SDXL room for its VAE in 8 GB."""
_MOST_LAYERS_JOINED = 32
"""The limit on joined layers, since an input's name lists them and TensorRT allows it 4096 bytes."""
_PARTS_PER_KERNEL = 4
"""The most parts that the builder slices from a transposed tensor in one kernel."""


class TrtLayers(Layers):
    has_fp8 = True
    """Whether the GPU that the graph is for has that type."""

    def __init__(self, weight_shapes: Mapping[str, Shape], precision: Precision, are_inputs: bool) -> None:
        super().__init__(weight_shapes, precision)
        self._takes_channels_last = are_inputs and precision is not Precision.FP32
        self._are_inputs = are_inputs
        self._copy_budget = are_inputs * _MOST_JOINED * sum(map(math.prod, weight_shapes.values()))
        self._joined: dict[str, tuple[str, ...]] = {}
        """All the layers of a joined GEMM, under the name of each of them."""
        self._joined_results: dict[tuple[str, Value], Value] = {}

    def conv(self, name: str, image: Value, stride: int = 1, is_padded: bool = True) -> Value:
        shape = self._shapes[f"{name}.weight"]
        if not self._takes_channels_last or shape[1] % _VECTOR_WIDTH:
            return super().conv(name, image, stride, is_padded)
        # Any other layout is converted at every call. TensorRT takes this one as a format, not as axes.
        weight = self.graph.input(
            WeightInput((f"{name}.weight",), "channels_last").name, self.precision, shape
        )
        bias = [self.weight(f"{name}.bias")] if f"{name}.bias" in self._shapes else []
        image, pads = self.padded_for(name, image, is_padded)
        return self.graph.op("Conv", image, weight, *bias, pads=pads, strides=[stride] * 2)

    def share_input(self, layers: Sequence[str]) -> None:
        """Joins GEMMs whose weights are inputs, which takes a copy. The builder joins constants by itself."""
        by_shape: dict[Shape, list[str]] = {}
        for shape, layer in sorted((self._shapes[f"{layer}.weight"], layer) for layer in layers):
            if math.prod(shape) <= self._copy_budget:
                self._copy_budget -= math.prod(shape)
                by_shape.setdefault(shape, []).append(layer)
        for alike in by_shape.values():
            for start in range(0, len(alike), _MOST_LAYERS_JOINED):
                if len(group := tuple(alike[start : start + _MOST_LAYERS_JOINED])) > 1:
                    self._joined |= dict.fromkeys(group, group)

    def linear(self, name: str, tokens: Value) -> Value:
        if (group := self._joined.get(name)) is None:
            return self._product((name,), tokens)
        if (name, tokens) not in self._joined_results:
            parts = self._columns(self._product(group, tokens, "interleaved"), group)
            self._joined_results |= {(layer, tokens): part for layer, part in zip(group, parts, strict=True)}
        return self._joined_results[name, tokens]

    def affine(self, name: str, tokens: Value, weight: Value, *bias: Value) -> Value:
        product = self._summed_in_fp32("Gemm", tokens, weight, transB=1)
        return self.add(product, *bias) if bias else product

    def matmul(self, a: Value, b: Value) -> Value:
        return self._summed_in_fp32("MatMul", a, b)

    def dequantised(self, name: str, tokens: Value) -> Value:
        """Where the GPU has no fp8, the builder refuses the type. Each byte is then looked up in a table."""
        if self.has_fp8 or self._storages[name].precision is not Precision.FP8:
            return super().dequantised(name, tokens)
        graph, as_bytes = self.graph, WeightInput((f"{name}.weight",), "bytes", storage=self._storages[name])
        codes = graph.input(as_bytes.name, Precision.INT8, self._shapes[f"{name}.weight"])
        places = graph.op("Add", graph.op("Cast", codes, to=INDEX_TYPE), graph.constant(128, "int32"))
        table = torch.arange(-128, 128, dtype=torch.int8, device="cpu").view(torch.float8_e4m3fn).float()
        values = graph.op("Gather", graph.floats(table.tolist()), places)
        return graph.op("Mul", values, self.reshape(self.row_scales(name), -1, 1))

    def geglu(self, name: str, tokens: Value) -> Value:
        """Writes GEGLU as two GEMMs, into which the builder fuses the GELU and the gating."""
        if not self._are_inputs:  # the builder splits a constant by itself
            return super().geglu(name, tokens)
        return self._gated(*(self._product((name,), tokens, half) for half in _HALVES))

    def _gated(self, value: Value, gate: Value) -> Value:
        # In the form of `gelu`, the builder picks a kernel that it then fails to generate for Turing.
        graph, wide, half = self.graph, self.widen(gate), self.graph.floats(0.5)
        erf = graph.op("Erf", graph.op("Mul", wide, graph.floats(math.sqrt(0.5))))
        gelu = graph.op("Mul", wide, graph.op("Add", graph.op("Mul", erf, half), half))
        return graph.op("Mul", value, self.narrow(gelu))

    def tokens(self, x: Value, channels: int) -> Value:
        """Lays tokens out in the order [length, batch], which the attention kernel reads as it is."""
        return self.reshape(self._swap_leading_axes(self.reshape(x, 0, -1, channels)), -1, channels)

    def pixels(self, tokens: Value, like: Value, channels: int) -> Value:
        by_image = self._swap_leading_axes(self.reshape(tokens, -1, self.size(like, 0), channels))
        return self.reshape_like(by_image, like)

    def gather_tokens(self, tokens: Value, batch: Value, rows: Value, channels: int) -> Value:
        gathered = self.graph.op("Gather", self.reshape(tokens, -1, batch, channels), rows, axis=1)
        return self.reshape(gathered, -1, channels)

    def attend(self, name: str, tokens: Value, source: Value, batch: Value, heads: int) -> Value:
        channels = self._shapes[f"{name}.to_q.weight"][0]
        query, key, value = (
            self.reshape(self.linear(f"{name}.{projection}", x), -1, batch, heads, channels // heads)
            for projection, x in (("to_q", tokens), ("to_k", source), ("to_v", source))
        )
        return self.reshape(self._fused_attention(query, key, value, channels // heads, "LBHW"), -1, channels)

    def attend_projected(
        self, query: Value, key: Value, value: Value, batch: Value, heads: int, channels: int
    ) -> Value:
        query, key, value = (
            self.reshape(x, -1, batch, heads, channels // heads) for x in (query, key, value)
        )
        return self.reshape(self._fused_attention(query, key, value, channels // heads, "LBHW"), -1, channels)

    def attention(self, query: Value, key: Value, value: Value, heads: int, head_width: int) -> Value:
        query, key, value = (self.reshape(x, 0, 0, heads, head_width) for x in (query, key, value))
        return self.reshape(self._fused_attention(query, key, value, head_width, "BLHW"), 0, 0, -1)

    def group_norm(self, name: str, image: Value, groups: int, eps: float) -> Value:
        """Writes a group norm without casts, which would hide it from the builder. It sums in fp32."""
        graph = self.graph
        ones, zeros = (self.narrow(graph.floats([value] * groups)) for value in (1.0, 0.0))
        normal = graph.op(
            "InstanceNormalization", self.reshape(image, 0, groups, -1), ones, zeros, epsilon=eps
        )
        normal = self.reshape_like(normal, image)
        shape = (1, *self._shapes[f"{name}.weight"], 1, 1)
        scale, shift = (graph.weight(f"{name}.{kind}", self.precision, shape) for kind in ("weight", "bias"))
        return self.add(graph.op("Mul", normal, scale), shift)

    def add_control(self, x: Value, residual: Value) -> Value:
        """Adds the residual at full size, since the builder cannot tell whether a dynamic axis broadcasts."""
        return self.add(x, self.reshape_like(residual, x))

    def by_runs(self, op_type: str, x: Value, values: Value) -> Value:
        """Avoids an axis of runs and one within them, which the builder would bound by the tokens squared."""
        graph = self.graph
        tokens, runs = (graph.op("Squeeze", self.size(each, 2), graph.ints(0)) for each in (x, values))
        positions = graph.op("Range", graph.constant(0, "int64"), tokens, graph.constant(1, "int64"))
        run_of_token = graph.op("Div", positions, graph.op("Div", tokens, runs))
        return graph.op(op_type, x, graph.op("Gather", values, run_of_token, axis=2))

    def _product(self, layers: tuple[str, ...], tokens: Value, form: Form = "") -> Value:
        """Writes a GEMM whose weight is declared in the shape of its use, since a reshape costs a kernel."""
        channels, *rest = self._shapes[f"{layers[0]}.weight"]
        channels = channels // 2 if form in _HALVES else channels * len(layers)

        def parameter(kind: str, *shape: int) -> Value:
            derived = WeightInput(tuple(f"{layer}.{kind}" for layer in layers), form)
            return self.graph.input(derived.name, self.precision, shape)

        product = self._summed_in_fp32(
            "Gemm", tokens, parameter("weight", channels, math.prod(rest)), transB=1
        )
        has_bias = f"{layers[0]}.bias" in self._shapes
        return self.add(product, parameter("bias", 1, channels)) if has_bias else product

    def _columns(self, product: Value, layers: tuple[str, ...]) -> Iterator[Value]:
        """Returns each layer's part of a joined GEMM. A plain `Split` would cost a kernel for each part."""
        graph, channels = self.graph, self._shapes[f"{layers[0]}.weight"][0]
        for start in range(0, len(layers), _PARTS_PER_KERNEL):
            count = min(_PARTS_PER_KERNEL, len(layers) - start)
            span = graph.ints(start * channels), graph.ints((start + count) * channels), graph.ints(1)
            stacked = self._swap_leading_axes(
                self.reshape(graph.op("Slice", product, *span), -1, count, channels)
            )
            for part in graph.op_with_outputs(count, "Split", stacked, axis=0):
                yield self.reshape(part, -1, channels)

    def _fused_attention(self, query: Value, key: Value, value: Value, head_width: int, axes: str) -> Value:
        """Writes attention for the builder to fuse. `axes` orders the batch, length, heads and width.

        With a softmax in fp32 the builder sees no attention, and keeps the scores as a full matrix.
        """
        graph = self.graph
        scale = self.narrow(graph.floats(head_width**-0.25))  # before the product, to keep it in range

        def reordered(x: Value, old: str, new: str) -> Value:
            return graph.op("Transpose", x, perm=list(map(old.index, new)))

        query = graph.op("Mul", reordered(query, axes, "BHLW"), scale)
        key = graph.op("Mul", reordered(key, axes, "BHWL"), scale)
        shares = graph.op("Softmax", self._summed_in_fp32("MatMul", query, key), axis=-1)
        return reordered(self._summed_in_fp32("MatMul", shares, reordered(value, axes, "BHLW")), "BHLW", axes)

    def _swap_leading_axes(self, x: Value) -> Value:
        return self.graph.op("Transpose", x, perm=[1, 0, 2])

    def _summed_in_fp32(self, op_type: str, a: Value, b: Value, **attributes: int) -> Value:
        """Asks for an fp32 accumulator, as PyTorch has, by casts that the builder fuses away."""
        return self.narrow(self.graph.op(op_type, self.widen(a), self.widen(b), **attributes))
