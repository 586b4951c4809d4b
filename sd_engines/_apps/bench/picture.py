"""The measurement behind --picture: whole images from prompt to pixels, with the contenders taking turns."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import NamedTuple, Protocol

import numpy as np

from ..._base.errors import Cancelled, EngineError
from ..._base.progress import Progress, SubProgress
from ..generate.output import Pixels
from ..generate.request import GenerationParams
from .contenders import Contender
from .result import Skipped

PARTS = ("text_encoder", "denoising", "vae_decoder")
WHOLE = "whole"


class Picture(NamedTuple):
    pixels: Pixels
    marks: tuple[float, float, float, float]
    """The clock at the start, and at the end of each of `PARTS`."""
    notes: Sequence[str] = ()
    engines: dict[str, list[str]] | None = None
    """The ids of the engines that ran each of `PARTS`, if the contender has engines."""

    def seconds(self, part: str) -> float:
        if part == WHOLE:
            return self.marks[-1] - self.marks[0]
        index = PARTS.index(part)
        return self.marks[index + 1] - self.marks[index]


class Generator(Protocol):
    """One contender's way from prompt to pixels. An `EngineError` takes it out of the comparison."""

    contender: Contender

    def warm_up(self, params: GenerationParams, progress: Progress) -> None:
        """Does whatever must not count towards an image, such as an export."""

    def generate(self, params: GenerationParams, progress: Progress) -> Picture: ...


@dataclass
class Pictures:
    """One contender's image in each round."""

    contender: Contender
    rounds: list[Picture] = field(default_factory=list)

    def seconds(self, part: str) -> list[float]:
        return [each.seconds(part) for each in self.rounds]

    def speedups(self, other: "Pictures", part: str) -> list[float]:
        """Compares the rounds singly, because a machine's own speed drifts."""
        return [theirs / ours for theirs, ours in zip(other.seconds(part), self.seconds(part), strict=True)]

    def speedup(self, other: "Pictures", part: str = WHOLE) -> float:
        return median(self.speedups(other, part))

    def difference(self, other: "Pictures") -> tuple[float, float]:
        """Returns the largest and the mean difference of any pixel's channel, in levels of 255."""
        pairs = zip(self.rounds, other.rounds, strict=True)
        levels = 255 * np.abs([ours.pixels - theirs.pixels for ours, theirs in pairs])
        return float(levels.max()), float(levels.mean())


def measure_pictures(
    generators: Sequence[Generator], params: GenerationParams, rounds: int, progress: Progress
) -> tuple[list[Pictures], list[Skipped]]:
    """Warms each generator up, then lets them take turns. The first is the baseline, and must not fail."""
    results = {each: Pictures(each.contender) for each in generators}
    skipped = []
    for number in range(rounds + 1):
        stage = f"round {number} of {rounds}" if number else "warming up"
        order = list(results)[:: -1 if number and number % 2 == 0 else 1]
        for index, generator in enumerate(order):
            start, end = ((number + place / len(order)) / (rounds + 1) for place in (index, index + 1))
            turn = SubProgress(progress, start, end, f"{generator.contender.title}, {stage}")
            try:
                if number:
                    results[generator].rounds.append(generator.generate(params, turn))
                else:
                    generator.warm_up(params, turn)
            except EngineError as error:
                if isinstance(error, Cancelled) or generator is generators[0]:
                    raise
                skipped.append(Skipped(results.pop(generator).contender, str(error)))
            if skipped and not any(each.contender.backend for each in results):
                reasons = dict.fromkeys(each.reason for each in skipped if each.contender.backend)
                raise EngineError(f"There is no engine to time. {' '.join(reasons)}")
    return list(results.values()), skipped
