"""Serves the tab and the routes from a WebUI's loaded models."""

import contextlib
import functools
import re
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
from modules import call_queue, extra_networks, processing, sd_models

from ..._apps.bench.contenders import tab_contenders
from ..._apps.bench.quality import USUAL_STEPS, ModeResult, Sample, SpeedMode, compare_modes
from ..._apps.bench.result import Result
from ..._apps.bench.run import run_benchmark
from ..._apps.burn import Dump, dump, folder_beside
from ..._apps.service import SelectedModel
from ..._base.errors import EngineError, Fallback, one_line
from ..._base.precision import Precision
from ..._base.presets import Preset
from ..._base.progress import Progress, SubProgress
from ..._models.architecture import Architecture, Role
from ..._models.model import random_model
from ..._models.unet.architecture import UNetArchitecture
from ..._runtime.backends import BACKENDS, open_backends
from ..._runtime.binding import Binding
from ..._runtime.export import export, rebuild
from ..._runtime.reference import Reference
from ..._runtime.request import Request
from ..._runtime.self_check import Unchecked
from ..._runtime.step_cache.schedule import Schedule
from ..._store.engine import Engine
from ..._version import VERSION
from .._server.server import ModuleServer
from . import automatic, dropdown, step_cache
from .adapter import NO_FAMILY, NO_SD3, Adapter
from .components import DECODER, TRANSFORMER, UNET, component_of
from .generation import generate
from .live import WebUIModule, runtime_problem
from .prompts import encode_prompts
from .selected import selected_model


