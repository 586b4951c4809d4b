"""Serves the WebUI's UNet calls from engines, and its tab and routes from the store."""

import contextlib
import logging
import threading
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from modules import call_queue, devices, extra_networks, lowvram, paths, processing, sd_hijack, sd_models
from torch.utils.hooks import RemovableHandle

from ... import _install
from ..._backends import open_backends
from ..._bench.measure import Result, race
from ..._binding import Binding
from ..._dispatch import Choice, Served
from ..._engine import Engine
from ..._errors import EngineError, OutOfMemory, one_line
from ..._export import Request, export, rebuild
from ..._machine import has_own_memory, with_index
from ..._progress import Progress
from ..._router import Refusal
from ..._store import Store
from ..._unet.call import Call
from .._report import as_reason
from . import audit, dropdown
from .live_unet import LiveUNet
from .picture import Picture

_log = logging.getLogger(__name__)


class Adapter:
    def __init__(self) -> None:
        self.store = Store(Path(paths.models_path, "Engines"))
        self._lock = threading.RLock()
        self._is_enabled = False
        self._live: LiveUNet | None = None
        self._picture: Picture | None = None
        self._step_is_unreported = False
        self._given_up: str | None = None
        """Why an engine failed in this pass. Trying again at every step would only cost time."""
        self._refusal: str | None = None
        """Why the latest call ran on PyTorch, if it did."""
        self._hook: RemovableHandle | None = None

    @property
    def device(self) -> torch.device:
        return with_index(devices.device)

    def enable(self) -> None:
        self._is_enabled = True

    def disable(self) -> None:
        self._is_enabled = False
        self.release()

    def release(self) -> None:
        """The WebUI is about to drop, move or overwrite its model."""
        with self._lock:
            if self._live is not None:
                self._live.dispatcher.binding.unload()
            if self._hook is not None:
                self._hook.remove()
            self._live = self._given_up = self._hook = None

    def before_step(self, denoiser: Any) -> None:
        """Every sampler announces its steps, even in a pass that an extension runs without our script."""
        with self._lock:
            if denoiser.step == 0 or self._picture is None:
                if self._picture is None or not self._picture.continues_in(denoiser.p):
                    self._picture = Picture(denoiser.p)
                self._given_up = None
                if dropdown.current_choice() is None:
                    self.release()
                elif self._live is not None:
                    self._live.begin_job()
            self._step_is_unreported = True

    def after_step(self) -> None:
        """Reports a step that went past `forward`, as ControlNet's and SD3's do."""
        if self._step_is_unreported and dropdown.current_choice() is not None:
            unet = _loaded_unet()
            if unet is None or not hasattr(unet, "input_blocks"):
                self._report(Refusal("there are no engines for this family of models"))
            else:
                self._given_up = self._given_up or audit.replaced_forward(unet)
                self._report(Refusal(self._given_up))

    def after_pass(self) -> None:
        """The VAE comes next, and needs the room."""
        with self._lock:
            if self._live is not None:
                self._live.dispatcher.binding.trim()
                if sd_models.model_data.sd_model.lowvram:  # the UNet is about to leave, and so must ours
                    self._live.dispatcher.binding.leave_the_gpu()

    def forward(self, unet: torch.nn.Module, *args: Any, **kwargs: Any) -> torch.Tensor | None:
        """The engine's result, or None when PyTorch must run."""
        # Other UNets come by as well: the LDSR upscaler's, and one that probes SD 2 checkpoints.
        if (
            not self._is_enabled
            or unet is not _loaded_unet()
            or (choice := dropdown.current_choice()) is None
        ):
            return None
        with self._lock:
            if self._live is not None and self._live.is_being_checked:
                return None
            outcome = Refusal(self._given_up) if self._given_up else self._serve(unet, choice, args, kwargs)
            self._report(outcome)
        return outcome.noise if isinstance(outcome, Served) else None

    def export(self, request: Request, progress: Progress) -> Engine:
        with self._turn(progress) as binding:
            request = replace(request, precision=request.precision or dropdown.host_precision())
            engine = export(binding, self.store, request, progress)
        dropdown.refresh()
        return engine

    def rebuild(self, engine_id: str, progress: Progress) -> Engine:
        with self._turn(progress) as binding:
            engine = rebuild(binding, self.store, engine_id, progress)
        dropdown.refresh(removed_id=None if self.store.find(engine_id) else engine_id)
        return engine

    def bench(self, progress: Progress) -> Result:
        with self._turn(progress) as binding:
            return race(binding, progress, precision=dropdown.host_precision())

    def remove(self, engine_id: str) -> None:
        with self._lock:
            (self._live.dispatcher if self._live else self.store).remove(engine_id)
        dropdown.refresh(removed_id=engine_id)

    def is_xl(self) -> bool:
        return bool(getattr(sd_models.model_data.sd_model, "is_sdxl", False))

    def is_switched_on(self) -> bool:
        return dropdown.current_choice() is not None

    def problem(self) -> str | None:
        try:
            open_backends("auto", self.device)
        except EngineError as error:
            return " ".join(filter(None, [_install.failure(), str(error)]))
        return None

    def last_picture(self) -> str | None:
        if self._picture is None:
            return None
        if not self._picture.report.infotext():
            return 'The last picture ran without an engine, as the "SD Unet" setting asked.'
        return f"The last picture {self._picture.report.summary()}."

    @contextlib.contextmanager
    def _turn(self, progress: Progress) -> Iterator[Binding]:
        """The selected checkpoint on its device, once the jobs ahead in the WebUI's queue are done."""
        if problem := self.problem():
            raise EngineError(problem)
        progress.report(0, "Waiting for the WebUI's current job")
        with call_queue.queue_lock:
            progress.report(0.05, "Reading the checkpoint")
            unet = _selected_unet_at_rest()
            with self._lock, _on_the_device():
                live = self._live_for(unet)
                live.begin_job()
                live.obstacle()  # takes the last job's LoRAs out of the weights
                try:
                    yield live.dispatcher.binding
                except BaseException:
                    self.release()
                    raise
                live.begin_job()
                self.after_pass()

    def _serve(
        self, unet: torch.nn.Module, choice: Choice, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Served | Refusal:
        try:
            return self._run_on_engine(unet, choice, *args, **kwargs)
        except EngineError as error:
            if self._live is not None:  # PyTorch needs the room
                binding = self._live.dispatcher.binding
                binding.unload() if isinstance(error, OutOfMemory) else binding.trim()
            self._given_up = as_reason(error)
        except Exception as error:  # our bug must not cost the user a picture
            _log.exception("SD Engines failed; PyTorch takes over")
            self._given_up = f"SD Engines failed ({type(error).__name__}: {one_line(error, 120)})"
        return Refusal(self._given_up)

    def _run_on_engine(
        self,
        unet: torch.nn.Module,
        choice: Choice,
        x: torch.Tensor,
        timesteps: Any = None,
        context: Any = None,
        y: torch.Tensor | None = None,
        **others: object,
    ) -> Served | Refusal:
        if others:
            return Refusal(f"an extension passes the UNet {', '.join(others)}, which engines do not take")
        if torch.is_grad_enabled():
            return Refusal("the call needs gradients, which engines do not compute")
        try:
            live = self._live_for(unet)
        except EngineError as error:
            # Layers that an extension added look like an unknown architecture.
            raise EngineError(audit.obstacle(unet) or self.problem() or str(error)) from error
        return live.serve(lambda architecture: Call.checked(architecture, x, timesteps, context, y), choice)

    def _live_for(self, unet: torch.nn.Module) -> LiveUNet:
        if self._live is None or self._live.module is not unet:
            self.release()
            checkpoint = getattr(sd_models.model_data.sd_model, "sd_checkpoint_info", None)
            self._live = LiveUNet(unet, self.store, getattr(checkpoint, "name_for_extra", None))
            if has_own_memory(self.device):
                # Whoever runs the UNet on PyTorch, by whatever forward, starts with this layer.
                self._hook = unet.get_submodule("time_embed.0").register_forward_pre_hook(self._give_way)
        return self._live

    def _give_way(self, _layer: torch.nn.Module, _inputs: object) -> None:
        """The weights then stay with PyTorch for the pass: moving them at every step would be far slower."""
        with self._lock:
            if self._live is not None and self._live.dispatcher.binding.holds_a_copy:
                self._live.dispatcher.binding.give_way()
                self._given_up = self._refusal or audit.replaced_forward(self._live.module)

    def _report(self, outcome: Served | Refusal) -> None:
        self._step_is_unreported = False
        self._refusal = outcome.reason if isinstance(outcome, Refusal) else None
        if self._picture is None:
            return
        if isinstance(outcome, Served):
            self._picture.ran_on(outcome.engine)
        else:
            self._picture.fell_back(outcome.reason)


def _loaded_unet() -> torch.nn.Module | None:
    """Unlike `shared.sd_model`, this never starts loading one."""
    return getattr(getattr(sd_models.model_data.sd_model, "model", None), "diffusion_model", None)


def _selected_unet_at_rest() -> torch.nn.Module:
    """Takes back what the last job left: its refiner, extra networks and tiling. Each job sets its own."""
    try:
        sd_models.model_data.get_sd_model()
        sd_models.reload_model_weights()
    except Exception as error:
        raise EngineError(
            f"The WebUI could not load a checkpoint: {one_line(error)}. Select one that it can generate with."
        ) from error
    if (unet := _loaded_unet()) is None:
        raise EngineError("No checkpoint is loaded. Select one at the top of the page, then export again.")
    extra_networks.activate(processing.StableDiffusionProcessingTxt2Img(), {})
    sd_hijack.model_hijack.apply_circular(False)
    return unet


@contextlib.contextmanager
def _on_the_device() -> Iterator[None]:
    """Under --medvram the UNet rests on the CPU, and a hook on its wrapper fetches it for each call."""
    model = sd_models.model_data.sd_model
    if not model.lowvram:
        yield
        return
    for hook in model.model._forward_pre_hooks.values():
        if hook.__module__ == lowvram.__name__:
            hook(model.model, ())
    try:
        yield
    finally:
        lowvram.send_everything_to_cpu()
