"""Runs a graph on the CPU or on DirectML, on torch's own memory.

Weights reach a session in one of two ways. As inputs, they are read in place and can change at no cost.
As constants, the session repacks them into a copy of its own. On the CPU that pays for convolutions alone,
which most LoRAs leave as they are. On DirectML it saves an upload of every weight at every call. A baked
engine has only constants.
"""

from collections.abc import Collection, Mapping
from pathlib import Path

import onnxruntime
import torch

from .._call import Outputs
from .._graphs.device_weights import DeviceWeights
from .._graphs.ports import Port, Tensors, lead_shape
from .._graphs.weight_inputs import WeightInput
from .._machine import free_bytes, return_freed_memory
from .._weights.lazy import Weights
from ._graph_file import GraphFile
from ._packing import checksum
from ._providers import Provider, runtime_errors, shrink_arena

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
        self._packed: str | None = None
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
            if file.is_baked:
                self._session = self._session or file.open_session()
                return
            packable = file.worth_packing
            if packable and (self._session is None or self._packed is not None):
                self._pack(packable, weights)
            self._session = self._session or file.open_session()
            inputs = file.ports.weights
            if self._packed is not None:
                inputs = {weight: port for weight, port in inputs.items() if weight not in packable}
                weights = weights.in_memory()
            self._weights = DeviceWeights(inputs, weights, self._device)

    def run(self, inputs: Tensors) -> Outputs:
        assert self._session is not None, "bind() comes first"
        file = self._file
        with runtime_errors("run the engine"):
            if (size := lead_shape(inputs)[2:]) != self._scratch_for:
                self.trim()
            io = self._io_with_weights(self._session)
            given = {name: file.ports.inputs[name].fitted(x, self._device) for name, x in inputs.items()}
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
        if self._packed is not None or self._file.is_baked:
            self.close()

    def close(self) -> None:
        held_memory = self._session is not None
        self._io = self._weights = self._session = self._packed = self._scratch_for = None
        if held_memory:
            return_freed_memory(self._device)

    def _pack(self, ports: Mapping[WeightInput, Port], weights: Weights) -> None:
        """Leaves a session with these weights as constants, or else none, for want of memory."""
        sources = weights.renamed({name: name for weight in ports for name in weight.sources})
        if (wanted := checksum(sources)) == self._packed:
            return
        self.close()
        fitted = DeviceWeights(ports, sources, self._device)
        # The session copies them, and holds them twice while it reorders them.
        needed_bytes = 2 * sum(port.size_bytes for port in ports.values()) + fitted.copy_bytes()
        if self._provider.kind == "directml" or free_bytes(self._device) > _ROOM_TO_PACK * needed_bytes:
            self._session, self._packed = self._file.open_packed(fitted.tensors()), wanted
            del fitted
            return_freed_memory(self._device)

    def _io_with_weights(self, session: onnxruntime.InferenceSession) -> onnxruntime.IOBinding:
        if self._io is None or (self._weights and not self._weights.are_current()):
            self._io, io = None, session.io_binding()
            self._file.bind(io, self._weights.tensors() if self._weights else {})
            self._io = io
        return self._io
