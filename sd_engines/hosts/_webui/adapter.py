"""Hands a WebUI's denoiser, ControlNet and VAE calls to their servers, and follows its passes."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from modules import paths, sd_models
from torch.utils.hooks import RemovableHandle

from ..._base.device import has_own_memory
from ..._base.errors import EngineError, Fallback, Patched
from ..._base.profiles import CallShape
from ..._models.call import Outputs
from ..._models.denoiser import DenoiserCall
from ..._runtime.automatic import AutomaticBuilds
from ..._runtime.build_queue import BuildQueue
from ..._runtime.dispatch import Served
from ..._store.store import Store
from .._server.layer_server import LayerServer
from .._server.report import LossyModes
from .._server.server import ModuleServer, refusals_as_patched
from . import automatic, dropdown, step_cache
from .components import CONTROLNET, DECODER, TINY_DECODER, TRANSFORMER, UNET, component_of
from .decoding import Decoding
from .infotext import Infotext
from .layers import CheckOptions, WebUILayers
from .live import WebUIDecoder, WebUIModule, WebUITinyDecoder
from .live_controlnet import live_controlnet
from .pass_modes import PassModes
from .quantised import QuantisedEngines
from .reporting import Reporter
from .speed_modes import modes_of
from .webui import WebUI

MakeCall = Callable[[Any], DenoiserCall]
"""Takes the module's architecture."""

NO_FAMILY = "there are no engines for this family of models"
NO_SD3 = "engines run SD3 in AUTOMATIC1111's WebUI, and not in this one"
_SWITCHED_OFF = 'the setting "SD Unet" switches engines off; choose Automatic for the speed modes'


