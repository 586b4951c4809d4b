"""Notices changes to a live module quickly enough to look before every call.

A host and its extensions change weights and layers whenever they like, and tell no one. The loops here
run inside the interpreter's own `map` and `==`, since a UNet has a thousand layers.
"""

import operator
from collections.abc import Iterable, Mapping

import torch

_version = operator.attrgetter("_version")
_SAMPLES_PER_TENSOR = 8


class LayerWatch:
    """Sees a layer's class, attributes, children, parameters or hooks being set, added or removed."""

    def __init__(self, root: torch.nn.Module, also: Iterable[Mapping[str, object]] = ()) -> None:
        self._layers = list(root.modules())
        self._classes = list(map(type, self._layers))
        tables: list[Mapping[object, object]] = [*also]  # type: ignore[list-item]
        for layer in self._layers:
            tables += (
                vars(layer),
                layer._modules,
                layer._parameters,
                layer._forward_hooks,
                layer._forward_pre_hooks,
            )  # type: ignore[arg-type]
        self._empty = [table for table in tables if not table]
        self._filled = [table for table in tables if table]
        self._copies = list(map(dict, self._filled))

    def changed(self) -> bool:
        if any(self._empty) or list(map(type, self._layers)) != self._classes:
            return True
        try:
            return self._filled != self._copies
        except (RuntimeError, ValueError):  # `==` got past the identity test, to two different arrays
            return True


class WeightWatch:
    """Sees parameters being written to, moved or converted."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        self._tensors = list(tensors)
        self._counted = [tensor for tensor in self._tensors if not tensor.is_inference()]
        self._marks = self._read_marks()
        self._samples = self._read_samples()

    def covers(self, tensors: Iterable[torch.Tensor]) -> bool:
        return list(map(id, tensors)) == list(map(id, self._tensors))

    def changed(self) -> bool:
        return self._read_marks() != self._marks

    def changed_quietly(self) -> bool:
        """A write through `.data` leaves no mark, so this compares some values. It suits once a job."""
        return not torch.equal(self._read_samples(), self._samples)

    def _read_marks(self) -> tuple[list[int], list[int]]:
        return list(map(_version, self._counted)), list(map(torch.Tensor.data_ptr, self._tensors))

    @torch.no_grad()
    def _read_samples(self) -> torch.Tensor:
        by_device: dict[torch.device, list[torch.Tensor]] = {}
        for tensor in self._tensors:
            count = min(_SAMPLES_PER_TENSOR, tensor.numel())
            # One short of an even stride, so that the samples fall in different columns.
            stride = max(1, tensor.numel() // count - 1)
            by_device.setdefault(tensor.device, []).append(tensor.as_strided([count], [stride]).float())
        return torch.cat([torch.cat(samples).cpu() for samples in by_device.values()]).view(torch.int32)
