"""Takes the benchmark's measurements."""

import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from .._backends import Runner
from .._binding import Binding
from .._check import machine, relative_error
from .._dispatch import Choice, Dispatcher, Served
from .._engine import Engine
from .._errors import EngineError
from .._export import Request, export
from .._listing import verdict
from .._machine import peak_bytes, return_freed_memory, timed, torch_memory_errors, used_bytes
from .._profiles import CallShape
from .._progress import Progress
from .._store import Store
from .._unet.call import Call
from .._unet.model import Model
from .._unet.reference import diffusers_module, diffusers_reference, reference_dtype
from .._weights.lazy import Weights
from ..hosts._watch import LayerWatch, WeightWatch


@dataclass(frozen=True)
class Result:
    engine: Engine
    machine: str
    shape: CallShape
    error: float
    eager_seconds: list[float]
    engine_seconds: list[float]
    routing_seconds: list[float]
    """Of an engine's step: checking the inputs, picking the engine, and looking for NaN."""
    watching_seconds: list[float]
    """Of an engine's step: looking over every layer and weight for changes, as inside a WebUI."""
    export_seconds: float
    store_bytes: int
    weight_bytes: int
    loaded_bytes: int
    """What the engine adds to the weights, after its steps."""
    unloaded_bytes: int
    """What is left of that after unloading."""
    peak_bytes: int | None
    """The most that either side added at any moment. Only the CPU's is known."""


@torch.no_grad()
def run_bench(
    model: Model, device: torch.device, request: Request, shape: CallShape, rounds: int, progress: Progress
) -> Result:
    with torch_memory_errors(), tempfile.TemporaryDirectory() as folder:
        progress.report(0, "Reading the weights")
        binding = _TimedBinding(model, device, request.backend)
        precision = request.precision or binding.usual_precision
        dtype = reference_dtype(device, precision)
        # As in a WebUI: the weights are in memory, and both sides work from the same tensors.
        tensors = {name: tensor.to(device, dtype, copy=True) for name, tensor in model.weights.items()}
        binding.set_weights(Model(model.architecture, Weights.of(tensors)))
        module = diffusers_module(binding.model, device, dtype)
        eager = diffusers_reference(module)
        layers, weights = LayerWatch(module), WeightWatch(module.parameters())
        call = Call.example(model.architecture, shape, device)
        before = _settled_bytes(device)

        store = Store(folder)
        engine, export_seconds = timed(
            lambda: export(binding, store, request, progress, check_at=shape), device
        )
        if engine.status == "failed":
            raise EngineError(f"There is no engine to time. {verdict(engine)}")
        dispatcher = Dispatcher(binding, store)

        def step() -> torch.Tensor:
            checked = Call.checked(model.architecture, call.latent, call.timesteps, call.context, call.y)
            outcome = dispatcher.run(checked, Choice(precision))
            assert isinstance(outcome, Served), outcome
            return outcome.noise

        eager_seconds, engine_seconds, routing_seconds, watching_seconds = [], [], [], []
        for index in range(rounds):
            progress.report(index / rounds, f"Round {index + 1} of {rounds}")
            theirs, seconds = timed(lambda: eager.run(call), device)
            eager_seconds.append(seconds)
            watching_seconds.append(timed(lambda: (layers.changed(), weights.changed()), device)[1])
            binding.seconds_in_runner = 0
            ours, seconds = timed(step, device)
            engine_seconds.append(seconds + watching_seconds[-1])
            routing_seconds.append(seconds - binding.seconds_in_runner)

        loaded = _settled_bytes(device)
        binding.unload()
        return Result(
            engine,
            machine(binding.best_backend, device),
            shape,
            relative_error(ours, theirs),
            eager_seconds,
            engine_seconds,
            routing_seconds,
            watching_seconds,
            export_seconds,
            store_bytes=sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file()),
            weight_bytes=sum(tensor.nbytes for tensor in tensors.values()),
            loaded_bytes=loaded - before,
            peak_bytes=peak_bytes() - before if device.type == "cpu" else None,
            unloaded_bytes=_settled_bytes(device) - before,
        )


class _TimedBinding(Binding):
    """Clocks the runner, so that the rest of a step's time can be put down to routing."""

    seconds_in_runner = 0.0

    def runner(self, engine: Engine) -> Runner:
        return _TimedRunner(super().runner(engine), self)


@dataclass
class _TimedRunner:
    runner: Runner
    binding: _TimedBinding

    def bind(self, weights: Weights) -> None:
        self.runner.bind(weights)

    def run(self, inputs: Mapping[str, torch.Tensor]) -> torch.Tensor:
        start = time.perf_counter()
        noise = self.runner.run(inputs)
        self.binding.seconds_in_runner += time.perf_counter() - start
        return noise

    def trim(self) -> None:
        self.runner.trim()

    def close(self) -> None:
        self.runner.close()


def _settled_bytes(device: torch.device) -> int:
    return_freed_memory(device)
    return used_bytes(device)
