"""Picks the engine for one call, or says why there is none."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

import torch

from .._base.errors import Fallback
from .._base.precision import Precision
from .._base.presets import BUILT_IN
from .._base.profiles import PIXELS_PER_LATENT, Bounds, CallShape, Profile
from .._graphs.ports import Tensors
from .._models.architecture import Architecture, Role, Upsampling
from .._models.call import ModelCall, Options, Outputs
from .._store.engine import GRAPH_VERSION, Cut, Engine, Recipe

_KINDS = ("baked", "shared")
_BACKENDS = ("trt", "ort")
_SLOWEST_CACHED = 0.8
"""The speed-up of a whole call at which the steps that a cache saves still make up for it."""


@dataclass(frozen=True)
class Demand:
    """What a caller asks of an engine, whatever the size of the call."""

    architecture: Architecture
    upsampling: Upsampling
    targets: Collection[tuple[str, str]]
    """The pairs of back end and device that can run here."""
    precision: Precision
    any_precision: bool = False
    """Whether another precision will do when no engine of the wanted one fits. A quantised one never does."""
    only_faster: bool = False
    """Whether to refuse a call rather than give it to an engine that measured slower than PyTorch."""
    engine_id: str | None = None
    prefer_faster: bool = False
    """Whether an engine that measured slower is the last resort."""
    cut: Cut = ()
    """The cut that the caller's step cache needs."""
    may_substitute: bool = False
    """Whether another engine may run a call that the one of `engine_id` cannot."""
    has_weights_for: Callable[[Recipe], bool] = lambda recipe: recipe.fingerprint is None
    """Whether the caller's weights are those that are baked in, or are stored as the engine takes them."""
    has_adapter: bool = False
    options: Options = ()
    broken: Collection[str] = ()
    """The ids of the engines that have raised errors here. They are the last resort."""


@dataclass(frozen=True)
class Route:
    """An engine, and the exact adaptations that make the call fit it."""

    engine: Engine
    min_batch: int
    max_batch: int
    context_repeats: int
    substitution: str | None = None
    """Why the engine that the caller chose does not run the call, if this one runs in its place."""

    def first_piece(self, shape: CallShape) -> CallShape:
        batch = max(self.min_batch, min(shape.unet_batch, self.max_batch))
        return shape._replace(unet_batch=batch, context_length=shape.context_length * self.context_repeats)

    def takes_whole(self, call: ModelCall) -> bool:
        return self.min_batch <= len(call.lead) <= self.max_batch

    def run_in_pieces(self, run: Callable[[Tensors], Outputs], call: ModelCall) -> Outputs:
        """Splits a batch that is too large for the engine, and pads one that is too small."""
        if self.takes_whole(call):
            return run(call.inputs())
        batch = len(call.lead)
        pieces = (call.rows(start, start + self.max_batch) for start in range(0, batch, self.max_batch))
        results = (run(piece.padded(self.min_batch).inputs()) for piece in pieces)
        return [torch.cat(parts)[:batch] for parts in zip(*results, strict=True)]


@dataclass(eq=False)
class NoRoute(Fallback):
    """The router's answer when no engine may run a call."""

    new_engine_helps: bool = False
    slower: Engine | None = None
    """The engine that would have run the call if it had not measured slower."""
    loser: Engine | None = None
    """The best engine that fits, which is slower or does not work. Another back end may do better."""

    @property
    def cause(self) -> str:
        """The reason without its advice."""
        return self.reason.partition("; ")[0]

    def advising(self, advice: str) -> "NoRoute":
        return replace(self, reason=f"{self.cause}; {advice}")


def route(engines: Sequence[Engine], demand: Demand, shape: CallShape) -> Route | NoRoute:
    outcome = _best_route(engines, demand, shape)
    if isinstance(outcome, Route) or not (demand.engine_id and demand.may_substitute):
        return outcome
    other = _best_route(engines, replace(demand, engine_id=None, prefer_faster=True), shape)
    return replace(other, substitution=outcome.cause) if isinstance(other, Route) else other


