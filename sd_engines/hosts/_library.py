"""`load_unet`: a UNet that always runs on an engine."""

import os
import threading
from collections.abc import Sequence
from numbers import Integral

import torch

from .._base.errors import EngineError, NotFinite
from .._base.precision import Precision
from .._models.architecture import Role
from .._models.denoiser import Denoiser, DenoiserCall
from .._models.dit import DiT
from .._models.loading import read_like, read_model
from .._models.lora import Loras, with_loras
from .._models.model import Misfit, Model, Source
from .._runtime.backends import backend_names
from .._runtime.binding import Binding
from .._runtime.dispatch import Choice, Dispatcher
from .._runtime.on_demand import OnDemand
from .._runtime.router import NoRoute
from .._runtime.step_cache.schedule import OFF, Schedule, Setting, Step, parse_schedule
from .._store.store import Store
from .._weights.lazy import Weights
from .._weights.report import LoadReport
from ._server.report import Console

_DOES_NOT_FIT = (
    "These weights are of another architecture than the loaded {family} UNet, whose weights stay: {report}.",
    "Open a whole model with load_unet, or pass strict=False to load the tensors that fit.",
)
_NOTHING_FITS = (
    "No tensor fits the loaded {family} UNet, whose weights stay: {report}.",
    "Give weights of its kind.",
)


def load_unet(
    source: Source,
    backend: str = "auto",
    store: str | os.PathLike[str] | None = None,
    precision: str = "auto",
    loras: Loras = (),
    step_cache: Setting = OFF,
) -> "UNet":
    """Opens the UNet of a checkpoint, a diffusers folder, a hub name, or a mapping of names to tensors.

    Every call runs on an engine from `store`, on the device of its latent, or raises `EngineError`.
    A call that fits no engine first exports one that does. `precision="auto"` is fp32 on a CPU and
    fp16 on a GPU, where it moves on to fp32 if fp16 overflows.

    `loras` are (source, strength) pairs. A source is a file, a PEFT adapter's folder or a mapping.
    A `step_cache` applies to the calls that give their `step`.
    """
    backend_names(backend)
    chosen, schedule = Precision.parse(precision), parse_schedule(step_cache)
    model = read_model(source)
    if model.architecture.role is Role.CONTROLNET:
        raise EngineError(f"This is an {model.architecture.family}, not a UNet.", remedy="Pass a checkpoint.")
    architecture = model.architecture
    if (
        not isinstance(architecture, Denoiser)
        or isinstance(architecture, DiT)
        or architecture.limits.is_video
    ):
        raise EngineError(
            f"load_unet does not run {model.architecture.family} models.",
            remedy="Load the pipeline with diffusers, and pass it to sd_engines.accelerate.",
        )
    return UNet(model, loras, backend, Store(store), chosen, schedule)


