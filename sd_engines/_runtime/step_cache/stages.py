"""Runs the stages of a cut engine in turn, without the cached ones where a policy allows.

Every second stage is cached, but never the first or the last.
"""

from collections.abc import Sequence

import torch

from ..._graphs.guidance import with_row_indices
from ..._graphs.ports import Tensors, require_known
from ..._models.call import Outputs, mapped
from ..stages import Stage, Stages
from .deferred import computed, estimates_of
from .features import CachePolicy
from .schedule import Step

_SUM = "sum."
"""The prefix of a residual stream. Only what the blocks added to it is cached, so the new latent counts."""


class CutRunner(Stages):
    def __init__(self, stages: Sequence[Stage]) -> None:
        super().__init__(stages)
        self._input_names = {name for stage in stages for name in stage.ports.inputs}
        self._cache: tuple[object, CachePolicy] | None = None
        """The latest job, and its policy."""

    def run(self, inputs: Tensors) -> Outputs:
        return self._run(inputs, None)

    def run_step(self, inputs: Tensors, step: Step) -> Outputs:
        if step.cache:
            policy = step.cache.policy
        else:
            if self._cache is None or self._cache[0] is not step.job:
                self._cache = step.job, step.schedule.new_policy()
            _, policy = self._cache
        return self._run(with_row_indices(inputs, policy.begin_call(estimates_of(inputs), step)), policy)

    def _forget(self) -> None:
        self._cache = None

    def _run(self, inputs: Tensors, policy: CachePolicy | None) -> Outputs:
        require_known(inputs, self._input_names)
        tensors, features, recalled = dict(inputs), dict[str, torch.Tensor](), None
        for index, stage in enumerate(self._stages):
            given = {name: tensors[name] for name in stage.ports.inputs if name in tensors}
            names = [port.name for port in stage.ports.outputs]
            if index % 2 and recalled is not None:
                tensors |= {name: _with_start(recalled[name], name, given, 1) for name in names}
                continue
            outputs = dict(zip(names, stage.run(mapped(given, computed)), strict=True))
            tensors |= outputs
            if policy and index == 0:
                recalled = policy.recall(outputs)
            elif policy and index % 2:
                features |= {name: _with_start(x, name, given, -1) for name, x in outputs.items()}
        if policy and recalled is None:
            policy.keep(features)
        return list(outputs.values())


def _with_start(x: torch.Tensor, name: str, given: Tensors, sign: int) -> torch.Tensor:
    """Adds to a residual stream its value before the stage, times `sign`. Other tensors stay as they are."""
    if not name.startswith(_SUM):
        return x
    stream = name.rstrip("0123456789")
    (start,) = (each for other, each in given.items() if other.startswith(stream))
    return torch.add(x.float(), start, alpha=sign)  # in half precision, the difference could overflow
