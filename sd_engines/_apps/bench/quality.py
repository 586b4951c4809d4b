"""Generates the same images in each speed mode, and measures their PSNR against the exact ones."""

import io
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import mean, median
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from ..._base.precision import Precision
from ..._base.progress import Progress, SubProgress
from ..._runtime.step_cache.schedule import BUILT_IN, Schedule

USUAL_STEPS = 20
_MOST_DECIBELS = 60.0
"""The cap on PSNR, about that of rounding to 8 bits. An identical image must not make a mean infinite."""
_MOST_ROWS = 4
_GAP_PX = 4
_CAPTION_PX = 30


class SpeedMode(NamedTuple):
    steps: int
    schedule: Schedule | None = None
    precision: Precision | None = None

    @property
    def title(self) -> str:
        parts = [
            self.precision.value.upper() if self.precision else "",
            self.schedule.name if self.schedule else "",
        ]
        return " + ".join(filter(None, parts)) or f"exact, {self.steps} steps"


class Sample(NamedTuple):
    pixels: NDArray[np.float32]
    """The image as [height, width, 3], from 0 to 1."""
    seconds: float
    """The time spent in denoising."""


Generate = Callable[[SpeedMode, int], Sample]
"""Generates an image in a mode, given the index of a prompt and seed."""


@dataclass(frozen=True)
class ModeResult:
    """The images of one speed mode, and the exact images that they are compared with."""

    mode: SpeedMode
    images: Sequence[Sample]
    exact: Sequence[Sample]

    @property
    def seconds(self) -> float:
        return median(each.seconds for each in self.images)

    @property
    def speedup(self) -> float:
        return median(each.seconds for each in self.exact) / self.seconds

    @property
    def psnr(self) -> float | None:
        """The mean PSNR over the images, in dB."""
        if self.images is self.exact:
            return None
        return mean(psnr(a.pixels, b.pixels) for a, b in zip(self.images, self.exact, strict=True))

    @property
    def caption(self) -> str:
        return (
            self.mode.title
            if self.psnr is None
            else f"{self.mode.title}: {self.speedup:.2f}x, {self.psnr:.1f} dB"
        )


def compare_modes(
    generate: Generate, count: int, steps: int, quantised: Precision | None, progress: Progress
) -> list[ModeResult]:
    """Runs the exact mode first. Each step cache is followed by plain sampling that takes no less time."""
    results: list[ModeResult] = []
    total = 1 + 2 * len(BUILT_IN) + 2 * bool(quantised)

    def measure(mode: SpeedMode) -> ModeResult:
        part = SubProgress(progress, len(results) / total, (len(results) + 1) / total, mode.title)
        if not results or results[-1].mode[1:] != mode[1:]:
            part.report(0, "Preparing the engine")
            # Exporting and loading must not count towards an image.
            generate(mode._replace(steps=mode.schedule.fewest_steps if mode.schedule else 2), 0)
        images = []
        for index in range(count):
            part.report(index / count, "Generating")
            images.append(generate(mode, index))
        results.append(ModeResult(mode, images, results[0].images if results else images))
        return results[-1]

    measure(SpeedMode(steps))
    for schedule in BUILT_IN.values():
        cached = measure(SpeedMode(steps, schedule))
        measure(SpeedMode(min(steps, math.ceil(steps / cached.speedup))))
    for schedule_or_none in (None, BUILT_IN["fast"]) if quantised else ():
        measure(SpeedMode(steps, schedule_or_none, quantised))
    return results


def psnr(a: NDArray[np.float32], b: NDArray[np.float32]) -> float:
    return -10 * math.log10(max(float(np.square(a - b).mean()), 10 ** (-_MOST_DECIBELS / 10)))


def contact_sheet(results: Sequence[ModeResult]) -> bytes:
    """Lays the images out as one PNG, with a column for each mode and a row for each prompt."""
    height, width, _ = results[0].images[0].pixels.shape
    rows, across, down = min(_MOST_ROWS, len(results[0].images)), width + _GAP_PX, height + _GAP_PX
    sheet = Image.new("RGB", (across * len(results) + _GAP_PX, down * rows + _CAPTION_PX), "white")
    for column, result in enumerate(results):
        left = _GAP_PX + column * across
        ImageDraw.Draw(sheet).text((left, 1), result.caption.replace(": ", "\n"), "black", spacing=2)
        for row, sample in enumerate(result.images[:rows]):
            sheet.paste(as_image(sample.pixels), (left, _CAPTION_PX + row * down))
    return as_png(sheet)


def as_image(pixels: NDArray[np.float32]) -> Image.Image:
    return Image.fromarray((255 * pixels).round().astype(np.uint8))


def as_png(image: Image.Image) -> bytes:
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()
