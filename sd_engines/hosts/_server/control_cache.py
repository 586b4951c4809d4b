"""Skips a ControlNet's blocks on the steps that the denoiser's step cache reuses.

On such a step a UNet reads only the first residual, which needs none of the ControlNet's blocks, and SD3
reads none. The other residuals are deferred: if the denoiser reads one after all, as after an edited prompt,
the ControlNet runs at that moment. So no stale residual reaches an image.
"""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch

from ..._base.errors import Fallback
from ..._graphs.ports import Tensors
from ..._models.architecture import Architecture
from ..._models.call import ModelCall, Outputs
from ..._models.denoiser import DenoiserCall
from ..._models.model import Model
from ..._runtime.dispatch import Served
from ..._runtime.step_cache.deferred import Tape
from ..._runtime.step_cache.features import FeatureCache
from ..._runtime.step_cache.schedule import Step
from ..._weights.lazy import Shape
from .server import MakeCall, ModuleServer

_ESTIMATED = 2
"""How many of the deepest residuals are cached, for the denoiser's cache to see the control's strength.

A UNet's looks at the last one, and SD3's at one of the last two.
"""


@dataclass
class _History:
    """What one ControlNet has computed in one pass, for all the units that share it."""

    job: object
    model: Model
    served: Served
    """The latest call's outcome, without its outputs."""
    deepest: FeatureCache
    shapes: dict[Shape, list[Shape]]
    """The shape of a row of each residual, by the shape of a row of the latent."""


class ControlCache:
    """Runs the ControlNets of one job that has a step cache."""

    def __init__(self) -> None:
        self._histories: WeakKeyDictionary[ModuleServer, _History] = WeakKeyDictionary()
        self._tape = Tape()
        self._cached_step: Step | None = None
        """The latest step on which the denoiser ran under its step cache."""

    def after_denoiser(self, served: Served, step: Step | None) -> None:
        self._tape, self._cached_step = Tape(), step if served.schedule else None

    def serve(
        self,
        server: ModuleServer,
        make_call: MakeCall,
        step: Step,
        lock: AbstractContextManager[object],
        tell: Callable[[Fallback], None],
    ) -> Served:
        """Raises nothing but `Fallback`. A deferred run takes `lock`, and gives `tell` its own fallback."""
        if step.refusal:
            return server.serve(make_call)
        if not (self._expects_reuse(step) and server in self._histories):
            return self._run(server, make_call, step)
        with server.errors_as_fallbacks():
            server.prepare_without_waiting()
            call, history = server.unpatched_call(make_call), self._history(server, step)
            if not history or not (estimates := _estimates(history, call, step)):
                return self._run(server, lambda _: call, step)
            model = history.model
            fresh = model.architecture.outputs_before_blocks(model.weights, server.call_from(lambda _: call))
            kept = call.map(torch.clone)  # the host may overwrite its tensors

        def compute() -> Outputs:
            with lock:
                try:
                    return self._run(server, lambda _: kept, step).outputs[len(fresh) :]
                except Fallback as fallback:
                    tell(fallback)
                with server.errors_as_fallbacks():  # or the denoiser's engine would be blamed
                    return server.run_on_pytorch(kept)[len(fresh) :]

        if self._tape.has_been_read:
            self._tape = Tape()
        return history.served._replace(outputs=[*fresh, *self._tape.defer(compute, estimates[len(fresh) :])])

    def _expects_reuse(self, step: Step) -> bool:
        cached = self._cached_step
        if cached is None or cached.job is not step.job:
            return False
        return step.number != step.last_computed <= cached.number

    def _history(self, server: ModuleServer, step: Step) -> _History | None:
        """Returns None in a new pass, and once the weights have changed."""
        history = self._histories.get(server)
        is_valid = history and history.job is step.job and history.model is server.binding.model
        return history if is_valid else None

    def _run(self, server: ModuleServer, make_call: MakeCall, step: Step) -> Served:
        calls: list[ModelCall] = []

        def make_and_note(architecture: Architecture) -> ModelCall:
            calls.append(make_call(architecture))
            return calls[-1]

        served = server.serve(make_and_note)
        with server.errors_as_fallbacks():
            call, outputs = calls[-1], served.outputs
            history = self._histories[server] = self._history(server, step) or _History(
                step.job, server.binding.model, served, FeatureCache(), {}
            )
            history.served = served._replace(outputs=())
            history.shapes[call.lead.shape[1:]] = [x.shape[1:] for x in outputs]
            history.deepest.begin_call(_identity(call), step)
            # Forge scales the residuals in place.
            history.deepest.keep({str(index): x.clone() for index, x in enumerate(outputs[-_ESTIMATED:])})
        return served


def _estimates(history: _History, call: ModelCall, step: Step) -> Outputs:
    """Returns the cached residuals, after NaN for the others. It is empty if a row has no entry."""
    history.deepest.begin_call(_identity(call), step)
    if (deepest := history.deepest.recall({})) is None:
        return ()
    lead = call.lead
    shapes = history.shapes[lead.shape[1:]][: -len(deepest)]
    return [*(lead.new_full((len(lead), *shape), math.nan) for shape in shapes), *deepest.values()]


def _identity(call: ModelCall) -> Tensors:
    """Returns the inputs by which `FeatureCache` tells rows apart. The hint tells units apart."""
    inputs = {"context": call.lead.new_zeros(len(call.lead), 1), **call.inputs()}
    if isinstance(call, DenoiserCall) and call.hint is not None and call.hint_sources:
        images = torch.stack([weight * image for image, weight in call.hint_sources])
        inputs["hint"] = images.sum(0).expand_as(call.hint)
    return inputs
