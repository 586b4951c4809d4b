"""Runs a call on an engine, and first exports or rebuilds one if none fits."""

import logging
from collections.abc import Callable
from dataclasses import replace

from ._architecture import Architecture
from ._call import Call
from ._dispatch import Choice, Dispatcher, Served
from ._engine import WeightMode
from ._errors import BuildFailed
from ._export import export, export_successor
from ._presets import CUSTOM, DEFAULT, Preset
from ._profiles import CallShape
from ._progress import Progress
from ._request import Request
from ._router import Refusal
from ._step_cache.schedule import Step
from ._store import Unwritable

_log = logging.getLogger(__name__)


def run_or_export(
    dispatcher: Dispatcher,
    call: Call,
    choice: Choice,
    backend: str,
    on_stage: Callable[[str], None] | None = None,
    step: Step | None = None,
) -> Served | Refusal:
    def run() -> Served | Refusal:
        try:
            export_cut_twin(dispatcher, call, choice, on_stage)
        except Unwritable as error:
            _log.warning("SD Engines goes on without the step cache. %s", error)
        return dispatcher.run(call, choice, step=step)

    if isinstance(outcome := run(), Served):
        return outcome
    dispatcher.begin_job()  # someone may have exported since we last looked
    _rebuild_damaged(dispatcher, call, choice, on_stage)
    if isinstance(refusal := dispatcher.route(call, choice), Refusal) and refusal.new_engine_helps:
        architecture, shape = dispatcher.binding.model.architecture, call.shape
        preset = _preset_for(architecture, shape)
        shortest = architecture.bounds(architecture.profile_for(preset)).context_length.min
        shape = shape._replace(context_length=max(shape.context_length, shortest))
        mode = WeightMode.BAKED if choice.precision.is_quantised else WeightMode.INPUTS
        request = Request(preset, backend, choice.precision, mode, cut=choice.cut, job=call)
        export(dispatcher.binding, dispatcher.store, request, Progress(on_stage), check_at=shape)
        dispatcher.begin_job()
    return run()


def export_cut_twin(
    dispatcher: Dispatcher, call: Call, choice: Choice, on_stage: Callable[[str], None] | None = None
) -> None:
    """If the engine for this call lacks the cut that a step cache needs, exports the same one with it."""
    if not choice.cut:
        return
    picked = dispatcher.route(call, choice._replace(only_faster=False))
    if isinstance(picked, Refusal) or (engine := picked.engine).recipe.cut == choice.cut:
        return
    if (engine.id, choice.cut) not in dispatcher.tried_twins:
        dispatcher.tried_twins.add((engine.id, choice.cut))
        request = replace(Request.like(engine), cut=choice.cut, job=call)
        export(
            dispatcher.binding, dispatcher.store, request, Progress(on_stage), picked.first_piece(call.shape)
        )
        dispatcher.begin_job()


def _rebuild_damaged(
    dispatcher: Dispatcher, call: Call, choice: Choice, on_stage: Callable[[str], None] | None
) -> None:
    """The one that would have served the call, with its own profile and kind of weights."""
    if (lost := dispatcher.damaged_route(call, choice)) is None:
        return
    _log.warning("SD Engines is rebuilding engine %s, which is damaged.", lost.engine.id)
    shape = lost.first_piece(call.shape)
    try:
        export_successor(dispatcher.binding, dispatcher.store, lost.engine, Progress(on_stage), call, shape)
    except BuildFailed as error:  # another back end may serve
        _log.warning("%s", error)
    dispatcher.begin_job()


def _preset_for(architecture: Architecture, shape: CallShape) -> Preset:
    """Default where it fits. Otherwise Default down to the smallest size, and up to this call."""
    profile = architecture.profile_for(DEFAULT)
    if profile.widened(shape) == profile:
        return DEFAULT
    smallest = CallShape(*(min(size, 1) for size in shape))
    return Preset(CUSTOM, profile.widened(smallest).widened(shape))
