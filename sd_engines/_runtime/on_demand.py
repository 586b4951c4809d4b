"""Runs a call on an engine, and first exports or rebuilds one if none fits."""

import copy
import logging
from collections.abc import Callable, Hashable
from dataclasses import replace

from .._base.errors import BuildFailed, Cancelled, EngineError, Fallback, OutOfMemory, Unwritable
from .._base.presets import CUSTOM, DEFAULT, Preset
from .._base.profiles import CallShape
from .._base.progress import Progress
from .._models.architecture import Architecture
from .._models.call import ModelCall
from .._store.engine import Engine, Recipe
from .dispatch import Choice, Dispatcher, Served
from .export import candidates, export, export_successor
from .request import Request
from .router import NoRoute
from .self_check import machine
from .step_cache.schedule import Step

_log = logging.getLogger(__name__)

OnStage = Callable[[str], None]


class OnDemand:
    """Exports what a call lacks, and remembers failures, so that a long build is not repeated for nothing."""

    def __init__(
        self, backend: str = "auto", on_stage: OnStage | None = None, exports_missing: bool = True
    ) -> None:
        """Without `exports_missing`, it only exports an existing engine again with a step cache's cut."""
        self.backend, self.exports_missing, self._on_stage = backend, exports_missing, on_stage
        self._unbuildable: dict[Hashable, EngineError] = {}
        self._cut_failure: tuple[object, EngineError] | None = None
        """The last job for whose step cache no engine could be exported, and why."""

    def run(
        self, dispatcher: Dispatcher, call: ModelCall, choice: Choice, step: Step | None = None
    ) -> Served | NoRoute:
        """An engine that raises an error hands over to the next. The error is raised if there is none."""
        tried: set[str] = set()
        blamed: set[str] = set()
        while True:
            dispatcher.culprit = None
            try:
                cache_error = self._cut_once_a_job(dispatcher, call, choice, step) if choice.cut else None
                outcome = dispatcher.run(call, choice, step=step)
            except EngineError as error:
                if (culprit := dispatcher.culprit) is None or culprit.id in (*blamed, choice.engine_id):
                    raise
                blamed.add(culprit.id)
                failure = NoRoute(Fallback.of(error).reason, loser=culprit)
                if not dispatcher.has_sound_route(call, choice) and (
                    refusal := self._supply(dispatcher, call, choice, failure, tried)
                ):
                    if refusal is failure:
                        raise
                    return refusal
                _log.warning("SD Engines goes on to another engine than %s. %s", culprit.id, error)
                continue
            if isinstance(outcome, Served):
                return outcome._replace(cache_error=cache_error)
            if refusal := self._supply(dispatcher, call, choice, outcome, tried):
                return refusal

    def _supply(
        self, dispatcher: Dispatcher, call: ModelCall, choice: Choice, refusal: NoRoute, tried: set[str]
    ) -> NoRoute | None:
        """Tries to give a refused call an engine. Returns None if the call is worth routing again.

        `tried` lasts for one call, and holds whatever must not be tried for it twice.
        """
        attempt = refusal.loser.id if refusal.loser else ""
        if not self.exports_missing or attempt in tried:
            return refusal
        tried.add(attempt)
        if (loser := refusal.loser) and not refusal.new_engine_helps:
            request = self._request_for(dispatcher, call, choice, loser)
            if not untried_recipes(dispatcher, request):
                return refusal
            self._export(dispatcher, request, call, choice)
            return None
        dispatcher.begin_job()  # someone may have exported since we last looked
        self._rebuild_damaged(dispatcher, call, choice)
        if isinstance(again := dispatcher.route(call, choice), NoRoute) and again.new_engine_helps:
            self._export(dispatcher, self._request_for(dispatcher, call, choice), call, choice)
        return None

    def _export_cut_twin(self, dispatcher: Dispatcher, call: ModelCall, choice: Choice) -> None:
        export_cut_twin(dispatcher, call, choice, self._on_stage)

    def _cut_once_a_job(
        self, dispatcher: Dispatcher, call: ModelCall, choice: Choice, step: Step | None
    ) -> EngineError | None:
        """Returns the error if the export fails. The uncut engine then runs the job."""
        job = step and step.job
        if not self._cut_failure or self._cut_failure[0] is not job:
            self._cut_failure = None
            dispatcher.route(call, choice._replace(only_faster=False))  # raises the uncut engine's own errors
            try:
                self._export_cut_twin(dispatcher, call, choice)
            except Cancelled:
                raise
            except EngineError as error:
                self._cut_failure = job, copy.copy(error)  # without its traceback
        return self._cut_failure[1] if self._cut_failure else None

    def _request_for(
        self, dispatcher: Dispatcher, call: ModelCall, choice: Choice, like: Engine | None = None
    ) -> Request:
        return Request(
            preset_for(dispatcher.binding.model.architecture, call.shape, like),
            self.backend,
            choice.precision,
            cut=choice.cut,
            options=call.options,
            job=call,
            may_refit=True,
        )

    def _export(self, dispatcher: Dispatcher, request: Request, call: ModelCall, choice: Choice) -> None:
        binding, shape = dispatcher.binding, call.shape
        architecture = binding.model.architecture
        profile = architecture.limits.profile_for(request.preset)
        bounds = architecture.limits.bounds(profile)
        shape = shape._replace(
            unet_batch=max(shape.unet_batch, bounds.unet_batch.min),
            context_length=max(shape.context_length, bounds.context_length.min),
        )
        key = architecture.key, binding.device, profile, choice.precision, choice.cut, call.options
        if key in self._unbuildable:
            raise copy.copy(self._unbuildable[key])
        try:
            export(binding, dispatcher.store, request, Progress(self._on_stage), check_at=shape)
        except BuildFailed as error:
            # Such a caller goes on with PyTorch, and comes back with each new size or LoRA.
            if choice.only_faster:
                self._unbuildable[key] = copy.copy(error)
            raise
        dispatcher.begin_job()

    def _rebuild_damaged(self, dispatcher: Dispatcher, call: ModelCall, choice: Choice) -> None:
        """Rebuilds the engine that would have served the call, with its own profile and kind of weights."""
        if (lost := dispatcher.damaged_route(call, choice)) is None:
            return
        _log.warning("SD Engines is rebuilding engine %s, which is damaged.", lost.engine.id)
        shape, progress = lost.first_piece(call.shape), Progress(self._on_stage)
        try:
            export_successor(dispatcher.binding, dispatcher.store, lost.engine, progress, call, shape)
        except (Unwritable, Cancelled):
            raise
        except EngineError as error:  # another back end may serve
            _log.warning("%s", error)
        dispatcher.begin_job()


