"""A small writer of ONNX graphs. It knows nodes and names, and nothing about models.

`onnx` is imported only to write: where its installation has failed, the extension must still load to say so.
"""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from .._base.precision import Precision
from .weight_inputs import WeightInput

if TYPE_CHECKING:
    import onnx

Graph: TypeAlias = "onnx.ModelProto"

Value = str
"""The name of a tensor in the graph."""

Axes = Sequence[int | str]

# As the standard numbers them.
ELEMENT_TYPES = {
    Precision.FP32: 1,
    Precision.FP16: 10,
    Precision.BF16: 16,
    Precision.INT8: 3,
    Precision.FP8: 17,
}
INDEX_TYPE = 6
UNSIGNED_TYPE = 2
UNSIGNED_ZERO = 128
"""The zero point of signed values that are held in unsigned bytes."""

CONTRIB = "com.microsoft"
"""The domain of the operators that ONNX Runtime adds to the standard."""

_OPTIONAL_INPUTS = "optional_inputs"
"""The key of the metadata entry in which a graph lists its optional inputs, one on each line."""

_OPSET = 17
"""The newest opset that every supported runtime reads."""
QUANTISED_OPSET = 19
"""The first opset that quantises fp16 and has FP8."""
ATTENTION_OPSET = 23
"""The first opset with a standard operator for attention."""
_IR_VERSIONS = {_OPSET: 8, QUANTISED_OPSET: 9, ATTENTION_OPSET: 11}


class GraphBuilder:
    def __init__(self) -> None:
        self.opset = _OPSET
        self._nodes: list[onnx.NodeProto] = []
        self._inputs: dict[str, onnx.ValueInfoProto] = {}
        self._optional: set[str] = set()
        self._constants: dict[tuple[str, str], onnx.TensorProto] = {}

    def input(self, name: str, precision: Precision, axes: Axes, is_optional: bool = False) -> Value:
        """Declares an input. A call may leave out an optional one, and the graph then gets zeros for it."""
        if is_optional:
            self._optional.add(name)
        return self._input(name, ELEMENT_TYPES[precision], axes)

    def indices(self, name: str, axes: Axes) -> Value:
        return self._input(name, INDEX_TYPE, axes)

    def weight(self, name: str, precision: Precision, shape: Sequence[int]) -> Value:
        return self.input(WeightInput((name,)).name, precision, shape)

    def ints(self, *values: int) -> Value:
        return self.constant(list(values), "int64")

    def floats(self, values: float | Sequence[Any]) -> Value:
        return self.constant(values, "float32")

    def constant(self, values: object, dtype: str) -> Value:
        from onnx import numpy_helper

        key = (repr(values), dtype)
        if key not in self._constants:
            name = f"constant_{len(self._constants)}"
            self._constants[key] = numpy_helper.from_array(np.array(values, dtype), name)
        return self._constants[key].name

    def zero(self, precision: Precision) -> Value:
        """Makes a zero point in a one-byte type. Each is a new constant, so that a runtime can rewrite it."""
        from onnx import TensorProto

        tensor = TensorProto(
            name=f"zero_{len(self._constants)}", data_type=ELEMENT_TYPES[precision], raw_data=b"\0"
        )
        return self._constants.setdefault((tensor.name, ""), tensor).name

    def op(self, op_type: str, *inputs: Value, **attributes: Any) -> Value:
        (output,) = self.op_with_outputs(1, op_type, *inputs, **attributes)
        return output

    def op_with_outputs(
        self, count: int, op_type: str, *inputs: Value, unused: Container[int] = (), **attributes: Any
    ) -> list[Value]:
        """Adds a node. `unused` has the positions of optional outputs that it need not compute."""
        from onnx import helper

        if self.opset > _OPSET and op_type == "Split":
            attributes["num_outputs"] = count
        if self.opset > _OPSET and op_type.startswith("Reduce") and "axes" in attributes:
            inputs += (self.ints(*attributes.pop("axes")),)
        name = f"{op_type}_{len(self._nodes)}"
        outputs = ["" if index in unused else f"{name}:{index}" for index in range(count)]
        self._nodes.append(helper.make_node(op_type, inputs, outputs, name, **attributes))
        return outputs

    def finish(self, outputs: Mapping[str, tuple[Value, Axes]], precision: Precision) -> Graph:
        """Returns the graph without its dead nodes, so that a fused node can replace earlier ones."""
        from onnx import helper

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
        opsets = [
            helper.make_opsetid("", self.opset),
            *(helper.make_opsetid(domain, 1) for domain in domains),
        ]
        model = helper.make_model(
            graph, opset_imports=opsets, ir_version=_IR_VERSIONS[self.opset], producer_name="sd-engines"
        )
        if self._optional != optional_inputs(model):
            model.metadata_props.add(key=_OPTIONAL_INPUTS, value="\n".join(sorted(self._optional)))
        return model

    def _input(self, name: str, element_type: int, axes: Axes) -> Value:
        from onnx import helper

        self._inputs[name] = helper.make_tensor_value_info(name, element_type, axes)
        return name


def optional_inputs(graph: Graph) -> set[str]:
    """Returns the inputs that a graph declares optional.

    Stores hold UNet graphs from before there was a declaration, so a graph without one has the residuals of
    a ControlNet and a T2I-Adapter as its optional inputs. Where that is right, the builder writes none.
    """
    for entry in graph.metadata_props:
        if entry.key == _OPTIONAL_INPUTS:
            return set(entry.value.splitlines())
    return {value.name for value in graph.graph.input if value.name.startswith(("control.", "adapter."))}
