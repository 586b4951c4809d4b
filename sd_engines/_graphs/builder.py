"""A small writer of ONNX graphs. It knows nodes and names, and nothing about models."""

from collections.abc import Container, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from .._precision import Precision
from .weight_inputs import WeightInput

Value = str
"""A tensor in the graph, by its name."""

Axes = Sequence[int | str]

ELEMENT_TYPES = {
    Precision.FP32: TensorProto.FLOAT,
    Precision.FP16: TensorProto.FLOAT16,
    Precision.BF16: TensorProto.BFLOAT16,
}

# The newest versions that every supported runtime reads.
_OPSET = 17
_IR_VERSION = 8


class GraphBuilder:
    def __init__(self) -> None:
        self._nodes: list[onnx.NodeProto] = []
        self._inputs: dict[str, onnx.ValueInfoProto] = {}
        self._constants: dict[tuple[str, str], onnx.TensorProto] = {}

    def input(self, name: str, precision: Precision, axes: Axes) -> Value:
        self._inputs[name] = helper.make_tensor_value_info(name, ELEMENT_TYPES[precision], axes)
        return name

    def indices(self, name: str, axes: Axes) -> Value:
        self._inputs[name] = helper.make_tensor_value_info(name, TensorProto.INT32, axes)
        return name

    def weight(self, name: str, precision: Precision, shape: Sequence[int]) -> Value:
        return self.input(WeightInput((name,)).name, precision, shape)

    def ints(self, *values: int) -> Value:
        return self._constant(list(values), "int64")

    def floats(self, values: float | Sequence[Any]) -> Value:
        return self._constant(values, "float32")

    def op(self, op_type: str, *inputs: Value, **attributes: Any) -> Value:
        (output,) = self.op_with_outputs(1, op_type, *inputs, **attributes)
        return output

    def op_with_outputs(
        self, count: int, op_type: str, *inputs: Value, unused: Container[int] = (), **attributes: Any
    ) -> list[Value]:
        """`unused` has the positions of optional outputs that the node need not compute."""
        name = f"{op_type}_{len(self._nodes)}"
        outputs = ["" if index in unused else f"{name}:{index}" for index in range(count)]
        self._nodes.append(helper.make_node(op_type, inputs, outputs, name, **attributes))
        return outputs

    def finish(self, outputs: Mapping[str, tuple[Value, Axes]], precision: Precision) -> onnx.ModelProto:
        """Nodes that no output depends on are left out, so a fused node can take over from earlier ones."""
        nodes = [helper.make_node("Identity", [x], [name]) for name, (x, _) in outputs.items()]
        needed = {x for x, _ in outputs.values()}
        for node in reversed(self._nodes):
            if needed.intersection(node.output):
                needed.update(filter(None, node.input))
                nodes.insert(0, node)
        graph = helper.make_graph(
            nodes,
            "sd-engines",
            list(self._inputs.values()),
            [
                helper.make_tensor_value_info(name, ELEMENT_TYPES[precision], axes)
                for name, (_, axes) in outputs.items()
            ],
            [constant for constant in self._constants.values() if constant.name in needed],
        )
        domains = sorted({node.domain for node in nodes if node.domain})
        opsets = [helper.make_opsetid("", _OPSET), *(helper.make_opsetid(domain, 1) for domain in domains)]
        return helper.make_model(
            graph, opset_imports=opsets, ir_version=_IR_VERSION, producer_name="sd-engines"
        )

    def _constant(self, values: object, dtype: str) -> Value:
        key = (repr(values), dtype)
        if key not in self._constants:
            name = f"constant_{len(self._constants)}"
            self._constants[key] = numpy_helper.from_array(np.array(values, dtype), name)
        return self._constants[key].name
