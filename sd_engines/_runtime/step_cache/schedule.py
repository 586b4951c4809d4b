"""A step cache's schedule, which says which blocks are cached and on which steps they are computed."""

import fnmatch
import functools
import itertools
import json
import math
import os
import re
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import NamedTuple, cast

from ..._base.errors import EngineError, one_line
from ..._models.loading.location import local_path
from ..._store.engine import Cut
from .features import CachePolicy, FeatureCache
from .forecasts import FORECASTS

Setting = str | os.PathLike[str] | Mapping[str, object]

OFF = "off"
CUSTOM = "custom"
_LARGEST_FILE_BYTES = 100_000
_FIRST_DISTANCE = 0.6
"""The first distance between computed steps, as a share of their mean. An early error grows the most."""


@dataclass(frozen=True)
class Schedule:
    blocks: tuple[str, ...] = ("*", "!output_blocks.-1", "!transformer_blocks.-1")
    """Patterns, applied in order. "!" takes blocks out again, and a negative number counts from the end.

    The default stands for all blocks but the last, whatever a family calls them.
    """
    every: tuple[int, ...] = (2,)
    """The distances between computed steps after the `first`, in turn. The last one repeats."""
    first: int = 1
    last: int = 0
    also: tuple[int, ...] = ()
    spacing: float | None = None
    """In place of `every`, the mean distance between computed steps. They are closest at the start."""
    forecast: str = "linear"
    fewest_steps: int = 1
    """A shorter job runs without the cache."""
    name: str = field(default=CUSTOM, compare=False)

    def computes(self, index: int, count: int) -> bool:
        """Whether every block runs on this step of a job. The first is number 0."""
        if index < self.first or index >= count - self.last or index in self.also:
            return True
        if self.spacing:
            return index in _spaced(count, self.spacing)
        *early, steady_from = itertools.accumulate(self.every, initial=self.first - 1)
        return index in early or (index >= steady_from and (index - steady_from) % self.every[-1] == 0)

    def new_policy(self) -> CachePolicy:
        """Makes the policy for one job. A subclass may return one that decides by the first stage."""
        return FeatureCache(FORECASTS[self.forecast])

    def to_json(self) -> str:
        """Returns the fields that differ from their defaults."""
        given = (
            each.name for each in fields(self) if each.compare and getattr(self, each.name) != each.default
        )
        return json.dumps({name: getattr(self, name) for name in given})

    def cut(self, blocks: Sequence[str]) -> Cut:
        """Returns the borders of the cached spans. A model without blocks has none."""
        if not blocks:
            return ()
        is_default = self.blocks == Schedule.blocks
        chosen = set(blocks[:-1] if is_default else ())
        for pattern in () if is_default else self.blocks:
            matches = _matching(pattern.removeprefix("!"), blocks)
            if not matches and pattern not in Schedule.blocks:  # those are for several kinds of model
                raise EngineError(
                    f"The step cache's pattern {pattern!r} fits no block.",
                    remedy=f"Use names from {blocks[0]} to {blocks[-1]}.",
                )
            chosen = chosen - matches if pattern.startswith("!") else chosen | matches
        if not chosen:
            raise EngineError(
                "The step cache has no block to reuse.", remedy='Start with "*", and take out fewer.'
            )
        is_cached = [False, *(block in chosen for block in blocks), False]
        return tuple(place for place in range(1, len(is_cached)) if is_cached[place] != is_cached[place - 1])


BUILT_IN = {
    name: Schedule(spacing=spacing, forecast="fitted", fewest_steps=18, name=name)
    for name, spacing in (("balanced", 2), ("fast", 2.5))
}
VERSION = 2
"""The version of the built-in schedules, which an infotext names."""
VERSION_1 = {
    "balanced": Schedule(every=(2,), last=1, name="balanced-v1"),
    "fast": Schedule(every=(2, 2, 2, 2, 2, 3), last=1, name="fast-v1"),
}
"""What those names meant in an infotext without a version."""
NAMED = BUILT_IN | {each.name: each for each in VERSION_1.values()}


class JobCache:
    """Holds a job's policy outside the runner, so that other jobs may use the model between its steps."""

    policy: CachePolicy

    def __init__(self) -> None:
        self._filled_by: tuple[object, str] | None = None
        self._model: weakref.ref[object] | None = None

    def prepare(self, step: "Step", engine_id: str, model: object) -> None:
        """Starts a new policy if the pass, the engine or the weights differ from the latest call's."""
        if self._filled_by != (step.job, engine_id) or not self._model or self._model() is not model:
            self._filled_by, self._model = (step.job, engine_id), weakref.ref(model)
            self.policy = step.schedule.new_policy()


