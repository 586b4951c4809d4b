"""Generates timed images with a diffusers pipeline, on eager PyTorch or through `accelerate`."""

import copy
import functools
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..._base.device import finish_queued_work, has_own_memory, torch_memory_errors
from ..._base.precision import Precision
from ..._base.progress import Progress
from ..._models.architecture import Role
from ..._models.family import PipelineType
from ..._runtime.step_cache.schedule import parse_schedule
from ...hosts._diffusers.pipeline import accelerate, hooked_models, restore
from ...hosts._server.report import Report
from ..generate.comparison import copy_sharing_weights
from ..generate.pipeline import call_pipeline
from ..generate.request import GenerationParams
from .contenders import EAGER, Contender
from .picture import PARTS, Picture

_MODELS = {Role.TEXT_ENCODER: "text encoder", Role.DENOISER: "denoiser", Role.VAE_DECODER: "VAE decoder"}
"""The model that runs each of `PARTS`."""


@dataclass(eq=False)
class OnPyTorch:
    pipe: Any
    pipeline_type: PipelineType
    contender: Contender = EAGER

    def warm_up(self, params: GenerationParams, progress: Progress) -> None:
        self.generate(replace(params, steps=1), progress)

    def generate(self, params: GenerationParams, progress: Progress) -> Picture:
        return _timed_picture(self.pipe, self.pipeline_type, params, progress)


class OnEngines:
    """Accelerates a copy of the pipeline, since switching one back and forth would time engines loading."""

    def __init__(
        self,
        eager: OnPyTorch,
        contender: Contender,
        precision: Precision | None,
        step_cache: str,
        store: Path,
    ) -> None:
        self._schedule = schedule = parse_schedule(step_cache)
        self.contender = contender.with_cache(schedule) if schedule else contender
        self._eager, self._step_cache, self._store = eager, step_cache, store
        self._precision = str(contender.precision or precision or "auto")
        self._pipe: Any = None

    def warm_up(self, params: GenerationParams, progress: Progress) -> None:
        original, backend = self._eager.pipe, self.contender.backend
        assert backend is not None
        with torch_memory_errors():
            # On a GPU an engine moves or reorders the weights, which PyTorch must keep as they are.
            own = (copy.deepcopy if has_own_memory(original.device) else copy_sharing_weights)(original)
        self._pipe = accelerate(own, backend, self._store, self._precision, self._step_cache)
        # Which of its engines a step cache needs depends on the number of steps.
        self.generate(params if self._schedule else replace(params, steps=1), progress)

    def generate(self, params: GenerationParams, progress: Progress) -> Picture:
        """Fails unless an engine ran every call of the denoiser. Another part may fall back, with a note."""
        reports = {role: Report() for role in _MODELS}
        for model in hooked_models(self._pipe):
            model.report = reports.get(model.role, model.report)
        picture = _timed_picture(self._pipe, self._eager.pipeline_type, params, progress)
        reports[Role.DENOISER].require_engines_alone()
        return picture._replace(
            notes=[f"The {_MODELS[role]} {report.summary()}." for role, report in reports.items()],
            engines={part: list(x.engines) for part, x in zip(PARTS, reports.values(), strict=True)},
        )

    def close(self) -> None:
        if self._pipe is not None:
            restore(self._pipe)


def _timed_picture(
    pipe: Any, pipeline_type: PipelineType, params: GenerationParams, progress: Progress
) -> Picture:
    """Reads the clock from the pipeline's own code, since a hook on a model would count as a patch."""
    device, encode = pipe.device, pipe.encode_prompt
    encoded: list[float] = []
    denoised: list[float] = []

    def now() -> float:
        finish_queued_work(device)
        return time.perf_counter()

    @functools.wraps(encode)
    def timed_encode(*args: Any, **kwargs: Any) -> Any:
        result = encode(*args, **kwargs)
        encoded.append(now())
        return result

    def on_step(done: int, steps: int) -> None:
        if done == steps:
            denoised.append(now())
        progress.report(done / (steps + 1), "Denoising" if done < steps else "Decoding")

    progress.report(0, "Generating")
    pipe.encode_prompt = timed_encode
    try:
        began = now()
        pixels = call_pipeline(pipe, pipeline_type, params, on_step)
        return Picture(pixels, (began, encoded[0], denoised[-1], now()))
    finally:
        del pipe.encode_prompt
