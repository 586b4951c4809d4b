"""What the real builder's log must say of a sound plan."""

import math

import onnx

from sd_engines._base.precision import Precision
from sd_engines._base.profiles import CallShape
from sd_engines._graphs.ports import Ports
from sd_engines._models.architecture import Role
from sd_engines._runtime.engine_graphs import stems
from sd_engines.trt_backend._build_log import HEADING
from sd_engines.trt_backend._builder import UNUSED_INPUT
from sd_engines.trt_backend._kernels import read_kernels, read_scratch_bytes

MOST_LIVE_TENSORS = 16
"""Of the size of the largest one. A builder that has lost track of an axis plans for hundreds."""
WORKSPACE_BYTES = 32 * 2**20
"""The builder reserves megabytes for its kernels, however small the model."""


def split(log):
    """The log of each plan."""
    return log.getvalue().split(HEADING)[1:]


def assert_sound(log, engine, architecture):
    """It is bounded, and every attention has a fused kernel but LTX-Video's on the text, which has a mask."""
    assert_bounded(log, engine, architecture)
    for text, graph in zip(split(log), _graphs(engine), strict=True):
        fused = sum("_gemm_mha_" in kernel.name for kernel in read_kernels(text))
        attentions = sum(node.op_type == "Softmax" for node in graph.graph.node)
        assert fused == (attentions // 2 if "LTX" in engine.family else attentions), (fused, attentions)


def assert_bounded(log, engine, architecture):
    """There is no warning, and the scratch memory is in proportion to the largest shapes of the profile."""
    for text, graph in zip(split(log), _graphs(engine), strict=True):
        warnings = [line for line in text.splitlines() if line.startswith(("[WARNING]", "[ERROR]"))]
        assert all(map(UNUSED_INPUT.search, warnings)), warnings
        assert read_kernels(text)
        profiles = architecture.limits.spans(engine.recipe.profile)
        for bound, span in zip(read_scratch_bytes(text), profiles, strict=True):
            largest = _largest_tensor_bytes(architecture, Ports(graph), span, engine.recipe.precision)
            assert 0 < bound < MOST_LIVE_TENSORS * largest + WORKSPACE_BYTES, (bound, largest)


def _graphs(engine):
    return [onnx.load(engine.folder / f"{stem}.onnx") for stem in stems(engine)]


def _largest_tensor_bytes(architecture, ports, span, precision):
    """Of an input, an activation, or the fp32 scores of an attention that is not meant to be fused."""
    shape, sizes = CallShape(*(axis.max for axis in span)), architecture.limits.corners(span)[-1]
    counts = [math.prod(port.shape_in(sizes)) for port in ports.inputs.values()]
    counts.append(shape.unet_batch * architecture.limits.peak_channels * shape.cells)
    scores = 0
    if precision is Precision.FP32:
        scores = architecture.limits.peak_scores * shape.cells**2
    elif architecture.role is Role.TEXT_ENCODER:
        scores = architecture.heads * shape.context_length**2
    elif "views" in sizes:
        scores = architecture.heads * max(1, architecture.most_views) * sizes["tokens"]
        scores *= shape.context_length
    return max(max(counts) * precision.dtype.itemsize, 4 * shape.unet_batch * scores)
