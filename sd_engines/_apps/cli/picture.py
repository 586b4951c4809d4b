"""Implements `sd-engines bench --picture`."""

import contextlib
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import diffusers
import torch

from ..._base.device import named_device, torch_memory_errors
from ..._base.errors import EngineError
from ..._base.precision import Precision
from ..._models.registry import PIPELINE_TYPES
from ..._runtime.backends import BACKENDS, open_backends
from ..._runtime.reference import reference_dtype
from ..._runtime.self_check import STEPS_IN_AN_IMAGE
from ..._runtime.step_cache.schedule import OFF, parse_schedule
from ..bench import random_pipeline
from ..bench.contenders import SD_CPP, Contender, in_order, named
from ..bench.picture import Generator, measure_pictures
from ..bench.picture_pipelines import OnEngines, OnPyTorch
from ..bench.picture_report import PictureReport
from ..bench.random_pipeline import PIPELINE_LAYOUTS
from ..bench.result import Hardware
from ..bench.sd_cpp import StableDiffusionCpp
from ..generate.loading import load_pipeline, silence_library_advice
from ..generate.pipeline import sampler_name
from ..generate.request import GenerationParams, GenerationRequest
from ..generate.source import PipelineSource
from ..terminal import print_json, print_table, shown_progress

_ROUNDS = 3
_GUIDANCE = 7.5
_PROMPT = "a photograph of a lighthouse at sunset"


def picture_command(
    *,
    model: str | None,
    layout: str | None,
    config: str | None,
    prompt: str | None,
    size: tuple[int, int] | None,
    steps: int | None,
    rounds: int | None,
    contenders: list[str] | None,
    step_cache: list[str],
    backend: str,
    precision: str,
    device: str | None,
    as_json: bool,
) -> int:
    silence_library_advice()
    torch_device, asked = named_device(device), Precision.parse(precision)
    floats = None if asked and asked.is_quantised else asked
    dtype = reference_dtype(torch_device, floats or Precision.FP16)
    chosen = _contenders(contenders, backend, asked, torch_device)
    caches = list(filter(parse_schedule, step_cache))
    if model is None and (prompt or config):
        raise EngineError("--prompt and --config go with a MODEL.", remedy="Name one, or leave them out.")
    layout = layout or "sd15"
    source = _source_for(layout) if model is None else PipelineSource.find(model, config)
    if source.type.is_video:
        raise EngineError(f"{source.type.title} makes videos.", remedy="Give --picture an image model.")
    prompt = random_pipeline.PROMPT if model is None else prompt or _PROMPT
    size, steps = size or (512, 512), steps or STEPS_IN_AN_IMAGE
    GenerationRequest(prompt, size=size, steps=steps).check(source)
    for schedule in filter(None, map(parse_schedule, caches)):
        if steps < schedule.fewest_steps:
            raise EngineError(
                f'The step cache "{schedule.name}" stays off in a job of {steps} steps.',
                remedy=f"Give --steps {schedule.fewest_steps} or more.",
            )
    params = GenerationParams(prompt, "", *size, steps, _GUIDANCE, 0, None, None, None, None)

    source.download()
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        progress = stack.enter_context(shown_progress())
        progress.report(0, "Reading the weights")
        with torch_memory_errors():
            if model is None:
                pipe = random_pipeline.random_pipeline(PIPELINE_LAYOUTS[layout], torch_device, dtype)
            else:
                pipe = load_pipeline(source, torch_device, dtype)
        eager = OnPyTorch(_made_comparable(pipe), source.type)
        modes = [(each, OFF) for each in chosen if each.backend]
        modes += [(each, cache) for each in chosen if each is chosen[0] or each.precision for cache in caches]
        engines = [OnEngines(eager, each, floats, cache, folder / "store") for each, cache in modes]
        for each in engines:
            stack.callback(each.close)
        generators: list[Generator] = [eager, *engines]
        if SD_CPP in chosen:
            generators.append(StableDiffusionCpp(pipe, source.file, folder))
        measured, skipped = measure_pictures(generators, params, rounds or _ROUNDS, progress)

    sampler = sampler_name(pipe)
    eager_precision = str(floats or (Precision.FP32 if dtype == torch.float32 else Precision.FP16))
    hardware = Hardware.of(torch_device)
    report = PictureReport(source.name, hardware, eager_precision, sampler, params, measured, skipped)
    if as_json:
        print_json(report.to_json())
    else:
        print_table(report.heading())
        print()
        print_table(report.table())
        print(*report.remarks(), sep="\n")
    return 0


def _contenders(
    names: Sequence[str] | None, backend: str, precision: Precision | None, device: torch.device
) -> list[Contender]:
    """Returns the engines, and then any rival. The default is the best back end that works here."""
    names = list(names or [open_backends(backend, device)[0].name])
    if precision and precision.is_quantised:
        names.append(f"{open_backends(backend, device)[0].name}-{precision}")
    chosen = in_order(named(names, backend), precision or Precision.FP16)
    for each in chosen:
        if not (each.name in BACKENDS or each.precision or each == SD_CPP):
            raise EngineError(
                f"--picture does not time the contender {each.name!r}.",
                remedy=f"Choose among: {', '.join(BACKENDS)}, their quantised engines, and {SD_CPP.name}.",
            )
    return chosen


def _source_for(layout: str) -> PipelineSource:
    if layout not in PIPELINE_LAYOUTS:
        raise EngineError(
            f"There is no whole pipeline in the layout {layout!r}.",
            remedy=f"Use one of {', '.join(PIPELINE_LAYOUTS)}, or name a MODEL.",
        )
    encoders = len(PIPELINE_LAYOUTS[layout].text_encoders)
    pipeline_type = next(x for x in PIPELINE_TYPES if x.denoiser == "unet" and len(x.encoders) == encoders)
    return PipelineSource(f"{layout} with random weights", pipeline_type, None)


def _made_comparable(pipe: Any) -> Any:
    """Drops what would change the pixels after decoding, and gives a UNet the rival's Euler sampler.

    Some schedulers, such as PNDM, call the UNet more often than they have steps.
    """
    for name in ("safety_checker", "watermark"):
        if getattr(pipe, name, None) is not None:
            setattr(pipe, name, None)
    if hasattr(pipe, "unet"):
        pipe.scheduler = diffusers.EulerDiscreteScheduler.from_config(
            pipe.scheduler.config, timestep_spacing="linspace", use_karras_sigmas=False
        )
    return pipe
