"""Builds what a job lacks, for a host whose user must not wait minutes for an image."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from .._base.errors import EngineError, Fallback, one_line
from .._base.presets import Preset
from .._models.call import ModelCall
from .._store.engine import Recipe, WeightMode
from .backends import BACKENDS
from .build_queue import Build, BuildQueue
from .dispatch import Choice, Dispatcher
from .export import build_unchecked
from .listing import runtime_text
from .on_demand import OnDemand, OnStage, preset_for, untried_recipes
from .request import Request
from .router import NoRoute, Route

_TRY_AGAIN = 'click "Try again" on the Engines tab'
_ONLY_AUTOMATIC = (
    'click "Export Engine" once, and keep "Build missing engines automatically" on in the settings'
)


class AutomaticBuilds(OnDemand):
    """Submits one of "auto"'s candidates at a time, and the next if that one fails or loses its self-check.

    It bakes nothing, since a baked engine is gigabytes for each checkpoint and LoRA.
    """

    def __init__(
        self,
        queue: BuildQueue,
        is_on: Callable[[], bool],
        may_refit: Callable[[], bool],
        on_stage: OnStage | None = None,
    ) -> None:
        super().__init__(on_stage=on_stage, exports_missing=False)
        self._queue, self._is_on, self._may_refit = queue, is_on, may_refit

    def _supply(
        self, dispatcher: Dispatcher, call: ModelCall, choice: Choice, refusal: NoRoute, tried: set[str]
    ) -> NoRoute | None:
        if not (refusal.new_engine_helps or refusal.loser):
            return refusal
        if not self._is_on():
            return refusal.advising(_ONLY_AUTOMATIC) if call.options and refusal.new_engine_helps else refusal
        damaged = None if refusal.loser else dispatcher.damaged_route(call, choice)
        like = damaged.engine if damaged else refusal.loser
        try:
            request = Request(
                preset_for(dispatcher.binding.model.architecture, call.shape, like),
                precision=choice.precision,
                cut=choice.cut,
                options=call.options,
                may_refit=self._may_refit(),
            )
            recipes = untried_recipes(dispatcher, request)
        except EngineError as error:
            return refusal.advising(f"none can be built: {Fallback.of(error)}")
        first_failure = None
        for recipe in (each for each in recipes if each.id not in tried):
            tried.add(recipe.id)
            build = self._submit(dispatcher, recipe, request.preset)
            if (status := build.status) == "done":
                dispatcher.begin_job()
                return None
            if status != "failed":
                return replace(refusal.advising(_state_of(build)), is_routine=True)
            first_failure = first_failure or build
        return refusal.advising(_state_of(first_failure)) if first_failure else refusal

    def _export_cut_twin(self, dispatcher: Dispatcher, call: ModelCall, choice: Choice) -> None:
        """A long build goes to the background, unless the job names its engine or that one is baked."""
        picked = dispatcher.route(call, choice._replace(only_faster=False))
        if not isinstance(picked, Route) or (engine := picked.engine).recipe.cut == choice.cut:
            return
        is_long = BACKENDS[engine.recipe.backend].builds_slowly
        if not is_long or choice.engine_id or engine.recipe.weights is WeightMode.BAKED or not self._is_on():
            super()._export_cut_twin(dispatcher, call, choice)
            return
        request = replace(Request.like(engine), cut=choice.cut)
        for recipe in untried_recipes(dispatcher, request):
            raise EngineError(f"{_state_of(self._submit(dispatcher, recipe, request.preset))}.")

    def _submit(self, dispatcher: Dispatcher, recipe: Recipe, preset: Preset) -> Build:
        outline = dispatcher.binding.model.outline()
        builder = dispatcher.binding.backends[recipe.backend]
        work = partial(build_unchecked, outline, builder, dispatcher.store, recipe, preset)
        title = f"{outline.architecture.family}, {recipe.profile.size_text} ({runtime_text(recipe)})"
        return self._queue.submit(Build(recipe, title, work))


def _state_of(build: Build) -> str:
    if build.status == "cancelled":
        return f"the automatic build was cancelled, so {_TRY_AGAIN}"
    if build.error is not None:
        return f"the automatic build failed ({one_line(build.error, 160)}), so {_TRY_AGAIN}"
    return "an engine is being built in the background, and jobs will use it once it is ready"
