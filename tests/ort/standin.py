"""Makes the CPU pass for a GPU with ONNX Runtime's CUDA provider on it.

A session reads and writes memory by address, once its stream gets to the run, and computes with reference
operators. It refuses what the real one was seen to refuse, and what would corrupt memory on a GPU.
"""

import ctypes
import inspect
import math
import weakref
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch

from sd_engines.ort_backend import _backend, _providers
from tests.ort.operators import evaluator
from tests.support.standins import cuda

_REAL_SESSION, _REAL_OPTIONS = onnxruntime.InferenceSession, onnxruntime.SessionOptions


class Gpu:
    def __init__(self, driver):
        self.cuda = driver
        self.sessions = weakref.WeakSet()
        self.opened = self.plans = 0
        self.largest_batch = math.inf

    @property
    def arenas(self):
        return sum(bool(session.arena) for session in self.sessions)


class SessionOptions(_REAL_OPTIONS):
    def __init__(self):
        super().__init__()
        self.shared = {}

    def add_initializer(self, name, value):
        super().add_initializer(name, value)
        self.shared[name] = weakref.ref(value)


class IOBinding:
    def __init__(self):
        self.inputs, self.outputs = {}, {}

    def bind_input(self, name, device_type, device_id, element_type, shape, buffer_ptr):
        self.inputs[name] = (element_type, shape, buffer_ptr)

    def bind_output(self, name, device_type, device_id, element_type, shape, buffer_ptr):
        self.outputs[name] = (element_type, shape, buffer_ptr)


class Session:
    def __init__(self, gpu, path_or_bytes, options, settings):
        is_file = isinstance(path_or_bytes, str)
        graph = onnx.load_from_string(Path(path_or_bytes).read_bytes() if is_file else path_or_bytes)
        constants = {constant.name: constant for constant in graph.graph.initializer}
        assert all(node.input[1] in constants for node in graph.graph.node if node.op_type == "NhwcConv")
        for name, constant in constants.items():
            if constant.external_data:
                assert Path(path_or_bytes).with_name(constant.external_data[0].value).exists()
            if name in options.shared:
                graph.graph.initializer.remove(constant)
        if is_file:
            onnx.load_external_data_for_model(graph, str(Path(path_or_bytes).parent))

        self._gpu, self._stream, self._shared = gpu, int(settings["user_compute_stream"]), options.shared
        read = {name for node in graph.graph.node for name in node.input}
        self._axes = {x.name: x.type.tensor_type.shape.dim for x in graph.graph.input if x.name in read}
        self._evaluate = evaluator(graph)
        self._planned_for, self._epoch = None, 0
        self.arena = set()
        """The shapes of the calls that it has grown for."""
        gpu.sessions.add(self)
        gpu.opened += 1

    def get_providers(self):
        return ["CUDAExecutionProvider", "CPUExecutionProvider"]

    def disable_fallback(self):
        pass

    def io_binding(self):
        return IOBinding()

    def run_with_iobinding(self, iobinding, run_options=None):
        gpu, inputs, outputs = self._gpu, dict(iobinding.inputs), dict(iobinding.outputs)
        stream = gpu.cuda.streams[self._stream]
        assert inputs.keys() <= self._axes.keys(), "an input that no node reads would be copied to the host"
        for name, axes in self._axes.items():
            if any(axis.dim_value not in (0, size) for axis, size in zip(axes, inputs[name][1], strict=True)):
                raise RuntimeError(f"Got invalid dimensions for input: {name}")
        if run_options.terminate:
            if run_options.get_run_config_entry("memory.enable_memory_arena_shrinkage").startswith("gpu:"):
                assert not stream.queued
                self.arena, self._epoch = set(), self._epoch + 1
            raise RuntimeError("Exiting due to terminate flag being set to true.")
        assert run_options.get_run_config_entry("disable_synchronize_execution_providers") == "1"

        shapes = tuple(shape for _, shape, _ in inputs.values())
        assert stream.capture is None or shapes in self.arena, "a capture must not allocate"
        self.arena.add(shapes)
        if (latent := inputs[next(iter(self._axes))][1])[0] > gpu.largest_batch:
            raise RuntimeError("Failed to allocate memory for requested buffer")
        if (planned := (latent, inputs.get("distinct", (0, 0))[1])) != self._planned_for:
            self._planned_for, self._epoch = planned, self._epoch + 1
            gpu.plans += 1
        epoch, session = self._epoch, weakref.proxy(self)

        def work():
            assert session._epoch == epoch, "the plans or the memory of this run are gone"
            feeds = {name: _memory(*place) for name, place in inputs.items()}
            feeds |= {name: torch.from_numpy(value().numpy()) for name, value in session._shared.items()}
            for name, result in session._evaluate(feeds).items():
                _memory(*outputs[name]).copy_(result)

        gpu.cuda.enqueue(self._stream, work)


def _memory(element_type, shape, address):
    size = math.prod(shape) * np.dtype(element_type).itemsize
    return torch.from_numpy(np.frombuffer((ctypes.c_char * size).from_address(address), element_type)).view(
        shape
    )


def install(monkeypatch):
    """Returns the stand-in's counters and switches."""
    for ours, real in ((IOBinding, onnxruntime.IOBinding), (Session, _REAL_SESSION)):
        for name, method in inspect.getmembers(ours, inspect.isfunction):
            if not name.startswith("_"):
                assert [*inspect.signature(method).parameters] == [
                    *inspect.signature(getattr(real, name)).parameters
                ]
    gpu = Gpu(cuda.install(monkeypatch))

    def open_session(path_or_bytes, sess_options, providers, **options):
        ((name, settings),) = providers
        if name == "CUDAExecutionProvider":
            return Session(gpu, path_or_bytes, sess_options, settings)
        return _REAL_SESSION(path_or_bytes, sess_options, providers, **options)

    monkeypatch.setattr(onnxruntime, "InferenceSession", open_session)
    monkeypatch.setattr(onnxruntime, "SessionOptions", SessionOptions)
    monkeypatch.setattr(_backend, "open_provider", lambda device: _providers.Provider("cuda", device))
    return gpu
