"""The result of --picture as JSON, and as the table and sentences that the command line shows."""

from dataclasses import asdict, dataclass
from statistics import median
from typing import Any

from ..generate.request import GenerationParams
from .picture import PARTS, WHOLE, Pictures
from .report import time_text
from .result import Hardware, Skipped

_COLUMNS = (
    *("Runs on", "Whole image", "Lowest to highest"),
    *("Text encoder", "Denoising", "VAE decoder", "Pixel difference"),
)


@dataclass(frozen=True)
class PictureReport:
    subject: str
    hardware: Hardware
    precision: str
    sampler: str
    params: GenerationParams
    measured: list[Pictures]
    """Eager PyTorch, then the engines, then any rival."""
    skipped: list[Skipped]

    def to_json(self) -> dict[str, Any]:
        params = self.params
        return {
            "model": self.subject,
            "hardware": asdict(self.hardware),
            "precision": self.precision,
            "size": f"{params.width_px}x{params.height_px}",
            "steps": params.steps,
            "sampler": self.sampler,
            "guidance": params.guidance,
            "pictures": list(map(self._contender_json, self.measured)),
            "skipped": [each.to_json() for each in self.skipped],
        }

    def heading(self) -> list[tuple[str, str]]:
        params, rounds = self.params, len(self.measured[0].rounds)
        steps = f"{params.steps} step{'s' * (params.steps > 1)} of {self.sampler}"
        basis = f"the medians of {rounds} rounds" if rounds > 1 else "one round"
        return [
            ("Model", f"{self.subject}, {self.precision}"),
            ("Image", f"{params.width_px}x{params.height_px}, {steps}, guidance {params.guidance:g}"),
            ("Measured", f"prompt to pixels, without loading or export; {basis}"),
            ("Hardware", str(self.hardware)),
        ]

    def table(self) -> list[tuple[str, ...]]:
        return [_COLUMNS, *map(self._row, self.measured)]

    def remarks(self) -> list[str]:
        _, first, *others = self.measured
        lines = ["Speed-ups and pixel differences, in levels of 255, are against eager PyTorch."]
        lines += (
            f'"{each.contender.title}" runs at {each.speedup(first):.2f}x the speed of '
            f'"{first.contender.title}", and denoises at {each.speedup(first, "denoising"):.2f}x.'
            for each in others
        )
        lines += (f"{each.contender.title}: {' '.join(_notes(each))}" for each in (first, *others))
        return lines + [f"{each.contender.title} did not run. {each.reason}" for each in self.skipped]

    def _row(self, pictures: Pictures) -> tuple[str, ...]:
        eager = self.measured[0]
        whole, *parts = (
            time_text(median(pictures.seconds(part)))
            + ("" if pictures is eager else f", {pictures.speedup(eager, part):.2f}x")
            for part in (WHOLE, *PARTS)
        )
        if pictures is eager:
            return pictures.contender.title, whole, "-", *parts, "-"
        speedups, (largest, mean) = pictures.speedups(eager, WHOLE), pictures.difference(eager)
        spread = f"{min(speedups):.2f}x to {max(speedups):.2f}x"
        return pictures.contender.title, whole, spread, *parts, f"at most {largest:.3g}, mean {mean:.2g}"

    def _contender_json(self, pictures: Pictures) -> dict[str, Any]:
        eager, first, *_ = self.measured
        largest, mean = pictures.difference(eager)
        return {
            "name": pictures.contender.name,
            "title": pictures.contender.title,
            **{
                part: {
                    "seconds": pictures.seconds(part),
                    "speedup": pictures.speedup(eager, part),
                    "over_first_engine": pictures.speedup(first, part),
                }
                for part in (WHOLE, *PARTS)
            },
            "largest_difference": largest,
            "mean_difference": mean,
            "engines": pictures.rounds[-1].engines,
            "notes": _notes(pictures),
        }


def _notes(pictures: Pictures) -> list[str]:
    return list(dict.fromkeys(note for each in pictures.rounds for note in each.notes))
