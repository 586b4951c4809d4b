"""The self-check: calls on PyTorch and on an engine, compared for error and for the time of an image."""

import contextlib
import functools
import math
import statistics
from collections.abc import Callable
from typing import NamedTuple

import torch

from .._base.device import processor_name, return_freed_memory, timed, torch_memory_errors
from .._base.errors import EngineError, OutOfMemory
from .._base.precision import Precision
from .._base.progress import Progress
from .._graphs.guidance import is_paired, with_row_indices
from .._graphs.ports import Tensors
from .._models.architecture import LAYERWISE
from .._models.call import ModelCall, Outputs, RunLayer
from .._models.denoiser import DenoiserCall
from .._store.engine import Check
from .backends import Backend, Runner
from .layerwise import LayerwiseRunner
from .reference import Reference, RunAround

FP32_ERROR_LIMIT = 1e-4
QUANTISED_ERROR_LIMIT = 0.9
"""Rounding to 8 bits has no natural bound. This one only rules out an engine that gives zeros or noise."""
_TIMES_PYTORCH_ERROR = 2
STEPS_IN_AN_IMAGE = 20
_TIMING_SECONDS = 0.5
GPU_WARM_UP_STEPS = 3
"""The untimed steps. The first compiles or plans kernels, and by the third there is a CUDA graph."""


class Unchecked(EngineError):
    """The comparison could not be made, which says nothing against the engine."""


class _Case(NamedTuple):
    call: ModelCall
    truth: Outputs
    limit: float


def machine(backend: Backend, device: torch.device) -> str:
    """Describes the processor and the releases. A check is made again when any of them changes."""
    return f"{processor_name(device)}, torch {torch.__version__}, {backend.name} {backend.version}"


def relative_error(results: Outputs, truths: Outputs) -> float:
    """Returns the largest difference in any output, as a share of that output's largest true value."""
    pairs = (
        (result.float().cpu(), truth.float().cpu()) for result, truth in zip(results, truths, strict=True)
    )
    return float(
        torch.stack([(result - truth).abs().max() / truth.abs().max() for result, truth in pairs]).max()
    )


@torch.no_grad()
def compare(
    load_runner: Callable[[], Runner],
    load_reference: Callable[[], Reference],
    between_images: Callable[[], None],
    call: ModelCall,
    precision: Precision,
    backend: Backend,
    progress: Progress,
) -> Check:
    """Checks an engine against PyTorch, which runs first and frees its memory before the engine loads."""
    device, start = call.lead.device, progress.fraction

    def reporter(share: float, stage: str) -> Callable[[], None]:
        return lambda: progress.report(start + share * (0.95 - start), stage)

    try:
        # A caller's autocast would blur the truth. A host that samples under one enters its own.
        with torch_memory_errors(), torch.autocast(device.type, enabled=False):
            reference = load_reference()
            theirs, pytorch_seconds = _mean_step(
                functools.partial(reference.run, call),
                device,
                device.type != "cpu",
                reporter(0.05, "Timing PyTorch"),
            )
            reporter(0.4, "Timing PyTorch")()
            name, cases = reference.name, _cases(reference, call, precision, theirs)
            around_layers = reference.run_around if LAYERWISE in call.options else None
            if around_layers and reference.own_layers:
                their_seconds = _layer_seconds(around_layers, call, reference.own_layers(call))
            del reference
            if device.type == "cuda":
                return_freed_memory(device)

            reporter(0.5, "Loading the engine")()
            runner = load_runner()
            # These come first, so that the engine is left as it is set up for a job.
            variants = [_step(runner, case.call, around_layers)() for case in cases[1:]]
            ours, engine_seconds = _mean_step(
                _step(runner, call, around_layers),
                device,
                backend.device != "cpu",
                reporter(0.7, "Timing the engine"),
                between_images,
            )
            saved = {}
            if around_layers and isinstance(runner, LayerwiseRunner):
                our_seconds = _layer_seconds(around_layers, call, runner.run_layer)
                saved = {layer: their_seconds[layer] - seconds for layer, seconds in our_seconds.items()}
    except OutOfMemory as error:
        raise Unchecked(f"memory ran out at {call.shape.size}") from error
    errors = (
        relative_error(result, case.truth) for result, case in zip([ours, *variants], cases, strict=True)
    )
    measured, limit = max(zip(errors, (case.limit for case in cases), strict=True), key=_share_of_limit)
    finite = measured if math.isfinite(measured) else None
    return Check(
        machine(backend, device), name, call.shape, finite, limit, engine_seconds, pytorch_seconds, saved
    )


