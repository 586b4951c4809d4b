"""Picks the engine for one call, or says why there is none. It looks at shapes and runs nothing."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from ._engine import Engine
from ._precision import Precision
from ._presets import BUILT_IN
from ._profiles import PIXELS_PER_LATENT, CallShape, Profile
from ._unet.architecture import Architecture, Upsampling

MAX_ELEMENTS = 2**31 - 1
"""GPU kernels index a tensor with 32 bits."""

_KINDS = ("baked", "shared")
_BACKENDS = ("trt", "ort")


@dataclass(frozen=True)
class Demand:
    """What a caller asks of an engine, whatever the size of the call."""

    architecture: Architecture
    upsampling: Upsampling
    targets: Collection[tuple[str, str]]
    """The pairs of back end and device that can run here."""
    precision: Precision
    any_precision: bool = False
    """Whether another precision will do when no engine of the wanted one fits."""
    only_faster: bool = False
    engine_id: str | None = None


@dataclass(frozen=True)
class Route:
    """An engine, and the exact adaptations that make the call fit it."""

    engine: Engine
    min_batch: int
    max_batch: int
    context_repeats: int

    def first_piece(self, shape: CallShape) -> CallShape:
        batch = max(self.min_batch, min(shape.unet_batch, self.max_batch))
        return shape._replace(unet_batch=batch, context_length=shape.context_length * self.context_repeats)


@dataclass(frozen=True)
class Refusal:
    reason: str
    """A clause for the user, with no capital and no full stop."""
    new_engine_helps: bool = False


def route(engines: Sequence[Engine], demand: Demand, shape: CallShape) -> Route | Refusal:
    candidates = _candidates(engines, demand)
    if isinstance(candidates, Refusal):
        return candidates

    fits = [_fit(engine, demand, shape) for engine in candidates]
    routes = [fit for fit in fits if isinstance(fit, Route)]
    if not routes:
        misfits = list(dict.fromkeys(fit for fit in fits if isinstance(fit, str)))
        reason = f"no engine fits {' or '.join(misfits)}; {_advice(demand.architecture, shape)}"
        return Refusal(reason, new_engine_helps=True)

    routes.sort(key=lambda route: _rank(route.engine, demand, shape))
    unfit = ("failed", "slower") if demand.only_faster else ("failed",)
    for candidate in routes:
        if candidate.engine.status not in unfit:
            return candidate
    return Refusal(_verdict(routes[0].engine))


def batch_limit(architecture: Architecture, shape: CallShape) -> int:
    """The largest batch of this size whose tensors stay within `MAX_ELEMENTS`."""
    return int(MAX_ELEMENTS // (architecture.peak_channels * shape.latent_height * shape.latent_width))


def _candidates(engines: Sequence[Engine], demand: Demand) -> list[Engine] | Refusal:
    family = demand.architecture.family
    if demand.engine_id is not None:
        engines = [engine for engine in engines if engine.id == demand.engine_id]
        if not engines:
            return Refusal(f"the chosen engine {demand.engine_id} is gone or damaged; choose Automatic")
        if engines[0].recipe.architecture != demand.architecture.key:
            return Refusal(
                f"the chosen engine is for another architecture ({engines[0].family}) than this "
                f"{family} checkpoint; choose Automatic"
            )
    ours = [engine for engine in engines if engine.recipe.architecture == demand.architecture.key]
    if not ours:
        return Refusal(f"no engine has been exported for this {family} model yet", new_engine_helps=True)
    runnable = [
        engine
        for engine in ours
        if (engine.recipe.backend, engine.recipe.device) in demand.targets
        and (demand.any_precision or engine.recipe.precision is demand.precision)
    ]
    reason = f"the {family} engines are for another device, back end or precision; export one here"
    return runnable or Refusal(reason, new_engine_helps=True)


def _fit(engine: Engine, demand: Demand, shape: CallShape) -> Route | str:
    """The route through this engine, or the part of the call that does not fit."""
    architecture, profile = demand.architecture, engine.recipe.profile
    if misfit := _misfit(profile, architecture, shape):
        return misfit
    step = 2 ** (architecture.levels - 1)
    is_even = shape.latent_height % step == shape.latent_width % step == 0
    if engine.recipe.upsampling is not demand.upsampling and not is_even:
        return f"{shape.size} (one from another program serves only multiples of {step * PIXELS_PER_LATENT})"
    batch = profile.bounds.unet_batch
    max_batch = min(batch.max, batch_limit(architecture, shape))
    return Route(engine, batch.min, max_batch, _context_repeats(profile, shape))


def _misfit(profile: Profile, architecture: Architecture, shape: CallShape) -> str | None:
    bounds = profile.bounds
    if (
        not bounds.latent_height.holds(shape.latent_height)
        or not bounds.latent_width.holds(shape.latent_width)
        or batch_limit(architecture, shape) < bounds.unet_batch.min
    ):
        return shape.size
    if not bounds.context_length.holds(shape.context_length * _context_repeats(profile, shape)):
        return f"a prompt of up to {shape.tokens} tokens"
    return None


def _context_repeats(profile: Profile, shape: CallShape) -> int:
    return math.ceil(profile.bounds.context_length.min / shape.context_length)


def _rank(engine: Engine, demand: Demand, shape: CallShape) -> tuple[object, ...]:
    recipe = engine.recipe
    return (
        recipe.precision is not demand.precision,
        _place(recipe.kind, _KINDS),
        _place(recipe.backend, _BACKENDS),
        *_nearness(recipe.profile, shape),
        engine.id,
    )


def _nearness(profile: Profile, shape: CallShape) -> tuple[float, float]:
    """The distance to the optimum, then the width of the ranges, both as ratios."""
    bounds = profile.bounds
    distance = sum(abs(math.log(size / axis.opt)) for size, axis in zip(shape, bounds, strict=True))
    return round(distance, 9), sum(math.log(axis.max / axis.min) for axis in bounds)


def _place(name: str, order: tuple[str, ...]) -> int:
    return order.index(name) if name in order else len(order)


def _advice(architecture: Architecture, shape: CallShape) -> str:
    profiles = {preset.name: preset.profile_for(architecture.is_xl) for preset in BUILT_IN}
    fitting = [name for name, profile in profiles.items() if not _misfit(profile, architecture, shape)]
    if not fitting:
        return "export one with custom ranges"
    return f"export the preset '{min(fitting, key=lambda name: _nearness(profiles[name], shape))}'"


def _verdict(engine: Engine) -> str:
    assert engine.check is not None
    if engine.status == "failed":
        return (
            f"engine {engine.id} failed its self-check (error {engine.check.error_text}); "
            "delete it and export again, or use another precision"
        )
    return (
        f"engine {engine.id} measured slower than PyTorch ({engine.check.speedup:.2f}x); "
        "choose 'Engines (always)' to use it anyway"
    )
