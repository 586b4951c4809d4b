"""The step cache's settings, and the step that the WebUI's sampler is at."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field

from modules import shared

from ..._base.errors import EngineError
from ..._runtime.step_cache.schedule import CUSTOM, NAMED, OFF, Schedule, Step, from_json
from ..._store.engine import Cut

SETTING = "sd_engines_step_cache"
NAMES = (OFF, *NAMED, CUSTOM)
EXAMPLE_SCHEDULE = '{"every": 2, "first": 3}'
SCHEDULE_SETTING = "sd_engines_schedule"
_IN_SETTINGS = 'The setting "Custom schedule" under Settings, Engines'
_IN_THE_JOB = 'The job\'s "Custom schedule" under Speed modes'


def add_settings() -> None:
    import gradio as gr

    def check_schedule() -> None:
        """The WebUI puts the earlier value back after an error, and says so only on its console."""
        try:
            schedule_named(CUSTOM)
        except EngineError as error:
            gr.Warning(f"{error} The setting was not changed.")
            raise

    section = ("sd_engines", "Engines")
    mode = shared.OptionInfo(OFF, "Step cache", gr.Radio, {"choices": list(NAMES)}, section=section)
    shared.opts.add_option(
        SETTING,
        mode.info("for jobs that choose none under Speed modes: faster, and a slightly different image"),
    )
    schedule = shared.OptionInfo(
        EXAMPLE_SCHEDULE, "Custom schedule", onchange=check_schedule, section=section
    )
    shared.opts.add_option(SCHEDULE_SETTING, schedule.info("JSON, as docs/speed-modes.md describes it"))


def name_in_settings() -> str:
    return str(getattr(shared.opts, SETTING, OFF))


def current_schedule() -> Schedule | None:
    """Returns the schedule that the settings choose."""
    return schedule_named(name_in_settings())


def schedule_named(name: str, custom_json: str = "") -> Schedule | None:
    """Returns None for "off". A custom schedule that the job does not give comes from the settings."""
    if name not in NAMES:
        raise EngineError(f"There is no step cache {name!r}.", remedy=f"Use one of {', '.join(NAMES)}.")
    if name != CUSTOM:
        return NAMED.get(name)
    if custom_json:
        return _parsed(custom_json, _IN_THE_JOB)
    return _parsed(str(getattr(shared.opts, SCHEDULE_SETTING, "")), _IN_SETTINGS)


@dataclass(frozen=True)
class _CustomSchedule(Schedule):
    """A schedule whose errors say where the user typed it. Only a model can show that `blocks` is wrong."""

    source: str = field(default="", compare=False)

    def cut(self, blocks: Sequence[str]) -> Cut:
        try:
            return super().cut(blocks)
        except EngineError as error:
            raise _invalid(self.source, error) from error


@functools.lru_cache(maxsize=2)
def _parsed(text: str, source: str) -> Schedule:
    try:
        return _CustomSchedule(**vars(from_json(text)), source=source)
    except EngineError as error:
        raise _invalid(source, error) from error


def _invalid(source: str, error: EngineError) -> EngineError:
    return EngineError(f"{source} is not valid. {error.cause}", remedy=error.remedy)


def steps_taken(sampler: object, steps: int) -> int:
    """DDIM and its kin stop one short, and in img2img two. Steps beyond the count are computed."""
    return steps - 2 if type(sampler).__name__ == "CompVisSampler" else steps


@dataclass(eq=False)
class Pass:
    """One run of a sampler. It reports each of its steps once, however many calls that takes."""

    total: int
    reported: int = 0

    def step(self, schedule: Schedule) -> Step:
        return Step(schedule, self, self.reported, self.total)
