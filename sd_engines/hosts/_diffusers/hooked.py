"""One accelerated model of a pipeline. It tells its server when a job and a step begin, and what to run."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from ..._base.errors import EngineError, Fallback, Patched
from ..._models.architecture import Architecture, Role
from ..._models.bridge import Translation
from ..._models.call import ModelCall
from ..._models.denoiser import Conditioning, DenoiserCall
from ..._models.family import Family
from ..._runtime.on_demand import OnDemand
from ..._runtime.router import NoRoute
from .._server.arguments import given_arguments, taken_by, tensors_in
from .._server.layer_server import LayerServer
from .._server.report import (
    NEEDS_AN_ENGINE,
    NEEDS_THE_WHOLE_CALL,
    Console,
    Report,
    ServedByLayer,
    fallback_for,
)
from .._server.server import ModuleServer
from . import loras
from .ip_adapter import MASKS, ImagePromptCache
from .layers import SEPARABLE_CLASSES, PipelineLayers
from .live import PipelineModule
from .settings import Owners, PipelineCall, Settings, current_pipeline_call

_NO_CUT_ENGINE = (
    "the call's timestep is not one of the scheduler's, or no engine that is cut for the cache could be "
    "exported, passed its self-check and measured fast enough"
)


class Group:
    """The models of a pipeline, and of all pipelines that share a model with it. They share one lock."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.members: weakref.WeakSet[HookedModel] = weakref.WeakSet()
        self.is_encoding = False
        """Whether the text encoders are running for an export, in the middle of a job."""

    @staticmethod
    def join(models: Iterable["HookedModel"]) -> None:
        """Puts the models, and all that are in a group with any of them, into the largest of their groups."""
        groups = sorted(dict.fromkeys(each.group for each in models), key=lambda group: -len(group.members))
        for group in groups[1:]:
            with groups[0].lock, group.lock:
                for member in list(group.members):
                    member.group = groups[0]
                    groups[0].members.add(member)