class WebUIService:
    def __init__(self, adapter: Adapter) -> None:
        self.store = adapter.store
        self.builds = adapter.builds
        self._adapter = adapter
        self._webui = adapter.webui

    @property
    def device(self) -> torch.device:
        return self._webui.device

    def export(self, request: Request, progress: Progress) -> Engine:
        if request.role is Role.DENOISER:
            request = replace(request, schedule=request.schedule or step_cache.current_schedule())
        with self._in_queue(progress, request.role, request.loras, request.is_calibrated) as (server, loras):
            binding = (
                self._controlnets(server.binding)[0] if request.role is Role.CONTROLNET else server.binding
            )
            label = f"{binding.model.name} {loras}" if loras else None
            request = replace(request, precision=request.precision or _precision_of(server), label=label)
            if request.role is Role.VAE_DECODER and self.is_xl():
                request = replace(request, preset=_at_xl_sizes(request.preset, binding.model.architecture))
            if self._webui.offloads_after_a_pass():  # a refit engine would be loaded again for each pass
                request = replace(request, may_refit=False)
            engine = export(binding, self.store, request, progress)
        self.builds.forget_failures()
        dropdown.refresh()
        return engine

    def rebuild(self, engine_id: str, progress: Progress) -> Engine:
        old = self.store.described(engine_id)
        tags = _tags_in(old.baked_from or "")
        with self._in_queue(progress, old.role, tags, old.recipe.is_calibrated) as (server, _):
            binding: Binding = server.binding
            if old.role is Role.CONTROLNET:
                by_key = {x.model.architecture.key: x for x in self._controlnets(binding)[::-1]}
                binding = by_key.get(old.recipe.architecture, binding)
            engine = rebuild(binding, self.store, engine_id, progress)
        dropdown.refresh(removed_id=None if self.store.find(engine_id) else engine_id)
        return engine

    def bench(self, progress: Progress, with_compile: bool = True) -> Result:
        with self._in_queue(progress) as (server, _):
            chosen = tab_contenders(server.binding, with_compile)
            return run_benchmark(
                server.binding, progress, precision=self._webui.precision(), contenders=chosen
            )

    def compare(self, prompt: str, progress: Progress) -> list[ModeResult]:
        offered = (backend.precisions for backend in open_backends("auto", self.device))
        quantised = Precision.INT8 if any(Precision.INT8 in each for each in offered) else None

        @functools.cache
        def engine_in(precision: Precision | None) -> Engine:
            request = Request(precision=precision, schedule=Schedule())
            return self.export(request, SubProgress.at(progress, "Exporting"))

        def draw(mode: SpeedMode, seed: int) -> Sample:
            return generate(self._adapter, engine_in(mode.precision), mode, prompt, seed)

        if quantised:  # it is the mode that can fail, so it is tried before any time goes into the others
            draw(SpeedMode(2, precision=quantised), 0)
        return compare_modes(draw, 1, USUAL_STEPS, quantised, progress)

    def dump(self, progress: Progress) -> Dump:
        source = _selected_file()
        return dump(source, folder_beside(self.store, source), progress)

    def remove(self, engine_id: str) -> None:
        with self._adapter.lock:
            for server in self._adapter.all_servers():
                if server.is_open:
                    server.dispatcher.forget(engine_id)
            self.store.remove(engine_id)
            if not automatic.is_on(self.store):  # a build that ended now would switch them on again
                self.builds.cancel()
        dropdown.refresh(removed_id=engine_id)

    def is_xl(self) -> bool:
        denoiser = self._webui.loaded_unet()
        is_transformer = denoiser is not None and component_of(denoiser) is not UNET
        return is_transformer or bool(getattr(sd_models.model_data.sd_model, "is_sdxl", False))

    def selected_model(self) -> SelectedModel:
        return selected_model(self.is_xl())

    def conditions_of_use(self, engine: Engine) -> list[str]:
        denoiser = self._webui.loaded_unet()
        server = None if denoiser is None else self._adapter.servers.get(denoiser)
        precision = _precision_of(server) if server and server.is_open else self._webui.precision()
        return dropdown.conditions_of_use(engine, precision)

    def is_switched_on(self) -> bool:
        return dropdown.is_switched_on()

    def problem(self) -> str | None:
        return runtime_problem(self.device)

    def greeting(self) -> str:
        """Returns the console's line at start-up."""
        if problem := self.problem():
            return f"SD Engines {VERSION} has loaded, but no engine can run. {problem}"
        runtimes = " and ".join(
            f"{BACKENDS[each.name].title} {each.version} on {each.device.upper()}"
            for each in open_backends("auto", self.device)
        )
        return f"SD Engines {VERSION} has loaded, with {runtimes}."

    def last_picture(self) -> str | None:
        if (infotext := self._adapter.reporter.infotext) is None:
            return None
        if (summary := infotext.summary()) is None:
            return 'The last picture ran without an engine, as the "SD Unet" setting asked.'
        return f"The last picture {summary}."

    @contextlib.contextmanager
    def _without_jobs_or_builds(self, progress: Progress) -> Iterator[None]:
        """Holds the WebUI's queue. A build would distort the timing, and may be of the same engine."""
        while True:
            self.builds.wait(progress)
            progress.report(0, "Waiting for the WebUI's current job")
            with call_queue.queue_lock:
                if all(build.is_over for build in self.builds.builds()):  # that job may have started one
                    yield
                    return

    @contextlib.contextmanager
    def _in_queue(
        self,
        progress: Progress,
        role: Role = Role.DENOISER,
        loras: str = "",
        calibrates: bool = False,
    ) -> Iterator[tuple[ModuleServer, str]]:
        """Waits for the WebUI's queue, and yields the server of the selected checkpoint's decoder or UNet.

        It has just these LoRAs, and any that a setting adds. The text beside it names them all.
        """
        adapter = self._adapter
        if problem := self.problem():
            raise EngineError(problem)
        with self._without_jobs_or_builds(progress):
            progress.report(0.05, "Reading the checkpoint")
            module = self._selected(role)
            if role is not Role.VAE_DECODER and not component_of(module).is_denoiser:
                raise EngineError(f"Nothing was exported, because {NO_FAMILY}.")
            if component_of(module) is TRANSFORMER and not self._webui.runs_sd3_on_engines:
                raise EngineError(f"Nothing was exported, because {NO_SD3}.")
            loras, names = _activate(loras)
            encoded = encode_prompts() if calibrates else []
            with adapter.lock, self._webui.on_the_device(role):
                server = adapter.server_for(module)
                server.binding.encode_prompts = lambda: encoded
                for each in adapter.all_servers():
                    each.begin_job()
                try:
                    server.prepare()  # this has the WebUI merge the LoRAs
                    fault = self._webui.lora_fault(names) if names else None
                except Fallback as fallback:
                    fault = fallback.reason
                if names and fault:
                    raise EngineError(
                        f"The LoRAs cannot be baked in, because {fault}.",
                        remedy="Check them in a prompt first.",
                    )
                try:
                    yield server, loras
                except BaseException:
                    adapter.release()
                    raise
                server.binding.encode_prompts = None  # the next checkpoint has another text encoder
                for each in adapter.all_servers():
                    each.begin_job()
                adapter.after_pass()

    def _selected(self, role: Role) -> torch.nn.Module:
        try:
            self._webui.load_selected()
        except Exception as error:
            raise EngineError(
                f"The WebUI could not load a checkpoint: {one_line(error)}.",
                remedy="Select one that it can generate with.",
            ) from error
        if (unet := self._webui.loaded_unet()) is None:
            raise EngineError(
                "No checkpoint is loaded.", remedy="Select one at the top of the page, then export again."
            )
        if role is not Role.VAE_DECODER:
            return unet
        if (decoder := self._webui.loaded_decoder()) is None or component_of(decoder) is not DECODER:
            raise EngineError(
                "There are no engines for this checkpoint's kind of VAE.", remedy="Select another one."
            )
        return decoder

    def _controlnets(self, unet: Binding) -> list[Binding]:
        """The ControlNets that have run, then the usual one for this UNet. One with no engine comes first."""
        bindings = (server.binding for server in self._adapter.servers.values() if server.is_open)
        exported = {engine.recipe.architecture for engine in self.store.engines()}
        used = [binding for binding in bindings if binding.model.architecture.role is Role.CONTROLNET][::-1]
        if not isinstance(unet.model.architecture, UNetArchitecture):
            family = unet.model.architecture.family
            raise EngineError(
                f"There are no engines for {family}'s ControlNets.", remedy="Select another checkpoint."
            )
        usual = Binding(
            random_model(unet.model.architecture.controlnet()), self.device, reference_for=_none_yet
        )
        return [*sorted(used, key=lambda binding: binding.model.architecture.key in exported), usual]


