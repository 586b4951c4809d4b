"""Loads and accelerates a pipeline, and generates with it."""

import contextlib
import inspect
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import diffusers
import numpy as np
import torch

from ..._base.device import finish_queued_work, named_device, torch_memory_errors
from ..._base.errors import EngineError, one_line, require_extra
from ..._base.precision import Precision
from ..._base.progress import STARTED, Progress
from ..._models.architecture import Role
from ..._models.family import PipelineType
from ..._models.lora.files import Lora, open_lora, parse_lora
from ..._runtime.backends import open_backends
from ..._runtime.step_cache.schedule import parse_schedule
from ..._store.store import Store
from ...hosts._diffusers.pipeline import accelerate, hooked_models, restore
from ...hosts._server.report import Console, Report
from ..terminal import shown_progress
from .loading import load_pipeline
from .loras import merge_loras
from .output import Output, Pixels
from .request import GenerationParams
from .source import PipelineSource

_DECODER_NOISE = {"decode_timestep": 0.05, "decode_noise_scale": 0.025}
"""The arguments for LTX-Video's later decoders, which take the last denoising step themselves."""


@dataclass(frozen=True)
class PipelineOptions:
    """The flags that `generate` and `ui` share, which are checked before any weights are read."""

    source: PipelineSource
    loras: tuple[Lora, ...]
    backend: str
    precision: Precision | None
    step_cache: str
    device: torch.device
    store: Store

    @classmethod
    def parse(
        cls,
        model: str | None,
        config: str | None,
        loras: Sequence[str] | None,
        backend: str,
        precision: str,
        step_cache: str,
        device: str | None,
        store: str | None,
    ) -> "PipelineOptions":
        chosen, torch_device = Precision.parse(precision), named_device(device)
        offered = dict.fromkeys(x for each in open_backends(backend, torch_device) for x in each.precisions)
        if chosen and chosen not in offered:
            raise EngineError(
                f"No back end computes in {chosen} on {torch_device}.", remedy=f"Use {' or '.join(offered)}."
            )
        files = tuple(open_lora(*parse_lora(text)) for text in loras or ())
        source = PipelineSource.find(model, config)
        parse_schedule(step_cache)
        if source.type.is_video:
            require_extra("video", "av", "Writing MP4")
        for package, extra in source.type.packages.items():
            require_extra(extra, package, f"diffusers' pipeline for {source.type.title}")
        if chosen is None and source.type.is_video and Precision.BF16 in offered:
            chosen = Precision.BF16  # LTX-Video was trained in it, and T5 overflows fp16
        (engines := Store(store)).entries()  # a pipeline would go on without a store that it cannot read
        return cls(source, files, backend, chosen, step_cache, torch_device, engines)

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the PyTorch modules."""
        if self.device.type == "cpu":
            return torch.float32
        if self.precision and not self.precision.is_quantised:
            return self.precision.dtype
        return torch.bfloat16 if self.source.type.overflows_fp16 else torch.float16


class _ProgressConsole(Console):
    """Shows the stages of an export as progress. All models share one, so that no warning is repeated."""

    def __init__(self) -> None:
        super().__init__()
        self.progress = Progress()

    def tell_uncached(self, reason: str, subject: str = "") -> None:
        """Says nothing, since each image's summary has the reason."""

    def tell_export(self, subject: str, stage: str) -> None:
        self.progress.report(self.progress.fraction, f"Exporting {subject}: {stage}")


