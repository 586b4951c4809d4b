"""Neural network layers in standard ONNX operators. A back end overrides those that it can fuse.

Images are [batch, channels, height, width]. Tokens are one matrix, [batch * length, channels], so that
a linear layer is a `Gemm` on the weight as PyTorch stores it, with no transposed copy. A subclass may
lay either out in another way: a model's code handles them only through these methods.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Literal

import torch

from .._base.precision import Precision
from .._weights.lazy import Shape
from .._weights.quantised import Storage, hadamard
from .builder import ELEMENT_TYPES, QUANTISED_OPSET, GraphBuilder, Value
from .weight_inputs import WeightInput

AxisOrder = Literal["NCHW", "NHWC"]

_TO_THE_END = 2**62


class Layers:
    axis_order: AxisOrder = "NCHW"
    wrapped_axes = ""
    """The axes, out of "HW", on which convolutions pad with the image's opposite edge, for tiling."""
    fuses_dit_layers = False
    """Whether norms sum in fp32 in any precision, and a layer norm takes a scale and a shift for each image.

    A runtime that does not fuse by itself then gets a diffusion transformer in far fewer kernels.
    """

    def __init__(self, weight_shapes: Mapping[str, Shape], precision: Precision) -> None:
        self.graph = GraphBuilder()
        self.precision = precision
        self._shapes = weight_shapes
        self._storages: Mapping[str, Storage] = {}

    def take_quantised(self, storages: Mapping[str, Storage]) -> None:
        """Makes the graph take these layers' weights in 8 bits. Call it before anything is written."""
        self._storages = storages
        if storages:
            self.graph.opset = max(self.graph.opset, QUANTISED_OPSET)

    def conv(self, name: str, image: Value, stride: int = 1, is_padded: bool = True) -> Value:
        image, pads = self.padded_for(name, image, is_padded)
        return self.graph.op("Conv", image, *self.parameters(name), pads=pads, strides=[stride] * 2)

    def padded_for(self, name: str, image: Value, is_padded: bool = True) -> tuple[Value, list[int]]:
        """Wraps a convolution's input on the `wrapped_axes`. Returns it, and the zeros still to be added.

        Those are ONNX's `pads`: above, to the left, below and to the right.
        """
        padding = is_padded * (self._shapes[f"{name}.weight"][-1] // 2)
        for axis in self.wrapped_axes if padding else "":
            assert padding == 1, name
            image = self.wrap(image, self.axis_order.index(axis))
        return image, [0 if axis in self.wrapped_axes else padding for axis in "HWHW"]

    def wrap(self, image: Value, axis: int) -> Value:
        """Puts the last row or column before the first, and the first after the last."""
        last, first = self.span(image, axis, -1), self.span(image, axis, 0, 1)
        return self.graph.op("Concat", last, image, first, axis=axis)

    def linear(self, name: str, tokens: Value) -> Value:
        """Writes a linear layer, or a convolution whose kernel covers one token."""
        return self.affine(name, tokens, *self.parameters(name))

    def affine(self, name: str, tokens: Value, weight: Value, *bias: Value) -> Value:
        """Writes the linear layer of that name with this weight, which need not be an input."""
        shape = self._shapes[f"{name}.weight"]
        if len(shape) > 2:
            weight = self.reshape(weight, shape[0], math.prod(shape[1:]))
        return self.graph.op("Gemm", tokens, weight, *bias, transB=1)

    def share_input(self, layers: Sequence[str]) -> None:
        """Says that these linear layers will all read one tensor, so a back end may join their products."""

    def project(self, name: str, x: Value) -> Value:
        """Writes a linear layer on the last of any number of axes."""
        channels, *rest = self._shapes[f"{name}.weight"]
        if name in self._storages:
            product = self.quantised_linear(name, x)
        else:
            product = self.linear(name, self.reshape(x, -1, math.prod(rest)))
        return self.reshape(product, self.graph.op("Shape", x, end=-1), channels)

    def quantised_linear(self, name: str, x: Value) -> Value:
        """Dequantises a layer's weight at each call, and multiplies in floats. The result is tokens."""
        tokens = self.rotated(x, self._shapes[f"{name}.weight"][1], self._storages[name].group)
        return self.affine(name, tokens, self.narrow(self.dequantised(name, tokens)), *self.bias(name))

    def dequantised(self, name: str, tokens: Value) -> Value:
        """Returns in fp32 the weight that multiplies `tokens`, with its rotation still in it."""
        values, scale = self.quantised_weight(name)
        scale = self.after(tokens, scale, self._shapes[f"{name}.weight"][:1])
        return self.graph.op("DequantizeLinear", values, scale, axis=0)

    def quantised_weight(self, name: str) -> tuple[Value, Value]:
        """Returns a layer's weight in 8 bits, and the fp32 scale of each of its rows."""
        values = WeightInput((f"{name}.weight",), storage=self._storages[name])
        shape = self._shapes[f"{name}.weight"]
        return self.graph.input(values.name, self._storages[name].precision, shape), self.row_scales(name)

    def row_scales(self, name: str) -> Value:
        scales = WeightInput((f"{name}.weight",), "row_scales", storage=self._storages[name])
        return self.graph.input(scales.name, Precision.FP32, self._shapes[f"{name}.weight"][:1])

    def rotated(self, x: Value, channels: int, group: int) -> Value:
        """Rotates each group of channels on the last axis as ConvRot does, and returns tokens."""
        if group > 1:
            matrix = self.narrow(self.graph.floats(hadamard(group).tolist()))
            x = self.matmul(self.reshape(x, -1, group), matrix)
        return self.reshape(x, -1, channels)

    def matmul(self, a: Value, b: Value) -> Value:
        return self.graph.op("MatMul", a, b)

    def after(self, earlier: Value, weight: Value, shape: Shape) -> Value:
        """Returns the weight, in such a way that a runtime computes nothing from it before `earlier`."""
        return weight

    def group_norm(self, name: str, image: Value, groups: int, eps: float) -> Value:
        graph = self.graph
        centred, inverse_deviation = self.group_statistics(self.widen(image), groups, eps)
        scale, shift = (self.reshape(self.widen(each), groups, -1, 1, 1) for each in self.parameters(name))
        normal = graph.op("Add", graph.op("Mul", centred, graph.op("Mul", inverse_deviation, scale)), shift)
        return self.narrow(self.reshape_like(normal, image))

    def group_statistics(self, image: Value, groups: int, eps: float) -> tuple[Value, Value]:
        """Returns an fp32 NCHW image less each group's mean, in five axes, and each inverse deviation.

        Means are taken one axis at a time. `InstanceNormalization` adds a whole group up in one run, where
        the equal values of a flat image all round the same way: at 512x512 its result is 1e-3 off.
        """
        graph = self.graph

        def mean(x: Value) -> Value:
            for axis in (4, 3, 2):
                x = graph.op("ReduceMean", x, axes=[axis])
            return x

        grouped = self.reshape(image, 0, groups, -1, graph.op("Shape", image, start=2))
        centred = graph.op("Sub", grouped, mean(grouped))
        variance = graph.op("Add", mean(graph.op("Mul", centred, centred)), graph.floats(eps))
        return centred, graph.op("Reciprocal", graph.op("Sqrt", variance))

    def group_norm_silu(self, name: str, image: Value, groups: int, eps: float, shift: Value = "") -> Value:
        """Writes a group norm and SiLU. `shift` is [batch, channels], and is added to every pixel first."""
        if shift:
            image = self.graph.op("Add", image, self.reshape(shift, 0, *self._in_order(C=-1, H=1, W=1)))
        return self.silu(self.group_norm(name, image, groups, eps))

    def layer_norm(self, name: str, tokens: Value, eps: float = 1e-5) -> Value:
        operands = map(self.widen, (tokens, *self.parameters(name)))
        return self.narrow(self.graph.op("LayerNormalization", *operands, axis=-1, epsilon=eps))

    def bare_layer_norm(self, x: Value, channels: int, eps: float) -> Value:
        ones = self.graph.floats([1.0] * channels)
        return self.narrow(self.graph.op("LayerNormalization", self.widen(x), ones, axis=-1, epsilon=eps))

    def rms_norm(self, x: Value, scale: Value, eps: float) -> Value:
        """Writes RMSNorm over the last axis. The operands and the result are in fp32."""
        graph = self.graph
        square = graph.op("ReduceMean", graph.op("Mul", x, x), axes=[-1])
        root = graph.op("Sqrt", graph.op("Add", square, graph.floats(eps)))
        return graph.op("Mul", graph.op("Div", x, root), scale)

    def rope(self, x: Value, cos: Value, sin: Value, head_width: int) -> Value:
        """Applies the rotary position embedding (RoPE) to each pair of neighbouring channels, in fp32."""
        graph = self.graph
        a, b = graph.op_with_outputs(2, "Split", self.reshape(x, -1, head_width // 2, 2), axis=2)
        cos, sin = (self.reshape(table, -1, head_width // 2, 1) for table in (cos, sin))
        first = graph.op("Sub", graph.op("Mul", a, cos), graph.op("Mul", b, sin))
        second = graph.op("Add", graph.op("Mul", b, cos), graph.op("Mul", a, sin))
        return self.reshape_like(graph.op("Concat", first, second, axis=2), x)

    def rope_on_heads(
        self, x: Value, cos: Value, sin: Value, heads: int, head_width: int, is_interleaved: bool
    ) -> Value:
        """Applies RoPE in fp32 to [batch, length, channels], with the same tables for every head.

        A pair of channels is two neighbours if `is_interleaved`, and else one from each half of a head.
        """
        graph, half = self.graph, head_width // 2
        pairs, angles, axis = ((half, 2), (half, 1), 4) if is_interleaved else ((2, half), (1, half), 3)
        a, b = graph.op_with_outputs(2, "Split", self.reshape(x, 0, 0, heads, *pairs), axis=axis)
        cos, sin = (self.reshape(table, 0, 0, 1, *angles) for table in (cos, sin))
        first = graph.op("Sub", graph.op("Mul", a, cos), graph.op("Mul", b, sin))
        second = graph.op("Add", graph.op("Mul", b, cos), graph.op("Mul", a, sin))
        return self.reshape(graph.op("Concat", first, second, axis=axis), 0, 0, heads * head_width)

    def add_and_layer_norm(self, name: str, tokens: Value, branch: Value) -> tuple[Value, Value]:
        """Returns the sum and its layer norm."""
        total = self.add(tokens, branch)
        return total, self.layer_norm(name, total)

    def attend(self, name: str, tokens: Value, source: Value, batch: Value, heads: int) -> Value:
        """Projects `tokens` to queries and `source` to keys and values, and mixes those for each image."""
        graph, channels = self.graph, self._shapes[f"{name}.to_q.weight"][0]
        per_image = graph.op("Concat", batch, graph.ints(-1, channels), axis=0)
        query, key, value = (
            graph.op("Reshape", self.linear(f"{name}.{projection}", x), per_image)
            for projection, x in (("to_q", tokens), ("to_k", source), ("to_v", source))
        )
        return self.tokens(self.attention(query, key, value, heads, channels // heads), channels)

    def attend_projected(
        self, query: Value, key: Value, value: Value, batch: Value, heads: int, channels: int
    ) -> Value:
        """Does the rest of `attend`, on tokens that are projected already."""
        query, key, value = (self.reshape(x, batch, -1, channels) for x in (query, key, value))
        return self.tokens(self.attention(query, key, value, heads, channels // heads), channels)

    def attention(self, query: Value, key: Value, value: Value, heads: int, head_width: int) -> Value:
        """Scaled dot-product attention on tensors of [batch, length, heads * head_width]."""
        graph = self.graph

        def by_head(x: Value, *order: int) -> Value:
            return graph.op("Transpose", self.reshape(self.widen(x), 0, 0, heads, head_width), perm=order)

        scores = graph.op("MatMul", by_head(query, 0, 2, 1, 3), by_head(key, 0, 2, 3, 1))
        shares = graph.op("Softmax", graph.op("Mul", scores, graph.floats(head_width**-0.5)), axis=-1)
        mixed = graph.op("MatMul", shares, by_head(value, 0, 2, 1, 3))
        return self.narrow(self.reshape(graph.op("Transpose", mixed, perm=[0, 2, 1, 3]), 0, 0, -1))

    def silu(self, x: Value) -> Value:
        return self.graph.op("Mul", x, self.graph.op("Sigmoid", x))

    def gelu(self, x: Value) -> Value:
        graph = self.graph
        root_two, one, half = (self.narrow(graph.floats(value)) for value in (math.sqrt(2), 1.0, 0.5))
        gate = self.add(graph.op("Erf", graph.op("Div", x, root_two)), one)
        return graph.op("Mul", graph.op("Mul", x, half), gate)

    def gelu_tanh(self, x: Value) -> Value:
        """Writes GELU's tanh approximation as a sigmoid, in fp32, because the cube would overflow fp16."""
        graph, wide, slope = self.graph, self.widen(x), 2 * math.sqrt(2 / math.pi)
        square = graph.op("Mul", graph.op("Mul", wide, wide), graph.floats(0.044715 * slope))
        gate = graph.op("Sigmoid", graph.op("Mul", wide, graph.op("Add", square, graph.floats(slope))))
        return self.narrow(graph.op("Mul", wide, gate))

    def geglu(self, name: str, tokens: Value) -> Value:
        value, gate = self.graph.op_with_outputs(2, "Split", self.linear(name, tokens), axis=-1)
        return self.graph.op("Mul", value, self.gelu(gate))

    def sinusoids(self, positions: Value, width: int) -> Value:
        """Embeds fp32 `positions`. The angles stay in fp32: near 1000, fp16 moves in steps of 0.5."""
        graph = self.graph
        half = width // 2
        # Rounded step by step as the models do it: a position of 1000 magnifies the last bit to 1e-4.
        frequencies = torch.exp(-math.log(10_000) * torch.arange(half, dtype=torch.float32) / half)
        angles = graph.op("Mul", self.reshape(positions, -1, 1), graph.floats(frequencies.tolist()))
        return self.narrow(graph.op("Concat", graph.op("Cos", angles), graph.op("Sin", angles), axis=1))

    def image_from(self, order: AxisOrder, x: Value) -> Value:
        return self._reorder(x, order, self.axis_order)

    def image_as(self, order: AxisOrder, image: Value) -> Value:
        return self._reorder(image, self.axis_order, order)

    def tokens(self, x: Value, channels: int) -> Value:
        """Lays a tensor of [batch, ..., channels] out as tokens."""
        return self.reshape(x, -1, channels)

    def pixels(self, tokens: Value, like: Value, channels: int) -> Value:
        """Undoes `tokens`, and gives a tensor of the shape of `like`."""
        return self.reshape_like(tokens, like)

    def concat(self, a: Value, b: Value, channels: tuple[int, int]) -> Value:
        """Joins two images that have these numbers of channels."""
        return self.graph.op("Concat", a, b, axis=self.axis_order.index("C"))

    def double(self, image: Value) -> Value:
        scales = self.graph.floats([1.0, *map(float, self._in_order(C=1, H=2, W=2))])
        nearest = {"mode": "nearest", "nearest_mode": "floor", "coordinate_transformation_mode": "asymmetric"}
        return self.graph.op("Resize", image, "", scales, **nearest)

    def double_and_conv(self, name: str, image: Value) -> Value:
        return self.conv(name, self.double(image))

    def upsample(self, name: str, image: Value, like: Value, crops_first: bool) -> Value:
        """Doubles and convolves. A nearest resize to 2n - 1 pixels is doubling without the last one."""
        if crops_first:
            return self.conv(name, self.crop(self.double(image), like))
        return self.crop(self.conv(name, self.double(image)), like)

    def gather_tokens(self, tokens: Value, batch: Value, rows: Value, channels: int) -> Value:
        """Takes the tokens of `batch` images, and returns those of the image that each of `rows` indexes."""
        return self.tokens(self.graph.op("Gather", self.reshape(tokens, batch, -1, channels), rows), channels)

    def by_runs(self, op_type: str, x: Value, values: Value) -> Value:
        """An elementwise operator on tensors of four axes, of which the third counts tokens in `x`.

        Those tokens are equal runs, and `values` has one row on that axis for each run.
        """
        runs = self.reshape(x, 0, 0, self.size(values, 2), -1, self.size(x, 3))
        rows = self.graph.op("Unsqueeze", values, self.graph.ints(3))
        return self.reshape_like(self.graph.op(op_type, runs, rows), x)

    def crop(self, image: Value, like: Value) -> Value:
        return self.crop_to(image, self.image_size(like))

    def crop_to(self, image: Value, size: Value) -> Value:
        graph, first = self.graph, self.axis_order.index("H")
        return graph.op("Slice", image, graph.ints(0, 0), size, graph.ints(first, first + 1))

    def image_size(self, image: Value) -> Value:
        first = self.axis_order.index("H")
        return self.graph.op("Shape", image, start=first, end=first + 2)

    def pad_far_sides(self, image: Value) -> Value:
        """Adds a row of zeros below the image, and a column to its right."""
        return self.graph.op("Pad", image, self.graph.ints(0, 0, 0, 0, 0, *self._in_order(C=0, H=1, W=1)))

    def add(self, a: Value, b: Value) -> Value:
        """Adds two tensors of one shape. A back end's fused addition does not broadcast."""
        return self.graph.op("Add", a, b)

    def add_control(self, x: Value, residual: Value) -> Value:
        """Adds an optional NCHW input, which has the size of `x` or else is zeros of [1, channels, 1, 1]."""
        return self.graph.op("Add", x, self.image_from("NCHW", residual))

    def reshape(self, x: Value, *shape: int | Value) -> Value:
        """Reshapes `x`. A `Value` in the shape holds one or more sizes that are known only at run time."""
        graph, fixed = self.graph, [size for size in shape if isinstance(size, int)]
        if len(fixed) == len(shape):
            return graph.op("Reshape", x, graph.ints(*fixed))
        sizes = (graph.ints(size) if isinstance(size, int) else size for size in shape)
        return graph.op("Reshape", x, graph.op("Concat", *sizes, axis=0))

    def head(self, x: Value, count: Value, axis: int = 0) -> Value:
        """Takes the first `count` elements along an axis."""
        return self.graph.op("Slice", x, self.graph.ints(0), count, self.graph.ints(axis))

    def span(self, x: Value, axis: int, start: int, stop: int = _TO_THE_END) -> Value:
        """Takes `start:stop` along an axis."""
        return self.graph.op("Slice", x, *map(self.graph.ints, (start, stop, axis)))

    def size(self, x: Value, axis: int) -> Value:
        return self.graph.op("Shape", x, start=axis, end=axis + 1)

    def reshape_like(self, x: Value, like: Value) -> Value:
        return self.graph.op("Reshape", x, self.graph.op("Shape", like))

    def widen(self, x: Value) -> Value:
        """Casts from the graph's precision to fp32, for sums of squares and scores, which overflow fp16."""
        return self._cast(x, Precision.FP32)

    def narrow(self, x: Value) -> Value:
        """Casts from fp32 to the graph's precision."""
        return self._cast(x, self.precision)

    def input(self, name: str, *axes: int | str) -> Value:
        return self.graph.input(name, self.precision, axes)

    def optional_input(self, name: str, *axes: int | str) -> Value:
        """Declares an input that a call may leave out. Use it only where it broadcasts.

        The graph then gets zeros, either at full size or with every dynamic axis one element long. So those
        axes get names of their own, which no runtime takes to be as long as another input's.
        """
        own = [axis if isinstance(axis, int) else f"{name}/{axis}" for axis in axes]
        return self.graph.input(name, self.precision, own, is_optional=True)

    def is_quantised(self, layer: str) -> bool:
        return f"{layer}.input_scale" in self._shapes

    def shape(self, weight: str) -> Shape:
        return self._shapes[weight]

    def weight(self, name: str) -> Value:
        return self.graph.weight(name, self.precision, self._shapes[name])

    def bias(self, layer: str) -> list[Value]:
        """Returns the layer's bias, or nothing if it has none."""
        return [self.weight(name)] if (name := f"{layer}.bias") in self._shapes else []

    def parameters(self, layer: str) -> list[Value]:
        """Returns the layer's weight, and its bias if it has one."""
        weight = [self.weight(name)] if (name := f"{layer}.weight") in self._shapes else []
        return weight + self.bias(layer)

    def _in_order(self, **sizes: int) -> list[int]:
        return [sizes[axis] for axis in self.axis_order[1:]]

    def _reorder(self, x: Value, old: AxisOrder, new: AxisOrder) -> Value:
        return x if old == new else self.graph.op("Transpose", x, perm=list(map(old.index, new)))

    def _cast(self, x: Value, to: Precision) -> Value:
        return x if self.precision is Precision.FP32 else self.graph.op("Cast", x, to=ELEMENT_TYPES[to])
