"""The cache policies' contract, and the policy that follows a schedule.

That policy reuses deep features as DeepCache does, and forecasts them from the latest computed steps. It
keeps them for each image and each guidance branch. Hosts join, split, reorder and repeat the rows of their
calls without saying so. A row's branch is therefore recognised by a checksum of its conditioning, and its
image by the cached latent with the highest cosine similarity.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

import numpy as np
import torch
from torch.nn import functional

from ..._base.device import read_together
from ..._base.precision import as_bits
from ..._graphs.guidance import is_paired
from ..._graphs.ports import Tensors
from ..._models.denoiser import conditioning_in, row_timesteps
from .forecasts import FORECASTS, Forecast

if TYPE_CHECKING:
    from .schedule import Step

_LEAST_SIMILARITY = 0.2
"""The cosine similarity of one image's latents, a few steps apart. For two seeds it starts near 0."""
_SAME_LATENT = 0.99999
_MOST_CONTROL_CHANGE = 1.25
"""The factor by which a ControlNet's or adapter's residual may grow or shrink, and count as the same."""


class CachePolicy(Protocol):
    """Decides for each call of one job whether the cached stages run, and holds what replaces them."""

    def begin_call(self, inputs: Tensors, step: Step) -> bool:
        """Notes a call before any stage runs, and returns whether its rows are guidance pairs."""

    def recall(self, first_stage: Tensors) -> Tensors | None:
        """Given the first stage's outputs, returns the features to reuse, or None to have them computed."""

    def keep(self, features: Tensors) -> None:
        """Stores the features of a call for which `recall` returned None."""


@dataclass(frozen=True)
class _Row:
    branch: Hashable
    direction: torch.Tensor
    """The latent, flat and of length 1."""
    control: float
    timestep: float
    similarity: Mapping[int, float]
    """The cosine similarity between the latent and each cached latent of its size, by the entry's number."""


@dataclass(frozen=True)
class _Entry:
    number: int
    row: _Row
    step: int
    values: Tensors
    before: tuple[int, ...]
    """The numbers of the same image's and branch's earlier entries, each from another timestep."""


class FeatureCache:
    """Reuses features on the steps that the schedule names, for the rows that it has seen before."""

    _step: Step
    _rows: Sequence[_Row]

    def __init__(self, forecast: Forecast = FORECASTS["linear"]) -> None:
        self._forecast = forecast
        self._entries: list[_Entry] = []
        self._numbers = itertools.count()

    def begin_call(self, inputs: Tensors, step: Step) -> bool:
        """Identifies the call's rows. This is the cache's only read from the GPU in a step."""
        latent = inputs["latent"]
        directions = functional.normalize(latent.detach().flatten(1).float(), dim=1)
        entries = [each for each in self._entries if each.row.direction.shape == directions.shape[1:]]
        conditioning = [
            _checksums(x.to(latent.device, non_blocking=latent.is_cuda)) for x in conditioning_in(inputs)
        ]
        facts = _control_sizes(inputs), row_timesteps(inputs), _similarity(directions, entries), *conditioning
        paired, *columns = read_together(is_paired(inputs), *facts)
        numbers, rows = [each.number for each in entries], []
        for direction, control, timestep, similarity, *sums in zip(
            directions, *(column.tolist() for column in columns), strict=True
        ):
            branch = (latent.shape[1:], inputs["context"].shape[1], *sums)
            by_entry = dict(zip(numbers, similarity, strict=True))
            rows.append(_Row(branch, direction, control, timestep, by_entry))
        self._rows, self._step = rows, step
        return bool(paired)

    def recall(self, first_stage: Tensors) -> Tensors | None:
        rows, step = self._rows, self._step
        if (since := step.last_computed) == step.number:
            return None
        found = [self._nearest(row, range(since, step.number + 1)) for row in rows]
        if not all(found):
            return None
        values = [self._forecast_from(entry, row) for entry, row in zip(found, rows, strict=True) if entry]
        return {name: torch.stack([each[name] for each in values]) for name in values[0]}

    def keep(self, features: Tensors) -> None:
        rows, step = self._rows, self._step
        earlier = range(step.computed_before(1), step.number)
        oldest = step.computed_before(self._forecast.points - 1)
        self._entries = [entry for entry in self._entries if oldest <= entry.step <= step.number]
        for index, row in enumerate(rows):
            own = {name: x[index] for name, x in features.items()}
            history = self._history(latest) if (latest := self._nearest(row, earlier)) else []
            before = tuple(each.number for each in history if each.row.timestep != row.timestep)
            self._entries.append(_Entry(next(self._numbers), row, step.number, own, before))

    def _history(self, latest: _Entry) -> list[_Entry]:
        """Returns the entries that a forecast reads, with the latest one last."""
        earlier = (each for each in self._entries if each.number in latest.before)
        return [*earlier, latest][-self._forecast.points :]

    def _forecast_from(self, latest: _Entry, row: _Row) -> Tensors:
        history, values = self._history(latest), latest.values
        if len(history) == 1 or row.timestep == latest.row.timestep:
            return values
        rows = [*(each.row for each in history), row]
        similarity = np.eye(len(rows))
        for i, j in itertools.combinations(range(len(rows)), 2):
            similarity[i, j] = similarity[j, i] = rows[j].similarity[history[i].number]
        weights = self._forecast.weights(np.array([each.timestep for each in rows]), similarity)
        for entry, weight in zip(history, weights.tolist(), strict=False):
            values = {
                name: torch.add(x, entry.values[name] - latest.values[name], alpha=weight)
                for name, x in values.items()
            }
        return values

    def _nearest(self, row: _Row, steps: range) -> _Entry | None:
        """Finds the row's entry. One from a lower timestep predates added noise, and does not count."""
        entries = [
            each
            for each in self._entries
            if each.step in steps and each.row.timestep >= row.timestep and _is_same_branch(each.row, row)
        ]
        if not entries:
            return None
        entry = max(entries, key=lambda each: row.similarity[each.number])
        # At its own timestep, an image has one latent. Any other is another image's, however similar.
        least = (
            _SAME_LATENT
            if entry.row.timestep == row.timestep and entry.step == steps[-1]
            else _LEAST_SIMILARITY
        )
        return entry if row.similarity[entry.number] >= least else None


def _similarity(directions: torch.Tensor, entries: Sequence[_Entry]) -> torch.Tensor:
    """Returns the cosine similarities as [rows, entries], without a GEMM, which could run in TF32."""
    if not entries:
        return directions[:, :0]
    earlier = torch.stack([each.row.direction for each in entries])
    return torch.stack([(earlier * row).sum(1) for row in directions])


def _control_sizes(inputs: Tensors) -> torch.Tensor:
    latent = inputs["latent"]
    sizes = torch.zeros(len(latent), device=latent.device)
    for kind in ("control.", "adapter."):
        for deepest in [x for name, x in inputs.items() if name.startswith(kind)][-1:]:
            sizes += deepest.flatten(1).float().norm(dim=1).to(latent.device)
    return sizes


def _checksums(x: torch.Tensor) -> torch.Tensor:
    """Sums each row's bits as integers, so that the result does not depend on the batch around the row."""
    bits = as_bits(x.detach().reshape(len(x), -1).contiguous()).long()
    return (bits * torch.arange(1, 2 * bits.shape[1], 2, device=x.device)).sum(1)


def _is_same_branch(a: _Row, b: _Row) -> bool:
    weaker, stronger = sorted((a.control, b.control))
    return a.branch == b.branch and stronger <= _MOST_CONTROL_CHANGE * weaker
