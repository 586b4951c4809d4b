"""Picks the integer kernels that are right on this processor.

The quick ones multiply unsigned activations by signed weights. An x86 processor without VNNI sums pairs of
those products in 16 bits, which saturates. There the weights must be unsigned too, which is slower.
"""

import functools

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import helper, numpy_helper
from packaging.version import Version

from .._base.errors import EngineError
from .._base.precision import Precision
from .._graphs.builder import CONTRIB, QUANTISED_OPSET, UNSIGNED_TYPE, UNSIGNED_ZERO, GraphBuilder
from .._graphs.weight_inputs import WEIGHT_PREFIX, WeightInput
from ._channels_last_layers import INTEGER_PRODUCT
from ._providers import Provider

_PROBE_SHAPE = (67, 256, 80)
"""The rows, the depth and the columns, which are enough to reach every kernel's widest tiles."""
_FIRST_TO_ADD_BYTES = Version("1.21")


@functools.cache
def needs_unsigned_weights() -> bool:
    """Raises if neither kind of kernel is right, as some releases' are not on processors with AMX."""
    for is_unsigned in (False, True):
        if _multiplies_exactly(is_unsigned):
            return is_unsigned
    raise EngineError(
        f"ONNX Runtime {onnxruntime.__version__} multiplies integers wrongly on this processor.",
        remedy="Update ONNX Runtime, or use another precision.",
    )


def with_unsigned_weights(model: onnx.ModelProto) -> onnx.ModelProto:
    """Gives each integer product an unsigned weight. The runtime does that only for constants.

    A weight that is copied anyway becomes an unsigned input, so it is converted once, as it is bound. One
    that is read in place is converted at each call.
    """
    # A sum wraps around, and is quicker than flipping the sign bit.
    flip = "Add" if Version(onnxruntime.__version__) >= _FIRST_TO_ADD_BYTES else "BitwiseXor"
    zero = numpy_helper.from_array(np.array(UNSIGNED_ZERO, "uint8"), "unsigned_zero")
    converted = onnx.ModelProto()
    converted.CopyFrom(model)
    converted.graph.initializer.append(zero)
    del converted.graph.node[:]
    copies = {value.name: value for value in converted.graph.input if _is_copied(value.name)}
    for node in model.graph.node:
        if node.op_type == "Reshape" and node.input[0] in copies:
            copies[node.output[0]] = copies[node.input[0]]
        if node.op_type == INTEGER_PRODUCT:
            activations, weight, *scales, activations_zero = node.input
            if weight in copies:
                copies[weight].type.tensor_type.elem_type = UNSIGNED_TYPE
            else:
                bits, unsigned = f"{node.name}/bits", f"{node.name}/unsigned"
                converted.graph.node.append(helper.make_node("Cast", [weight], [bits], to=UNSIGNED_TYPE))
                converted.graph.node.append(helper.make_node(flip, [bits, zero.name], [unsigned]))
                weight = unsigned
            operands = [activations, weight, *scales, activations_zero, zero.name]
            node = helper.make_node(INTEGER_PRODUCT, operands, node.output, node.name, domain=CONTRIB)
        converted.graph.node.append(node)
    return converted


def _is_copied(name: str) -> bool:
    return name.startswith(WEIGHT_PREFIX) and not WeightInput.parse(name).is_a_view


def _multiplies_exactly(is_unsigned: bool) -> bool:
    graph, provider, (rows, depth, columns) = (
        GraphBuilder(),
        Provider("cpu", torch.device("cpu")),
        _PROBE_SHAPE,
    )
    graph.opset = QUANTISED_OPSET
    one, zero = graph.floats(1.0), graph.constant(UNSIGNED_ZERO, "uint8")
    rounded = graph.op("QuantizeLinear", graph.input("x", Precision.FP32, [rows, depth]), one, zero)
    operands = rounded, graph.input("weight", Precision.INT8, [depth, columns]), one, one, zero
    probe = graph.finish(
        {"y": (graph.op(INTEGER_PRODUCT, *operands, domain=CONTRIB), [rows, columns])}, Precision.FP32
    )
    probe = with_unsigned_weights(probe) if is_unsigned else probe
    session = provider.open_session(probe.SerializeToString(), provider.session_options())
    random = np.random.default_rng(0)
    x, weight = (random.integers(-127, 128, shape) for shape in ((rows, depth), (depth, columns)))
    (result,) = session.run(None, {"x": x.astype(np.float32), "weight": weight.astype(np.int8)})
    return bool((result == x @ weight).all())
