"""Times an engine, alone and with a step cache, from a temporary store and called as a host calls it."""

import functools
import itertools
import math
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from statistics import mean
from typing import NamedTuple

import torch

from ..._base.device import peak_bytes, timed
from ..._base.errors import EngineError
from ..._base.progress import Progress, SubProgress
from ..._models.call import ModelCall, Outputs
from ..._models.denoiser import Denoiser, DenoiserCall
from ..._runtime.backends import Runner
from ..._runtime.binding import Binding
from ..._runtime.dispatch import Choice, Dispatcher, Served
from ..._runtime.export import export
from ..._runtime.listing import verdict
from ..._runtime.on_demand import export_cut_twin
from ..._runtime.readback import Watch
from ..._runtime.request import Request
from ..._runtime.self_check import machine
from ..._runtime.step_cache.schedule import Schedule, Step
from ..._store.engine import Engine
from ..._store.store import Store
from ..._weights.quantised import values_of
from ...hosts._server.value_watch import checksums, copied_names
from .contenders import Contender
from .harness import Harness, settled_bytes, warm_step
from .quality import USUAL_STEPS
from .result import EngineCosts, Measurement

_ROUNDS_PER_JOB = 3
_STEPS_PER_BASELINE_STEP = 5


class LoadedEngine(NamedTuple):
    """An engine that has just been timed, and is still loaded for further measurements."""

    contender: Contender
    engine: Engine
    store: Store
    request: Request
    harness: Harness
    dispatcher: "TimedDispatcher"
    bytes_before: int


EngineCallback = Callable[[LoadedEngine, Progress], None]


def measure_engine(
    harness: Harness,
    contender: Contender,
    request: Request,
    call: ModelCall,
    watch: Watch,
    progress: Progress,
    while_loaded: EngineCallback | None = None,
) -> Measurement:
    """Exports and times an engine. `while_loaded` is called after the timing, before unloading."""
    binding, device = harness.binding, harness.binding.device
    before = settled_bytes(device)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        store = Store(folder)
        try:
            engine, build_seconds = timed(
                lambda: export(binding, store, request, SubProgress(progress, 0, 0.5), check_at=call.shape),
                device,
            )
            if engine.status == "failed":
                raise EngineError(verdict(engine))
            dispatcher = TimedDispatcher(binding, store, engine, call, watch)
            binding.runner(engine)  # Loading must not count towards a step.
            measurement = harness.run(contender, dispatcher.step, before, progress, dispatcher.between_images)
            loaded = settled_bytes(device)
            store_bytes = sum(path.stat().st_size for path in store.root.rglob("*") if path.is_file())
            # The earlier entries are from the warm-up.
            routing, watching = (
                dispatcher.routing_seconds[-harness.rounds :],
                dispatcher.watching_seconds[-harness.rounds :],
            )
            most_bytes = peak_bytes()
            checksum_seconds = _time_checksums(binding, engine)
            if while_loaded:
                while_loaded(
                    LoadedEngine(contender, engine, store, request, harness, dispatcher, before), progress
                )
        finally:
            binding.unload()
    costs = EngineCosts(
        engine,
        machine(binding.backends[engine.recipe.backend], device),
        routing,
        watching,
        checksum_seconds,
        store_bytes,
        loaded_bytes=loaded - before,
        unloaded_bytes=settled_bytes(device) - before,
        peak_bytes=most_bytes - before if device.type == "cpu" else None,
    )
    return replace(measurement, build_seconds=build_seconds, costs=costs)


def _time_checksums(binding: Binding, engine: Engine) -> float:
    names, weights = copied_names(binding, engine, binding.runner(engine)), binding.model.weights
    return min(
        timed(lambda: checksums(map(values_of, map(weights.stored, names))), binding.device)[1]
        for _ in range(2)
    )