class Adapter:
    def __init__(self, webui: WebUI) -> None:
        self.webui = webui
        self.store = Store(Path(paths.models_path, "Engines"))
        self.lock = threading.RLock()
        self.builds = BuildQueue(announce=print)
        self._builds_listed = 0
        self.reporter = Reporter()
        self.decoding = Decoding(self.builds, self.reporter, self._end_job)
        self.servers: WeakKeyDictionary[torch.nn.Module, ModuleServer] = WeakKeyDictionary()
        """The servers of the loaded denoiser and VAE decoder, and of the ControlNets that have run."""
        self._layer_server: LayerServer | None = None
        """The server of the loaded UNet's layers, once a patch has kept it from an engine for whole calls."""
        self.sampling: step_cache.Pass | None = None
        self.quantised = QuantisedEngines()
        self._modes: PassModes | None = None
        """The speed modes of the pass that is being sampled."""
        self.pass_seconds = 0.0
        """The time that the sampler's latest pass took."""
        self._is_enabled = False
        self._step_is_unreported = False
        self._bypass: Fallback | None = None
        """Why the steps of this pass do not reach our hook, if they do not."""
        self._latest_fallback: Fallback | None = None
        self._patch: Fallback | None = None
        """The refusal of the UNet's current call, which is reported once it is known what ran its layers."""
        self._hooks: list[RemovableHandle] = []

    def enable(self) -> None:
        self._is_enabled = True

    def disable(self) -> None:
        self._is_enabled = False
        self.release()

    def release(self) -> None:
        """The WebUI is about to drop, move or overwrite its model."""
        with self.lock:
            for server in self.all_servers():
                server.close()
            while self._hooks:
                self._hooks.pop().remove()
            self.servers.clear()
            self._layer_server = None

    def all_servers(self, module: torch.nn.Module | None = None) -> list[ModuleServer]:
        """Returns the servers of one module or of all, with that of the UNet's layers."""
        servers = [*self.servers.values(), *filter(None, [self._layer_server])]
        return [each for each in servers if module is None or each.live.is_of(module)]

    def before_step(self, denoiser: Any) -> None:
        """Every sampler announces its steps, even in a pass that an extension runs without our script."""
        with self.lock:
            if denoiser.step > 0:
                self._report_a_step_that_passed_us()
            infotext = self.reporter.infotext
            if denoiser.step == 0 or infotext is None:
                if infotext is None or not infotext.continues_in(denoiser.p):
                    infotext = self.reporter.infotext = Infotext(denoiser.p, self.store)
                self._begin_speed_modes(denoiser.p, infotext)
                self._bypass = self._patch = None
                if not dropdown.is_switched_on():
                    self.release()
                for server in self.all_servers():
                    server.begin_job()
            self._step_is_unreported = True

    def after_pass(self) -> None:
        """The VAE comes next, and may need the room."""
        with self.lock:
            self._report_a_step_that_passed_us()
            self._modes = None
            for server in self.all_servers():
                self._end_job(server)
            if self._builds_listed != self.builds.built:  # here, no job is reading the WebUI's list
                self._builds_listed = self.builds.built
                dropdown.refresh()

    def server_for(self, module: torch.nn.Module) -> ModuleServer:
        if module not in self.servers:
            component, webui = component_of(module), self.webui
            checkpoint = getattr(sd_models.model_data.sd_model, "sd_checkpoint_info", None)
            name = getattr(checkpoint, "name_for_extra", None) if module is webui.loaded_unet() else None
            kinds = {DECODER: WebUIDecoder, TINY_DECODER: WebUITinyDecoder, CONTROLNET: live_controlnet}
            live = (component.live or kinds.get(component, WebUIModule))(module, webui, name)
            server = self.servers[module] = ModuleServer(live, self.store, self._on_demand())
            first_layer = dict(module.named_modules()).get(component.first_layer)
            if first_layer is not None and has_own_memory(webui.device):
                self._hooks.append(first_layer.register_forward_pre_hook(lambda *_: self._on_pytorch(server)))
        return self.servers[module]

    def may_serve(self, unet: torch.nn.Module) -> bool:
        """False if it is plain already that PyTorch must run the UNet's next call."""
        with self.lock:
            if unet is not self.webui.loaded_unet() or not (server := self._active_server(unet)):
                return False
            try:
                if not server.is_serving:
                    server.prepare()
            except Fallback as fallback:
                self._step_is_unreported = False
                self._report(unet, fallback)
                return False
            return True

    def run(
        self, module: torch.nn.Module, make_call: MakeCall, check_arguments: Callable[[], object] = tuple
    ) -> Outputs | None:
        """Runs the denoiser or a ControlNet on an engine. Returns None when PyTorch must run it."""
        is_denoiser = module is self.webui.loaded_unet()
        # Other UNets come by as well: the LDSR upscaler's, and one that probes SD 2 checkpoints.
        if not is_denoiser and component_of(module).is_denoiser:
            return None
        with self.lock:
            if (server := self._active_server(module)) is None:
                return None
            self._step_is_unreported &= not is_denoiser
            schedule = step = cache_error = None
            modes = self._modes if self.sampling else None
            try:
                if modes and self.sampling and (schedule := modes.chosen.schedule()):
                    step = self.sampling.step(schedule)
            except EngineError as error:
                cache_error = error
            try:
                if torch.is_grad_enabled():
                    raise Fallback("the call needs gradients, which engines do not compute")
                with refusals_as_patched():
                    check_arguments()
                if modes and is_denoiser:
                    served = modes.serve(server, make_call, schedule, step)
                    modes.control_cache.after_denoiser(served, step)
                elif modes and step:
                    tell = functools.partial(self._report, module)
                    served = modes.control_cache.serve(server, make_call, step, self.lock, tell)
                else:
                    served = server.serve(make_call)
            except Fallback as fallback:
                self._report(module, fallback)
                return None
            if modes and is_denoiser:
                if cache_error := cache_error or served.cache_error:
                    self.reporter.uncached(Fallback.of(cache_error).reason)
                elif step and served.schedule is None:
                    self.reporter.uncached("its engine failed its self-check, or measured too slow")
                if modes.unquantised:
                    self.reporter.unquantised(modes.unquantised)
            self._report(module, served)
            return served.outputs

    def decode(self, decoder: torch.nn.Module, latent: torch.Tensor) -> torch.Tensor | None:
        """Returns the engine's image, or None when PyTorch must run."""
        is_in_use = component_of(decoder) is TINY_DECODER or decoder is self.webui.loaded_decoder()
        # During a pass it is a preview, perhaps on another thread, and the denoiser's engine has the room.
        if self.sampling or torch.is_grad_enabled() or not is_in_use:
            return None
        with self.lock:
            server = self._active_server(decoder)
            return self.decoding.run(server, latent) if server else None

    @contextlib.contextmanager
    def by_layer(
        self, unet: torch.nn.Module, shape: CallShape, check_options: CheckOptions | None = None
    ) -> Iterator[None]:
        """Surrounds the UNet's own pass. If a patch is why that runs, an engine runs the other layers."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.lock)
            served = None
            if patch := self._patch_on(unet):
                self._step_is_unreported = False
                try:
                    served = stack.enter_context(self._layers_of(unet, check_options).serving(shape, patch))
                except Fallback as fallback:
                    self.reporter.console.tell_fallback("even the unpatched layers", fallback)
                    self._report(unet, Fallback(patch.reason))
            yield
        if served and served.on_engine:
            self.reporter.denoiser(served, self._modes)
        elif served and patch:
            self._report(unet, Fallback(patch.reason))

    def _patch_on(self, unet: torch.nn.Module) -> Fallback | None:
        """Takes the reason why a patch keeps this call from an engine for whole calls, if one does."""
        if unet is not self.webui.loaded_unet() or not (server := self._active_server(unet)):
            return None
        patch, self._patch = self._patch, None
        if patch is None and "forward" in vars(unet) and not torch.is_grad_enabled():
            try:  # An extension's `forward` has the call, and may never pass it to our hook.
                server.prepare()
            except Fallback as fallback:
                patch = fallback if isinstance(fallback, Patched) else None
        if patch:
            self._on_pytorch(server)
        return patch

    def _layers_of(self, unet: torch.nn.Module, check_options: CheckOptions | None) -> LayerServer:
        if not (self._layer_server and self._layer_server.live.is_of(unet)):
            live = WebUILayers(unet, self.webui, check_options)
            self._layer_server = LayerServer(live, self.store, self._on_demand())
        return self._layer_server

    def _on_demand(self) -> AutomaticBuilds:
        return AutomaticBuilds(
            self.builds,
            is_on=lambda: automatic.is_on(self.store),
            may_refit=lambda: not self.webui.offloads_after_a_pass(),
            on_stage=_announce_cut,
        )

    def _active_server(self, module: torch.nn.Module) -> ModuleServer | None:
        """None if engines are off, if the call is a self-check's own, or if it runs layer by layer."""
        if not (self._is_enabled and dropdown.is_switched_on()):
            return None
        if self._layer_server and self._layer_server.is_in_pass and self._layer_server.live.is_of(module):
            return None
        server = self.server_for(module)
        return None if server.is_being_checked else server

    def _end_job(self, server: ModuleServer) -> None:
        if isinstance(server.live, WebUIDecoder):
            server.return_weights()  # previews and tiles run its layers without calling our hook
        server.end_job()
        if self.webui.offloads_after_a_pass():
            server.release_weights()  # a move replaces buffers, and leaves views behind

    def _on_pytorch(self, server: ModuleServer) -> None:
        """The weights then stay with PyTorch for the pass: moving them at every step would be far slower."""
        with self.lock:
            if server.is_open and server.binding.holds_a_copy:
                server.suspend(self._latest_fallback or self.webui.audit.explain_bypass(server.live.module))

    def _report_a_step_that_passed_us(self) -> None:
        """A step misses our hook in other families, and under an extension that runs the blocks itself."""
        if self._patch:  # the refused call never reached the UNet's own forward pass
            patch, self._patch = self._patch, None
            self._report(self.webui.loaded_unet(), Fallback(patch.reason))
        was_unreported, self._step_is_unreported = self._step_is_unreported, False
        if was_unreported and dropdown.is_switched_on():
            unet = self.webui.loaded_unet()
            if unet is None or not component_of(unet).is_denoiser:
                self._bypass = Fallback(NO_FAMILY)
            elif component_of(unet) is TRANSFORMER and not self.webui.runs_sd3_on_engines:
                self._bypass = Fallback(NO_SD3)
            elif self._bypass is None:
                self._bypass = self.webui.audit.explain_bypass(unet)
            self._report(unet, self._bypass)

    def _report(self, module: torch.nn.Module | None, outcome: Served | Fallback) -> None:
        self._latest_fallback = Fallback.of(outcome) if isinstance(outcome, Fallback) else None
        is_denoiser = module is self.webui.loaded_unet()
        if (
            isinstance(outcome, Patched)
            and module is not None
            and is_denoiser
            and component_of(module) is UNET
        ):
            self._patch = Fallback.of(outcome)
        elif is_denoiser:
            self.reporter.denoiser(outcome, self._modes)
        else:
            self.reporter.controlnet(outcome)

    def _begin_speed_modes(self, job: Any, infotext: Infotext) -> None:
        self._modes = PassModes(job, self.store, self.quantised)
        is_on = dropdown.is_switched_on()
        if getattr(job, "is_hr_pass", False):
            infotext.begin_hires_pass(modes_of(job).lossy_modes(self.store) if is_on else LossyModes())
        if not is_on and self._modes.chosen.overrides_settings_with_a_lossy_mode:
            self._report(self.webui.loaded_unet(), Fallback(_SWITCHED_OFF))


def _announce_cut(stage: str) -> None:
    print(f"SD Engines is cutting an engine for the step cache, once: {stage}")
