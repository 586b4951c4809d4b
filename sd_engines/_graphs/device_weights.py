"""A model's weights as a graph takes them, on a device: in place where they fit, and else as copies."""

import itertools
from collections.abc import Iterator, Mapping

import torch

from .._base.device import require_room
from .._base.errors import EngineError
from .._weights.lazy import Weights
from .._weights.quantised import QuantisedWeight, Stored, storage_of
from .ports import Port, Tensors
from .weight_inputs import WeightInput


class DeviceWeights:
    def __init__(self, ports: Mapping[WeightInput, Port], weights: Weights, device: torch.device) -> None:
        self._ports = ports
        self._device = device
        self._sources = {name: weights.stored(name) for weight in self._ports for name in weight.sources}
        self._shapes = {name: x.shape for name, x in self._sources.items()}
        self._tensors: dict[str, torch.Tensor] = {}
        self._views: dict[str, WeightInput] = {}
        self._made_from: list[int] = []

    def copies(self) -> dict[WeightInput, Port]:
        """Returns the inputs that need memory of their own."""
        return {weight: port for weight, port in self._ports.items() if not self._is_in_place(weight, port)}

    def copied_sources(self) -> set[str]:
        """Names the weights that are copied, not counting those of which only the scales are."""
        return {name for weight in self.copies() if weight.form != "row_scales" for name in weight.sources}

    def copy_bytes(self) -> int:
        return sum(port.size_bytes for port in self.copies().values())

    def are_current(self) -> bool:
        """Returns False if the host has moved a parameter, as off the GPU and back, since the last call."""
        return self._addresses() == self._made_from

    def tensors(self) -> Tensors:
        """Returns the tensors by their names in the graph. Do not keep them, since that pins their memory."""
        if not self.are_current():
            self._require_same_shapes()
            self._tensors, self._views = {}, {}
            copies = self.copies()
            require_room(
                self._device, sum(port.size_bytes for port in copies.values()), "converting the weights"
            )
            for weight, sources in self._with_sources():
                port = self._ports[weight]
                if weight.form and weight not in copies:
                    self._views[port.name] = weight
                else:
                    self._tensors[port.name] = port.fitted(weight.derive(sources), self._device)
            self._made_from = self._addresses()
        return self._tensors | {name: weight.derive(self._sources) for name, weight in self._views.items()}

    def _with_sources(self) -> Iterator[tuple[WeightInput, Mapping[str, Stored]]]:
        """Yields each input with its sources. A weight is quantised only once, and on the device."""
        ordered = sorted(self._ports, key=lambda weight: weight.sources)
        for ((name, *_), storage), alike in itertools.groupby(ordered, lambda x: (x.sources, x.storage)):
            sources = self._sources
            if storage and storage_of(sources[name]) != storage:
                sources = {name: QuantisedWeight.of(sources[name].to(self._device), storage)}
            yield from zip(alike, itertools.repeat(sources))

    def _require_same_shapes(self) -> None:
        """TensorRT gets only a weight's address, and would read beyond the end of one that has shrunk."""
        for name, x in self._sources.items():
            if x.shape != self._shapes[name]:
                raise EngineError(f"The weight {name} has changed its shape.", remedy="Load the model again.")

    def _is_in_place(self, weight: WeightInput, port: Port) -> bool:
        if not weight.is_a_view or storage_of(self._sources[weight.sources[0]]) != weight.storage:
            return False
        return port.takes(weight.derive(self._sources), self._device)

    def _addresses(self) -> list[int]:
        return [x.data_ptr() for x in self._sources.values()]