class AcceleratedPipeline:
    """A diffusers pipeline that runs on engines. It is not thread-safe."""

    def __init__(self, options: PipelineOptions) -> None:
        """Downloads and loads the pipeline, and shows the progress on the terminal."""
        self.options = options
        self.denoising_seconds = 0.0
        """The time that the latest image took, up to the end of its last step."""
        self._console = _ProgressConsole()
        source = options.source
        source.download()  # under the hub's own progress bars
        with shown_progress() as progress:
            progress.report(0, f"Loading {source.name}")
            self.pipe = load_pipeline(source, options.device, options.dtype)
            merge_loras(self.pipe, source.type, options.loras)
        self._accelerate(self.pipe)

    def configure(self, options: PipelineOptions) -> None:
        """Changes how engines are chosen, and keeps the model."""
        if options != self.options:
            self.options = options
            self._accelerate(self.pipe)

    def generate(self, params: GenerationParams, progress: Progress) -> Output:
        models = sorted(hooked_models(self.pipe), key=lambda model: model.role is not Role.DENOISER)
        reports = {model.role: Report() for model in models}
        for model in models:
            model.report, model.console = reports[model.role], self._console
        self._console.progress = progress
        with progress.enclosing(), self._accelerated_for(params) as pipe:
            pixels = self.run(pipe, params, progress)
        sampler = sampler_name(self.pipe)
        ran = {role: report for role, report in reports.items() if report.infotext()}
        return Output(params, pixels, self.options.source.name, sampler, self.options.loras, ran)

    def run(self, pipe: Any, params: GenerationParams, progress: Progress) -> Pixels:
        def on_step(done: int, steps: int) -> None:
            if done == steps:
                finish_queued_work(self.options.device)
                self.denoising_seconds = time.perf_counter() - began
            progress.report(done / (steps + 1), "Denoising" if done < steps else "Decoding")

        progress.report(STARTED, "Denoising")
        began = time.perf_counter()
        return call_pipeline(pipe, self.options.source.type, params, on_step)

    @contextlib.contextmanager
    def without_engines(self) -> Iterator[None]:
        """Runs the pipeline on PyTorch inside the block. Afterwards each model reads the store again."""
        restore(self.pipe)
        try:
            yield
        finally:
            self._accelerate(self.pipe)

    @contextlib.contextmanager
    def _accelerated_for(self, params: GenerationParams) -> Iterator[Any]:
        """Yields the job's pipeline. To share models with ours gives it no step cache and no precision."""
        pipe = _pipeline_for(self.pipe, self.options.source.type, params)
        if pipe is self.pipe or not hooked_models(self.pipe):
            yield pipe
            return
        self._accelerate(pipe)
        try:
            yield pipe
        finally:
            restore(pipe)

    def _accelerate(self, pipe: Any) -> None:
        options = self.options
        precision = str(options.precision or "auto")
        accelerate(pipe, options.backend, options.store.root, precision, options.step_cache)


def sampler_name(pipe: Any) -> str:
    return type(pipe.scheduler).__name__.removesuffix("Scheduler").removesuffix("Discrete")


def call_pipeline(
    pipe: Any, pipeline_type: PipelineType, params: GenerationParams, on_step: Callable[[int, int], None]
) -> Pixels:
    """Generates one image or video. `on_step` receives the number of finished steps and the total."""
    pipe = _pipeline_for(pipe, pipeline_type, params)
    pipe.set_progress_bar_config(disable=True)

    def after_step(_pipe: Any, index: int, _timestep: object, tensors: dict[str, Any]) -> dict[str, Any]:
        on_step(index + 1, pipe.num_timesteps)
        return tensors

    arguments = {
        "prompt": params.prompt,
        "negative_prompt": params.negative_prompt or None,
        "width": params.width_px,
        "height": params.height_px,
        "max_area": params.width_px * params.height_px,  # or Kontext would scale the size to a megapixel
        "_auto_resize": False,  # and its reference, whose tokens would then not line up with the image's
        "num_inference_steps": params.steps,
        "guidance_scale": params.guidance,
        "image": params.image,
        "mask_image": params.mask,
        "strength": params.strength,
        "num_frames": params.frames,
        "frame_rate": params.fps,
        # On the CPU, so that a seed gives the same noise on every device.
        "generator": torch.Generator().manual_seed(params.seed),
        "callback_on_step_end": after_step,
        **(_DECODER_NOISE if pipe.vae.config.get("timestep_conditioning") else {}),
    }
    taken = inspect.signature(pipe.__call__).parameters
    arguments = {name: value for name, value in arguments.items() if name in taken}
    torch.manual_seed(params.seed)  # some video decoders draw from the global generator
    try:
        with torch_memory_errors():
            pixels: Pixels = pipe(output_type="np", **arguments)[0][0]
    except (ValueError, RuntimeError, IndexError, TypeError) as error:
        raise EngineError(
            f"The model cannot generate this ({one_line(error)}).",
            remedy="Try its usual size and steps. Give a single file the --config that it was trained from.",
        ) from error
    if not np.isfinite(pixels).all():
        is_fp16 = pipe.dtype == torch.float16
        remedy = "Use --precision bf16 or fp32" if is_fp16 else "Use another copy of the model"
        raise EngineError("The image came out as NaN.", remedy=f"{remedy}, or a weaker LoRA.")
    return pixels


def _pipeline_for(pipe: Any, pipeline_type: PipelineType, params: GenerationParams) -> Any:
    """Returns the job's kind of pipeline around the same models, which `from_pipe` would cast to fp32."""
    if not params.image:
        return pipe
    class_name = pipeline_type.inpainting if params.mask else pipeline_type.pipelines[1]
    if type(pipe) is (pipeline_class := getattr(diffusers, str(class_name))):
        return pipe
    known, taken = {**pipe.config, **pipe.components}, inspect.signature(pipeline_class).parameters
    return pipeline_class(**{name: value for name, value in known.items() if name in taken})