class TimedDispatcher(Dispatcher):
    """Times the runner and the watch for changes, so that the rest of a step's time counts as routing."""

    def __init__(self, binding: Binding, store: Store, engine: Engine, call: ModelCall, watch: Watch) -> None:
        super().__init__(binding, store)
        self._choice = Choice(engine.recipe.precision, engine_id=engine.id)
        self.call, self.watch = call, watch
        self.latest: Outputs = ()
        self._runner_began = self._runner_ended = 0.0
        self.routing_seconds: list[float] = []
        self.watching_seconds: list[float] = []

    def between_images(self) -> None:
        self.end_job()
        self.begin_job()

    def step(self, control: tuple[torch.Tensor, ...] = ()) -> Outputs:
        began, call, architecture = time.perf_counter(), self.call, self.binding.model.architecture
        if isinstance(call, DenoiserCall) and call.size is None and isinstance(architecture, Denoiser):
            arguments = call.latent, call.timesteps, call.context, call.y, control or None
            call = DenoiserCall.checked(architecture, *arguments)
        outcome = self.run(call, self._choice, self._watch_and_wait)
        if not isinstance(outcome, Served):
            raise EngineError(f"It would not be used: {outcome.reason}.")
        self.routing_seconds.append(time.perf_counter() - began - (self._runner_ended - self._runner_began))
        self.latest = outcome.outputs
        return outcome.outputs

    def _runner(self, engine: Engine) -> Runner:
        runner = super()._runner(engine)
        self._runner_began = time.perf_counter()
        return runner

    def _watch_and_wait(self) -> list[torch.Tensor]:
        """Runs the watch while the GPU works, as a WebUI does. The wait that follows is the runner's time."""
        began = time.perf_counter()
        changes = list(self.watch())
        self.watching_seconds.append(time.perf_counter() - began)
        if self.binding.device.type == "cuda":
            torch.cuda.synchronize(self.binding.device)
        self._runner_ended = time.perf_counter()
        return changes


def measure_cached(loaded: LoadedEngine, schedule: Schedule, progress: Progress) -> Measurement:
    """Times whole jobs with a step cache, each between two eager steps, and gives their mean steps."""
    harness, call, binding = loaded.harness, loaded.dispatcher.call, loaded.harness.binding
    assert isinstance(call, DenoiserCall)
    contender, device = loaded.contender.with_cache(schedule), binding.device
    cut = schedule.cut(binding.model.architecture.blocks)
    choice = Choice(loaded.engine.recipe.precision, engine_id=loaded.engine.id, cut=cut)
    dispatcher, calls = Dispatcher(binding, loaded.store), _job_that_ends_in(call)

    def run_step(call: DenoiserCall, step: Step) -> Outputs:
        outcome = dispatcher.run(call, choice, loaded.dispatcher.watch, step)
        if not isinstance(outcome, Served) or outcome.schedule is None:
            raise EngineError("The engine that was cut for the step cache failed its self-check.")
        return outcome.outputs

    def job() -> tuple[float, list[float]]:
        """Returns the job's mean step, and the mean of any baseline steps that ran in between."""
        identity, seconds, exact = object(), [], []
        for number, each in enumerate(calls):
            progress.report(number / len(calls), f"{contender.title}: Timing")
            step = Step(schedule, identity, number, len(calls))
            seconds.append(timed(functools.partial(run_step, each, step), device)[1])
            exact += harness.baseline.time_step() if number % _STEPS_PER_BASELINE_STEP == 2 else []
        return mean(seconds), [mean(exact)] if exact else []

    def eager_step() -> float:
        binding.release_vram()
        if device.type == "cuda":
            warm_step(harness.eager, device)
        return timed(harness.eager, device)[1]

    export_cut_twin(dispatcher, call, choice, lambda stage: progress.report(0, f"{contender.title}: {stage}"))
    seconds, exact_seconds, eager_seconds, most_bytes = [], [], [eager_step()], 0
    for _ in range(math.ceil(harness.rounds / _ROUNDS_PER_JOB)):
        _, most_bytes = warm_step(lambda: run_step(call, Step(schedule, None, 0, 1)), device)
        own, exact = job()
        seconds.append(own)
        exact_seconds += exact
        harness.baseline.trim()
        eager_seconds.append(eager_step())
    around = list(map(mean, itertools.pairwise(eager_seconds)))
    memory_bytes = harness.weight_bytes + max(0, most_bytes - loaded.bytes_before)
    return Measurement(contender, seconds, around, None, memory_bytes, exact_seconds=exact_seconds)


def _job_that_ends_in(call: DenoiserCall) -> list[DenoiserCall]:
    """Makes up a job's calls, in which the timestep falls and the latent moves as under a sampler."""
    start = call.latent.flip(2)
    return [
        replace(
            call,
            latent=call.latent * math.cos(left) + start * math.sin(left),
            timesteps=call.timesteps + left * (999 - call.timesteps),
        )
        for left in torch.linspace(1, 0, USUAL_STEPS).tolist()
    ]
