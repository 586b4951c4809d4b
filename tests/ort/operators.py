"""ONNX Runtime's fused operators, written from their specification, for ONNX's own evaluator.

Each refuses what its CUDA kernel refuses. Like the kernels, they sum in fp32 and round their results.
"""

import numpy as np
import onnx
import torch
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun
from torch.nn import functional


def nhwc_conv(x, w, *, kernel_shape, pads, strides):
    assert list(w.shape[1:3]) == kernel_shape
    assert pads[:2] == pads[2:]
    return functional.conv2d(x.movedim(3, 1), w.movedim(3, 1), None, strides, pads[:2]).movedim(1, 3)


def fused_mat_mul(a, b, *, transB):
    return a @ (b.mT if transB else b)


def group_norm(x, gamma, beta, *, groups, epsilon, activation):
    batch, height, width, channels = x.shape
    assert channels // groups % 2 == 0
    assert channels // groups <= 512
    assert gamma.shape == beta.shape == (channels,)
    grouped = x.reshape(batch, height * width, groups, -1)
    variance, mean = torch.var_mean(grouped, dim=(1, 3), correction=0, keepdim=True)
    y = gamma * ((grouped - mean) / (variance + epsilon).sqrt()).reshape(x.shape) + beta
    return y * y.sigmoid() if activation else y


def skip_group_norm(x, gamma, beta, skip, bias, **attributes):
    assert (skip.shape, bias.shape) == ((len(x), x.shape[3]), (x.shape[3],))
    return group_norm(x + skip[:, None, None] + bias, gamma, beta, **attributes)


def skip_layer_normalization(x, skip, gamma, beta, bias, *, epsilon):
    assert x.ndim in (2, 3)
    assert x.shape == skip.shape
    total = x + skip + bias
    variance, mean = torch.var_mean(total, dim=-1, correction=0, keepdim=True)
    return (
        gamma * (total - mean) / (variance + epsilon).sqrt() + beta,
        mean,
        (variance + epsilon).rsqrt(),
        total,
    )


def multi_head_attention(query, key=None, value=None, *, num_heads, scale=None):
    if key is None:
        assert query.shape[2:4] == (num_heads, 3)
        query, key, value = query.unbind(3)
    elif value is None:
        assert key.shape[2:4] == (num_heads, 2)
        query, (key, value) = query.unflatten(2, (num_heads, -1)), key.unbind(3)
    else:
        query, key, value = (x.unflatten(2, (num_heads, -1)) for x in (query, key, value))
    assert query.shape[3] % 8 == 0, "this would take the kernel that holds every score"
    scores = torch.einsum("bqnh,bknh->bnqk", query, key) * (scale or query.shape[3] ** -0.5)
    return torch.einsum("bnqk,bknh->bqnh", scores.softmax(-1), value).flatten(2)


def gelu(x):
    return 0.5 * x * (1 + torch.erf(x / 2**0.5))


def fast_gelu(x, bias=None):
    assert bias is None or bias.shape == x.shape[-1:]
    return functional.gelu(x if bias is None else x + bias, approximate="tanh")


def quick_gelu(x, *, alpha):
    return x * (alpha * x).sigmoid()


def rotary_embedding(x, first_position, cos, sin, *, interleaved):
    """Each pair of channels is a complex number. The tables' width tells how wide a head is."""
    assert (first_position.tolist(), len(cos), x.ndim) == ([0], x.shape[1], 3)
    heads = x.unflatten(2, (-1, 2 * cos.shape[1]))
    pairs = heads.unflatten(3, (-1, 2)) if interleaved else heads.unflatten(3, (2, -1)).mT
    turned = torch.view_as_real(torch.view_as_complex(pairs.contiguous()) * torch.complex(cos, sin)[:, None])
    return (turned if interleaved else turned.mT).flatten(2)


def simplified_layer_normalization(x, scale, *, axis, epsilon):
    assert (axis, scale.shape) == (-1, x.shape[-1:])
    return x * (x.square().mean(-1, keepdim=True) + epsilon).rsqrt() * scale


def bias_split_gelu(x, bias):
    assert x.ndim == 3
    assert x.shape[2] in (2560, 5120, 6144, 10240, 12288)
    left, right = (x + bias).chunk(2, dim=2)
    return left * gelu(right)


def bias_add(x, bias, skip):
    assert x.ndim == 3
    assert (skip.shape, bias.shape) == (x.shape, x.shape[2:])
    return x + bias + skip


def resize(x, _roi, scales, *, mode, nearest_mode, coordinate_transformation_mode):
    """Standard, but the evaluator's own takes seconds."""
    assert (mode, nearest_mode, coordinate_transformation_mode) == ("nearest", "floor", "asymmetric")
    for axis, scale in enumerate(scales.tolist()):
        x = x.index_select(axis, (torch.arange(int(x.shape[axis] * scale)) / scale).long())
    return x


def pad(x, pads, *, mode="constant"):
    """Standard, but the evaluator's own takes no negative numbers."""
    sides = pads.long().view(2, -1).T.flip(0).flatten().tolist()
    return functional.pad(x, sides[:6], "replicate") if mode == "edge" else functional.pad(x, sides)


def _operator(compute, domain="com.microsoft"):
    def run(self, *inputs, **_):
        attributes = {each.name: getattr(self, each.name) for each in self.onnx_node.attribute}
        result = compute(*(x if x is None else torch.from_numpy(x.astype("f")) for x in inputs), **attributes)
        return tuple(
            y.numpy().astype(inputs[0].dtype) for y in (result if type(result) is tuple else [result])
        )

    name = compute.__name__.title().replace("_", "")
    return type(name, (OpRun,), {"op_domain": domain, "_run": run})


_FUSED = (
    *(nhwc_conv, fused_mat_mul, group_norm, skip_group_norm, skip_layer_normalization),
    *(multi_head_attention, gelu, fast_gelu, quick_gelu, bias_split_gelu, bias_add, rotary_embedding),
)
_OPERATORS = [
    *map(_operator, _FUSED),
    *(_operator(each, "") for each in (resize, pad, simplified_layer_normalization)),
]


def evaluator(graph):
    """A function from a graph's inputs, as tensors by name, to its outputs."""
    named = onnx.ModelProto()
    named.CopyFrom(graph)
    for node in named.graph.node:  # the evaluator would take an unnamed output for every unnamed input
        node.output[:] = [name or "unused" for name in node.output]
    reference = ReferenceEvaluator(named, new_ops=_OPERATORS)

    def evaluate(feeds):
        results = reference.run(None, {name: x.detach().numpy() for name, x in feeds.items()})
        return {
            name: torch.from_numpy(np.array(x))
            for name, x in zip(reference.output_names, results, strict=True)
        }

    return evaluate


def without_rounding(graph):
    """An fp16 graph has other nodes than an fp32 one. This computes the same nodes in fp32."""
    exact = onnx.ModelProto()
    exact.CopyFrom(graph)
    for value in (*exact.graph.input, *exact.graph.output):
        if value.type.tensor_type.elem_type != onnx.TensorProto.INT32:
            value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    for node in exact.graph.node:
        if node.op_type == "Cast" and node.attribute[0].i != onnx.TensorProto.INT32:
            node.attribute[0].i = onnx.TensorProto.FLOAT
    return exact
