"""The layers in the fused operators of ONNX Runtime's CUDA provider.

Images are [batch, height, width, channels] and tokens [batch, length, channels], so one is a view of the
other. A layer that is outside a kernel's limits is written in plainer operators.

A UNet's graph must also survive being replayed as a CUDA graph. That rules out two standard operators: a
`Concat` of unequal parts reads a table from host memory that is freed after the run, and a `Gemm` with a bias
reads a row of ones that moves when it grows.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from .._base.precision import Precision
from .._graphs.builder import ATTENTION_OPSET, CONTRIB, ELEMENT_TYPES, INDEX_TYPE, Value
from .._graphs.weight_inputs import WeightInput
from .._runtime.binding import MOST_COPIED
from .._weights.lazy import Shape
from ._layers import CommonLayers
from ._providers import is_before

_GEGLU_WIDTHS = (2560, 5120, 6144, 10240, 12288)
_GROUP_WIDTHS = range(2, 513, 2)
_HEAD_MULTIPLE = 8  # of the flash and memory-efficient kernels, which keep scores in fp32 and never all
_PACKED_HEAD_WIDTHS = range(_HEAD_MULTIPLE, 257, _HEAD_MULTIPLE)
_MOST_EQUAL_PARTS = 32
_FIRST_WITH_BROADCAST_NORM = "1.21"
_FIRST_WITH_BF16_FLASH_ATTENTION = "1.26"


class _Biased(NamedTuple):
    """A layer's output as a product and a bias, since most fused kernels can add the bias themselves."""

    product: Value
    bias: Value
    channels: int


