"""Exports on demand for a host whose user has named a preset."""

from dataclasses import replace

from ..._base.presets import DEFAULT
from ..._models.call import ModelCall
from ..._runtime.dispatch import Choice, Dispatcher, Served
from ..._runtime.on_demand import OnDemand
from ..._runtime.request import Request
from ..._runtime.router import NoRoute
from ..._runtime.step_cache.schedule import Step
from ..._store.engine import Engine


class PresetExports(OnDemand):
    """A call that fits `preset` gets an engine with that profile, and any other one with Default's.

    It never builds a refit engine, whose copy of the weights would need the host's to be parked.
    """

    preset = DEFAULT

    def run(
        self, dispatcher: Dispatcher, call: ModelCall, choice: Choice, step: Step | None = None
    ) -> Served | NoRoute:
        architecture = dispatcher.binding.model.architecture
        if self._takes(dispatcher, call):
            wanted = architecture.key, architecture.limits.profile_for(self.preset), call.options
            recipes = (x.recipe for x in dispatcher.engines() if x.recipe.precision is choice.precision)
            if wanted not in ((each.architecture, each.profile, each.options) for each in recipes):
                self._export(dispatcher, self._request_for(dispatcher, call, choice), call, choice)
        return super().run(dispatcher, call, choice, step)

    def _takes(self, dispatcher: Dispatcher, call: ModelCall) -> bool:
        if self.preset == DEFAULT:
            return False
        limits, shape = dispatcher.binding.model.architecture.limits, call.shape
        profile = limits.profile_for(self.preset)
        takes_prompt = shape.context_length <= limits.bounds(profile).context_length.max
        return takes_prompt and limits.largest_batch(profile, shape) > 0

    def _request_for(
        self, dispatcher: Dispatcher, call: ModelCall, choice: Choice, like: Engine | None = None
    ) -> Request:
        request = replace(super()._request_for(dispatcher, call, choice, like), may_refit=False)
        return replace(request, preset=self.preset) if not like and self._takes(dispatcher, call) else request
