"""Compares whole images, in time and in pixels: engines with PyTorch, and the speed modes with each other."""

import copy
import statistics
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import diffusers
import numpy as np
import torch

from ..._base.device import timed
from ..._base.errors import EngineError
from ..._base.precision import Precision
from ..._base.progress import Progress, SubProgress
from ..._runtime.backends import open_backends
from ..._runtime.step_cache.schedule import OFF
from ..bench.quality import ModeResult, Sample, SpeedMode, compare_modes
from ..bench.samplers import SAMPLERS, Sampler, SamplerResult, compare_samplers
from .output import Output, Pixels
from .pipeline import AcceleratedPipeline
from .request import GenerationParams


class Comparison:
    """Generates on engines and on PyTorch. Each time includes the text encoders, every step and the VAE."""

    def __init__(self, pipeline: AcceleratedPipeline, first: GenerationParams, progress: Progress) -> None:
        """Warms up both sides with an untimed image, which also exports and loads the engines."""
        self._pipeline = pipeline
        with pipeline.without_engines():
            self._on_torch = copy_sharing_weights(pipeline.pipe)
        self._engine_seconds: list[float] = []
        self._pytorch_seconds: list[float] = []
        self._difference = 0.0
        self._on_engines(first, SubProgress(progress, 0, 0.5, "Engines"))
        pipeline.run(self._on_torch, first, SubProgress(progress, 0.5, 1, "PyTorch"))

    def generate(self, params: GenerationParams, progress: Progress) -> Output:
        """Generates on both sides, which take turns at going first, and returns the engines' image."""
        device = self._pipeline.options.device

        def on_engines(start: float) -> Output:
            half = SubProgress(progress, start, start + 0.5, "Engines")
            output, seconds = timed(lambda: self._on_engines(params, half), device)
            self._engine_seconds.append(seconds)
            return output

        def on_pytorch(start: float) -> Pixels:
            half = SubProgress(progress, start, start + 0.5, "PyTorch")
            pixels, seconds = timed(lambda: self._pipeline.run(self._on_torch, params, half), device)
            self._pytorch_seconds.append(seconds)
            return pixels

        if len(self._engine_seconds) % 2:
            expected, output = on_pytorch(0), on_engines(0.5)
        else:
            output, expected = on_engines(0), on_pytorch(0.5)
        self._difference = max(self._difference, 255 * float(np.abs(output.pixels - expected).max()))
        return output

    @property
    def speedup(self) -> float:
        pairs = zip(self._pytorch_seconds, self._engine_seconds, strict=True)
        return statistics.median(theirs / ours for theirs, ours in pairs)

    def to_json(self) -> dict[str, object]:
        return {
            "speedup": self.speedup,
            "engine_seconds": self._engine_seconds,
            "pytorch_seconds": self._pytorch_seconds,
            "difference": self._difference,
        }

    def rows(self) -> list[tuple[str, str]]:
        ours, theirs = map(statistics.median, (self._engine_seconds, self._pytorch_seconds))
        count = len(self._engine_seconds)
        basis = f"the median of {count} pairs" if count > 1 else "one pair; --count gives more"
        return [
            ("Engines", f"{ours:.2f} s each"),
            ("PyTorch", f"{theirs:.2f} s each"),
            ("Speed-up", f"{self.speedup:.2f}x ({basis})"),
            ("Difference", f"at most {self._difference:.3g} of 255 levels in any pixel"),
        ]

    def _on_engines(self, params: GenerationParams, progress: Progress) -> Output:
        output = self._pipeline.generate(params, progress)
        output.denoiser.require_engines_alone()
        return output


def copy_sharing_weights(pipe: Any) -> Any:
    """Copies a pipeline but shares its weights, since a full copy may not fit.

    Switching one pipeline back and forth would time the loading of engines.
    """
    models = [each for each in pipe.components.values() if isinstance(each, torch.nn.Module)]
    return copy.deepcopy(pipe, {id(x): x for model in models for x in model.parameters()})


def compare_speed_modes(
    pipeline: AcceleratedPipeline, all_params: Sequence[GenerationParams], progress: Progress
) -> list[ModeResult]:
    original = pipeline.options
    if original.source.type.is_video:
        raise EngineError(
            f"{original.source.type.title} makes videos, and the comparison is of images.",
            remedy="Compare an image model.",
        )
    backends = open_backends(original.backend, original.device)
    floats, quantised = original.precision, None
    if floats and floats.is_quantised:
        floats, quantised = None, floats
    elif any(Precision.INT8 in backend.precisions for backend in backends):
        quantised = Precision.INT8

    def sample(mode: SpeedMode, index: int) -> Sample:
        in_mode = mode._replace(precision=mode.precision or floats)
        pixels = _generate_in(in_mode, pipeline, all_params[index], SubProgress.at(progress, mode.title))
        return Sample(pixels, pipeline.denoising_seconds)

    try:
        return compare_modes(sample, len(all_params), all_params[0].steps, quantised, progress)
    finally:
        pipeline.configure(original)


def compare_by_sampler(
    pipeline: AcceleratedPipeline, all_params: Sequence[GenerationParams], progress: Progress
) -> list[SamplerResult]:
    original, scheduler = pipeline.options, pipeline.pipe.scheduler
    floats = None if original.precision and original.precision.is_quantised else original.precision

    def sample(sampler: Sampler, guidance: float, mode: SpeedMode) -> list[Pixels]:
        scheduler_class = getattr(diffusers, sampler.scheduler)
        pipeline.pipe.scheduler = scheduler_class.from_config(scheduler.config, **sampler.settings)
        in_mode, part = mode._replace(precision=floats), SubProgress.at(progress, sampler.title)
        guided = (replace(params, guidance=guidance) for params in all_params)
        return [_generate_in(in_mode, pipeline, params, part) for params in guided]

    try:
        return compare_samplers(sample, all_params[0].steps, progress)
    finally:
        pipeline.pipe.scheduler = scheduler
        pipeline.configure(original)


def require_samplers(pipeline: AcceleratedPipeline) -> None:
    scheduler = pipeline.pipe.scheduler
    if not {each.__name__ for each in scheduler.compatibles} >= {each.scheduler for each in SAMPLERS}:
        raise EngineError(
            f"The model's {type(scheduler).__name__} cannot be replaced by the samplers that are compared.",
            remedy="Leave out --samplers.",
        )


def _generate_in(
    mode: SpeedMode, pipeline: AcceleratedPipeline, params: GenerationParams, progress: Progress
) -> Pixels:
    """Names the back end, because a named one runs whatever its self-check measured."""
    options, step_cache = pipeline.options, mode.schedule.name if mode.schedule else OFF
    backend = open_backends(options.backend, options.device)[0].name
    pipeline.configure(replace(options, backend=backend, precision=mode.precision, step_cache=step_cache))
    output = pipeline.generate(replace(params, steps=mode.steps), progress)
    output.denoiser.require_engines_alone()
    return output.pixels
