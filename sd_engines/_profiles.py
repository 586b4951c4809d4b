"""Profiles: the range of calls that an engine serves.

Users speak of pictures, pixels and tokens; engines of UNet batches, latents and context lengths.
This module is the one place that converts between the two.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, NamedTuple

from ._errors import EngineError

PIXELS_PER_LATENT = 8
TOKENS_PER_CHUNK = 75
_CONTEXT_PER_CHUNK = 77  # a chunk gains a start token and an end token
_CALLS_PER_PICTURE = 2  # guidance runs the prompt and the negative prompt

_LIMITS = {
    "batch": (1, 1024),
    "height_px": (PIXELS_PER_LATENT, 16_384),
    "width_px": (PIXELS_PER_LATENT, 16_384),
    "tokens": (0, 75_000),
}


class Range(NamedTuple):
    min: int
    opt: int
    max: int

    @classmethod
    def fixed(cls, value: int) -> "Range":
        return cls(value, value, value)

    def holds(self, value: int) -> bool:
        return self.min <= value <= self.max

    def widened(self, value: int) -> "Range":
        return Range(min(self.min, value), self.opt, max(self.max, value))

    def __str__(self) -> str:
        return str(self.min) if self.min == self.max else f"{self.min} to {self.max}"


class CallShape(NamedTuple):
    unet_batch: int
    latent_height: int
    latent_width: int
    context_length: int

    @property
    def height_px(self) -> int:
        return self.latent_height * PIXELS_PER_LATENT

    @property
    def width_px(self) -> int:
        return self.latent_width * PIXELS_PER_LATENT

    @property
    def tokens(self) -> int:
        """The longest prompt that a context of this length can stand for."""
        return TOKENS_PER_CHUNK * math.ceil(self.context_length / _CONTEXT_PER_CHUNK)

    @property
    def size(self) -> str:
        return f"{self.width_px}x{self.height_px}"


class Bounds(NamedTuple):
    """A profile in an engine's units, axis by axis as in `CallShape`."""

    unet_batch: Range
    latent_height: Range
    latent_width: Range
    context_length: Range

    @property
    def optimum(self) -> CallShape:
        return CallShape(*(axis.opt for axis in self))


def context_length(tokens: int) -> int:
    return _CONTEXT_PER_CHUNK * max(1, math.ceil(tokens / TOKENS_PER_CHUNK))


@dataclass(frozen=True)
class Profile:
    batch: Range
    height_px: Range
    width_px: Range
    tokens: Range

    def __post_init__(self) -> None:
        for name, (lowest, highest) in _LIMITS.items():
            values: Range = getattr(self, name)
            subject = f"The profile's {name.removesuffix('_px')} is {' / '.join(map(str, values))}"
            if not values.min <= values.opt <= values.max:
                raise EngineError(f"{subject}. Give it in rising order: minimum, optimum, maximum.")
            if values.min < lowest or values.max > highest:
                raise EngineError(f"{subject}. Keep it between {lowest} and {highest}.")
            if name.endswith("_px") and any(value % PIXELS_PER_LATENT for value in values):
                raise EngineError(f"{subject}. Use multiples of {PIXELS_PER_LATENT} pixels.")

    @classmethod
    def from_json(cls, data: object) -> "Profile":
        """Each axis is [minimum, optimum, maximum], or one number for all three."""
        if not isinstance(data, Mapping) or set(data) != set(_LIMITS):
            found = ", ".join(map(str, data)) if isinstance(data, Mapping) else repr(data)
            raise EngineError(f"The profile has {found or 'nothing'}. Give it {', '.join(_LIMITS)}.")
        return cls(**{name: _parse_range(name, data[name]) for name in _LIMITS})

    def to_json(self) -> dict[str, list[int]]:
        return {field.name: list(getattr(self, field.name)) for field in fields(self)}

    @cached_property
    def bounds(self) -> Bounds:
        batch = self.batch
        return Bounds(
            Range(batch.min, _CALLS_PER_PICTURE * batch.opt, _CALLS_PER_PICTURE * batch.max),
            Range(*(pixels // PIXELS_PER_LATENT for pixels in self.height_px)),
            Range(*(pixels // PIXELS_PER_LATENT for pixels in self.width_px)),
            Range(*map(context_length, self.tokens)),
        )

    @property
    def is_static(self) -> bool:
        return all(axis.min == axis.max for axis in (self.batch, self.height_px, self.width_px, self.tokens))

    def widened(self, shape: CallShape) -> "Profile":
        """The narrowest profile around this one that serves `shape`. Any batch is served by splitting."""
        height, width = self.height_px.widened(shape.height_px), self.width_px.widened(shape.width_px)
        return Profile(self.batch, height, width, self.tokens.widened(shape.tokens))

    def __str__(self) -> str:
        width, height = self.width_px, self.height_px
        if width.min == width.max and height.min == height.max:
            size = f"{width}x{height}"
        elif str(width) == str(height):
            size = f"{width} px a side"
        else:
            size = f"{width} px wide, {height} px high"
        return f"{size}, batch {self.batch}, up to {self.tokens.max} tokens"


def _parse_range(name: str, value: object) -> Range:
    values: list[Any] = list(value) if isinstance(value, list | tuple) else [value] * 3
    if len(values) != 3 or not all(type(item) in (int, float) and item % 1 == 0 for item in values):
        raise EngineError(
            f"The profile's {name.removesuffix('_px')} is {value!r}. "
            "Give one whole number, or three: minimum, optimum, maximum."
        )
    return Range(*map(int, values))
