"""Runs a call on an engine, and first exports one if none fits."""

from collections.abc import Callable

from ._architecture import Architecture
from ._call import Call
from ._dispatch import Choice, Dispatcher, Served
from ._export import Request, export
from ._presets import CUSTOM, DEFAULT, Preset
from ._profiles import CallShape
from ._progress import Progress
from ._router import Refusal


def run_or_export(
    dispatcher: Dispatcher,
    call: Call,
    choice: Choice,
    backend: str,
    on_stage: Callable[[str], None] | None = None,
) -> Served | Refusal:
    outcome = dispatcher.run(call, choice)
    if isinstance(outcome, Refusal):
        dispatcher.begin_job()  # someone may have exported since we last looked
        outcome = dispatcher.run(call, choice)
    if isinstance(outcome, Refusal) and outcome.new_engine_helps:
        architecture, shape = dispatcher.binding.model.architecture, call.shape
        preset = _preset_for(architecture, shape)
        shortest = architecture.bounds(architecture.profile_for(preset)).context_length.min
        shape = shape._replace(context_length=max(shape.context_length, shortest))
        request = Request(preset, backend, choice.precision)
        export(dispatcher.binding, dispatcher.store, request, Progress(on_stage), check_at=shape)
        dispatcher.begin_job()
        outcome = dispatcher.run(call, choice)
    return outcome


def _preset_for(architecture: Architecture, shape: CallShape) -> Preset:
    """Default where it fits. Otherwise Default down to the smallest size, and up to this call."""
    profile = architecture.profile_for(DEFAULT)
    if profile.widened(shape) == profile:
        return DEFAULT
    smallest = CallShape(*(min(size, 1) for size in shape))
    return Preset(CUSTOM, profile.widened(smallest).widened(shape))
