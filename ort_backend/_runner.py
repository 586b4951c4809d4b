"""Runs a graph on the CPU or on DirectML, on torch's own memory.

Weights reach a session in one of two ways. As inputs, they are read in place and can change at no cost.
As constants, the session repacks them into a copy of its own: that is faster on the CPU, and on DirectML
it saves an upload at every call. A baked engine has only constants.
"""

from collections.abc import Collection
from pathlib import Path

import onnxruntime
import torch

from .._graphs.device_weights import DeviceWeights
from .._graphs.ports import Tensors
from .._machine import free_bytes, return_freed_memory
from .._weights.lazy import Weights
from ._graph_file import GraphFile
from ._providers import Provider, runtime_errors

_ROOM_TO_PACK = 1.05
"""A margin over the memory that packing is reckoned to need."""


class OrtRunner:
    def __init__(self, path: Path, provider: Provider) -> None:
        self._file = GraphFile(path, provider)
        self._provider = provider
        self._device = provider.device
        self._session: onnxruntime.InferenceSession | None = None
        self._io: onnxruntime.IOBinding | None = None
        self._weights: DeviceWeights | None = None
        self._is_packed = False

    def copied(self, weights: Weights) -> Collection[str]:
        return self._file.copied(weights)

    def bind(self, weights: Weights) -> None:
        if self._file.is_baked and self._session is not None:
            return
        self.unbind()
        with runtime_errors("load the engine"):
            fitted = DeviceWeights(self._file.ports, weights, self._device)
            if self._file.is_baked:
                self._session = self._file.open_session()
            elif self._session is None and self._should_pack(fitted):
                self._session = self._file.open_packed(fitted.tensors())
            else:
                self._session, self._weights = self._session or self._file.open_session(), fitted
                return
        self._is_packed = True
        del fitted
        return_freed_memory(self._device)

    def run(self, inputs: Tensors) -> torch.Tensor:
        assert self._session is not None, "bind() comes first"
        file = self._file
        with runtime_errors("run the engine"):
            io = self._io_with_weights(self._session)
            given = {name: file.ports.inputs[name].fitted(x, self._device) for name, x in inputs.items()}
            noise = file.empty_output(given["latent"])
            file.bind(io, file.no_control | given, noise)
            self._session.run_with_iobinding(io)
            return noise

    def trim(self) -> None:
        """These sessions keep no scratch memory."""

    def unbind(self) -> None:
        self._io = self._weights = None
        if self._is_packed:  # a session that takes weights as inputs holds none, and can stay
            self.close()

    def close(self) -> None:
        held_memory = self._session is not None
        self._io = self._weights = self._session = None
        self._is_packed = False
        if held_memory:
            return_freed_memory(self._device)

    def _io_with_weights(self, session: onnxruntime.InferenceSession) -> onnxruntime.IOBinding:
        if self._io is None or (self._weights and not self._weights.are_current()):
            self._io, io = None, session.io_binding()
            self._file.bind(io, self._weights.tensors() if self._weights else {})
            self._io = io
        return self._io

    def _should_pack(self, weights: DeviceWeights) -> bool:
        if self._provider.kind == "directml":
            return True
        # The session copies every weight, and holds the convolutions twice while it reorders them.
        held = sum(
            port.size_bytes * (1 + (len(port.axes) == 4)) for port in self._file.ports.weights.values()
        )
        return free_bytes(self._device) > _ROOM_TO_PACK * (held + weights.copy_bytes())
