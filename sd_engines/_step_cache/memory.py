"""What the cached blocks gave in this job, for each picture and each of its guidance branches.

Hosts join, split, order and repeat the rows of their calls as they like, and say nothing of it. So a row is
known by what it holds: its branch by its conditioning, to the bit, and its picture by the most alike latent.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import torch
from torch.nn import functional

from .._graphs.ports import Tensors
from .._precision import as_bits
from .schedule import Step

_LEAST_LIKENESS = 0.2
"""The cosine between latents of one picture, a few steps apart. Those of two seeds start near 0."""
_SAME_LATENT = 0.99999
_MOST_CONTROL_CHANGE = 1.25
"""The factor by which a ControlNet's or adapter's residual may grow or shrink, and count as the same."""


@dataclass(frozen=True)
class Row:
    branch: Hashable
    direction: torch.Tensor
    """The latent, flat and of length 1."""
    control: float
    timestep: float


@dataclass(frozen=True)
class _Entry:
    row: Row
    step: int
    values: Tensors
    slopes: Tensors
    """How the values changed with the timestep since the entry before, if there was one."""
    drift: torch.Tensor | None
    """How the latent's direction did."""

    def at(self, row: Row) -> Tensors:
        """The trend goes on only if the latent's does. A sampler that adds fresh noise leaves it none."""
        if self.drift is None or torch.dot(row.direction - self.row.direction, self.drift) <= 0:
            return self.values
        gap = row.timestep - self.row.timestep
        return {name: torch.add(x, self.slopes[name], alpha=gap) for name, x in self.values.items()}


class Memory:
    def __init__(self) -> None:
        self._job: object = None
        self._entries: list[_Entry] = []

    def clear(self) -> None:
        self._job, self._entries = None, []

    def recall(self, rows: Sequence[Row], step: Step) -> Tensors | None:
        """None when the blocks have to run, by the schedule or because a row is new."""
        since = step.last_computed
        if step.job is not self._job or since == step.number:
            return None
        found = [self._nearest(row, range(since, step.number + 1)) for row in rows]
        values = [entry.at(row) for entry, row in zip(found, rows, strict=True) if entry]
        if len(values) < len(rows):
            return None
        return {name: torch.stack([each[name] for each in values]) for name in values[0]}

    def keep(self, rows: Sequence[Row], step: Step, values: Tensors) -> None:
        if step.job is not self._job:
            self._job, self._entries = step.job, []
        earlier = range(step._replace(number=step.last_computed - 1).last_computed, step.number)
        self._entries = [entry for entry in self._entries if earlier.start <= entry.step <= step.number]
        for index, row in enumerate(rows):
            own, slopes, drift = {name: x[index] for name, x in values.items()}, {}, None
            if (before := self._nearest(row, earlier)) and (gap := row.timestep - before.row.timestep):
                slopes = {name: (x - before.values[name]) / gap for name, x in own.items()}
                drift = row.direction - before.row.direction
            self._entries.append(_Entry(row, step.number, own, slopes, drift))

    def _nearest(self, row: Row, steps: range) -> _Entry | None:
        """One from a lower timestep would be from before a sampler added noise again."""
        entries = [
            each
            for each in self._entries
            if each.step in steps and each.row.timestep >= row.timestep and _is_same_branch(each.row, row)
        ]
        if not entries:
            return None
        likenesses = (torch.stack([each.row.direction for each in entries]) * row.direction).sum(1)
        likeness, index = likenesses.max(0)
        entry = entries[int(index)]
        # At its own timestep, a picture has its own latent. Any other is a neighbour's, however alike.
        least = (
            _SAME_LATENT
            if entry.row.timestep == row.timestep and entry.step == steps[-1]
            else _LEAST_LIKENESS
        )
        return entry if likeness >= least else None


def rows_of(inputs: Tensors) -> list[Row]:
    latent = inputs["latent"]
    conditioning = [_checksums(inputs[name]) for name in ("context", "y") if name in inputs]
    controls = torch.zeros(len(latent), device=latent.device)
    for kind in ("control.", "adapter."):
        for deepest in [x for name, x in inputs.items() if name.startswith(kind)][-1:]:
            controls += deepest.flatten(1).float().norm(dim=1).to(latent.device)
    branches = [
        (latent.shape[1:], inputs["context"].shape[1], *sums) for sums in zip(*conditioning, strict=True)
    ]
    directions = functional.normalize(latent.detach().flatten(1).float(), dim=1)
    return list(map(Row, branches, directions, controls.tolist(), inputs["timesteps"].tolist()))


def _checksums(x: torch.Tensor) -> list[int]:
    """Sums of integers are the same in any order, so a row's does not depend on the batch around it."""
    bits = as_bits(x.detach().flatten(1).contiguous()).long()
    return (bits * torch.arange(1, 2 * bits.shape[1], 2, device=x.device)).sum(1).tolist()


def _is_same_branch(a: Row, b: Row) -> bool:
    weaker, stronger = sorted((a.control, b.control))
    return a.branch == b.branch and stronger <= _MOST_CONTROL_CHANGE * weaker
