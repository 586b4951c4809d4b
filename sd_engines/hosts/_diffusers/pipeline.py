"""`accelerate` and `restore`: finds a pipeline's models, and stands in for each one's `forward`."""

import logging
import os
from collections.abc import Iterator
from typing import Any, TypeVar

import torch

from ..._backends import backend_names
from ..._errors import EngineError
from ..._families import Family, families_of
from ..._precision import Precision
from ..._step_cache.schedule import OFF, Schedule, Setting, parse_schedule
from ..._store import Store
from . import hook
from .part import Part
from .sampling import Sampling
from .team import Team
from .unwrapping import compile_again, innermost, set_compilation_aside

_P = TypeVar("_P")
_log = logging.getLogger(__name__)

_RUN_EVERY_STEP = ("unet", "transformer", "controlnet")


def accelerate(
    pipe: _P,
    backend: str = "auto",
    store: str | os.PathLike[str] | None = None,
    precision: str = "auto",
    step_cache: Setting = OFF,
) -> _P:
    """Has a diffusers pipeline run its denoiser, ControlNets, text encoders and VAE on engines. Returns it.

    An engine is exported when a call first needs it. What no engine computes exactly runs on PyTorch, with
    one warning. Under `backend="auto"`, so does a model whose engine measured slower.
    `step_cache` and a quantised `precision` trade exactness for speed, in a UNet or SD3's transformer.
    """
    backend_names(backend)
    schedule = parse_schedule(step_cache)
    team = Team(backend, Store(store), Precision.parse(precision), Sampling(pipe, schedule))
    restore(pipe)
    for name, component in _components(pipe):
        families = _families(component)
        team.parts += (Part(team, component, family) for family in families)
        if name in _RUN_EVERY_STEP and not families:
            kind = type(component).__name__
            _log.warning("SD Engines leaves the %s on PyTorch: there are no engines for a %s.", name, kind)
    if schedule and schedule.blocks != Schedule.blocks:
        for part in team.parts:
            schedule.cut(part.blocks())  # refuses a pattern that fits none
    set_compilation_aside(pipe, {part.module for part in team.parts})
    for part in team.parts:
        hook.install(part)
    return pipe


def restore(pipe: _P) -> _P:
    """Puts the pipeline back on PyTorch, and gives the engines' memory back. Returns it."""
    for part in parts_of(pipe):
        hook.remove(part)
    compile_again(pipe)
    return pipe


def parts_of(pipe: object) -> list[Part]:
    """Those of its models that are accelerated now."""
    modules = (each.get_submodule(family.part) for _, each in _components(pipe) for family in _families(each))
    return list(filter(None, map(hook.part_in, modules)))


def _components(pipe: Any) -> Iterator[tuple[str, torch.nn.Module]]:
    named = vars(pipe) if hasattr(pipe, "__dict__") and not isinstance(pipe, torch.nn.Module) else {}
    modules = {name: value for name, value in named.items() if isinstance(value, torch.nn.Module)}
    if not modules:
        raise EngineError(
            f"This {type(pipe).__name__} is no pipeline. Pass one from diffusers, such as "
            "DiffusionPipeline.from_pretrained gives; for a UNet alone, use sd_engines.load_unet."
        )
    seen = set()
    for name, module in modules.items():
        for each in map(innermost, getattr(innermost(module), "nets", [module])):  # of several ControlNets
            if each not in seen:
                seen.add(each)
                yield name, each


def _families(component: torch.nn.Module) -> list[Family]:
    return families_of([cls.__name__ for cls in type(component).__mro__])
