"""An engine that consists of several graphs, each with a runner of its own."""

from collections.abc import Collection, Sequence
from typing import Protocol

from .._graphs.ports import Ports
from .._weights.lazy import Weights
from .backends import Runner


class Stage(Runner, Protocol):
    @property
    def ports(self) -> Ports: ...


class Stages:
    """All of a `Runner` but `run`."""

    def __init__(self, stages: Sequence[Stage]) -> None:
        self._stages = stages

    def copied(self, weights: Weights) -> Collection[str]:
        return {name for stage in self._stages for name in stage.copied(weights)}

    def bind(self, weights: Weights) -> None:
        self._forget()
        for stage in self._stages:
            stage.bind(weights)

    def trim(self) -> None:
        self._forget()
        for stage in self._stages:
            stage.trim()

    def unbind(self) -> None:
        self._forget()
        for stage in self._stages:
            stage.unbind()

    def close(self) -> None:
        self._forget()
        for stage in self._stages:
            stage.close()

    def _forget(self) -> None:
        """Drops whatever a subclass keeps from call to call."""
