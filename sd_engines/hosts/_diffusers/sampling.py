"""Reads the current step from a pipeline's scheduler, and encodes prompts for calibration."""

import inspect
import weakref
from collections.abc import Callable
from typing import Any

import torch

from ..._models.denoiser import Conditioning
from ..._models.family import ReadPrompt
from ..._models.registry import families_of
from ..._runtime.quantisation.conditioning import PROMPTS
from ..._runtime.step_cache.schedule import Schedule, Step

_TIMESTEP_TOLERANCE = 0.005
"""The relative tolerance. Some pipelines round a timestep to half precision on its way to the model."""


def reference_to(pipe: object) -> Callable[[], Any]:
    """A weak reference, or a strong one if the object's class allows no other."""
    return weakref.ref(pipe) if type(pipe).__weakrefoffset__ else lambda: pipe


class Sampling:
    """Follows the steps of one pipeline's scheduler, without keeping the pipeline alive."""

    def __init__(self, pipe: Any, schedule: Schedule | None) -> None:
        self._pipe = reference_to(pipe)
        self.schedule = schedule
        self._timesteps: torch.Tensor | None = None
        self._values: list[float] = []
        """The values of the scheduler's timesteps, which are read once for each job."""
        self._levels: list[float] = []
        self._pass = object()
        """Stands for one run of the scheduler. The step cache keeps nothing from one to the next."""

    def begin_job(self) -> None:
        self._timesteps = None

    def step(self, given: torch.Tensor | float) -> Step | None:
        """The step that has this timestep, or None for a call that is no part of the pipeline's own job.

        A scheduler makes its timesteps anew for each pass. Steps are counted from the noise level at which
        the pass began, which is not the first in image to image.
        """
        scheduler = getattr(self._pipe(), "scheduler", None)
        timesteps = getattr(scheduler, "timesteps", None)
        if self.schedule is None or not isinstance(timesteps, torch.Tensor) or not len(timesteps):
            return None
        every = self._values if timesteps is self._timesteps else timesteps.tolist()
        place = _place_in(timesteps, given)
        timestep = float(torch.atleast_1d(torch.as_tensor(given))[0].max()) if place is None else every[place]
        nearest = min(every, key=lambda each: abs(each - timestep))
        if abs(nearest - timestep) > _TIMESTEP_TOLERANCE * max(1, nearest):
            return None
        if timesteps is not self._timesteps:
            starts = every[:: getattr(scheduler, "order", 1)]  # the others lie within a step, or at its end
            self._timesteps, self._values, self._pass = timesteps, every, object()
            self._levels = sorted({t for t in starts if t <= nearest})
        if (number := sum(level >= nearest for level in self._levels) - 1) < 0:
            return None
        return Step(self.schedule, self._pass, number, len(self._levels))

    def current_step(self) -> Step | None:
        """The step that the scheduler is about to take, for a model whose timestep does not tell."""
        scheduler: Any = getattr(self._pipe(), "scheduler", None)
        if not hasattr(scheduler, "step_index"):
            return None
        place = scheduler.step_index or getattr(scheduler, "begin_index", None) or 0
        return self.step(scheduler.timesteps[place]) if place < len(scheduler.timesteps) else None

    def encode_prompts(self) -> list[Conditioning]:
        return encode_prompts(self._pipe())


def _place_in(timesteps: torch.Tensor, given: object) -> int | None:
    """A pipeline passes a view of its scheduler's timesteps, whose address tells which one it is."""
    if not isinstance(given, torch.Tensor) or given.dtype != timesteps.dtype:
        return None
    if given.untyped_storage().data_ptr() != timesteps.untyped_storage().data_ptr():
        return None
    place, rest = divmod(int(given.storage_offset() - timesteps.storage_offset()), timesteps.stride(0) or 1)
    return place if 0 <= place < len(timesteps) and not rest else None


@torch.no_grad()
def encode_prompts(pipe: Any) -> list[Conditioning]:
    """Encodes the calibration prompts.

    The list is empty without a text encoder, or with an offloaded one, which would push the denoiser off the
    GPU.
    """
    encoders = [each for name in ("text_encoder", "text_encoder_2") if (each := getattr(pipe, name, None))]
    if not hasattr(pipe, "encode_prompt") or not encoders or any(hasattr(x, "_hf_hook") for x in encoders):
        return []
    denoiser = getattr(pipe, "unet", None) or getattr(pipe, "transformer", torch.nn.Module())
    # The denoiser may be inside a wrapper, such as torch.compile's.
    classes = {each.__name__ for module in denoiser.modules() for each in type(module).__mro__}
    read = next((family.read_prompt for family in families_of(classes) if family.read_prompt), None)
    return [_encode(pipe, prompt, read) for prompt in PROMPTS] if read else []


def _encode(pipe: Any, prompt: str, read: ReadPrompt) -> Conditioning:
    offered = {"prompt_2": None, "prompt_3": None, "device": pipe.device, "num_images_per_prompt": 1}
    offered["do_classifier_free_guidance"] = False
    taken = inspect.signature(pipe.encode_prompt).parameters
    options = {name: value for name, value in offered.items() if name in taken}
    return read(pipe, pipe.encode_prompt(prompt, **options))
