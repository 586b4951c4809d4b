"""One run of a sampler. For its length, the denoiser's and the ControlNets' calls come here first.

The denoiser is taken over beneath all of ComfyUI's wrappers, so they run around an engine as they do around
PyTorch, wherever the node stands in the chain.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ..._base.errors import Fallback, Patched
from ..._base.precision import Precision
from ..._base.presets import Preset
from ..._base.profiles import CallShape
from ..._models.architecture import Architecture
from ..._models.bridge import Translation
from ..._models.call import ModelCall
from ..._runtime.dispatch import Served
from ..._runtime.router import NoRoute
from ..._runtime.step_cache.schedule import Schedule, Step
from ..._store.store import Store
from .._server.arguments import given_arguments, taken_by, tensors_in
from .._server.control_cache import ControlCache
from .._server.report import (
    NEEDS_AN_ENGINE,
    NEEDS_THE_WHOLE_CALL,
    ControlNetFallback,
    Outcome,
    ServedByLayer,
    fallback_for,
)
from .._server.server import MakeCall
from .._server.wrapping import StandIn
from .servers import Servers, servers_of
from .status import STATUS, ExportProgress
from .translators import translator_for
from .unet import UNet

_MOST_WEIGHT_CHANGES = 2
_UNSERVED_OPTIONS = {
    "multigpu_clones": "the workflow spreads the model over several GPUs",
    "torch_compile_kwargs": "the workflow compiles the model with torch.compile",
}


class Settings(NamedTuple):
    node_id: str
    store: Store
    only_faster: bool
    preset: Preset
    schedule: Schedule | None
    precision: Precision | None


def sample(
    settings: Settings, executor: Any, guider: Any, sigmas: Any, extra_args: Any, callback: Any, *rest: Any
) -> Any:
    """Wraps a sampler's `sample`, by which time ComfyUI has loaded the models and merged their LoRAs."""
    job = _Job(settings, len(sigmas) - 1)

    def count_step(step: int, *others: Any) -> Any:
        job.step_number = step + 1
        return callback(step, *others) if callback else None

    with job.serving(guider):
        return executor(guider, sigmas, extra_args, count_step, *rest)


