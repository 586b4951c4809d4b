"""Serves the tab and the Generate screen from a pipeline, where there is no WebUI."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from dataclasses import replace

import torch

from ..._base.errors import EngineError, Fallback
from ..._base.presets import BUILT_IN, DEFAULT, Preset
from ..._base.profiles import Range
from ..._base.progress import STARTED, Progress
from ..._models.architecture import Role
from ..._models.registry import families_of
from ..._runtime.binding import Binding
from ..._runtime.export import export, rebuild
from ..._runtime.listing import with_engine_names
from ..._runtime.parking import Parking
from ..._runtime.request import Request
from ..._runtime.step_cache.schedule import parse_schedule
from ..._store.engine import Engine
from ...hosts._diffusers.live import PipelineModule
from ...hosts._diffusers.sampling import encode_prompts
from ..bench.contenders import tab_contenders
from ..bench.quality import USUAL_STEPS, ModeResult
from ..bench.result import Result
from ..bench.run import run_benchmark
from ..burn import Dump, dump, folder_beside
from ..service import SelectedModel
from .comparison import compare_speed_modes
from .loras import prompt_tag
from .modes import PYTORCH, ModeChoices, Modes
from .output import Output
from .pipeline import AcceleratedPipeline
from .request import GenerationParams, GenerationRequest, default_params, needs_image


class PipelineService:
    def __init__(self, pipeline: AcceleratedPipeline) -> None:
        self._pipeline, self._options = pipeline, pipeline.options
        self.store, self.source = pipeline.options.store, pipeline.options.source
        self.default_params = default_params(self.source, pipeline.pipe)
        precision = self._options.precision
        self._floats = None if precision and precision.is_quantised else precision
        self.lock = threading.Lock()
        self._last_picture: str | None = None
        self._model, has_lossy_modes = self._describe()
        self.mode_choices = ModeChoices(self._options, has_lossy_modes)
        self._latest = self.default_params, self.mode_choices.initial
        """The parameters and the modes of the latest job, which the next one is expected to keep."""

    @property
    def device(self) -> torch.device:
        return self._options.device

    def generate(self, request: GenerationRequest, modes: Modes, progress: Progress) -> Output:
        if not request.image and needs_image(self.source.type):
            raise EngineError(
                f"{self.source.type.title} starts from an image, and this page takes no files.",
                remedy='Use "sd-engines generate" with --image.',
            )
        (params,) = request.resolve(self.source, self._pipeline.pipe)
        options, is_on_pytorch = self.mode_choices.options_for(modes), modes.backend == PYTORCH
        with self._locked(progress):
            self._pipeline.configure(options)
            self._latest = params, modes
            with self._pipeline.without_engines() if is_on_pytorch else contextlib.nullcontext():
                output = self._pipeline.generate(params, progress)
        self._last_picture = f"The last picture had the seed {params.seed}. {self.summary_of(output)}"
        return output

    def summary_of(self, output: Output) -> str:
        """Says what ran each of the output's models."""
        return with_engine_names(" ".join(output.summaries()), self.store) or "It ran on PyTorch, as asked."

    def export(self, request: Request, progress: Progress) -> Engine:
        if request.role is Role.CONTROLNET:
            raise EngineError(
                "This page runs no ControlNet.", remedy='Export one with "sd-engines export FILE".'
            )
        if request.loras:
            raise EngineError(
                'The LoRAs that "sd-engines ui" was given with --lora are baked in, and no others.',
                remedy="Leave the box empty.",
            )
        request = replace(request, precision=request.precision or self._floats)
        if request.role is Role.DENOISER:
            request = replace(request, schedule=parse_schedule(self._options.step_cache))
        if request.backend == "auto":
            request = replace(request, backend=self._options.backend)
        with self._binding(request.role, progress) as binding:
            return export(binding, self.store, request, progress)

    def rebuild(self, engine_id: str, progress: Progress) -> Engine:
        old = self.store.described(engine_id)
        with self._binding(old.role, progress, old.recipe.architecture) as binding:
            return rebuild(binding, self.store, engine_id, progress)

    def bench(self, progress: Progress, with_compile: bool = True) -> Result:
        with self._binding(Role.DENOISER, progress) as binding:
            chosen = tab_contenders(binding, with_compile)
            limits = binding.model.architecture.limits
            shape = limits.bounds(limits.profile_for(self._model.presets[0])).optimum
            return run_benchmark(binding, progress, precision=self._floats, shape=shape, contenders=chosen)

    def compare(self, prompt: str, progress: Progress) -> list[ModeResult]:
        all_params = GenerationRequest(prompt, steps=USUAL_STEPS, seed=0).resolve(
            self.source, self._pipeline.pipe
        )
        with self._locked(progress):
            self._pipeline.configure(self._options)
            return compare_speed_modes(self._pipeline, all_params, progress)

    def dump(self, progress: Progress) -> Dump:
        return dump(self.source.path, folder_beside(self.store, self.source.path), progress)

    def remove(self, engine_id: str) -> None:
        with self.lock, self._pipeline.without_engines():
            self.store.remove(engine_id)

    def selected_model(self) -> SelectedModel:
        return self._model

    def conditions_of_use(self, engine: Engine) -> list[str]:
        (params, modes), profile = self._latest, engine.recipe.profile
        changes = self.mode_choices.changes_for(engine, modes)
        if not (profile.width_px.holds(params.width_px) and profile.height_px.holds(params.height_px)):
            changes.append(f"the size to {profile.size_text}")
        return [f"To use it, set {' and '.join(changes)} on the Generate screen."] if changes else []

    def is_switched_on(self) -> bool:
        return True

    def problem(self) -> str | None:
        return None  # the command does not start without a back end

    def last_picture(self) -> str | None:
        return self._last_picture

    def _describe(self) -> tuple[SelectedModel, bool]:
        """Returns what the tab offers, and whether the denoiser has a step cache and quantised engines."""
        denoiser = getattr(self._pipeline.pipe, self.source.type.denoiser)
        try:
            (family,) = families_of([type(denoiser).__name__])
            architecture = PipelineModule(denoiser, family).read().architecture
        except (EngineError, Fallback, ValueError):  # a job or an export gives the reason
            model, has_lossy_modes = SelectedModel(is_xl=self.source.type.is_xl, can_be_dumped=False), False
        else:
            model, has_lossy_modes = SelectedModel.of(architecture), bool(architecture.blocks)
        model = replace(
            model,
            components=tuple(each for each in model.components if each != "ControlNet"),
            presets=_presets_for(self.default_params),
            takes_lora_tags=False,
        )
        return model, has_lossy_modes

    @contextlib.contextmanager
    def _locked(self, progress: Progress) -> Iterator[None]:
        progress.report(0, "Waiting for the current job")
        with self.lock:
            progress.report(STARTED, "Starting")
            yield

    @contextlib.contextmanager
    def _binding(self, role: Role, progress: Progress, key: str | None = None) -> Iterator[Binding]:
        """Yields the pipeline's model of a role. Among several, it prefers the architecture with `key`."""
        with self._locked(progress), self._pipeline.without_engines():
            if not (bindings := list(self._bindings(role))):
                raise EngineError(
                    f"{self.source.name} has no {role.value}.", remedy="Start with a model that has one."
                )
            binding = next((each for each in bindings if each.model.architecture.key == key), bindings[0])
            binding.encode_prompts = functools.partial(encode_prompts, self._pipeline.pipe)
            try:
                yield binding
            finally:
                binding.unload()

    def _bindings(self, role: Role) -> Iterator[Binding]:
        for component in self._pipeline.pipe.components.values():
            for family in families_of([type(component).__name__]):
                if family.role is role:
                    yield self._bound(PipelineModule(component, family))

    def _bound(self, live: PipelineModule) -> Binding:
        try:
            live.audit()
            model = live.read()
        except (EngineError, Fallback) as error:
            raise EngineError(f"No engine can run this model, because {Fallback.of(error)}.") from error
        name = " ".join([self.source.name, *map(prompt_tag, self._options.loras)])
        return Binding(
            replace(model, name=name),
            self.device,
            reference_for=lambda model, *_: live.reference(model.architecture),
            parking=Parking(self.device, owners=()),
        )


def _presets_for(usual: GenerationParams) -> tuple[Preset, ...]:
    """A model that is smaller than every built-in preset gets one around its own size in their place."""
    profile = DEFAULT.profile
    if min(usual.width_px, usual.height_px) >= profile.width_px.min:
        return BUILT_IN
    height, width = (Range(min(side, 64), side, 4 * side) for side in (usual.height_px, usual.width_px))
    name = f"Around {usual.width_px}x{usual.height_px}"
    return (Preset(name, replace(profile, height_px=height, width_px=width)),)
