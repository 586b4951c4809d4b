"""Builds and checks an export's candidates in turn, until one is right and faster, and stores the best.

The others never leave the scratch folder, so the router cannot pick them. An engine that the store had
already is checked again in its place, and stays there however it fares.
"""

import copy
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from .._base.errors import BuildFailed, Cancelled, EngineError, OutOfMemory, Unwritable
from .._base.profiles import CallShape
from .._base.progress import Progress, SubProgress
from .._models.model import Model
from .._store.disk import erase
from .._store.engine import Attempt, Engine, File, Loser, Recipe, WeightMode
from .._store.store import Store, is_intact
from .backends import Builder
from .binding import Binding
from .listing import attempt_lines, attempt_text, runtime_text
from .quantisation.smoothquant import Quantiser
from .request import Request
from .self_check import machine

_log = logging.getLogger(__name__)

_WORST_TO_BEST = ("failed", "unchecked", "slower", "ready")


@dataclass
class _Trial:
    recipe: Recipe
    engine: Engine | None = None
    """The engine with its fresh check. After an error, it is the store's earlier engine if there is one."""
    was_stored: bool = False
    was_loaded: bool = False
    """Whether the engine ran. It does not if the check fails on PyTorch's side."""
    error: EngineError | None = None
    """A copy of the error, without the traceback, which would hold the failed engine's memory."""

    def attempt(self, kept: "_Trial | None") -> Attempt:
        if self.error is not None:
            return Attempt(self.recipe, "error", None, str(self.error), is_kept=False)
        engine = self.engine
        assert engine is not None
        return Attempt(self.recipe, engine.status, engine.check, engine.unchecked_reason, self is kept)


class Builds:
    """Builds the recipes of one request, which differ only in their back end and their weight mode."""

    def __init__(self, quantiser: Quantiser, request: Request, scratch: Path) -> None:
        self._quantiser, self._request, self.scratch = quantiser, request, scratch
        self._quantised: Model | None = None
        self._calibrated_on: str | None = None

    def calibrate(self, recipe: Recipe, progress: Progress) -> None:
        """Calibrates a baked quantised model once for all back ends. Call this before `build`."""
        if recipe.is_calibrated and self._quantised is None:
            shape = self._quantiser.model.architecture.limits.bounds(recipe.profile).optimum
            self._quantised, self._calibrated_on = self._quantiser.quantised(
                recipe.precision, shape, self._request.job, SubProgress(progress, 0.05, 0.6), recipe.options
            )

    def build(self, builder: Builder, recipe: Recipe, progress: Progress) -> Engine:
        model, request, folder = self._quantiser.model, self._request, self.scratch / recipe.id
        folder.mkdir()
        if recipe.is_calibrated:
            assert self._quantised is not None, "calibrate() comes first"
            builder.build(self._quantised, recipe, folder, SubProgress(progress, 0.6, 0.8))
        else:
            builder.build(model, recipe, folder, progress)
        return Engine(
            folder,
            recipe,
            model.architecture.family,
            request.preset.name,
            builder.version,
            tuple(map(File.of, sorted(folder.iterdir()))),
            baked_from=(request.label or model.name) if recipe.weights is WeightMode.BAKED else None,
            role=model.architecture.role,
            calibrated_on=self._calibrated_on,
        )


