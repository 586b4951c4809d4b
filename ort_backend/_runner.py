"""Runs a weight-free graph on torch's own memory.

Weights reach a session in one of two ways. As inputs, they are read in place and can change at no cost:
that is how CUDA keeps to one copy. As constants, the session repacks them into a copy of its own: that
is faster on the CPU, and on DirectML it saves an upload at every call. A baked engine has only constants.
"""

import contextlib
from collections.abc import Collection
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch

from .._graphs.baking import with_constants
from .._graphs.device_weights import DeviceWeights
from .._graphs.ports import Ports, Tensors
from .._machine import free_bytes, require_room, return_freed_memory
from .._weights.lazy import Weights
from ._providers import Provider, runtime_errors

_ROOM_TO_PACK = 1.05
"""A margin over the memory that packing is reckoned to need."""
_FATAL_ONLY = 4
_NUMPY_TYPES = {torch.float32: np.float32, torch.float16: np.float16}


class OrtRunner:
    def __init__(self, path: Path, provider: Provider) -> None:
        self._path = path
        self._provider = provider
        self._device = provider.device
        with runtime_errors("load the engine"):
            self._graph = onnx.load_from_string(path.read_bytes())
            self._ports = Ports(self._graph)
            self._smallest = {
                name: torch.zeros(port.shape(), dtype=port.dtype, device=self._device)
                for name, port in self._ports.inputs.items()
            }
        self._no_control = {name: x for name, x in self._smallest.items() if name.startswith("control.")}
        self._session: onnxruntime.InferenceSession | None = None
        self._io: onnxruntime.IOBinding | None = None
        self._is_packed = False
        self._weights: DeviceWeights | None = None
        self._last_size: torch.Size | None = None

    def copied(self, weights: Weights) -> Collection[str]:
        if not self._ports.weights:
            return weights.keys()
        return DeviceWeights(self._ports, weights, self._device).copied_sources()

    def bind(self, weights: Weights) -> None:
        if not self._ports.weights:
            self._load_baked()
            return
        self.unbind()
        with runtime_errors("load the engine"):
            fitted = DeviceWeights(self._ports, weights, self._device)
            if self._session is None and self._should_pack(fitted):
                self._session, self._is_packed = self._session_with_constants(fitted), True
                del fitted
                return_freed_memory(self._device)
                return
            if self._session is None:
                self._session = self._open_session(self._graph, self._provider.session_options())
        self._weights = fitted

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

    def unbind(self) -> None:
        self.trim()
        self._io = self._weights = None
        if self._is_packed:  # a session that takes weights as inputs holds none, and can stay
            self.close()

    def close(self) -> None:
        held_memory = self._session is not None
        self._io = self._weights = self._session = None
        self._is_packed = False
        if held_memory:
            return_freed_memory(self._device)

    def _run(self, inputs: Tensors, options: onnxruntime.RunOptions) -> torch.Tensor:
        assert self._session is not None, "bind() comes first"
        io, ports = self._io_with_weights(self._session), self._ports
        given = {name: ports.inputs[name].fitted(x, self._device) for name, x in inputs.items()}
        for name, tensor in (self._no_control | given).items():
            io.bind_input(name, *_place(tensor))
        batch, _, height, width = given["latent"].shape
        shape = ports.output.shape({"batch": batch, "height": height, "width": width})
        noise = torch.empty(shape, dtype=ports.output.dtype, device=self._device)
        io.bind_output(ports.output.name, *_place(noise))
        if self._device.type == "cuda":
            # The session has a stream of its own, and waits for that one before it returns.
            torch.cuda.current_stream(self._device).synchronize()
        self._session.run_with_iobinding(io, options)
        return noise

    def _io_with_weights(self, session: onnxruntime.InferenceSession) -> onnxruntime.IOBinding:
        if self._io is None or (self._weights and not self._weights.are_current()):
            self._io, io = None, session.io_binding()
            for name, tensor in (self._weights.tensors() if self._weights else {}).items():
                io.bind_input(name, *_place(tensor))
            self._io = io
        return self._io

    def _shrink_arena(self) -> None:
        """An arena shrinks only as a run ends. This run is stopped before its first kernel."""
        if self._io is not None and self._weights and self._weights.are_current():
            options = onnxruntime.RunOptions()
            options.add_run_config_entry("memory.enable_memory_arena_shrinkage", f"gpu:{self._device.index}")
            options.terminate, options.log_severity_level = True, _FATAL_ONLY
            with contextlib.suppress(RuntimeError):
                self._run(self._smallest, options)

    def _load_baked(self) -> None:
        if self._session is None:
            with runtime_errors("load the engine"):
                size_bytes = sum(file.stat().st_size for file in self._path.parent.iterdir())
                require_room(self._device, size_bytes, "loading the baked weights")
                self._session = self._open_session(self._path, self._provider.session_options())
            self._is_packed = True
            return_freed_memory(self._device)

    def _should_pack(self, weights: DeviceWeights) -> bool:
        if self._provider.kind != "cpu":
            return self._provider.kind == "directml"
        # The session copies every weight, and holds the convolutions twice while it reorders them.
        held = sum(port.size_bytes * (1 + (len(port.axes) == 4)) for port in self._ports.weights.values())
        return free_bytes(self._device) > _ROOM_TO_PACK * (held + weights.copy_bytes())

    def _session_with_constants(self, weights: DeviceWeights) -> onnxruntime.InferenceSession:
        tensors = weights.tensors()
        values = [onnxruntime.OrtValue.ortvalue_from_numpy(x.detach().numpy()) for x in tensors.values()]
        options = self._provider.session_options()
        options.add_external_initializers(list(tensors), values)
        return self._open_session(with_constants(self._graph, "memory")[0], options)

    def _open_session(
        self, graph: onnx.ModelProto | Path, options: onnxruntime.SessionOptions
    ) -> onnxruntime.InferenceSession:
        is_fp32 = self._ports.output.dtype == torch.float32
        source = str(graph) if isinstance(graph, Path) else graph.SerializeToString()
        return self._provider.open_session(source, options, exact_fp32=is_fp32)


def _place(x: torch.Tensor) -> tuple[str, int, type, tuple[int, ...], int]:
    """The arguments with which an `IOBinding` takes a tensor's memory as it is."""
    return x.device.type, x.device.index or 0, _NUMPY_TYPES[x.dtype], tuple(x.shape), x.data_ptr()