class CudaLayers(CommonLayers):
    axis_order = "NHWC"

    def __init__(self, weight_shapes: Mapping[str, Shape], precision: Precision) -> None:
        super().__init__(weight_shapes, precision)
        self.fuses_dit_layers = not is_before(_FIRST_WITH_BROADCAST_NORM)
        # `MultiHeadAttention` gives bf16 to the slower, memory-efficient kernel.
        if precision is Precision.BF16 and not is_before(_FIRST_WITH_BF16_FLASH_ATTENTION):
            self.graph.opset = ATTENTION_OPSET
        self._biased: dict[Value, _Biased] = {}
        # Packing the context's keys and values saves little, and would alone take SDXL over the limit.
        self._packs_context = _share_copied_anyway(weight_shapes) > MOST_COPIED

    def conv(self, name: str, image: Value, stride: int = 1, is_padded: bool = True) -> Value:
        channels, in_channels, *kernel = self._shapes[f"{name}.weight"]
        if kernel == [1, 1] and stride == 1:
            return self.linear(name, image)
        derived = WeightInput((f"{name}.weight",), "channels_last")
        weight = self.graph.input(derived.name, self.precision, (channels, *kernel, in_channels))
        image, pads = self.padded_for(name, image, is_padded)
        window = {"kernel_shape": kernel, "pads": pads, "strides": [stride] * 2}
        return self._with_bias(name, self._fused("NhwcConv", image, weight, **window))

    def wrap(self, image: Value, axis: int) -> Value:
        """Gathers the indices -1, 0, ..., length - 1, 0, which the GPU makes for itself.

        They are floats at first, because the provider pads no integers.
        """
        graph = self.graph
        length = graph.op("Squeeze", self.size(image, axis), graph.ints(0))
        last, step = graph.constant(-1, "int64"), graph.constant(1, "int64")
        indices = graph.op("Cast", graph.op("Range", last, length, step), to=ELEMENT_TYPES[Precision.FP32])
        indices = graph.op("Cast", graph.op("Pad", indices, graph.ints(0, 1)), to=INDEX_TYPE)
        return graph.op("Gather", image, indices, axis=axis)

    def linear(self, name: str, tokens: Value) -> Value:
        shape = self._shapes[f"{name}.weight"]
        weight = self.graph.weight(f"{name}.weight", self.precision, shape)
        if len(shape) > 2:
            weight = self.reshape(weight, shape[0], math.prod(shape[1:]))
        return self._with_bias(name, self._fused("FusedMatMul", tokens, weight, transB=1))

    def project(self, name: str, x: Value) -> Value:
        return super().project(name, x) if name in self._storages else self.linear(name, x)

    def group_norm(self, name: str, image: Value, groups: int, eps: float) -> Value:
        if not self._fits_group_norm(name, groups):
            return self.image_from(
                "NCHW", super().group_norm(name, self.image_as("NCHW", image), groups, eps)
            )
        return self._fused("GroupNorm", image, *self._in_fp32(name), groups=groups, epsilon=eps, activation=0)

    def group_norm_silu(self, name: str, image: Value, groups: int, eps: float, shift: Value = "") -> Value:
        if not self._fits_group_norm(name, groups):
            return super().group_norm_silu(name, image, groups, eps, shift)
        settings = {"groups": groups, "epsilon": eps, "activation": 1}
        if not shift:
            return self._fused("GroupNorm", image, *self._in_fp32(name), **settings)
        product, bias, _ = self._biased[image]
        return self._fused("SkipGroupNorm", product, *self._in_fp32(name), shift, bias, **settings)

    def layer_norm(self, name: str, tokens: Value, eps: float = 1e-5) -> Value:
        # The kernel sums in fp32 by itself.
        return self.graph.op("LayerNormalization", tokens, *self.parameters(name), axis=-1, epsilon=eps)

    def add_and_layer_norm(self, name: str, tokens: Value, branch: Value) -> tuple[Value, Value]:
        product, bias, _ = self._biased[branch]
        operands = (product, tokens, *self.parameters(name), bias)
        normal, _, _, total = self.graph.op_with_outputs(
            4, "SkipLayerNormalization", *operands, unused=(1, 2), domain=CONTRIB, epsilon=1e-5
        )
        return total, normal

    def attend(self, name: str, tokens: Value, source: Value, batch: Value, heads: int) -> Value:
        to_q, to_k, to_v = (f"{name}.to_{part}" for part in "qkv")
        head_width = self._shapes[f"{to_q}.weight"][0] // heads
        # Short fp32 sequences go to a kernel that takes no packed input.
        if self.precision is Precision.FP16 and head_width in _PACKED_HEAD_WIDTHS:
            if source == tokens:
                packed = self._packed(tokens, heads, to_q, to_k, to_v)
                return self._fused("MultiHeadAttention", packed, num_heads=heads)
            if self._packs_context:
                packed = self._packed(source, heads, to_k, to_v)
                return self._fused("MultiHeadAttention", self.linear(to_q, tokens), packed, num_heads=heads)
        query, key, value = self.linear(to_q, tokens), self.linear(to_k, source), self.linear(to_v, source)
        return self.attention(query, key, value, heads, head_width)

    def attention(self, query: Value, key: Value, value: Value, heads: int, head_width: int) -> Value:
        spare = -head_width % _HEAD_MULTIPLE

        def widened(x: Value, width: int, by: int) -> Value:
            if not by:
                return x
            x = self.widen(self.reshape(x, 0, 0, heads, width))  # only the latest releases pad bf16
            return self.reshape(self.narrow(self._pad_channels(x, 0, by)), 0, 0, -1)

        # Zeros change no score, and come out as zeros.
        operands = (widened(x, head_width, spare) for x in (query, key, value))
        scale = head_width**-0.5
        if self.graph.opset == ATTENTION_OPSET:
            mixed = self.graph.op("Attention", *operands, q_num_heads=heads, kv_num_heads=heads, scale=scale)
        else:
            mixed = self._fused("MultiHeadAttention", *operands, num_heads=heads, scale=scale)
        return widened(mixed, head_width + spare, -spare)

    def geglu(self, name: str, tokens: Value) -> Value:
        if self._shapes[f"{name}.weight"][0] not in _GEGLU_WIDTHS:
            return super().geglu(name, tokens)
        product, bias, _ = self._biased[self.linear(name, tokens)]
        return self._fused("BiasSplitGelu", product, bias)

    def silu(self, x: Value) -> Value:
        return self._fused("QuickGelu", x, alpha=1.0)

    def gelu_tanh(self, x: Value) -> Value:
        """In bf16, `FastGelu` rounds 1 + tanh so coarsely that the exact GELU is nearer to the true value."""
        with_bias, plain = ("BiasGelu", "Gelu") if self.precision is Precision.BF16 else ("FastGelu",) * 2
        biased = self._biased.get(x)
        return self._fused(with_bias, biased.product, biased.bias) if biased else self._fused(plain, x)

    def rope_on_heads(
        self, x: Value, cos: Value, sin: Value, heads: int, head_width: int, is_interleaved: bool
    ) -> Value:
        if not self.fuses_dit_layers:
            return super().rope_on_heads(x, cos, sin, heads, head_width, is_interleaved)
        tables = (self.reshape(self.narrow(table), -1, head_width // 2) for table in (cos, sin))
        operands = (self.reshape(x, 1, -1, heads * head_width), self.graph.ints(0), *tables)
        return self.reshape_like(
            self._fused("RotaryEmbedding", *operands, interleaved=int(is_interleaved)), x
        )

    def tokens(self, x: Value, channels: int) -> Value:
        return self.reshape(x, 0, -1, channels)

    def concat(self, a: Value, b: Value, channels: tuple[int, int]) -> Value:
        graph, part = self.graph, math.gcd(*channels)
        if sum(channels) > part * _MOST_EQUAL_PARTS:
            return self.add(self._pad_channels(a, 0, channels[1]), self._pad_channels(b, channels[0], 0))
        parts = []
        for image, width in zip((a, b), channels, strict=True):
            parts += graph.op_with_outputs(width // part, "Split", image, axis=3) if width > part else [image]
        return graph.op("Concat", *parts, axis=3)

    def add(self, a: Value, b: Value) -> Value:
        # An earlier output has other readers, which need its bias added anyway.
        latest = next((x for x in reversed(self._biased) if x in (a, b)), None)
        if latest is None or self.precision is Precision.BF16:  # which `BiasAdd` does not take
            return super().add(a, b)
        (product, bias, channels), other = self._biased[latest], b if latest == a else a
        total = self._fused("BiasAdd", self.tokens(product, channels), bias, self.tokens(other, channels))
        return self.reshape_like(total, product)

    def reshape_like(self, x: Value, like: Value) -> Value:
        reshaped = super().reshape_like(x, like)
        if biased := self._biased.get(x):
            self._biased[reshaped] = biased._replace(product=super().reshape_like(biased.product, like))
        return reshaped

    def _fused(self, op_type: str, *inputs: Value, **attributes: Any) -> Value:
        return self.graph.op(op_type, *inputs, domain=CONTRIB, **attributes)

    def _with_bias(self, layer: str, product: Value) -> Value:
        """Adds a bias. If every reader adds the bias by itself, this sum drops out of the graph."""
        if (shape := self._shapes.get(f"{layer}.bias")) is None:
            return product
        bias = self.graph.weight(f"{layer}.bias", self.precision, shape)
        total = super().add(product, bias)
        self._biased[total] = _Biased(product, bias, *shape)
        return total

    def _fits_group_norm(self, name: str, groups: int) -> bool:
        return self._shapes[f"{name}.weight"][0] // groups in _GROUP_WIDTHS

    def _in_fp32(self, layer: str) -> list[Value]:
        names = (f"{layer}.weight", f"{layer}.bias")
        return [self.graph.weight(name, Precision.FP32, self._shapes[name]) for name in names]

    def _packed(self, tokens: Value, heads: int, *layers: str) -> Value:
        """Writes several projections as one GEMM, giving [batch, length, heads, projections, head_width]."""
        derived = WeightInput(tuple(f"{layer}.weight" for layer in layers), "interleaved", heads)
        channels, in_channels = self._shapes[derived.sources[0]]
        weight = self.graph.input(derived.name, self.precision, (len(layers) * channels, in_channels))
        product = self._fused("FusedMatMul", tokens, weight, transB=1)
        return self.reshape(product, 0, 0, heads, len(layers), channels // heads)

    def _pad_channels(self, x: Value, before: int, after: int) -> Value:
        """Pads the last of four axes with zeros. A negative number cuts it."""
        return self.graph.op("Pad", x, self.graph.ints(0, 0, 0, before, 0, 0, 0, after))


def _share_copied_anyway(weight_shapes: Mapping[str, Shape]) -> float:
    """Returns the share of weights that is copied anyway: filters, and self-attention's projections."""
    packed = tuple(f".attn1.to_{part}.weight" for part in "qkv")
    copied = (shape for name, shape in weight_shapes.items() if shape[2:] == (3, 3) or name.endswith(packed))
    return sum(map(math.prod, copied)) / max(1, sum(map(math.prod, weight_shapes.values())))
