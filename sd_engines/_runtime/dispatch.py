"""Runs each call on the engine that the router picks, adapting the call to fit."""

import contextlib
import functools
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch

from .._base.errors import EngineError, NotFinite, OutOfMemory, Unwritable
from .._base.precision import Precision
from .._base.profiles import CallShape
from .._base.progress import Progress
from .._models.call import ModelCall, Options, Outputs, RunLayer
from .._store.engine import Check, Cut, Engine, Recipe, Unreadable
from .._store.store import Store, is_intact
from .backends import Runner
from .binding import Binding
from .layerwise import LayerwiseRunner
from .readback import Readback, Run, Watch
from .router import Demand, NoRoute, Route, route
from .step_cache.schedule import Schedule, Step
from .step_cache.stages import CutRunner


class Choice(NamedTuple):
    """The caller's part of the router's `Demand`."""

    precision: Precision
    any_precision: bool = False
    only_faster: bool = False
    engine_id: str | None = None
    prefer_faster: bool = False
    cut: Cut = ()
    may_substitute: bool = False


class _Key(NamedTuple):
    """Everything about a call that its route depends on."""

    choice: Choice
    shape: CallShape
    has_adapter: bool
    options: Options

    @classmethod
    def of(cls, call: ModelCall, choice: Choice) -> "_Key":
        return cls(choice, call.shape, call.has_adapter, call.options)


class Served(NamedTuple):
    outputs: Outputs
    engine: Engine
    schedule: Schedule | None = None
    """The step cache's schedule, if the call ran under one."""
    cache_error: EngineError | None = None
    """Why no engine could be cut for the step cache that was asked for."""
    substitution: str | None = None
    """Why the engine that the caller chose did not run, if this one ran in its place."""
    run_layer: RunLayer | None = None
    """What a layerwise engine gives in place of outputs, since its caller runs the forward pass."""

    @property
    def noise(self) -> torch.Tensor:
        (noise,) = self.outputs
        return noise