class Step(NamedTuple):
    """A sampler's current step. All calls of the step share it, however many the sampler makes."""

    schedule: Schedule
    job: object
    """An object whose identity stands for one pass of the sampler."""
    number: int
    total: int
    cache: JobCache | None = None
    """Without one, the runner holds the policy, for its latest job alone."""

    @property
    def last_computed(self) -> int:
        """The latest step up to this one on which every block runs."""
        earlier = range(self.number, -1, -1)
        return next((index for index in earlier if self.schedule.computes(index, self.total)), 0)

    def computed_before(self, count: int) -> int:
        """Returns the computed step that lies this many computed steps before `last_computed`, or else 0."""
        number = self.last_computed
        for _ in range(count):
            number = self._replace(number=number - 1).last_computed
        return number

    @property
    def refusal(self) -> EngineError | None:
        """Why the job must run without the cache, if it must."""
        if self.total >= (fewest := self.schedule.fewest_steps):
            return None
        return EngineError(
            f'The pass counts {self.total} steps, and "{self.schedule.name}" is for {fewest} or more.',
            remedy="To save time in so short a pass, take fewer steps.",
        )


def parse_schedule(setting: Setting) -> Schedule | None:
    """Takes a built-in name, or a schedule's fields as a mapping, as JSON, or in a file. None for "off"."""
    if isinstance(setting, Mapping):
        return _from_fields(setting)
    if setting == OFF:
        return None
    if isinstance(setting, str) and setting in NAMED:
        return NAMED[setting]
    if isinstance(setting, str) and setting.lstrip().startswith("{"):
        return from_json(setting)
    if isinstance(setting, str | os.PathLike) and os.path.isfile(path := local_path(setting)):
        try:
            with path.open("rb") as file:
                return from_json(file.read(_LARGEST_FILE_BYTES))
        except OSError as error:
            raise EngineError(
                f"Cannot read {setting}: {error.strerror}.", remedy="Check its permissions."
            ) from error
        except EngineError as error:
            raise EngineError(f"Cannot use {setting}. {error.cause}", remedy=error.remedy) from error
    raise EngineError(
        f"There is no step cache {setting!r}.",
        remedy=f"Use {', '.join([OFF, *BUILT_IN])}, or a schedule's JSON file.",
    )


def from_json(text: str | bytes) -> Schedule:
    example = '{"every": 2, "first": 3}'
    try:
        data = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise EngineError(
            f"The schedule is not JSON ({one_line(error)}).", remedy=f"Write it as {example}."
        ) from error
    if not isinstance(data, dict):
        raise EngineError("The schedule is not a JSON object.", remedy=f"Write it as {example}.")
    return _from_fields(data)


def _from_fields(data: Mapping[str, object]) -> Schedule:
    names = [each.name for each in fields(Schedule) if each.compare]
    if unknown := [name for name in data if name not in names]:
        raise EngineError(f"A schedule has no field {unknown[0]!r}.", remedy=f"Use {', '.join(names)}.")

    def number(name: str, value: object, least: int) -> int:
        if isinstance(value, bool) or not isinstance(value, int) or value < least:
            raise EngineError(
                f"The schedule has {value!r} for {name}.", remedy=f"Give a whole number from {least} up."
            )
        return value

    def listed(name: str) -> Sequence[object]:
        if not isinstance(value := data.get(name, getattr(Schedule, name)), list | tuple):
            raise EngineError(f"The schedule has {value!r} for {name}.", remedy="Give a list.")
        return value

    gaps = data.get("every", Schedule.every)
    gaps = gaps if isinstance(gaps, list | tuple) and gaps else [gaps]
    every = tuple(number("every", gap, 1) for gap in gaps)
    first, last = number("first", data.get("first", 1), 1), number("last", data.get("last", 0), 0)
    also = tuple(number("also", step, 0) for step in listed("also"))
    spacing, forecast = data.get("spacing"), data.get("forecast", Schedule.forecast)
    if spacing is not None and not (type(spacing) in (int, float) and 1 <= cast(float, spacing) < math.inf):
        raise EngineError(f"The schedule has {spacing!r} for spacing.", remedy="Give a number from 1 up.")
    if spacing and "every" in data:
        raise EngineError("The schedule has both every and spacing.", remedy="Leave one of them out.")
    if not isinstance(forecast, str) or forecast not in FORECASTS:
        raise EngineError(f"There is no forecast {forecast!r}.", remedy=f"Use {' or '.join(FORECASTS)}.")
    fewest = number("fewest_steps", data.get("fewest_steps", 1), 1)
    blocks = tuple(map(str, listed("blocks")))
    return Schedule(blocks, every, first, last, also, cast("float | None", spacing), forecast, fewest)


@functools.lru_cache(maxsize=16)
def _spaced(count: int, spacing: float) -> frozenset[int]:
    """Returns steps from the first to the last, whose distances grow evenly and have about this mean."""
    gaps = max(1, math.ceil((count - 1) / spacing))
    shares = (index / gaps for index in range(gaps + 1))
    places = ((count - 1) * x * (_FIRST_DISTANCE + (1 - _FIRST_DISTANCE) * x) for x in shares)
    return frozenset(max(index, round(place)) for index, place in enumerate(places))


def _matching(pattern: str, blocks: Sequence[str]) -> set[str]:
    if from_the_end := re.fullmatch(r"(.+)\.(-[1-9][0-9]{0,5})", pattern):
        return set(fnmatch.filter(blocks, f"{from_the_end[1]}.*")[::-1][-int(from_the_end[2]) - 1 :][:1])
    return {block for block in blocks if fnmatch.fnmatchcase(block, pattern)}