class UNet:
    """The denoiser that `load_unet` returns. Several threads may share it; their calls take turns."""

    def __init__(
        self,
        model: Model,
        loras: Loras,
        backend: str,
        store: Store,
        precision: Precision | None,
        schedule: Schedule | None,
    ) -> None:
        self._sources = dict.fromkeys(model.weights, model.weights)
        """Where each tensor is read from, before any LoRA."""
        self._model = with_loras(model, loras)
        self._on_demand = OnDemand(backend)
        self._console = Console()
        self._store = store
        self._precision = precision
        self._schedule = schedule
        self._cut = schedule.cut(model.architecture.blocks) if schedule else ()
        self._latest_step: Step | None = None
        self._overflows_fp16 = False
        self._dispatcher: Dispatcher | None = None
        self._lock = threading.Lock()

    def __call__(
        self,
        latent: torch.Tensor,
        timesteps: torch.Tensor | float,
        context: torch.Tensor,
        y: torch.Tensor | None = None,
        control: Sequence[torch.Tensor] | None = None,
        step: tuple[int, int] | None = None,
    ) -> torch.Tensor:
        """Returns the model's prediction as a new tensor, with the latent's type and device.

        `y` is SDXL's vector of pooled text and size embeddings, or SD3's pooled text. `control` is a
        ControlNet's scaled residuals: those of its down blocks, then that of its middle block.
        `step` is the sampler's, counted from 0, and the job's number of steps.
        """
        with self._lock:
            architecture = self._model.architecture
            assert isinstance(architecture, Denoiser)
            call = DenoiserCall.checked(architecture, latent, timesteps, context, y, control)
            dispatcher, at = self._dispatcher_on(latent.device), self._step(step)
            usual = Precision.FP32 if self._overflows_fp16 else dispatcher.binding.default_precision
            try:
                return self._run(dispatcher, call, self._precision or usual, at)
            except NotFinite:
                if self._precision is not None or usual is Precision.FP32:
                    raise
            noise = self._run(dispatcher, call, Precision.FP32, at)
            self._overflows_fp16 = True
            return noise

    def set_weights(self, source: Source, loras: Loras = (), strict: bool = True) -> LoadReport:
        """Changes to other weights of the same architecture. No engine is built again.

        With `strict=False`, the source's tensors that fit replace their namesakes, and the rest stay.
        """
        ours = self._model.architecture
        assert isinstance(ours, Denoiser)
        weights = read_like(source, ours)
        if strict:
            _require_whole(source, weights, ours)
        fitting = [name for name, shape in ours.weight_shapes.items() if weights.shapes.get(name) == shape]
        if not fitting:
            raise Misfit.of(ours, weights, *_NOTHING_FITS)
        with self._lock:
            sources = self._sources | dict.fromkeys(fitting, weights)
            model = with_loras(Model.checked(ours, Weights.gathered(sources)), loras)
            self._sources, self._model, self._overflows_fp16 = sources, model, False
            if self._dispatcher is not None:
                self._dispatcher.binding.set_weights(model)
        return LoadReport.of(weights, ours.weight_shapes)

    def unload(self) -> None:
        """Gives the engine's memory back. The next call loads it again."""
        with self._lock:
            self._drop_dispatcher()

    def _drop_dispatcher(self) -> None:
        if self._dispatcher is not None:
            self._dispatcher.binding.unload()
            self._dispatcher = None

    def _dispatcher_on(self, device: torch.device) -> Dispatcher:
        if self._dispatcher is None or self._dispatcher.binding.device != device:
            self._drop_dispatcher()
            self._dispatcher = Dispatcher(Binding(self._model, device, self._on_demand.backend), self._store)
        return self._dispatcher

    def _step(self, step: object) -> Step | None:
        """A job ends when the steps go back, or their total changes."""
        match step:
            case None:
                return None
            case (Integral() as number, Integral() as total) if 0 <= int(number) < int(total):
                pass
            case _:
                raise EngineError(
                    f"step is {step!r}.", remedy="Pass the step and their total, from (0, 20) to (19, 20)."
                )
        if self._schedule is None:
            return None
        latest = self._latest_step
        job = latest.job if latest and latest.number <= int(number) and latest.total == total else object()
        self._latest_step = Step(self._schedule, job, int(number), int(total))
        return self._latest_step

    def _run(
        self, dispatcher: Dispatcher, call: DenoiserCall, precision: Precision, step: Step | None
    ) -> torch.Tensor:
        refusal = step.refusal if step else None
        choice = Choice(precision, prefer_faster=True, cut=self._cut)
        outcome = self._on_demand.run(dispatcher, call, choice, None if refusal else step)
        if isinstance(outcome, NoRoute):
            raise EngineError(f"No engine can run this call: {outcome.reason}.")
        if error := refusal or outcome.cache_error:
            self._console.tell(f"SD Engines goes on without the step cache. {error}")
        return outcome.noise


def _require_whole(source: Source, weights: Weights, ours: Denoiser) -> None:
    if weights.shapes != ours.weight_shapes:
        raise Misfit.of(ours, weights, *_DOES_NOT_FIT)
    if read_model(source, like=ours).architecture.key != ours.key:
        raise EngineError(
            f"These weights are of another architecture than the loaded {ours.family} UNet, whose weights "
            "stay: their config has other heads or norms.",
            remedy="Open them with load_unet.",
        )