class _Job:
    def __init__(self, settings: Settings, steps: int) -> None:
        self.step_number, self._steps, self._settings = 0, steps, settings
        self._report = STATUS.report_of(settings.node_id)
        self._control_cache = ControlCache()
        self._weight_changes = 0
        self._has_run_by_layer = False
        self._has_outcome = False
        """Whether the denoiser has been called, or is known to run on PyTorch."""

    @contextlib.contextmanager
    def serving(self, guider: Any) -> Iterator[None]:
        model = guider.inner_model
        with contextlib.ExitStack() as stack:
            stack.callback(STATUS.publish, self._settings.node_id)
            reasons = (reason for name, reason in _UNSERVED_OPTIONS.items() if name in guider.model_options)
            if reason := next(reasons, None):
                self._tell(Fallback(reason))
            elif servers := self._take_over(stack, model.diffusion_model, self._denoise):
                servers.live.config = model.model_config.unet_config
                servers.live.precision = self._settings.precision
                stack.callback(lambda: None if self._has_run_by_layer else servers.by_layer.close())
                for controlnet in _controlnets(guider.conds):
                    if not self._take_over(stack, controlnet, self._control):
                        self._tell(ControlNetFallback("there are no engines for this kind of ControlNet"))
            else:
                self._tell(Fallback(f"there are no engines for this {type(model.diffusion_model).__name__}"))
            yield
            if self._steps and not self._has_outcome:
                self._tell(Fallback("another node runs the model in its own way"))

    def _take_over(
        self, stack: contextlib.ExitStack, module: torch.nn.Module, run: Callable[..., object]
    ) -> Servers | None:
        if (translator := translator_for(module)) is None:
            return None
        servers, settings = servers_of(module, translator, self._settings.store), self._settings
        servers.exports.preset, servers.have_let_go = settings.preset, False
        for server, live in zip(servers.all, (servers.live, servers.live_layers), strict=True):
            live.only_faster = settings.only_faster
            server.begin_job()
            stack.callback(server.end_job)
        with_job = functools.partial(run, servers, translator(servers.whole))
        stack.enter_context(StandIn(module, with_job, translator.method))
        return servers

    def _denoise(
        self, servers: Servers, translator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> object:
        self._has_outcome = True
        self._weight_changes += servers.have_let_go
        servers.have_let_go = False
        try:
            if self._weight_changes > _MOST_WEIGHT_CHANGES:
                raise Fallback("the weights change from step to step, as with hook LoRAs")
            return self._on_engine(servers, translator, args, kwargs, self._serve_denoiser)
        except Patched as patch:
            if isinstance(translator, UNet):
                return self._by_layer(servers, Fallback(patch.reason), args, kwargs)
            self._tell(Fallback.of(patch))
        except Exception as error:
            self._tell(fallback_for(error))
        return None

    def _control(
        self, servers: Servers, translator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> object:
        def tell(fallback: Fallback) -> None:
            self._tell(ControlNetFallback(_with_advice(fallback).reason))

        def serve(servers: Servers, make_call: MakeCall) -> Served:
            if step := self._step():
                return self._control_cache.serve(
                    servers.whole, make_call, step, contextlib.nullcontext(), tell
                )
            return servers.whole.serve(make_call)

        try:
            return self._on_engine(servers, translator, args, kwargs, serve)
        except Exception as error:
            tell(fallback_for(error))
            return None

    def _on_engine(
        self,
        servers: Servers,
        translator: Any,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        serve: Callable[[Servers, MakeCall], Served],
    ) -> object:
        if torch.is_grad_enabled():
            raise Fallback("the call needs gradients, which engines do not compute")
        module, translations = servers.live.module, list[Translation]()
        given = given_arguments(module, args, kwargs, translator.method)
        servers.live.lead = servers.live_layers.lead = next(tensors_in(args or given)).new_empty(0)

        def make_call(_architecture: Architecture) -> ModelCall:
            translations.append(translator.translate(module, **taken_by(translator.translate, given)))
            return translations[-1].call

        with ExportProgress(self._settings.node_id).enclosing():
            served = serve(servers, make_call)
        self._tell(served)
        return translations[-1].finish(served.outputs)

    def _serve_denoiser(self, servers: Servers, make_call: MakeCall) -> Served:
        """A call that cannot have the chosen precision or the step cache still runs, exactly."""
        live, step, schedule = servers.live, self._step(), self._settings.schedule
        try:
            served = servers.whole.serve(make_call, schedule, step)
        except Fallback as fallback:
            if live.precision is None or isinstance(fallback, Patched):
                raise
            live.precision, self._report.unquantised = None, _with_advice(fallback).reason
            return self._serve_denoiser(servers, make_call)
        self._control_cache.after_denoiser(served, step)
        if schedule and not served.schedule:
            failure = served.cache_error or Fallback("its engine failed its self-check, or measured too slow")
            self._report.uncached = Fallback.of(failure).reason
        return served

    def _by_layer(
        self, servers: Servers, patch: Fallback, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> object:
        unet: Any = servers.live.module
        self._has_run_by_layer = True
        with contextlib.ExitStack() as stack:
            try:
                with (
                    servers.by_layer.errors_as_fallbacks(),
                    ExportProgress(self._settings.node_id).enclosing(),
                ):
                    given = given_arguments(unet, args, kwargs, UNet.method)
                    batch, _, height, width = given["x"].shape
                    shape = CallShape(batch, height, width, given["context"].shape[1])
                    served = stack.enter_context(servers.by_layer.serving(shape, patch))
            except Fallback:
                self._tell(patch)
                return None
            result = unet._forward(*args, **kwargs)
        self._tell(served if served.on_engine else patch)
        return result

    def _step(self) -> Step | None:
        schedule = self._settings.schedule
        return Step(schedule, self, self.step_number, self._steps) if schedule else None

    def _tell(self, outcome: Outcome) -> None:
        report, settings = self._report, self._settings
        if isinstance(outcome, ControlNetFallback):
            STATUS.console.tell_fallback("the ControlNet", outcome)
        elif not isinstance(outcome, Served):
            self._has_outcome = True
            if isinstance(outcome, ServedByLayer):
                STATUS.console.tell_by_layer("the model", outcome)
            else:
                STATUS.console.tell_fallback("the model", outcome := _with_advice(outcome))
            reason = NEEDS_AN_ENGINE if isinstance(outcome, Fallback) else NEEDS_THE_WHOLE_CALL
            report.uncached = reason if settings.schedule else None
            report.unquantised = reason if settings.precision and settings.precision.is_quantised else None
        if report.add(outcome):
            STATUS.publish(settings.node_id)


def _controlnets(conds: Mapping[str, Sequence[Mapping[str, Any]]]) -> list[torch.nn.Module]:
    """Each entry of a prompt may have a chain of ControlNets. A T2I-Adapter has no `control_model`."""
    units, models = [entry.get("control") for entries in conds.values() for entry in entries or ()], []
    while units:
        if unit := units.pop():
            units.append(getattr(unit, "previous_controlnet", None))
            models.append(getattr(unit, "control_model", None))
    return [model for model in dict.fromkeys(models) if isinstance(model, torch.nn.Module)]


def _with_advice(fallback: Fallback) -> Fallback:
    if isinstance(fallback, NoRoute) and fallback.slower:
        return fallback.advising('set the node\'s "use" to "always" to use it anyway')
    return fallback
