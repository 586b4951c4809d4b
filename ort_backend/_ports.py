"""A graph's inputs and output, and how torch tensors are made to fit them."""

from collections.abc import Mapping

import numpy as np
import onnx
import torch

from .._graphs.builder import WEIGHT_PREFIX

Tensors = Mapping[str, torch.Tensor]

_DTYPES: dict[int, torch.dtype] = {
    onnx.TensorProto.FLOAT: torch.float32,
    onnx.TensorProto.FLOAT16: torch.float16,
}
_NUMPY_TYPES = {torch.float32: np.float32, torch.float16: np.float16}


class Ports:
    def __init__(self, graph: bytes, device: torch.device) -> None:
        declared = onnx.load_from_string(graph).graph
        (output,) = declared.output
        self.output_name, self.dtype, self._output_channels = output.name, _dtype(output), axes(output)[1]
        self._device = device
        self._dtypes = {value.name: _dtype(value) for value in declared.input}
        self.weight_names = [name for name in self._dtypes if name.startswith(WEIGHT_PREFIX)]
        self.smallest = {
            value.name: torch.zeros([size or 1 for size in axes(value)], dtype=_dtype(value), device=device)
            for value in declared.input
            if not value.name.startswith(WEIGHT_PREFIX)
        }
        """Zeros for every input of a call, one element long on each dynamic axis."""
        self.no_control = {name: x for name, x in self.smallest.items() if name.startswith("control.")}

    def fitted(self, tensors: Tensors) -> dict[str, torch.Tensor]:
        """A tensor that fits stays the very same object: an alias would pin memory that its host frees."""
        return {
            name: x if self._fits(name, x) else x.detach().to(self._device, self._dtypes[name]).contiguous()
            for name, x in tensors.items()
        }

    def new_output(self, latent: torch.Tensor) -> torch.Tensor:
        batch, _, *size = latent.shape
        return torch.empty(batch, self._output_channels, *size, dtype=self.dtype, device=self._device)

    def size_bytes(self, tensors: Tensors) -> int:
        return sum(x.numel() * self._dtypes[name].itemsize for name, x in tensors.items())

    def copy_bytes(self, tensors: Tensors) -> int:
        """The memory that `fitted` would take."""
        return self.size_bytes({name: x for name, x in tensors.items() if not self._fits(name, x)})

    def _fits(self, name: str, x: torch.Tensor) -> bool:
        return x.dtype == self._dtypes[name] and x.device == self._device and x.is_contiguous()


def place(x: torch.Tensor) -> tuple[str, int, type, tuple[int, ...], int]:
    """The arguments with which an `IOBinding` takes a tensor's memory as it is."""
    return x.device.type, x.device.index or 0, _NUMPY_TYPES[x.dtype], tuple(x.shape), x.data_ptr()


def axes(value: onnx.ValueInfoProto) -> list[int]:
    """A dynamic axis reads as 0."""
    return [axis.dim_value for axis in value.type.tensor_type.shape.dim]


def _dtype(value: onnx.ValueInfoProto) -> torch.dtype:
    return _DTYPES[value.type.tensor_type.elem_type]
