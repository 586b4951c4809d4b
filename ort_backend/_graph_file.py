"""An engine's graph, and the sessions that are opened on it."""

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch

from .._base.device import free_bytes, require_room
from .._graphs.baking import with_constants
from .._graphs.device_weights import DeviceWeights
from .._graphs.ports import Ports, Tensors
from .._weights.lazy import Weights
from ._channels_last_layers import INTEGER_PRODUCT
from ._filters import Filters, beside_placeholder, split_filters
from ._integer_kernels import needs_unsigned_weights, with_unsigned_weights
from ._migration import migrated
from ._providers import Provider, open_probe, runtime_errors

NEVER_REPLAYED = "never_replayed"
"""Marks a graph whose nodes may not survive in a CUDA graph."""

_ELEMENT_TYPES: dict[torch.dtype, type | int] = {
    torch.float32: np.float32,
    torch.float16: np.float16,
    torch.bfloat16: onnx.TensorProto.BFLOAT16,
    torch.int32: np.int32,
    torch.int8: np.int8,
    torch.uint8: np.uint8,
    torch.float8_e4m3fn: onnx.TensorProto.FLOAT8E4M3FN,  # which NumPy does not have
}


class GraphFile:
    """A stage's graph in memory. Once it is read, only a baked graph needs its folder."""

    def __init__(self, path: Path, provider: Provider) -> None:
        self._path = path
        self._provider = provider
        self.device = provider.device
        with runtime_errors("load the engine"):
            self._graph, self.filters = split_filters(migrated(onnx.load_from_string(path.read_bytes())))
            self.ports = Ports(self._graph)
            self.absent_inputs = {
                name: torch.zeros(port.shape(), dtype=port.dtype, device=self.device)
                for name, port in self.ports.inputs.items()
                if port.is_optional
            }
            has_integers = any(node.op_type == INTEGER_PRODUCT for node in self._graph.graph.node)
            self._needs_unsigned_weights = has_integers and needs_unsigned_weights()
        self.is_baked = not self.ports.weights
        if self._needs_unsigned_weights and not self.is_baked:
            self._graph = with_unsigned_weights(self._graph)
            self.ports = Ports(self._graph)
        self.is_replayable = all(entry.key != NEVER_REPLAYED for entry in self._graph.metadata_props)
        self._read = set(_values_read(self._graph.graph))

    def copied(self, weights: Weights) -> Collection[str]:
        if self.is_baked:
            return weights.keys()
        filters = {each.sources[0] for each in Filters(self.filters, self.device).copies(weights)}
        return filters | DeviceWeights(self.ports.weights, weights, self.device).copied_sources()

    def weight_bytes(self) -> int:
        if self.is_baked:
            return sum(file.stat().st_size for file in self._path.parent.glob(f"{self._path.stem}.*"))
        return sum(port.size_bytes for port in self.ports.weights.values())

    def safe_from_overwriting(self, weights: Weights) -> Weights:
        """Reads the weights into memory if there is room, because a mapped file may be overwritten."""
        size_bytes = sum(port.size_bytes for port in self.ports.weights.values())
        converted = {
            each.sources[0]
            for each in self.ports.weights
            if each.storage and each.storage != weights.storages.get(each.sources[0])
        }
        return weights.in_memory(leaving=converted) if free_bytes(self.device) > 2 * size_bytes else weights

    def empty_outputs(self, inputs: Tensors) -> Tensors:
        sizes = self.ports.sizes_of(inputs)
        return {
            port.name: torch.empty(port.shape_in(sizes), dtype=port.dtype, device=self.device)
            for port in self.ports.outputs
        }

    def open_session(
        self,
        filters: Tensors | None = None,
        as_written: bool = False,
        stream: int | None = None,
        fixed_axes: Mapping[str, int] | None = None,
    ) -> onnxruntime.InferenceSession:
        """Opens a session. Unless baked, it reads `filters` in place and takes other weights as inputs."""
        options = self._options(fixed_axes or {})
        if as_written:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        if self._needs_unsigned_weights and self.is_baked:
            options.add_session_config_entry("session.x64quantprecision", "1")
        if filters:
            values = _in_place(filters)
            for name, value in values.items():
                options.add_initializer(name, value)
            with beside_placeholder(self._graph) as path:
                session = self._open(str(path), options, stream)
            session.shared_values = values  # the options only point to them
            return session
        if not self.is_baked:
            return self._open(self._graph.SerializeToString(), options, stream)
        require_room(self.device, self.weight_bytes(), "loading the baked weights")
        return self._open(str(self._path), options, stream)

    def open_with_copy(self, weights: Tensors, fixed_axes: Mapping[str, int]) -> onnxruntime.InferenceSession:
        """Opens a session that has its own copy of these weights, which are on the CPU."""
        values = [onnxruntime.OrtValue.ortvalue_from_numpy(x.detach().numpy()) for x in weights.values()]
        options = self._options(fixed_axes)
        options.add_external_initializers(list(weights), values)
        graph, _ = with_constants(self._graph, self.ports.weights.values(), "memory")
        return self._open(graph.SerializeToString(), options)

    def bind(self, io: onnxruntime.IOBinding, inputs: Tensors, outputs: Tensors | None = None) -> None:
        """Binds each tensor's memory as it is. The binding does not keep the tensors alive.

        An input that no node reads is left out, because the runtime would copy it from the GPU to the CPU.
        """
        for name, tensor in inputs.items():
            if name in self._read:
                io.bind_input(name, *_place(tensor))
        for name, tensor in (outputs or {}).items():
            io.bind_output(name, *_place(tensor))

    def _options(self, fixed_axes: Mapping[str, int]) -> onnxruntime.SessionOptions:
        options = self._provider.session_options()
        for axis, length in fixed_axes.items():
            options.add_free_dimension_override_by_name(axis, length)
        return options

    def _open(
        self, graph: bytes | str, options: onnxruntime.SessionOptions, stream: int | None = None
    ) -> onnxruntime.InferenceSession:
        is_fp32 = self.ports.outputs[0].dtype == torch.float32
        return self._provider.open_session(graph, options, is_fp32, stream)


def _values_read(graph: onnx.GraphProto) -> Iterator[str]:
    """Yields the inputs of every node, those in the bodies of loops included."""
    for node in graph.node:
        yield from node.input
        for attribute in node.attribute:
            yield from _values_read(attribute.g)


def _in_place(tensors: Tensors) -> dict[str, onnxruntime.OrtValue]:
    """Wraps tensors as values by binding them as outputs, the one way that every release has on a GPU."""
    probe, values = open_probe(Provider("cpu", torch.device("cpu"))), {}
    for name, tensor in tensors.items():
        io = probe.io_binding()
        io.bind_output(probe.get_outputs()[0].name, *_place(tensor))
        (values[name],) = io.get_outputs()
    return values


def _place(x: torch.Tensor) -> tuple[str, int, type | int, tuple[int, ...], int]:
    return x.device.type, x.device.index or 0, _ELEMENT_TYPES[x.dtype], tuple(x.shape), x.data_ptr()
