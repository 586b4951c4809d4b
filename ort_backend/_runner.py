"""Runs a weight-free graph on torch's own memory.

Weights reach a session in one of two ways. As inputs, they are read in place and can change at no cost:
that is how CUDA keeps to one copy. As constants, the session repacks them into a copy of its own: that
is faster on the CPU, and on DirectML it saves an upload at every call.
"""

import contextlib

import onnx
import onnxruntime
import torch

from .._graphs.builder import WEIGHT_PREFIX
from .._machine import free_bytes, out_of_memory, return_freed_memory
from .._weights.lazy import Weights
from ._ports import Ports, Tensors, axes, place
from ._providers import Provider, runtime_errors

_ROOM_TO_PACK = 1.05
"""A margin over the memory that packing is reckoned to need."""
_ROOM_TO_RUN_BYTES = 500_000_000
_FATAL_ONLY = 4


class OrtRunner:
    def __init__(self, graph: bytes, provider: Provider) -> None:
        self._graph = graph
        self._provider = provider
        self._device = provider.device
        with runtime_errors("load the engine"):
            self._ports = Ports(graph, self._device)
        self._session: onnxruntime.InferenceSession | None = None
        self._io: onnxruntime.IOBinding | None = None
        self._weight_inputs: Tensors = {}
        """The caller's own tensors. Empty while the session holds the weights as constants."""
        self._bound_weights: Tensors = {}
        self._bound_from: list[int] = []
        self._last_size: torch.Size | None = None

    def bind(self, weights: Weights) -> None:
        if not self._weight_inputs:
            self.close()  # a session that takes weights as inputs holds none, and can stay
        self._drop_bound_weights()
        with runtime_errors("load the engine"):
            sources = {name: weights[name.removeprefix(WEIGHT_PREFIX)] for name in self._ports.weight_names}
            if self._session is None and self._should_pack(sources):
                self._session = self._session_with_constants(sources)
                sources = {}
                return_freed_memory(self._device)
            elif self._session is None:
                self._session = self._open_session(self._graph, self._provider.session_options())
        self._weight_inputs = sources

    def run(self, inputs: Tensors) -> torch.Tensor:
        with runtime_errors("run the engine"):
            size = inputs["latent"].shape[2:]
            if size != self._last_size and self._device.type == "cuda":
                # Neither allocator can use the blocks that the other keeps from the last size.
                self._shrink_arena()
                torch.cuda.empty_cache()
            self._last_size = size
            return self._run(inputs, onnxruntime.RunOptions())

    def trim(self) -> None:
        if self._device.type == "cuda":
            self._shrink_arena()
        self._drop_bound_weights()

    def close(self) -> None:
        held_memory = self._session is not None
        self._drop_bound_weights()
        self._session, self._weight_inputs = None, {}
        if held_memory:
            return_freed_memory(self._device)

    def _run(self, inputs: Tensors, options: onnxruntime.RunOptions) -> torch.Tensor:
        assert self._session is not None, "bind() comes first"
        io = self._io_with_weights(self._session)
        tensors = self._ports.no_control | self._ports.fitted(inputs)
        for name, tensor in tensors.items():
            io.bind_input(name, *place(tensor))
        noise = self._ports.new_output(tensors["latent"])
        io.bind_output(self._ports.output_name, *place(noise))
        if self._device.type == "cuda":
            # The session has a stream of its own, and waits for that one before it returns.
            torch.cuda.current_stream(self._device).synchronize()
        self._session.run_with_iobinding(io, options)
        return noise

    def _io_with_weights(self, session: onnxruntime.InferenceSession) -> onnxruntime.IOBinding:
        if self._io is None or self._addresses() != self._bound_from:
            self._drop_bound_weights()
            self._require_room(self._ports.copy_bytes(self._weight_inputs))
            self._bound_weights, self._bound_from = self._ports.fitted(self._weight_inputs), self._addresses()
            io = session.io_binding()
            for name, tensor in self._bound_weights.items():
                io.bind_input(name, *place(tensor))
            self._io = io
        return self._io

    def _addresses(self) -> list[int]:
        """A host may move a parameter off the GPU and back between calls."""
        return list(map(torch.Tensor.data_ptr, self._weight_inputs.values()))

    def _drop_bound_weights(self) -> None:
        self._io, self._bound_weights = None, {}

    def _shrink_arena(self) -> None:
        """An arena shrinks only as a run ends. This run is stopped before its first kernel."""
        if self._io is not None and self._addresses() == self._bound_from:
            options = onnxruntime.RunOptions()
            options.add_run_config_entry("memory.enable_memory_arena_shrinkage", f"gpu:{self._device.index}")
            options.terminate, options.log_severity_level = True, _FATAL_ONLY
            with contextlib.suppress(RuntimeError):
                self._run(self._ports.smallest, options)

    def _require_room(self, copy_bytes: int) -> None:
        """Windows spills a full GPU into system memory, and Linux kills the process: neither raises."""
        if copy_bytes and copy_bytes + _ROOM_TO_RUN_BYTES > (free := free_bytes(self._device)):
            raise out_of_memory(
                f"converting the weights takes {copy_bytes / 1e9:.1f} GB, and {free / 1e9:.1f} GB are free"
            )

    def _should_pack(self, sources: Tensors) -> bool:
        if self._provider.kind != "cpu":
            return self._provider.kind == "directml"
        # The session copies every weight, and holds the convolutions twice while it reorders them.
        ports, convolutions = self._ports, {name: x for name, x in sources.items() if x.ndim == 4}
        peak = ports.size_bytes(sources) + ports.size_bytes(convolutions) + ports.copy_bytes(sources)
        return free_bytes(self._device) > _ROOM_TO_PACK * peak

    def _session_with_constants(self, sources: Tensors) -> onnxruntime.InferenceSession:
        model = onnx.load_from_string(self._graph)
        for value in [value for value in model.graph.input if value.name in sources]:
            stub = model.graph.initializer.add(name=value.name, dims=axes(value))
            stub.data_type, stub.data_location = value.type.tensor_type.elem_type, onnx.TensorProto.EXTERNAL
            stub.external_data.add(key="location", value="memory")
            model.graph.input.remove(value)

        arrays = [tensor.detach().numpy() for tensor in self._ports.fitted(sources).values()]
        values = list(map(onnxruntime.OrtValue.ortvalue_from_numpy, arrays))
        options = self._provider.session_options()
        options.add_external_initializers(list(sources), values)
        return self._open_session(model.SerializeToString(), options)

    def _open_session(
        self, graph: bytes, options: onnxruntime.SessionOptions
    ) -> onnxruntime.InferenceSession:
        return self._provider.open_session(graph, options, exact_fp32=self._ports.dtype == torch.float32)