class HookedModel:
    def __init__(
        self, component: torch.nn.Module, family: Family, on_job: Callable[[PipelineCall], None]
    ) -> None:
        """`on_job` is called by the first model that a pipeline's call runs."""
        self.module = component.get_submodule(family.part)
        self.role, self._rescales_timestep = family.role, family.rescales_timestep
        self.report = Report()
        """What has run the model's calls so far."""
        self.owners = Owners()
        self.group = Group()
        self.group.members.add(self)
        self._live, self._on_job = PipelineModule(component, family), on_job
        self._title = f"{type(component).__name__}{f'.{family.part}' if family.part else ''}"
        self._server: ModuleServer | None = None
        self._layers = PipelineLayers(component, family) if family.class_name in SEPARABLE_CLASSES else None
        self._layer_server: LayerServer | None = None
        """The server of the model's layers, once a patch has kept it from an engine for whole calls."""
        self._has_run_by_layer = False
        """Whether it has in the current job."""
        self._latest_job: weakref.ref[PipelineCall] | None = None
        self.console = Console()

    def forward(self, original: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        job = current_pipeline_call(self.owners.__contains__)
        if job and not job.has_begun:
            job.has_begun = True
            self._on_job(job)
        patch = None
        with self.group.lock:
            settings = None if self._is_within_our_own_call() else self.owners.settings_for(job and job.pipe)
            if settings:
                try:
                    server = self._begin_call(job, settings)
                    self._live.forward = original
                    with self._random_state_kept_on_failure():
                        return self._serve(server, given_arguments(self.module, args, kwargs), job, settings)
                except Patched as error:
                    patch = Fallback.of(error)
                except Exception as error:
                    self._tell(fallback_for(error), settings)
                finally:
                    if self._server and not self.role.runs_every_step:
                        self._server.end_job()
            if patch and settings:
                with self._by_layer(patch, args, kwargs, settings) as has_engine:
                    if has_engine:
                        return original(*args, **kwargs)
        return original(*args, **kwargs)

    def release(self) -> None:
        with self.group.lock:
            for server in self._servers():
                server.close()
            self._server = self._layer_server = None

    def _servers(self) -> list[ModuleServer]:
        return [each for each in (self._server, self._layer_server) if each]

    def _is_within_our_own_call(self) -> bool:
        is_in_pass = self._layer_server is not None and self._layer_server.is_in_pass
        return is_in_pass or self.group.is_encoding or any(x.is_being_checked for x in self._servers())

    def _begin_call(self, job: PipelineCall | None, settings: Settings) -> ModuleServer:
        for other in list(self.group.members):
            other._make_way_for(self)
        if job and self.role is Role.VAE_DECODER:
            for other in job.wrapped_models:
                if other.role is Role.DENOISER and not other._has_run_in(job):
                    other._tell(Fallback("its forward has been replaced"), settings)
        server = self._server
        if not server or (server.on_demand.backend, server.store.root) != (
            settings.backend,
            settings.store.root,
        ):
            self.release()
            server = self._server = ModuleServer(
                self._live, settings.store, self._on_demand(settings.backend)
            )
        for each in self._servers():
            if not job:  # anything may have happened before a call that no pipeline makes
                each.expect_changes()
            elif not self._has_run_in(job):
                each.begin_job()
                self._has_run_by_layer = False
        self._latest_job = weakref.ref(job) if job else None
        return server

    def _serve(
        self, server: ModuleServer, arguments: dict[str, Any], job: PipelineCall | None, settings: Settings
    ) -> object:
        live = self._live
        live.lora_scale = float(arguments.pop("scale", 1.0))
        if self.role is Role.CONTROLNET and not hasattr(self.module, "add_adapter"):
            live.lora_scale = 1.0  # a Union knows nothing of LoRAs, and ignores a call's scale
        live.precision, live.only_faster = settings.precision, settings.backend == "auto"
        if torch.is_grad_enabled():
            tensors = (*self.module.parameters(), *tensors_in(arguments))
            if any(x.requires_grad for x in tensors):
                reason = "the call needs gradients, which engines do not compute"
                raise Fallback(reason, is_routine=not self.role.runs_every_step)
        if job and job.skips_layers and self.role is Role.DENOISER:
            arguments.setdefault("skip_layers", ())  # so that one engine serves both of a step's calls
        translations: list[Translation] = []

        def make_call(architecture: Architecture) -> ModelCall:
            server.binding.encode_prompts = functools.partial(self._encode_prompts, settings)
            translations.append(self._translate(server, architecture, arguments))
            call = translations[-1].call
            if live.ip_adapters and isinstance(call, DenoiserCall):
                return live.ip_adapters.extend(
                    call, arguments, job.image_prompts if job else ImagePromptCache()
                )
            return call

        schedule = settings.sampling.schedule if job and self.role.runs_every_step else None
        step = None
        if schedule and self._rescales_timestep:
            step = settings.sampling.current_step()
        elif schedule and "timestep" in arguments:
            step = settings.sampling.step(arguments["timestep"])
        if job and schedule and self.role is Role.DENOISER:
            step = step and step._replace(cache=job.step_cache)
            served = server.serve(make_call, schedule, step)
            job.control_cache.after_denoiser(served, step)
        elif job and step:
            tell = functools.partial(self._tell, settings=settings)
            served = job.control_cache.serve(server, make_call, step, self.group.lock, tell)
        else:
            served = server.serve(make_call)
        translation, outputs = translations[-1], list(served.outputs)
        for call in translation.further_calls:
            outputs += server.serve(lambda _, call=call: call, schedule, step).outputs  # type: ignore[misc]
        self.report.add(served)
        if self._layer_server and not self._has_run_by_layer:  # the patch is gone
            self._layer_server.close()
            self._layer_server = None
        if self._wants_cache(settings) and served.schedule is None:
            self._tell_uncached(server, job, served.cache_error)
        return translation.finish(outputs)

    @contextlib.contextmanager
    def _by_layer(
        self, patch: Fallback, args: Sequence[Any], kwargs: Mapping[str, Any], settings: Settings
    ) -> Iterator[bool]:
        """Yields whether an engine runs the unpatched layers within the block, and then tells the user."""
        layers, served = self._layers, None
        with contextlib.ExitStack() as stack:
            if layers and not torch.is_grad_enabled():
                try:
                    shape = layers.shape_of(given_arguments(self.module, args, kwargs))
                    served = stack.enter_context(self._server_of(layers, settings).serving(shape, patch))
                    if layers.lora_scale != 1:  # diffusers divides by it afterwards, which is not exact
                        stack.enter_context(loras.scaled(self.module, 1))
                except Fallback as fallback:
                    if (refusal := self._with_advice(fallback).reason) != patch.reason:
                        reason = f"{patch}. None of its layers runs on an engine either, because {refusal}"
                        patch = replace(patch, reason=reason)
            yield served is not None
        if layers and served and served.on_engine:
            self._tell_by_layer(layers.with_paths(served), settings)
        else:
            self._tell(patch, settings)

    def _server_of(self, layers: PipelineLayers, settings: Settings) -> LayerServer:
        live, self._has_run_by_layer = self._live, True
        layers.lora_scale, layers.precision, layers.only_faster = (
            live.lora_scale,
            live.precision,
            live.only_faster,
        )
        if not self._layer_server:
            self._layer_server = LayerServer(layers, settings.store, self._on_demand(settings.backend))
        return self._layer_server

    def _on_demand(self, backend: str) -> OnDemand:
        return OnDemand(backend, functools.partial(self.console.tell_export, self._title))

    def _translate(
        self, server: ModuleServer, architecture: Architecture, given: Mapping[str, Any]
    ) -> Translation:
        given = {name: x for name, x in given.items() if name != MASKS}  # which only an IP-Adapter reads
        arguments = taken_by(architecture.bridge.translate, given)
        if self.role is Role.CONTROLNET:
            scale, encode = self._live.lora_scale, server.hints.encode
            with contextlib.nullcontext() if scale == 1 else loras.scaled(self.module, scale):
                arguments = architecture.bridge.with_hints_encoded(self.module, arguments, encode)
        return architecture.bridge.translate(self.module, **arguments)

    def _has_run_in(self, job: PipelineCall) -> bool:
        return self._latest_job is not None and self._latest_job() is job

    def _make_way_for(self, other: "HookedModel") -> None:
        for server in self._servers():
            if other is self or not server.is_open:
                continue
            if server.binding.device != self._live.device:  # it has been offloaded
                server.close()
            elif not other.role.runs_every_step:
                server.end_job()

    def _encode_prompts(self, settings: Settings) -> list[Conditioning]:
        self.group.is_encoding = True
        try:
            return settings.sampling.encode_prompts()
        finally:
            self.group.is_encoding = False

    @contextlib.contextmanager
    def _random_state_kept_on_failure(self) -> Iterator[None]:
        """A decoder's call may draw noise, which PyTorch must then draw again."""
        if self.role is not Role.VAE_DECODER:
            yield
            return
        device = self._live.device
        is_cuda = device.type == "cuda"
        generator = torch.cuda.default_generators[device.index] if is_cuda else torch.default_generator
        state = generator.get_state()
        try:
            yield
        except Exception:
            generator.set_state(state)
            raise

    def _wants_cache(self, settings: Settings) -> bool:
        return self.role is Role.DENOISER and settings.sampling.schedule is not None

    def _with_advice(self, fallback: Fallback) -> Fallback:
        if isinstance(fallback, NoRoute) and (engine := fallback.slower) and engine.check:
            return Fallback(
                f"engine {engine.id} measured slower than PyTorch ({engine.check.speedup:.2f}x); "
                f'name its back end, "{engine.recipe.backend}", to use it anyway',
                is_routine=not self.role.runs_every_step,
            )
        return fallback

    def _tell(self, fallback: Fallback, settings: Settings) -> None:
        fallback = self._with_advice(fallback)
        self.report.add(fallback)
        if self._wants_cache(settings):
            self.report.uncached = NEEDS_AN_ENGINE
        self.console.tell_fallback(self._title, fallback, drops_cache=self._wants_cache(settings))

    def _tell_by_layer(self, served: ServedByLayer, settings: Settings) -> None:
        self.report.add(served)
        self.console.tell_by_layer(self._title, served)
        if self._wants_cache(settings):
            self.report.uncached = NEEDS_THE_WHOLE_CALL
            self.console.tell_uncached(NEEDS_THE_WHOLE_CALL, self._title)
        if settings.precision and settings.precision.is_quantised:
            self.report.unquantised = NEEDS_THE_WHOLE_CALL
            self.console.tell_unquantised(NEEDS_THE_WHOLE_CALL)

    def _tell_uncached(
        self, server: ModuleServer, job: PipelineCall | None, error: EngineError | None
    ) -> None:
        if not server.binding.model.architecture.blocks:
            message = f"SD Engines has no step cache for {self._title}, and computes every step."
            self.console.tell(message)
            return
        reason = _NO_CUT_ENGINE if job else "the model is called directly, and not by its pipeline"
        self.report.uncached = Fallback.of(error).reason if error else reason
        self.console.tell_uncached(self.report.uncached, self._title)