class Selection:
    def __init__(self, binding: Binding, store: Store, builds: Builds, preset: str, shape: CallShape) -> None:
        self._binding, self._store, self._builds = binding, store, builds
        self._preset, self._shape = preset, shape

    def best_of(self, recipes: Sequence[Recipe], progress: Progress) -> Engine | None:
        """Returns the best engine, or None if it was a stored one that another process has since removed."""
        trials: list[_Trial] = []
        best = None
        for recipe in self._with_losers_last(recipes):
            if trials:
                self._log(
                    f"goes on to {runtime_text(recipe)}. {attempt_text(trials[-1].attempt(None))}", trials
                )
                self._clear_away(trials, best)
            part = SubProgress(progress, 0.05, 1, runtime_text(recipe)) if trials else progress
            trials.append(trial := self._try(recipe, part))
            if trial.error is not None or trial.engine is None:
                continue
            if len(recipes) > 1 and recipe.refit and trial.engine.status != "ready":
                continue  # the router uses a refit engine only if it is right and faster
            if best is None or _merit(trial) > _merit(best):
                best = trial
            # With no result from PyTorch, the next candidate could not be judged either.
            if trial.engine.status == "ready" or not trial.was_loaded:
                break
        if best is not trials[-1]:
            self._binding.unload()
        if best is None:
            raise _failure(trials)
        progress.report(0.95, "Saving")
        if (engine := self._save(best, trials)) is None or len(recipes) == 1:
            return engine
        engine = replace(engine, attempts=tuple(trial.attempt(best) for trial in trials))
        if len(trials) > 1:
            self._log(f"keeps engine {engine.id}. It tried:\n{attempt_lines(engine.attempts)}", trials)
        return engine

    def _with_losers_last(self, recipes: Sequence[Recipe]) -> list[Recipe]:
        """A slower or wrong candidate gets another turn only if the engine that beat it now loses."""
        stored = (self._store.find(recipe.id) for recipe in recipes)
        winners = (each for each in stored if isinstance(each, Engine) and each.status == "ready")
        beaten = {
            (loser.id, loser.machine)
            for winner in winners
            for loser in winner.losers
            if loser.status in ("slower", "failed")
        }
        return sorted(recipes, key=lambda recipe: (recipe.id, self._machine(recipe)) in beaten)

    def _machine(self, recipe: Recipe) -> str:
        return machine(self._binding.backends[recipe.backend], self._binding.device)

    def _try(self, recipe: Recipe, progress: Progress) -> _Trial:
        """Builds and checks a candidate. Only a cancellation or a failed calibration is raised."""
        backend = self._binding.backends[recipe.backend]
        if old := self._store.reusable(recipe.id, backend.version):
            trial = _Trial(recipe, old, was_stored=True)
            try:
                return self._checked(trial, replace(old, preset=self._preset, is_automatic=False), progress)
            except Cancelled:
                raise
            except EngineError as error:
                if is_intact(old):  # or else another process has deleted or replaced it meanwhile
                    return replace(trial, error=copy.copy(error))
        self._builds.calibrate(recipe, progress)
        try:
            with self._store.writing():
                engine = self._builds.build(backend, recipe, progress)
                return self._checked(_Trial(recipe), engine, progress)
        except Cancelled:
            raise
        except EngineError as error:
            return _Trial(recipe, error=copy.copy(error))

    def _checked(self, trial: _Trial, engine: Engine, progress: Progress) -> _Trial:
        binding = self._binding
        try:
            engine = binding.checked(engine, self._shape, progress)
            return replace(trial, engine=engine, was_loaded=binding.loaded_key == binding.key(engine))
        finally:
            if binding.key(engine) != binding.key(replace(engine, folder=self._store.root / engine.id)):
                binding.unload()  # its runner uses the folder, which is about to move

    def _clear_away(self, trials: Sequence[_Trial], best: _Trial | None) -> None:
        """Frees the memory and the disk space of earlier candidates, for the next one."""
        self._binding.unload()
        for trial in trials:
            if trial is not best:
                erase(self._builds.scratch / trial.recipe.id)

    def _save(self, best: _Trial, trials: Sequence[_Trial]) -> Engine | None:
        """Stores the best engine, and the new results of stored ones, by which the router ranks them."""
        for trial in trials:
            if trial is not best and trial.was_stored and (engine := trial.engine):
                if trial.error is not None:
                    engine = replace(engine, check=None, unchecked_reason=trial.error.cause.rstrip("."))
                self._store.update(engine)
        assert best.engine is not None
        losers = {loser.id: loser for loser in best.engine.losers} | {
            each.recipe.id: Loser(each.recipe.id, self._machine(each.recipe), each.attempt(None).status)
            for each in trials
            if each is not best
        }
        kept = replace(best.engine, losers=tuple(losers.values()))
        if not best.was_stored:
            return self._store.publish(kept)
        return kept if self._store.update(kept) else None

    def _log(self, message: str, trials: Sequence[_Trial]) -> None:
        """Logs a warning, or only a note for a text encoder or VAE that is merely slower."""
        architecture = self._binding.model.architecture
        went_wrong = any(trial.attempt(None).status not in ("slower", "ready") for trial in trials)
        level = logging.WARNING if went_wrong or architecture.role.runs_every_step else logging.INFO
        _log.log(level, "SD Engines, exporting for %s, %s", architecture.family, message)


def _merit(trial: _Trial) -> tuple[int, float]:
    engine = trial.engine
    assert engine is not None
    return _WORST_TO_BEST.index(engine.status), engine.proven_speedup


def _failure(trials: Sequence[_Trial]) -> EngineError:
    """Joins the trials' errors. A lack of disk space or memory keeps its type, since callers try again."""
    errors = [trial.error for trial in trials if trial.error is not None]
    if len(trials) == 1:
        return errors[0]
    lines = attempt_lines([trial.attempt(None) for trial in trials])
    for error in errors:
        if isinstance(error, Unwritable | OutOfMemory):
            return type(error)(error.cause, remedy=f"{error.remedy} The export tried:\n{lines}".lstrip())
    return BuildFailed(
        "No engine could be exported, because none of those that were tried works here.",
        remedy=f"Follow the advice below, or run the doctor.\n{lines}",
    )
