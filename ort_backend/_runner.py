"""Runs a graph on the CPU or on DirectML, on torch's own memory.

On the CPU, weights are inputs: they are read in place, and can change at no cost. On DirectML that would be
an upload at every call, so the session keeps a copy as constants. A baked engine has only constants.
"""

from collections.abc import Collection
from pathlib import Path

import onnxruntime
import torch

from .._call import Outputs
from .._graphs.device_weights import DeviceWeights
from .._graphs.ports import Tensors, lead_shape
from .._machine import free_bytes, return_freed_memory
from .._weights.lazy import Weights
from ._checksum import checksum
from ._graph_file import GraphFile
from ._providers import Provider, runtime_errors, shrink_arena


class OrtRunner:
    def __init__(self, path: Path, provider: Provider) -> None:
        self._file = GraphFile(path, provider)
        self.ports = self._file.ports
        self._provider = provider
        self._device = provider.device
        self._session: onnxruntime.InferenceSession | None = None
        self._io: onnxruntime.IOBinding | None = None
        self._weights: DeviceWeights | None = None
        self._copied: str | None = None
        """The checksum of the weights that the session has a copy of."""
        self._scratch_for: torch.Size | None = None
        """The size of the latest latent, while the session keeps scratch memory."""

    def copied(self, weights: Weights) -> Collection[str]:
        return self._file.copied(weights)

    def bind(self, weights: Weights) -> None:
        file = self._file
        self.trim()
        self._io = self._weights = None
        with runtime_errors("load the engine"):
            if file.is_baked or self._provider.kind == "cpu":
                self._session = self._session or file.open_session()
                self._weights = DeviceWeights(file.ports.weights, self._steady(weights), self._device)
            elif (wanted := checksum(weights)) != self._copied:
                self.close()
                fitted = DeviceWeights(file.ports.weights, weights, self._device)
                self._session, self._copied = file.open_with_copy(fitted.tensors()), wanted

    def run(self, inputs: Tensors) -> Outputs:
        assert self._session is not None, "bind() comes first"
        file = self._file
        with runtime_errors("run the engine"):
            if (size := lead_shape(inputs)[2:]) != self._scratch_for:
                self.trim()
            io = self._io_with_weights(self._session)
            inputs = self.ports.completed(inputs)
            given = {name: self.ports.inputs[name].fitted(x, self._device) for name, x in inputs.items()}
            outputs = file.empty_outputs(given)
            file.bind(io, file.no_residuals | given, outputs)
            self._scratch_for = size
            self._session.run_with_iobinding(io)
            return list(outputs.values())

    def trim(self) -> None:
        if self._scratch_for is not None and self._io is not None and self._provider.kind == "cpu":
            shrink_arena(self._session, self._io, "cpu:0")
        self._scratch_for = None

    def unbind(self) -> None:
        self.trim()
        self._io = self._weights = None
        # Any other session holds no weights, and can stay.
        if self._copied is not None or self._file.is_baked:
            self.close()

    def close(self) -> None:
        self.trim()  # the arena outlives the session
        held_memory = self._session is not None
        self._io = self._weights = self._session = self._copied = self._scratch_for = None
        if held_memory:
            return_freed_memory(self._device)

    def _steady(self, weights: Weights) -> Weights:
        """A mapped file may be written over. Where there is room, its tensors are read once."""
        size_bytes = sum(port.size_bytes for port in self.ports.weights.values())
        return weights.in_memory() if free_bytes(self._device) > 2 * size_bytes else weights

    def _io_with_weights(self, session: onnxruntime.InferenceSession) -> onnxruntime.IOBinding:
        if self._io is None or (self._weights and not self._weights.are_current()):
            self._io, io = None, session.io_binding()
            self._file.bind(io, self._weights.tensors() if self._weights else {})
            self._io = io
        return self._io