def export_cut_twin(
    dispatcher: Dispatcher, call: ModelCall, choice: Choice, on_stage: OnStage | None = None
) -> None:
    """If the engine for this call lacks the cut that a step cache needs, exports the same one with it."""
    if not choice.cut:
        return
    picked = dispatcher.route(call, choice._replace(only_faster=False))
    if isinstance(picked, NoRoute) or (engine := picked.engine).recipe.cut == choice.cut:
        return
    if (engine.id, choice.cut) not in dispatcher.tried_twins:
        dispatcher.tried_twins.add((engine.id, choice.cut))
        request = replace(Request.like(engine), cut=choice.cut, job=call)
        shape = picked.first_piece(call.shape)
        try:
            export(dispatcher.binding, dispatcher.store, request, Progress(on_stage), shape)
        except (Unwritable, OutOfMemory, Cancelled):  # the next job may find room
            dispatcher.tried_twins.discard((engine.id, choice.cut))
            raise
        dispatcher.begin_job()


def untried_recipes(dispatcher: Dispatcher, request: Request) -> list[Recipe]:
    """Returns the request's candidates that are not in the store, and have not lost on this machine."""
    binding, engines = dispatcher.binding, [each for each in dispatcher.engines() if not each.stale]
    stored = {engine.id for engine in engines}
    lost = {(loser.id, loser.machine) for engine in engines for loser in engine.losers}
    return [
        recipe
        for recipe in candidates(binding, request)
        if recipe.id not in stored
        and (recipe.id, machine(binding.backends[recipe.backend], binding.device)) not in lost
    ]


def preset_for(architecture: Architecture, shape: CallShape, like: Engine | None = None) -> Preset:
    """Returns the preset of `like`, or else Default, widened if the call does not fit it."""
    if like:
        return Preset(like.preset, like.recipe.profile)
    profile = architecture.limits.profile_for(DEFAULT)
    if profile.widened(shape) == profile:
        return DEFAULT
    smallest = CallShape(*(min(size, 1) for size in shape))
    return Preset(CUSTOM, profile.widened(smallest).widened(shape))
