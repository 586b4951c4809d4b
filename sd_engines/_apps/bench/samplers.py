"""Sets each step cache beside the plain steps that its time would buy at full size, sampler by sampler.

It measures no times, since on a small model fixed costs would hide what a cache saves.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import mean
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..._base.progress import Progress
from ..._runtime.step_cache.schedule import BUILT_IN, Schedule
from .quality import SpeedMode, psnr

_REUSED_STEP = 0.08
"""The time of a reused step of SD 1.5 at 512x512, as a share of a computed one."""
_GUIDANCES = (3.0, 7.5)


class Sampler(NamedTuple):
    title: str
    scheduler: str
    """The name of diffusers' class."""
    settings: Mapping[str, Any] = {}


SAMPLERS = (
    Sampler("DDIM", "DDIMScheduler"),
    Sampler("DPM++ 2M", "DPMSolverMultistepScheduler"),
    Sampler("PNDM", "PNDMScheduler", {"skip_prk_steps": True}),  # as SD 1.5 has it
    Sampler("Euler a", "EulerAncestralDiscreteScheduler"),
)

Generate = Callable[[Sampler, float, SpeedMode], Sequence[NDArray[np.float32]]]
"""Generates every prompt and seed with a sampler and a guidance, in a mode."""


@dataclass(frozen=True)
class SamplerResult:
    sampler: str
    guidance: float
    psnr: Mapping[str, float]
    """The mean PSNR against the exact images, by the mode's title."""


def compare_samplers(generate: Generate, steps: int, progress: Progress) -> list[SamplerResult]:
    modes = [
        mode
        for schedule in BUILT_IN.values()
        for mode in (SpeedMode(steps, schedule), SpeedMode(steps_in_the_same_time(schedule, steps)))
    ]
    settings, results = list(itertools.product(SAMPLERS, _GUIDANCES)), list[SamplerResult]()
    for sampler, guidance in settings:
        progress.report(len(results) / len(settings), f"{sampler.title} at guidance {guidance:g}")
        exact = generate(sampler, guidance, SpeedMode(steps))
        means = {mode.title: mean(map(psnr, generate(sampler, guidance, mode), exact)) for mode in modes}
        results.append(SamplerResult(sampler.title, guidance, means))
    return results


def steps_in_the_same_time(schedule: Schedule, steps: int) -> int:
    """Rounds up, in favour of plain sampling."""
    return math.ceil(sum(1 if schedule.computes(index, steps) else _REUSED_STEP for index in range(steps)))


def table(results: Sequence[SamplerResult]) -> list[tuple[str, ...]]:
    rows = (
        (each.sampler, f"{each.guidance:g}", *(f"{value:.1f} dB" for value in each.psnr.values()))
        for each in results
    )
    return [("Sampler", "Guidance", *results[0].psnr), *rows]