def _layer_seconds(around_layers: RunAround, call: ModelCall, run_layer: RunLayer) -> dict[str, float]:
    """Times each separable layer by itself, and takes the least of as many passes as there is time for."""
    least: dict[str, float] = {}

    def run_timed(name: str, inputs: Tensors) -> torch.Tensor:
        result, seconds = timed(lambda: run_layer(name, inputs), call.lead.device)
        least[name] = min(seconds, least.get(name, seconds))
        return result

    for passes in range(1, STEPS_IN_AN_IMAGE):
        around_layers(call, run_timed)
        if passes * sum(least.values()) > _TIMING_SECONDS:
            break
    return least


def _step(runner: Runner, call: ModelCall, around_layers: RunAround | None) -> Callable[[], Outputs]:
    if around_layers:
        assert isinstance(runner, LayerwiseRunner)
        return functools.partial(around_layers, call, runner.run_layer)
    inputs = call.inputs()
    if isinstance(call, DenoiserCall):  # as in a job, where no step waits to find its guidance pairs
        inputs = with_row_indices(inputs, bool(is_paired(inputs)))
    return functools.partial(runner.run, inputs)


def _share_of_limit(outcome: tuple[float, float]) -> float:
    error, limit = outcome
    return error / (limit or 1) if math.isfinite(error) else math.inf


def _cases(reference: Reference, call: ModelCall, precision: Precision, native: Outputs) -> list[_Case]:
    """Returns the call and its extreme variants, or only the call for a quantised engine."""
    cases = [_Case(call, *_truth_and_limit(reference, call, precision, native))]
    if precision.is_quantised:
        return cases
    for variant in call.extreme_variants():
        with contextlib.suppress(Unchecked):  # PyTorch itself overflows on it
            truth, limit = _truth_and_limit(reference, variant, precision)
            cases.append(_Case(variant, truth, max(cases[0].limit, limit)))
    return cases


def _truth_and_limit(
    reference: Reference, call: ModelCall, precision: Precision, native: Outputs | None = None
) -> tuple[Outputs, float]:
    """`native` is the host's own result. It is given only for an input on which that can be the truth."""
    # A GPU's "fp32" may be TF32.
    is_exact = reference.dtype == torch.float32 and call.lead.device.type == "cpu"
    is_usable = is_exact or precision.is_quantised
    truth = native if native and is_usable else reference.computed_in(Precision.FP32, call)
    if not all(x.isfinite().all() and x.any() for x in truth):
        raise Unchecked("PyTorch's own result for this checkpoint is NaN or all zeros")
    if precision.is_quantised:
        return truth, QUANTISED_ERROR_LIMIT
    if precision is Precision.FP32:
        return truth, FP32_ERROR_LIMIT
    is_native = reference.dtype == precision.dtype
    half = (native or reference.run(call)) if is_native else reference.computed_in(precision, call)
    if not math.isfinite(own_error := relative_error(half, truth)):
        raise Unchecked(f"PyTorch itself overflows in {precision} with this checkpoint")
    return truth, _TIMES_PYTORCH_ERROR * own_error


def _mean_step(
    step: Callable[[], Outputs],
    device: torch.device,
    runs_on_gpu: bool,
    before_each: Callable[[], None],
    between_images: Callable[[], None] = lambda: None,
) -> tuple[Outputs, float]:
    """Returns the last result, and the mean seconds of an image's steps, the slower first ones included.

    What only the first image on a GPU pays for is left out. A slow model is timed for a few steps, and
    the median of those after the slower ones stands for the rest.
    """
    slower_steps = GPU_WARM_UP_STEPS if runs_on_gpu else 1
    for _ in range(GPU_WARM_UP_STEPS if runs_on_gpu else 0):
        before_each()
        step()
    between_images()
    seconds: list[float] = []
    while True:
        before_each()
        result, elapsed = timed(step, device)
        seconds.append(elapsed)
        steady = seconds[slower_steps:]
        if sum(steady) > _TIMING_SECONDS or len(seconds) == STEPS_IN_AN_IMAGE:
            rest = (STEPS_IN_AN_IMAGE - slower_steps) * statistics.median(steady)
            return result, (sum(seconds[:slower_steps]) + rest) / STEPS_IN_AN_IMAGE
