"""Runs a weight-free graph on torch's own memory.

Weights reach a session in one of two ways. As inputs, they are read in place and can change at no cost:
that is how CUDA keeps to one copy. As constants, the session repacks them into a copy of its own: that
is faster on the CPU, and on DirectML it saves an upload at every call.
"""

from collections.abc import Mapping

import numpy as np
import onnx
import onnxruntime
import torch

from .._graphs.builder import WEIGHT_PREFIX
from .._machine import free_bytes, out_of_memory, return_freed_memory
from .._weights.lazy import Weights
from ._providers import Provider, runtime_errors

_DTYPES: dict[int, torch.dtype] = {
    onnx.TensorProto.FLOAT: torch.float32,
    onnx.TensorProto.FLOAT16: torch.float16,
}
_NUMPY_TYPES = {torch.float32: np.float32, torch.float16: np.float16}
_ROOM_TO_PACK = 1.05
"""A margin over the memory that packing is reckoned to need."""


class OrtRunner:
    def __init__(self, graph: bytes, provider: Provider) -> None:
        self._graph = graph
        self._provider = provider
        self._device = provider.device
        self._session: onnxruntime.InferenceSession | None = None
        self._io: onnxruntime.IOBinding | None = None
        self._weight_inputs: dict[str, torch.Tensor] = {}
        self._weight_addresses: list[int] = []
        self._last_latent_shape: torch.Size | None = None

        declared = onnx.load_from_string(graph).graph
        (self._output,) = declared.output
        self._dtypes = {value.name: _dtype(value) for value in declared.input}
        self._weight_names = [name for name in self._dtypes if name.startswith(WEIGHT_PREFIX)]
        self._no_control = {
            value.name: torch.zeros(1, _axes(value)[1], 1, 1, dtype=_dtype(value), device=self._device)
            for value in declared.input
            if value.name.startswith("control.")
        }

    def bind(self, weights: Weights) -> None:
        if self._weight_inputs:
            self._io, self._weight_inputs = None, {}  # such a session holds no weights, and can stay
        else:
            self.close()
        with runtime_errors("load the engine"):
            sources = {name: weights[name.removeprefix(WEIGHT_PREFIX)] for name in self._weight_names}
            if self._session is None and self._should_pack(sources):
                self._session = self._session_with_constants(sources)
            else:
                self._require_room(sources)
                self._weight_inputs = {name: self._usable(name, tensor) for name, tensor in sources.items()}
                self._session = self._session or self._provider.open_session(
                    self._graph, self._provider.session_options()
                )
            self._io, self._weight_addresses = self._session.io_binding(), []
        del sources
        if not self._weight_inputs:
            return_freed_memory(self._device)

    def run(self, inputs: Mapping[str, torch.Tensor]) -> torch.Tensor:
        if self._session is None or self._io is None:
            raise RuntimeError("bind() comes before run()")
        with runtime_errors("run the engine"):
            self._follow_weights()
            tensors = self._no_control | {name: self._usable(name, x) for name, x in inputs.items()}
            for name, tensor in tensors.items():
                self._io.bind_input(name, *self._place(tensor))

            batch, _, *size = latent_shape = tensors["latent"].shape
            shape = (batch, _axes(self._output)[1], *size)
            noise = torch.empty(shape, dtype=_dtype(self._output), device=self._device)
            self._io.bind_output(self._output.name, *self._place(noise))

            options = onnxruntime.RunOptions()
            if self._device.type == "cuda":
                # The session has a stream of its own, and waits for that one before it returns.
                torch.cuda.current_stream(self._device).synchronize()
                if latent_shape != self._last_latent_shape:
                    torch.cuda.empty_cache()
                    options.add_run_config_entry(
                        "memory.enable_memory_arena_shrinkage", f"gpu:{self._device.index}"
                    )
            self._last_latent_shape = latent_shape
            self._session.run_with_iobinding(self._io, options)
        return noise

    def close(self) -> None:
        held_memory = self._session is not None
        self._io, self._session, self._weight_inputs = None, None, {}
        if held_memory:
            return_freed_memory(self._device)

    def _should_pack(self, sources: Mapping[str, torch.Tensor]) -> bool:
        if self._provider.kind != "cpu":
            return self._provider.kind == "directml"
        # The session copies every weight, and holds the convolutions twice while it reorders them.
        convolutions = {name: tensor for name, tensor in sources.items() if tensor.ndim == 4}
        peak = self._size_bytes(sources) + self._size_bytes(convolutions) + self._copy_bytes(sources)
        return free_bytes(self._device) > _ROOM_TO_PACK * peak

    def _require_room(self, sources: Mapping[str, torch.Tensor]) -> None:
        """Windows spills a full GPU into system memory, and Linux kills the process: neither raises."""
        if (needed := self._copy_bytes(sources)) and needed > (free := free_bytes(self._device)):
            raise out_of_memory(f"the weights need {needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB are free")

    def _session_with_constants(self, sources: Mapping[str, torch.Tensor]) -> onnxruntime.InferenceSession:
        model = onnx.load_from_string(self._graph)
        for value in [value for value in model.graph.input if value.name in sources]:
            stub = model.graph.initializer.add(name=value.name, dims=_axes(value))
            stub.data_type, stub.data_location = value.type.tensor_type.elem_type, onnx.TensorProto.EXTERNAL
            stub.external_data.add(key="location", value="memory")
            model.graph.input.remove(value)

        arrays = [self._usable(name, tensor).detach().numpy() for name, tensor in sources.items()]
        options = self._provider.session_options()
        values = list(map(onnxruntime.OrtValue.ortvalue_from_numpy, arrays))
        options.add_external_initializers(list(sources), values)
        return self._provider.open_session(model.SerializeToString(), options)

    def _follow_weights(self) -> None:
        """A host may move a parameter off the GPU and back between calls, to a new address."""
        assert self._io is not None
        addresses = list(map(torch.Tensor.data_ptr, self._weight_inputs.values()))
        if addresses != self._weight_addresses:
            self._weight_inputs = {name: self._usable(name, x) for name, x in self._weight_inputs.items()}
            for name, tensor in self._weight_inputs.items():
                self._io.bind_input(name, *self._place(tensor))
            self._weight_addresses = list(map(torch.Tensor.data_ptr, self._weight_inputs.values()))

    def _usable(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """The very same object where it needs no conversion, so as never to pin memory that a host frees."""
        if self._is_usable(name, tensor):
            return tensor
        return tensor.detach().to(self._device, self._dtypes[name]).contiguous()

    def _is_usable(self, name: str, tensor: torch.Tensor) -> bool:
        return tensor.dtype == self._dtypes[name] and tensor.device == self._device and tensor.is_contiguous()

    def _size_bytes(self, tensors: Mapping[str, torch.Tensor]) -> int:
        return sum(tensor.numel() * self._dtypes[name].itemsize for name, tensor in tensors.items())

    def _copy_bytes(self, tensors: Mapping[str, torch.Tensor]) -> int:
        return self._size_bytes({name: x for name, x in tensors.items() if not self._is_usable(name, x)})

    def _place(self, tensor: torch.Tensor) -> tuple[str, int, type, tuple[int, ...], int]:
        device = self._device
        return (
            device.type,
            device.index or 0,
            _NUMPY_TYPES[tensor.dtype],
            tuple(tensor.shape),
            tensor.data_ptr(),
        )


def _dtype(value: onnx.ValueInfoProto) -> torch.dtype:
    return _DTYPES[value.type.tensor_type.elem_type]


def _axes(value: onnx.ValueInfoProto) -> list[int]:
    """A dynamic axis reads as 0."""
    return [axis.dim_value for axis in value.type.tensor_type.shape.dim]
