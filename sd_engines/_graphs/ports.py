"""A graph's inputs and outputs, and how torch tensors are made to fit them.

The name of a dynamic axis says how long it is, so a graph alone tells the shapes of its outputs.
"height" is one of a call's sizes. "height_2" is that halved twice and rounded up; "frames*8-7" is a multiple.
The axes of an optional input start with its name, as in "scale/batch" or "control_batch", because they may be
one element long when a call leaves it out. Stores hold graphs, so every form must keep its meaning.
"""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Container, Mapping
from typing import TYPE_CHECKING, NamedTuple

import torch

from .._base.errors import EngineError
from .._base.precision import FLOATS, Precision
from .builder import ELEMENT_TYPES, INDEX_TYPE, UNSIGNED_TYPE, UNSIGNED_ZERO, optional_inputs
from .guidance import DISTINCT, SOURCE_ROWS, is_paired, with_row_indices
from .weight_inputs import WEIGHT_PREFIX, WeightInput

if TYPE_CHECKING:
    import onnx

Tensors = Mapping[str, torch.Tensor]

_DTYPES: dict[int, torch.dtype] = {ELEMENT_TYPES[precision]: precision.dtype for precision in FLOATS} | {
    INDEX_TYPE: torch.int32,
    UNSIGNED_TYPE: torch.uint8,
    ELEMENT_TYPES[Precision.INT8]: torch.int8,
    ELEMENT_TYPES[Precision.FP8]: torch.float8_e4m3fn,
}
_GPU_ALIGNMENT_BYTES = 256
"""The alignment that TensorRT requires. torch's allocations have it, and views into them may not."""


Sizes = Mapping[str, int]

_FORM = re.compile(r"(?:control_|adapter_|.+/)?([a-z_]+?)(?:_(\d+))?(?:\*(\d+))?(?:-(\d+))?")


class Axis(NamedTuple):
    size: str
    halvings: int
    factor: int
    less: int

    def length_in(self, sizes: Sizes) -> int:
        return math.ceil(sizes[self.size] / (1 << self.halvings)) * self.factor - self.less

    def size_at(self, length: int) -> int:
        """Returns the largest size at which the axis has this length."""
        return (length + self.less) // self.factor << self.halvings


@functools.cache
def parse_axis(name: str) -> Axis:
    match = _FORM.fullmatch(name)
    assert match, name
    return Axis(match[1], int(match[2] or 0), int(match[3] or 1), int(match[4] or 0))


class Port(NamedTuple):
    name: str
    dtype: torch.dtype
    axes: tuple[int | str, ...]
    """The length of each fixed axis, and the name of each dynamic one."""
    is_optional: bool = False
    """Whether a call may leave this input out, so that the graph gets zeros for it."""

    @classmethod
    def of(cls, value: onnx.ValueInfoProto, is_optional: bool = False) -> Port:
        tensor = value.type.tensor_type
        axes = tuple(axis.dim_param or axis.dim_value for axis in tensor.shape.dim)
        return cls(value.name, _DTYPES[tensor.elem_type], axes, is_optional)

    def shape(self) -> tuple[int, ...]:
        """Returns the shape in which every dynamic axis is one element long."""
        return tuple(axis if isinstance(axis, int) else 1 for axis in self.axes)

    def shape_in(self, sizes: Sizes) -> tuple[int, ...]:
        return tuple(
            axis if isinstance(axis, int) else parse_axis(axis).length_in(sizes) for axis in self.axes
        )

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape()) * self.dtype.itemsize

    def takes(self, x: torch.Tensor, device: torch.device) -> bool:
        is_aligned = device.type == "cpu" or x.data_ptr() % _GPU_ALIGNMENT_BYTES == 0
        return x.dtype == self.dtype and x.device == device and x.is_contiguous() and is_aligned

    def fitted(self, x: torch.Tensor, device: torch.device) -> torch.Tensor:
        """Converts a tensor if need be. One that fits is returned itself, since an alias would pin memory."""
        if self.takes(x, device):
            return x
        copy = torch.empty(x.shape, dtype=self.dtype, device=device).copy_(x.detach())
        return copy.add_(UNSIGNED_ZERO) if self.dtype == torch.uint8 else copy


class Ports:
    def __init__(self, graph: onnx.ModelProto) -> None:
        self.outputs = list(map(Port.of, graph.graph.output))
        optional = optional_inputs(graph)
        inputs = [Port.of(value, value.name in optional) for value in graph.graph.input]
        self.inputs = {port.name: port for port in inputs if not port.name.startswith(WEIGHT_PREFIX)}
        self.weights = {WeightInput.parse(port.name): port for port in inputs if port.name not in self.inputs}
        self._required = {name for name, port in self.inputs.items() if not port.is_optional}

    def completed(self, inputs: Tensors) -> Tensors:
        """Returns a call's inputs with exactly those index inputs for guidance pairs that the graph takes."""
        require_known(inputs, self.inputs)
        if DISTINCT in self.inputs and DISTINCT not in inputs:
            inputs = with_row_indices(inputs, bool(is_paired(inputs)))
        if missing := self._required - inputs.keys():
            raise EngineError(f"The call lacks {min(missing)}, which the engine needs.")
        unused = {DISTINCT, SOURCE_ROWS} - self.inputs.keys()
        return {name: x for name, x in inputs.items() if name not in unused}

    def sizes_of(self, inputs: Tensors) -> Sizes:
        """Returns the call's dynamic sizes, each from the first input that has it."""
        sizes: dict[str, int] = {}
        for name, x in inputs.items():
            if not (port := self.inputs[name]).is_optional:
                for label, length in zip(port.axes, x.shape, strict=False):
                    if isinstance(label, str):
                        axis = parse_axis(label)
                        sizes.setdefault(axis.size, axis.size_at(length))
        return sizes


def require_known(inputs: Tensors, known: Container[str]) -> None:
    """Raises for an input that the engine does not have, because to ignore it would give a wrong result."""
    for name in inputs:
        if name not in known and name not in (DISTINCT, SOURCE_ROWS) and not name.startswith(WEIGHT_PREFIX):
            raise EngineError(f"The call passes {name}, which the engine does not take.")


def lead_shape(inputs: Tensors) -> torch.Size:
    """Returns the shape of a call's first input. From its third axis on, that is the size of the image."""
    return next(iter(inputs.values())).shape


def latent_cells(inputs: Tensors) -> int:
    """Counts the latent pixels in all of a call's images, taking its batch for one of guidance pairs."""
    batch, _, *size = lead_shape(inputs)
    return math.ceil(batch / 2) * math.prod(size)


def fill(buffer: torch.Tensor, x: torch.Tensor) -> None:
    """Copies without blocking, since a blocking copy from the CPU would wait for the GPU's earlier work."""
    buffer.copy_(x.detach(), non_blocking=buffer.is_cuda)
