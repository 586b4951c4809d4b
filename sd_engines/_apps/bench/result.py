"""The results of a benchmark."""

import operator
import platform
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

import psutil
import torch

from ..._base.device import processor_name
from ..._base.precision import Precision
from ..._base.profiles import CallShape
from ..._runtime.listing import size_text
from ..._store.engine import Engine
from .contenders import Contender

_GPU_GOAL = 2.4


@dataclass(frozen=True)
class Hardware:
    device: str
    processor: str
    memory_bytes: int
    threads: int
    system: str
    torch_version: str

    @classmethod
    def of(cls, device: torch.device) -> "Hardware":
        if device.type == "cuda":
            memory_bytes = torch.cuda.mem_get_info(device)[1]
        else:
            memory_bytes = psutil.virtual_memory().total
        threads, version = torch.get_num_threads(), str(torch.__version__)
        return cls(device.type, processor_name(device), memory_bytes, threads, platform.system(), version)

    def __str__(self) -> str:
        threads = f", threads: {self.threads}" if self.device == "cpu" else ""
        software = f"{self.system}, torch {self.torch_version}"
        return f"{self.processor} ({size_text(self.memory_bytes)}{threads}), {software}"


@dataclass(frozen=True)
class EngineCosts:
    """What an engine costs beside the time of its kernels."""

    engine: Engine
    machine: str
    routing_seconds: list[float]
    """The time in each step for checking the inputs, picking the engine, and looking for NaN."""
    watching_seconds: list[float]
    """The time in each step for checking every layer and weight for changes, as inside a WebUI."""
    checksum_seconds: float
    """The time at the start of each job for comparing every value of the weights that the engine copied."""
    store_bytes: int
    loaded_bytes: int
    """The memory that the engine holds beside the weights, after its steps."""
    unloaded_bytes: int
    """The memory that is still held after the engine is unloaded."""
    peak_bytes: int | None
    """The peak growth of the process's memory so far. It is known only on the CPU."""


@dataclass(frozen=True)
class Measurement:
    """The times, error and memory of one contender."""

    contender: Contender
    seconds: list[float]
    eager_seconds: list[float]
    """The times of the eager steps that alternated with the contender's."""
    error: float | None
    """The largest difference from eager PyTorch, as a share of its largest value. None for a whole job."""
    memory_bytes: int
    """The size of the weights, plus the most that the contender added during a step."""
    build_seconds: float | None = None
    """The time of an export with its self-check, or of the call in which torch compiles."""
    note: str | None = None
    costs: EngineCosts | None = None
    exact_seconds: Sequence[float] = ()
    """The times of the baseline engine's steps that alternated with the contender's, if any did."""

    def over(self, first: "Measurement") -> float:
        """Returns the speed-up over the first engine."""
        if not self.exact_seconds:
            return self.speedup / first.speedup
        return median(exact / own for exact, own in zip(self.exact_seconds, self.seconds, strict=True))

    @property
    def is_approximate(self) -> bool:
        """Whether the contender is quantised, or has a step cache."""
        return bool(self.contender.precision or (self.contender.backend and not self.costs))

    @property
    def speedups(self) -> list[float]:
        """The speed-up in each round. Rounds are compared singly because a machine's own speed drifts."""
        return list(map(operator.truediv, self.eager_seconds, self.seconds))

    @property
    def speedup(self) -> float:
        return median(self.speedups)


@dataclass(frozen=True)
class Skipped:
    contender: Contender
    reason: str

    def to_json(self) -> dict[str, str]:
        return {"name": self.contender.name, "title": self.contender.title, "reason": self.reason}


@dataclass(frozen=True)
class Result:
    family: str
    hardware: Hardware
    precision: Precision
    shape: CallShape
    weight_bytes: int
    measurements: list[Measurement]
    """Eager PyTorch, then the contenders in the order in which they ran, which has the engines first."""
    skipped: list[Skipped]
    steps: int = 1
    """The number of steps in each round. A round's time is their mean."""

    @property
    def ranked(self) -> list[Measurement]:
        return sorted(self.measurements, key=lambda each: -each.speedup)

    @property
    def engines(self) -> list[Measurement]:
        return [each for each in self.measurements if each.costs]

    @property
    def goal(self) -> float | None:
        """The speed-up that engines aim for."""
        return _GPU_GOAL if self.hardware.device == "cuda" and self.precision is Precision.FP16 else None