def _best_route(engines: Sequence[Engine], demand: Demand, shape: CallShape) -> Route | NoRoute:
    candidates = _candidates(engines, demand)
    if isinstance(candidates, NoRoute):
        return candidates

    fits = [_fit(engine, demand, shape) for engine in candidates]
    routes = [fit for fit in fits if isinstance(fit, Route)]
    if not routes:
        misfits = list(dict.fromkeys(fit for fit in fits if isinstance(fit, str)))
        subject = "the chosen engine does not fit" if demand.engine_id else "no engine fits"
        reason = f"{subject} {' or '.join(misfits)}; {_advice(demand.architecture, shape)}"
        return NoRoute(reason, new_engine_helps=True)

    rivals = [route.engine for route in routes]
    routes.sort(key=lambda route: _rank(route.engine, rivals, demand, shape))
    fitting = [route.engine for route in routes]
    for candidate in routes:
        engine = candidate.engine
        is_unfit = engine.status == "failed" or (demand.only_faster and _is_slower(engine, demand))
        if not is_unfit and (not engine.recipe.refit or _refit_pays(engine, fitting, demand)):
            return candidate
    slower = fitting[0] if fitting[0].status == "slower" else None
    return NoRoute(_verdict(fitting[0]), all(engine.recipe.refit for engine in fitting), slower, fitting[0])


def _candidates(engines: Sequence[Engine], demand: Demand) -> list[Engine] | NoRoute:
    family = demand.architecture.family
    if demand.engine_id is not None:
        if not (chosen := [engine for engine in engines if engine.id == demand.engine_id]):
            return NoRoute(f"the chosen engine {demand.engine_id} is gone or damaged; choose Automatic")
        twin = replace(chosen[0].recipe, cut=demand.cut, options=demand.options, graph_version=GRAPH_VERSION)
        needs_twin = demand.cut not in ((), chosen[0].recipe.cut) or twin.options != chosen[0].recipe.options
        engines = chosen + [engine for engine in engines if needs_twin and engine.recipe == twin]
        if engines[0].recipe.architecture != demand.architecture.key:
            return NoRoute(
                f"the chosen engine is for another architecture ({engines[0].family}) than this "
                f"{family} checkpoint; choose Automatic"
            )
    ours = [engine for engine in engines if engine.recipe.architecture == demand.architecture.key]
    if not ours:
        subject = f"{family} model" if demand.architecture.role is Role.DENOISER else family
        return NoRoute(f"no engine has been exported for this {subject} yet", new_engine_helps=True)
    if not (ours := [engine for engine in ours if engine.recipe.options == demand.options]):
        wanted = f"with {' and '.join(demand.options)}" if demand.options else "without graph options"
        return NoRoute(f"no {family} engine has been exported {wanted} yet", new_engine_helps=True)
    runnable = [
        engine
        for engine in ours
        if (engine.recipe.backend, engine.recipe.device) in demand.targets
        and _has_precision_for(engine, demand)
    ]
    reason = f"the {family} engines are for another device, back end or precision; export one here"
    if not runnable:
        return NoRoute(reason, new_engine_helps=True)
    if not (fresh := [engine for engine in runnable if not engine.stale]):
        reason = f"engine {runnable[0].id} is stale: {runnable[0].stale}; rebuild it"
        return NoRoute(reason, new_engine_helps=True)
    if fresh[0].recipe.fingerprint:
        reason = f"engine {fresh[0].id} has other weights baked in; export a shared engine, which takes any"
    else:
        reason = f"engine {fresh[0].id} takes other layers in 8 bits than this model has; export one for it"
    return [each for each in fresh if demand.has_weights_for(each.recipe)] or NoRoute(reason, True)


def _has_precision_for(engine: Engine, demand: Demand) -> bool:
    precision = engine.recipe.precision
    is_allowed = demand.engine_id is not None or not precision.is_quantised
    return precision is demand.precision or (demand.any_precision and is_allowed)


def _is_slower(engine: Engine, demand: Demand) -> bool:
    if engine.status != "slower" or engine.check is None:
        return False
    return not (demand.cut and engine.recipe.cut == demand.cut and engine.check.speedup > _SLOWEST_CACHED)


def _refit_pays(engine: Engine, fitting: Sequence[Engine], demand: Demand) -> bool:
    """Whether a refit engine has measured right and fastest, since some releases refit wrongly."""
    if engine.check is None:
        return engine.unchecked_reason is None  # it is about to be checked
    rivals = (each.check for each in fitting if not each.recipe.refit and each.status == "ready")
    to_beat = max((check.speedup for check in rivals if check), default=1)
    return demand.engine_id == engine.id or engine.check.speedup > to_beat


