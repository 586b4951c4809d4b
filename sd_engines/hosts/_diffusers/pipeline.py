"""`accelerate` and `restore`: finds a pipeline's models, and stands in for each one's `forward`."""

import logging
import os
import weakref
from collections.abc import Iterator
from typing import Any, TypeVar

import torch

from ..._base.errors import EngineError, with_article
from ..._base.precision import Precision
from ..._models.family import Family
from ..._models.registry import families_of
from ..._runtime.backends import backend_names
from ..._runtime.step_cache.schedule import OFF, Schedule, Setting, parse_schedule
from ..._store.store import Store
from . import hook
from .hooked import Group, HookedModel
from .live import PipelineModule
from .motion import MOTION_UNET
from .sampling import Sampling
from .settings import PipelineCall, Settings
from .unwrapping import compile_again, innermost, set_compilation_aside

_P = TypeVar("_P")
_log = logging.getLogger(__name__)

_USUALLY_ON_ENGINES = ("unet", "transformer", "controlnet", "vae", "text_encoder")
"""Prefixes of component names. Any other component, such as a safety checker, is not worth a warning."""
_told_of: "weakref.WeakSet[torch.nn.Module]" = weakref.WeakSet()


def accelerate(
    pipe: _P,
    backend: str = "auto",
    store: str | os.PathLike[str] | None = None,
    precision: str = "auto",
    step_cache: Setting = OFF,
) -> _P:
    """Runs a diffusers pipeline's denoiser, ControlNets, text encoders and VAE on engines, and returns it.

    An engine is exported when a call first needs it. What no engine computes exactly runs on PyTorch, with
    one warning. Under `backend="auto"`, so does a model whose engine measured slower.
    `step_cache` and a quantised `precision` trade exactness for speed, in the denoiser.
    The settings apply to this pipeline alone, even if it shares its models with another.
    """
    backend_names(backend)
    schedule = parse_schedule(step_cache)
    settings = Settings(backend, Store(store), Precision.parse(precision), Sampling(pipe, schedule))
    if schedule and schedule.blocks != Schedule.blocks:
        for component, family in _models(pipe):
            schedule.cut(PipelineModule(component, family).blocks())  # refuses a pattern that fits none
    restore(pipe)
    _take_over(pipe, settings)
    _tell_of_the_rest(pipe)
    return pipe


def restore(pipe: _P) -> _P:
    """Puts the pipeline back on PyTorch, and gives the engines' memory back. Returns it.

    A model that another accelerated pipeline shares keeps its engines for that one.
    """
    _require_a_pipeline(pipe)
    for hooked in dict.fromkeys([*hooked_models(pipe), *hook.models_owned_by(pipe)]):
        hooked.owners.set(pipe, None)
        if not hooked.owners.want_engines():
            hook.remove(hooked)
    compile_again(pipe)
    return pipe


def hooked_models(pipe: object) -> list[HookedModel]:
    """The pipeline's models that are accelerated now."""
    modules = (component.get_submodule(family.part) for component, family in _models(pipe))
    return list(filter(None, map(hook.model_in, modules)))


def _take_over(pipe: object, settings: Settings) -> None:
    """Hooks the models that have no hook, or have lost it."""
    models = []
    for component, family in _models(pipe):
        known = hook.model_in(component.get_submodule(family.part))
        models.append(known or HookedModel(component, family, _begin_job))
    if new := [hooked for hooked in models if hooked.owners.own_settings(pipe) is not settings]:
        Group.join(models)
        set_compilation_aside(pipe, {hooked.module for hooked in new})
    for hooked in models:
        hooked.owners.set(pipe, settings)
        hook.install(hooked)


def _begin_job(job: PipelineCall) -> None:
    """Since the last job, a model may have been replaced, or another library may have taken our hook out."""
    if not (models := hooked_models(job.pipe)):
        return
    if settings := next(filter(None, (hooked.owners.own_settings(job.pipe) for hooked in models)), None):
        settings.sampling.begin_job()
        _take_over(job.pipe, settings)
    elif any(job.pipe in hooked.owners for hooked in models):  # it was restored
        return
    job.wrapped_models = [hooked for hooked in models if not hook.is_visible(hooked)]
    _tell_of_the_rest(job.pipe)


def _tell_of_the_rest(pipe: object) -> None:
    for name, component in _components(pipe):
        families = _families(component)
        if component in _told_of or any(hook.model_in(component.get_submodule(x.part)) for x in families):
            continue
        _told_of.add(component)
        if families:
            reason = "this pipeline shares models with an accelerated one, but was not passed to accelerate"
        else:
            reason = f"there are no engines for {with_article(type(component).__name__)}"
        level = logging.WARNING if name.startswith(_USUALLY_ON_ENGINES) else logging.INFO
        _log.log(level, "SD Engines leaves the %s on PyTorch: %s.", name, reason)


def _models(pipe: object) -> Iterator[tuple[torch.nn.Module, Family]]:
    return ((component, family) for _, component in _components(pipe) for family in _families(component))


def _require_a_pipeline(pipe: object) -> None:
    if not any(True for _ in _components(pipe)):
        raise EngineError(
            f"This {type(pipe).__name__} is no pipeline.",
            remedy="Pass one from diffusers, such as DiffusionPipeline.from_pretrained gives; for a UNet "
            "alone, use sd_engines.load_unet.",
        )


def _components(pipe: Any) -> Iterator[tuple[str, torch.nn.Module]]:
    named = vars(pipe) if hasattr(pipe, "__dict__") and not isinstance(pipe, torch.nn.Module) else {}
    modules = {name: value for name, value in named.items() if isinstance(value, torch.nn.Module)}
    seen = set()
    for name, module in modules.items():
        for each in map(innermost, getattr(innermost(module), "nets", [module])):  # of several ControlNets
            if each not in seen:
                seen.add(each)
                yield name, each


def _families(component: torch.nn.Module) -> list[Family]:
    names = [cls.__name__ for cls in type(component).__mro__]
    return [MOTION_UNET] if MOTION_UNET.class_name in names else families_of(names)
