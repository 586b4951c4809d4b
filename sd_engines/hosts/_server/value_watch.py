"""Notices any change to any value of the weights that something was copied or derived from.

A write through a tensor's `.data` leaves no mark in torch, so only the values can tell. They are reduced to
checksums on their own device. That reads every byte, so a host does it once, at the start of a job.
"""

import collections
import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from ..._base.device import read_together, torch_memory_errors
from ..._models.model import Model
from ..._runtime.backends import Runner
from ..._runtime.binding import Binding
from ..._store.engine import Engine
from ..._weights.lazy import Weights
from ..._weights.quantised import QuantisedWeight, values_of

_ROW_WORDS = 1024
_CPU_CHUNK_WORDS = 2**20
"""A chunk takes a thread far longer to sum than to receive."""
_GPU_CHUNK_WORDS = 2**23
"""A chunk's kernels take longer than their launches. It needs 96 MB of scratch memory."""


class ValueWatch:
    def __init__(self, tensors: Callable[[], Iterable[torch.Tensor]]) -> None:
        """The watch asks for the tensors each time, since a view would pin memory that a host frees."""
        self._tensors = tensors
        self._checksums = checksums(tensors())

    def changes(self) -> list[torch.Tensor]:
        """Boolean tensors, which stay on their devices. To move or reorder a tensor is no change."""
        old, new = self._checksums, checksums(self._tensors())
        if [x.shape for x in old] != [x.shape for x in new]:
            return [torch.tensor(True)]
        return [torch.ne(now, before.to(now.device)).any() for before, now in zip(old, new, strict=True)]


class WatchedBinding(Binding):
    """Watches the weights that its runner has copied, and all of them once they have a fingerprint."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._own_names: Collection[str] = ()
        self._values: ValueWatch | None = None
        self._watches_all = False

    def runner(self, engine: Engine) -> Runner:
        has_fingerprints = bool(self.model._fingerprints)
        if has_fingerprints and not self._watches_all:
            self._is_bound = False  # the new watch would not see a change since the copies were made
        is_watched = self._values is not None and self._is_bound and self.key(engine) == self.loaded_key
        runner, weights = super().runner(engine), self.model.weights
        if not (is_watched or self._watches_all):
            self._values = None
            names = [name for name in copied_names(self, engine, runner) if name not in self._own_names]
            self._values = ValueWatch(lambda: _values_and_scales(weights, names))
            self._watches_all = has_fingerprints
        return runner

    def set_weights(self, model: Model) -> None:
        super().set_weights(model)
        self._values, self._watches_all = None, False

    def trust_all_but(self, hosts_tensors: Iterable[torch.Tensor]) -> None:
        """The other weights were computed for the engine. Nobody can write to them, so they need no watch."""
        shared = {x.untyped_storage().data_ptr() for x in hosts_tensors}
        weights = ((name, values_of(self.model.weights.stored(name))) for name in self.model.weights)
        self._own_names = {name for name, x in weights if x.untyped_storage().data_ptr() not in shared}

    def value_changes(self) -> list[torch.Tensor]:
        """Flags to read at the start of a job. If any is true, the owner must call `set_weights`."""
        if not self._watches_all:  # routing may have taken fingerprints, and then refused the call
            self.model._fingerprints.clear()
        if self._watches_all or self._is_bound:
            return self._values.changes() if self._values else [torch.tensor(True)]
        return []


def copied_names(binding: Binding, engine: Engine, runner: Runner) -> list[str]:
    """The names of the weights that the runner holds a copy of, or that a fingerprint stands for."""
    weights = binding.model.weights
    uploads_all = binding.backends[engine.recipe.backend].device == "directml"
    return sorted(weights if binding.model._fingerprints or uploads_all else runner.copied(weights))


def _values_and_scales(weights: Weights, names: Iterable[str]) -> Iterator[torch.Tensor]:
    """A runner may have copied the scales of any quantised weight, and they are few, so all are watched."""
    yield from map(values_of, map(weights.stored, names))
    yield from (x.scale for x in map(weights.stored, weights.storages) if isinstance(x, QuantisedWeight))


def any_true(flags: Iterable[torch.Tensor]) -> bool:
    """Whether any of the flags is true, found with one read from the GPU."""
    flags = list(flags)
    return bool(flags) and any(read_together(*flags))


@torch.no_grad()
def checksums(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Gives for each device one 64-bit sum for every 4 KB of the tensors' bytes, laid end to end.

    Each 32-bit word is multiplied by a random odd 64-bit number that belongs to its place, in integers, so
    nothing is rounded. A change to one word always changes its sum. Any other change, such as swapped rows
    or flipped signs, leaves a sum as it was with a chance of at most 1 in 2^32.
    """
    by_device = collections.defaultdict(list)
    for x in tensors:
        by_device[x.device].append(x)
    with torch_memory_errors():
        return [
            _sums_on_cpu(each) if device.type == "cpu" else _sums_on_gpu(each, device)
            for device, each in by_device.items()
        ]


def _sums_on_gpu(tensors: list[torch.Tensor], device: torch.device) -> torch.Tensor:
    chunks = (torch.cat(pieces).view(-1, _ROW_WORDS) for pieces in _chunks(tensors, _GPU_CHUNK_WORDS))
    return torch.cat([(rows * _multipliers(device)).sum(1) for rows in chunks])


def _sums_on_cpu(tensors: list[torch.Tensor]) -> torch.Tensor:
    """Gives the same sums as a GPU. NumPy widens, multiplies and adds in one pass, and torch in three."""
    multipliers, threads = _multipliers(torch.device("cpu")).numpy(), torch.get_num_threads()

    def sums_of(pieces: list[torch.Tensor]) -> torch.Tensor:
        words = np.concatenate([x.numpy() for x in pieces]) if len(pieces) > 1 else pieces[0].numpy()
        return torch.from_numpy(np.einsum("ij,j->i", words.reshape(-1, _ROW_WORDS), multipliers))

    chunks, sums = _chunks(tensors, _CPU_CHUNK_WORDS), list[torch.Tensor]()
    with ThreadPoolExecutor(threads) as pool:
        # The chunks go in batches, because those of a reordered tensor are copies that take memory.
        while batch := list(itertools.islice(chunks, 8 * threads)):
            sums += pool.map(sums_of, batch)
    return torch.cat(sums)


def _chunks(tensors: list[torch.Tensor], limit: int) -> Iterator[list[torch.Tensor]]:
    """Groups the tensors' words into chunks of `limit` words. Zeros fill up the last one's last row."""
    pieces: list[torch.Tensor] = []
    room = limit
    for words in map(_words_of, tensors):
        while words.numel() >= room:
            yield [*pieces, words[:room]]
            words, pieces, room = words[room:], [], limit
        pieces.append(words)
        room -= words.numel()
    yield [*pieces, torch.zeros(room % _ROW_WORDS, dtype=torch.int32, device=tensors[0].device)]


def _words_of(x: torch.Tensor) -> torch.Tensor:
    flat, size = x.contiguous().view(-1), x.element_size()
    if flat.numel() * size % 4 or flat.storage_offset() * size % 4 or flat.stride(0) != 1:
        return flat.clone(memory_format=torch.contiguous_format).view(torch.uint8).int()
    return flat.view(torch.int32)


@functools.cache
def _multipliers(device: torch.device) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    with torch.inference_mode(False):
        drawn = torch.randint(-(2**63), 2**63 - 1, (_ROW_WORDS,), generator=generator, device="cpu")
        return (drawn | 1).to(device)
