"""Runs the benchmark: each contender in turn, against eager PyTorch."""

from collections.abc import Sequence

import torch

from ..._base.device import timed, torch_memory_errors
from ..._base.errors import Cancelled, EngineError
from ..._base.precision import Precision
from ..._base.presets import CUSTOM, DEFAULT, Preset
from ..._base.profiles import CallShape, Profile
from ..._base.progress import Progress, SubProgress
from ..._models.architecture import Architecture
from ..._runtime.binding import Binding
from ..._runtime.readback import Watch
from ..._runtime.request import Request
from ..._runtime.self_check import STEPS_IN_AN_IMAGE, Unchecked
from ..._runtime.step_cache.schedule import Schedule
from ..._weights.quantised import values_of
from .bf16 import measure_bf16
from .compiled import measure_compiled
from .contenders import BF16, COMPILE, EAGER, Contender, default_contenders, in_order
from .engine import EngineCallback, LoadedEngine, measure_cached, measure_engine
from .harness import BaselineEngine, Harness, settled_bytes, warm_step
from .result import Hardware, Measurement, Result, Skipped
from .traced import measure_traced

_CPU_ROUNDS = 3
_GPU_ROUNDS = 6
_START = 0.1
"""The fraction of the progress at which the first contender begins."""


@torch.no_grad()
def run_benchmark(
    binding: Binding,
    progress: Progress,
    *,
    precision: Precision | None = None,
    shape: CallShape | None = None,
    rounds: int | None = None,
    steps: int | None = None,
    contenders: Sequence[Contender] | None = None,
    compile_mode: str | None = None,
    schedules: Sequence[Schedule] = (),
    watch: Watch = tuple,
    while_loaded: EngineCallback | None = None,
) -> Result:
    """Measures the contenders. One is loaded at a time, none stays loaded, and no user's store is touched.

    `watch` is what the binding's host does at each call on an engine. It counts as the engine's time.
    """
    architecture, device = binding.model.architecture, binding.device
    precision = precision or binding.usual_precision
    shape = shape or _usual_shape(architecture)
    contenders = in_order(contenders or default_contenders(binding), precision)
    preset = Preset(
        CUSTOM, profile_for(shape.width_px, shape.height_px, shape.unet_batch, shape.frames, shape.tokens)
    )

    progress.report(_START / 2, f"{EAGER.title}: Warming up")
    binding.unload()
    try:
        with torch_memory_errors():
            reference = binding.reference_for(binding.model, device, precision)
            call = architecture.example(shape, device)
            before = settled_bytes(device)
            noise, most_bytes = warm_step(lambda: reference.run(call), device)
    except Unchecked as reason:
        raise EngineError(
            f"PyTorch cannot run the model, so there is nothing to compare with: {reason}."
        ) from reason
    weight_bytes = sum(values_of(x).nbytes for x in map(binding.model.weights.stored, binding.model.weights))
    rounds = rounds or (_GPU_ROUNDS if device.type == "cuda" else _CPU_ROUNDS)
    steps = steps or (STEPS_IN_AN_IMAGE if device.type == "cuda" else 1)
    harness = Harness(
        binding,
        lambda: reference.run(call),
        noise,
        rounds,
        weight_bytes,
        BaselineEngine(binding, call),
        steps,
    )

    def measure(contender: Contender, part: Progress) -> Measurement:
        if contender == COMPILE:
            return measure_compiled(harness, reference, call, compile_mode, part)
        if contender == BF16:
            return measure_bf16(harness, call, part)
        if contender.backend is None or contender.weights is None:
            return measure_traced(contender, harness, reference, call, part)
        request = Request(preset, contender.backend, contender.precision or precision, contender.weights)
        return measure_engine(harness, contender, request, call, watch, part, after_engine)

    def after_engine(loaded: LoadedEngine, part: Progress) -> None:
        """Measures the step caches, on the first engine and on the quantised ones."""
        if while_loaded:
            while_loaded(loaded, part)
        if not measurements and (schedules or len(contenders) > 1):
            harness.baseline.load(loaded.engine)
        if not measurements or loaded.contender.precision:
            cached.extend(measure_cached(loaded, schedule, part) for schedule in schedules)

    cached: list[Measurement] = []
    measurements: list[Measurement] = []
    skipped, share = [], (1 - _START) / len(contenders)
    for index, contender in enumerate(contenders):
        start = _START + index * share
        try:
            with torch_memory_errors():
                measurements.append(
                    measure(contender, SubProgress(progress, start, start + share, contender.title))
                )
        except Cancelled:
            raise
        except EngineError as error:
            skipped.append(Skipped(contender, str(error)))
    harness.baseline.close()

    seconds = measurements[0].eager_seconds if measurements else [timed(harness.eager, device)[1]]
    eager = Measurement(EAGER, seconds, seconds, 0.0, weight_bytes + max(0, most_bytes - before))
    hardware = Hardware.of(device)
    return Result(
        architecture.family,
        hardware,
        precision,
        shape,
        weight_bytes,
        [eager, *measurements, *cached],
        skipped,
        steps,
    )


def profile_for(
    width_px: int, height_px: int, unet_batch: int, frames: int | None = None, tokens: int = 75
) -> Profile:
    """Returns the profile of the engines that the benchmark exports."""
    images = (unet_batch + 1) // 2
    ranges = {
        "batch": [1, images, images],
        "height_px": height_px,
        "width_px": width_px,
        "tokens": tokens,
    }
    return Profile.from_json(ranges | ({"frames": frames} if frames else {}))


def _usual_shape(architecture: Architecture) -> CallShape:
    """Returns the shape of one image with classifier-free guidance."""
    return architecture.limits.bounds(architecture.limits.profile_for(DEFAULT)).optimum._replace(unet_batch=2)