def _fit(engine: Engine, demand: Demand, shape: CallShape) -> Route | str:
    """Returns the route through this engine, or names the part of the call that does not fit."""
    architecture, profile = demand.architecture, engine.recipe.profile
    if misfit := _misfit(profile, architecture, shape):
        return misfit
    if demand.has_adapter and not engine.recipe.takes_adapters:
        return "a T2I-Adapter (engines from earlier releases take none)"
    step = architecture.limits.upsampling_multiple
    is_even = shape.latent_height % step == shape.latent_width % step == 0
    if engine.recipe.upsampling is not demand.upsampling and not is_even:
        return f"{shape.size} (one from another program serves only multiples of {step * PIXELS_PER_LATENT})"
    batches = profile.bounds.unet_batch.min, architecture.limits.largest_batch(profile, shape)
    return Route(engine, *batches, _context_repeats(architecture.limits.bounds(profile), shape))


def _misfit(profile: Profile, architecture: Architecture, shape: CallShape) -> str | None:
    if not architecture.limits.largest_batch(profile, shape):
        return shape.size
    bounds = architecture.limits.bounds(profile)
    if not bounds.context_length.holds(shape.context_length * _context_repeats(bounds, shape)):
        length = math.ceil(shape.context_length / architecture.limits.encodings_per_prompt)
        return f"a prompt of up to {shape._replace(context_length=length).tokens} tokens"
    return None


def _context_repeats(bounds: Bounds, shape: CallShape) -> int:
    return math.ceil(bounds.context_length.min / shape.context_length) if shape.context_length else 1


def _rank(engine: Engine, rivals: Sequence[Engine], demand: Demand, shape: CallShape) -> tuple[object, ...]:
    recipe = engine.recipe
    return (
        engine.id in demand.broken,
        recipe.precision is not demand.precision,
        bool(demand.cut) and recipe.cut != demand.cut,
        demand.prefer_faster and _is_slower(engine, demand),
        _place(recipe.kind, _KINDS),
        any(_has_lost_to(engine, rival) for rival in rivals),
        _place(recipe.backend, _BACKENDS),
        not recipe.refit,
        *_nearness(recipe.profile, shape),
        -recipe.graph_version,
        len(recipe.cut),
        engine.id,
    )


def _has_lost_to(engine: Engine, rival: Engine) -> bool:
    """Whether an export under "auto" would go on from `engine` to the back end of `rival`, and keep that."""
    ours, theirs = engine.recipe, rival.recipe
    if engine.status == "ready" or not (engine.check or engine.unchecked_reason):
        return False
    if ours.backend == theirs.backend or (ours.profile, ours.precision) != (theirs.profile, theirs.precision):
        return False
    return rival.proven_speedup > engine.proven_speedup


def _nearness(profile: Profile, shape: CallShape) -> tuple[float, float]:
    """Returns the distance to the optimum, then the width of the ranges, both as ratios."""
    axes = [(size, axis) for size, axis in zip(shape, profile.bounds, strict=True) if size]
    distance = sum(abs(math.log(size / axis.opt)) for size, axis in axes)
    return round(distance, 9), sum(math.log(axis.max / axis.min) for _, axis in axes)


def _place(name: str, order: tuple[str, ...]) -> int:
    return order.index(name) if name in order else len(order)


def _advice(architecture: Architecture, shape: CallShape) -> str:
    profiles = {preset.name: architecture.limits.profile_for(preset) for preset in BUILT_IN}
    fitting = [name for name, profile in profiles.items() if not _misfit(profile, architecture, shape)]
    if not fitting:
        return "export one with custom ranges"
    return f"export the preset '{min(fitting, key=lambda name: _nearness(profiles[name], shape))}'"


def _verdict(engine: Engine) -> str:
    if engine.check is None:
        return f"engine {engine.id} is refitted and could not be checked; export one with weights as inputs"
    if engine.status == "failed":
        return (
            f"engine {engine.id} failed its self-check (error {engine.check.error_text}); "
            "delete it and export again, or use another precision"
        )
    if engine.recipe.refit:
        return f"engine {engine.id} is refitted and measured no faster; export one with weights as inputs"
    return (
        f"engine {engine.id} measured slower than PyTorch ({engine.check.speedup:.2f}x); "
        "choose 'Engines (always)' to use it anyway"
    )