def _precision_of(server: ModuleServer) -> Precision:
    assert isinstance(server.live, WebUIModule)
    return server.live.engine_precision(server.binding)


def _selected_file() -> Path:
    with contextlib.suppress(FileNotFoundError):  # AUTOMATIC1111's answer, where Forge's is None
        if checkpoint := sd_models.select_checkpoint():
            return Path(checkpoint.filename)
    raise EngineError("The WebUI has no checkpoint.", remedy="Add one, and select it at the top of the page.")


def _at_xl_sizes(preset: Preset, decoder: Architecture) -> Preset:
    """SDXL's decoder has the layers of SD 1.x's, so only the checkpoint tells which sizes are wanted."""
    if preset.xl_profile is None:
        return preset
    assert decoder.limits.usual_limit_px
    return Preset(preset.name, preset.xl_profile.capped(decoder.limits.usual_limit_px))


def _none_yet(*_: object) -> Reference:
    raise Unchecked("no ControlNet is loaded")


def _tags_in(text: str) -> str:
    """The LoRAs after a checkpoint's name, which may have angle brackets of its own."""
    return "".join(re.findall(r"<(?:lora|lyco):[^>]+>", text))


def _activate(loras: str) -> tuple[str, list[str]]:
    """Activates LoRAs as a job would.

    Returns the prompt, with any LoRA that a setting adds, and their names.
    """
    rest, wanted = extra_networks.parse_prompt(loras)
    if rest.strip(" ,\n") or wanted.keys() - {"lora", "lyco"}:
        raise EngineError(
            f"{loras!r} is not a list of LoRAs.", remedy="Write them as in a prompt: <lora:name:0.7>"
        )
    tags = [tag for kind in wanted.values() for tag in kind]
    for tag in tags:
        try:
            list(map(float, [*tag.positional[1:3], *(tag.named.get(name, 1) for name in ("te", "unet"))]))
        except ValueError:
            raise EngineError(
                f"A strength of the LoRA {tag.items[0]!r} is not a number, as 0.7 is."
            ) from None
    job = processing.StableDiffusionProcessingTxt2Img()
    job.all_prompts = [loras]
    extra_networks.activate(job, wanted)
    known = getattr(sys.modules.get("networks"), "available_network_aliases", ())
    if missing := [tag.items[0] for tag in tags if tag.items[0] not in known]:
        raise EngineError(
            f"The WebUI has no LoRA {missing[0]!r}.", remedy="Name it as the Lora tab's cards do."
        )
    return job.all_prompts[0], [tag.items[0] for tag in tags]