class Dispatcher:
    """Routes and runs calls. It remembers a job's routes, so that a step costs a dictionary look-up."""

    def __init__(self, binding: Binding, store: Store) -> None:
        self.binding = binding
        self.store = store
        self._engines: dict[str, Engine] | None = None
        self._routes: dict[_Key, Route | NoRoute] = {}
        self._routed_for = binding.model
        self._damaged: list[Engine] = []
        """The damaged engines, as their manifests describe them but without their checks."""
        self._unknown: list[str] = []
        """The ids of the engines whose manifests cannot be read."""
        self._evicted: Counter[Hashable] = Counter()
        self._checked: dict[str, Engine] = {}
        self._checked_cells: dict[str, int] = {}
        """The size of the call at which each engine's first check was tried."""
        self._broken: dict[str, Check | None] = {}
        """The engines that have raised errors, with their checks. A new check gives one another chance."""
        self.culprit: Engine | None = None
        """The engine that raised the latest error, until a caller resets this."""
        self._readback = Readback(binding)
        self._latest_shape: CallShape | None = None
        self.tried_twins: set[tuple[str, Cut]] = set()
        """The engines and cuts for which an export has been tried, whether or not it succeeded."""

    def begin_job(self) -> None:
        """Looks at the store afresh, and forgets what went wrong in the last job."""
        self._engines, self._routed_for = None, self.binding.model
        self._routes.clear()
        self._damaged.clear()
        self._unknown.clear()
        self._evicted.clear()
        self._readback.begin_job()

    def end_job(self) -> None:
        """Gives back the engine's scratch memory if what comes next may need it."""
        if self._latest_shape is None:
            self.binding.trim()
        else:
            self.binding.pause(self._latest_shape)

    def forget(self, engine_id: str) -> None:
        """Unloads an engine that is about to leave the store, unless another engine shares its runner."""
        others = (engine for engine in self.store.engines() if engine.id != engine_id)
        if self.binding.loaded_key not in map(self.binding.key, others):
            self.binding.unload()
        self._checked.pop(engine_id, None)
        self._broken.pop(engine_id, None)
        self.tried_twins.clear()
        self.begin_job()

    def route(self, call: ModelCall, choice: Choice) -> Route | NoRoute:
        if self._routed_for is not self.binding.model:  # a baked engine serves only its own weights
            self._routes.clear()
            self._routed_for = self.binding.model
        key = _Key.of(call, choice)
        picked = self._routes.get(key)
        if picked is None or (isinstance(picked, Route) and self._is_outdated(picked)):
            picked = self._routes[key] = self._pick(key)
        return picked

    def engines(self) -> list[Engine]:
        """Returns the store's whole engines, as this job sees them."""
        return list(self._known_engines().values())

    def has_sound_route(self, call: ModelCall, choice: Choice) -> bool:
        """Returns whether the call's best engine is one that has raised no error."""
        demand = self._demand(_Key.of(call, choice))
        best = route(self.engines(), demand, call.shape)
        return isinstance(best, Route) and best.engine.id not in demand.broken

    def damaged_route(self, call: ModelCall, choice: Choice) -> Route | None:
        """Returns the route that a refused call would take if a damaged engine were whole."""
        if isinstance(self.route(call, choice), Route):
            return None
        lost = route(self._damaged, self._demand(_Key.of(call, choice)), call.shape)
        return lost if isinstance(lost, Route) else None

    def run(
        self,
        call: ModelCall,
        choice: Choice,
        watch: Watch = tuple,
        step: Step | None = None,
    ) -> Served | NoRoute:
        """Runs a call. Raises `EngineError` if the engine fails, and `ModuleChanged` for `watch`.

        With a `step`, an engine that has the choice's cut may reuse what earlier steps computed.
        """
        if isinstance(picked := self.route(call, choice), NoRoute):
            return picked
        try:
            with self._blaming(picked.engine):
                runner = self._runner(picked.engine)
        except EngineError:
            if not self._drop_if_lost(picked.engine):
                raise
            return self.run(call, choice, watch, step)
        if isinstance(runner, LayerwiseRunner):
            self._latest_shape = call.shape
            return Served((), picked.engine, run_layer=runner.along(picked))
        key = _Key.of(call, choice)
        run: Run = runner.run
        schedule = None
        if step and isinstance(runner, CutRunner) and picked.engine.recipe.cut == choice.cut:
            if step.cache:
                step.cache.prepare(step, picked.engine.id, self.binding.model)
            run, schedule = functools.partial(runner.run_step, step=step), step.schedule
        call = call.with_context_repeated(picked.context_repeats)
        self._latest_shape = call.shape
        while True:
            try:
                with self._blaming(picked.engine):
                    outputs = self._readback.run(run, call, picked, watch, finds_pairs=schedule is not None)
                return Served(outputs, picked.engine, schedule, substitution=picked.substitution)
            except OutOfMemory:
                piece = picked.first_piece(call.shape).unet_batch
                if piece <= picked.min_batch:
                    raise
                picked = self._routes[key] = replace(picked, max_batch=max(picked.min_batch, piece // 2))

    def _pick(self, key: _Key) -> Route | NoRoute:
        """Routes again after each engine that turns out damaged or gets its first check."""
        binding, demand, shape = self.binding, self._demand(key), key.shape
        unproven: dict[str, Engine] = {}
        while True:
            engines = [engine for engine in self.engines() if engine.id not in unproven]
            best = route(engines, demand, shape)
            if isinstance(best, NoRoute):
                if unproven:
                    return _unproven(*unproven.values())
                return self._with_damage_told(best, demand, shape)
            if binding.key(best.engine) in self._evicted:
                # Back and forth at every step costs more than the best engine can save.
                loaded = [engine for engine in engines if not self._is_swap(engine)]
                if isinstance(second_best := route(loaded, demand, shape), Route):
                    best = second_best
                elif demand.only_faster and self._evicted[binding.key(best.engine)] > 1:
                    reason = "this job's calls need two engines in turn; export one that fits them all"
                    return NoRoute(reason, new_engine_helps=True)
            engine = best.engine
            if not binding.can_run(engine):
                self._drop(engine)
            elif engine.check is None and self._is_worth_checking(engine, shape):
                self._first_check(engine, best.first_piece(shape), demand)
            elif engine.check is None and engine.is_automatic:  # nobody asked for it, so it must prove itself
                unproven[engine.id] = engine
            else:
                return best

    def _demand(self, key: _Key) -> Demand:
        binding, model = self.binding, self.binding.model
        targets = {(backend.name, backend.device) for backend in binding.backends.values()}
        fits = functools.partial(Recipe.fits_weights, model=model)
        known = self._known_engines()
        return Demand(
            model.architecture,
            binding.upsampling,
            targets,
            *key.choice,
            fits,
            key.has_adapter,
            key.options,
            {each for each, check in self._broken.items() if each in known and known[each].check == check},
        )

    def _with_damage_told(self, refusal: NoRoute, demand: Demand, shape: CallShape) -> NoRoute:
        if isinstance(lost := route(self._damaged, demand, shape), Route):
            state = "is damaged" if lost.engine.folder.exists() else "has been deleted"
            return NoRoute(f"engine {lost.engine.id} {state}; export it again", refusal.new_engine_helps)
        if self._unknown and refusal.new_engine_helps:
            return replace(refusal, reason=f"{refusal.reason} (engine {self._unknown[0]} is unreadable)")
        return refusal

    def _known_engines(self) -> dict[str, Engine]:
        if self._engines is None:
            entries, self._engines = self.store.scan(), {}
            for entry in entries:
                if not isinstance(entry, Unreadable):
                    engine = self.binding.as_seen_here(entry)
                    is_remembered = not (engine.check or engine.stale) and self._was_checked(engine)
                    self._engines[engine.id] = self._checked[engine.id] if is_remembered else engine
                elif entry.was:
                    self._drop(self.binding.as_seen_here(entry.was))
                else:
                    self._unknown.append(entry.id)
        return self._engines

    def _drop(self, engine: Engine) -> None:
        self._known_engines().pop(engine.id, None)
        self._damaged.append(replace(engine, check=None, unchecked_reason=None))
        self._routes.clear()

    def _drop_if_lost(self, engine: Engine) -> bool:
        """Drops an engine that failed to load if another process has deleted it since it was picked."""
        if is_lost := not is_intact(engine):
            self.binding.unload()
            self._drop(engine)
        return is_lost

    def _was_checked(self, engine: Engine) -> bool:
        return engine.id in self._checked and self._checked[engine.id].files == engine.files

    def _is_worth_checking(self, engine: Engine, shape: CallShape) -> bool:
        """An automatic engine needs its check, and one that ran out of memory may fit at a smaller size."""
        if not self._was_checked(engine):
            return True
        return engine.is_automatic and shape.cells < self._checked_cells[engine.id]

    @contextlib.contextmanager
    def _blaming(self, engine: Engine) -> Iterator[None]:
        """A lack of memory or an overflow comes from the job, and any other error from the engine."""
        try:
            yield
        except (OutOfMemory, NotFinite):
            raise
        except EngineError:
            if is_intact(engine):
                self._broken[engine.id], self.culprit = engine.check, engine
                self._routes.clear()
            raise

    def _first_check(self, engine: Engine, shape: CallShape, demand: Demand) -> None:
        try:
            with self._blaming(engine):
                checked = self.binding.checked(engine, shape, Progress())
        except EngineError:
            if self._drop_if_lost(engine):
                return
            raise
        self._known_engines()[engine.id] = self._checked[engine.id] = checked
        self._checked_cells[engine.id] = shape.cells
        if checked.status == "failed" or (checked.status == "slower" and demand.only_faster):
            self.binding.unload()  # PyTorch or the next candidate needs the memory
        if checked.check is not None:
            with contextlib.suppress(Unwritable):  # the result then lasts for this process
                self.store.update(checked)

    def _is_outdated(self, picked: Route) -> bool:
        return self._is_swap(picked.engine) or not self.binding.can_run(picked.engine)

    def _is_swap(self, engine: Engine) -> bool:
        return self.binding.loaded_key not in (None, self.binding.key(engine))

    def _runner(self, engine: Engine) -> Runner:
        if self._is_swap(engine):
            self._evicted[self.binding.loaded_key] += 1
        return self.binding.runner(engine)


def _unproven(engine: Engine, *_others: Engine) -> NoRoute:
    return NoRoute(
        f"engine {engine.id} was built automatically and could not be compared with PyTorch "
        f"({engine.unchecked_reason}); export it yourself, which checks it outside a job"
    )
