"""The WebUI's loaded UNet, kept in step with an engine's view of it."""

import contextlib
import sys
from collections.abc import Callable, Iterator

import torch
from modules import devices, sd_unet, shared

from ..._binding import Binding
from ..._check import Unchecked
from ..._dispatch import Choice, Dispatcher, Served
from ..._errors import EngineError, one_line
from ..._machine import has_own_memory, torch_memory_errors, with_index
from ..._parking import Parking
from ..._precision import Precision
from ..._router import Refusal
from ..._store import Store
from ..._unet.architecture import Architecture, Upsampling
from ..._unet.call import Call
from ..._unet.model import Model, read_module
from ..._unet.reference import Reference
from .._report import as_reason
from .._watch import LayerWatch, WeightWatch
from . import audit


class _Changed(Exception):
    """The result of the call under way is not that of the UNet as it now is."""


class LiveUNet:
    def __init__(self, module: torch.nn.Module, store: Store, name: str | None) -> None:
        self.module = module
        self.is_being_checked = False
        model = read_module(module, name)
        self._parking = Parking(with_index(devices.device), self._moving_weights)
        binding = Binding(model, devices.device, "auto", Upsampling.CROP_LAST, self._reference, self._parking)
        self.dispatcher = Dispatcher(binding, store)
        self._layers: LayerWatch | None = None
        self._layer_obstacle: str | None = None
        self._weights = WeightWatch(model.weights.values())
        self._is_new_job = True
        self._is_on_device = False
        self._was_clear = False
        self._merges_loras = _merges_loras()

    def begin_job(self) -> None:
        self.dispatcher.begin_job()
        if self._merges_loras != _merges_loras():
            self._merges_loras, self._layers = _merges_loras(), None
        self._is_new_job = True

    def serve(self, make_call: Callable[[Architecture], Call], choice: Choice) -> Served | Refusal:
        """On a GPU the look for changes would be a good part of a step, so it runs while the engine does."""
        binding = self.dispatcher.binding
        if self._was_clear and not self._is_new_job and has_own_memory(binding.device):
            with contextlib.suppress(_Changed):
                return self.dispatcher.run(
                    make_call(binding.model.architecture), choice, self._look_for_changes
                )
        reason = self.obstacle()
        self._was_clear = reason is None
        return (
            Refusal(reason) if reason else self.dispatcher.run(make_call(binding.model.architecture), choice)
        )

    def obstacle(self) -> str | None:
        """Why no engine may run now. When there is no such reason, the engine has the current weights."""
        if reason := audit.extra_network():
            return reason
        if self._layers is None or self._layers.changed():
            self._layer_obstacle = self._audit()
            self._layers = LayerWatch(self.module, audit.audited_tables(self.module))
        if self._layer_obstacle:
            return self._layer_obstacle

        binding = self.dispatcher.binding
        if self._weights.changed() or (self._is_new_job and self._weights.changed_quietly()):
            self._take_weights(binding.model)
        if self._is_new_job:
            self._is_on_device = all(
                with_index(x.device) == binding.device or self._parking.holds(x)
                for x in binding.model.weights.values()
            )
            self._is_new_job = False
        if not self._is_on_device:
            return "the WebUI keeps the UNet off the GPU to save memory, as with --lowvram"
        return None

    def _look_for_changes(self) -> None:
        if audit.extra_network() or self._layers is None or self._layers.changed() or self._weights.changed():
            raise _Changed

    @contextlib.contextmanager
    def _moving_weights(self) -> Iterator[None]:
        """Our own moves are no news to the watch, and must not hide anyone else's."""
        is_news = self._weights.changed() or self._weights.changed_quietly()
        yield
        if not is_news:
            self._weights = WeightWatch(self.dispatcher.binding.model.weights.values())

    def _audit(self) -> str | None:
        if self._merges_loras:
            _unmerge_loras(self.module)
        if reason := audit.obstacle(self.module):
            return reason
        try:
            model = read_module(self.module, self.dispatcher.binding.model.name)
        except EngineError as error:
            return as_reason(error)
        if model.architecture != self.dispatcher.binding.model.architecture:
            return "the UNet's layers have changed since the checkpoint was loaded"
        if not self._weights.covers(model.weights.values()):
            self._take_weights(model)
        return None

    def _take_weights(self, model: Model) -> None:
        self.dispatcher.binding.set_weights(model)
        self._weights = WeightWatch(model.weights.values())
        self._is_new_job = True

    def _reference(self, model: Model, _device: torch.device, _precision: Precision) -> Reference:
        if reason := self.obstacle():
            raise Unchecked(reason)
        if sd_unet.current_unet is not None:
            raise Unchecked("another extension's SD Unet is in use")
        if hasattr(torch.nn.Linear, "org_forward"):
            raise Unchecked("the WebUI casts each layer's inputs on this GPU while it samples")

        def run(call: Call) -> torch.Tensor:
            with devices.autocast():
                return self._run_on_pytorch(call.map(lambda x: x.to(devices.dtype_unet)))

        def run_widened(call: Call) -> torch.Tensor:
            with _host_in_fp32():
                return self._run_on_pytorch(call)

        return Reference("the WebUI's UNet", model.weights["out.2.weight"].dtype, run, run_widened)

    def _run_on_pytorch(self, call: Call) -> torch.Tensor:
        self.is_being_checked = True
        try:
            with torch_memory_errors():
                noise: torch.Tensor = self.module.forward(call.latent, call.timesteps, call.context, y=call.y)
        except RuntimeError as error:
            raise Unchecked(f"PyTorch could not run the UNet ({one_line(error, 120)})") from error
        finally:
            self.is_being_checked = False
        return noise


def _merges_loras() -> bool:
    return not getattr(shared.opts, "lora_functional", False)


@torch.no_grad()
def _unmerge_loras(unet: torch.nn.Module) -> None:
    """A LoRA stays merged into a layer until that layer next runs, and under an engine it never does."""
    for layer in unet.modules():
        if vars(layer).get("network_current_names"):
            sys.modules["networks"].network_apply_weights(layer)


@contextlib.contextmanager
def _host_in_fp32() -> Iterator[None]:
    """The WebUI's patches round the time embedding to whatever these say."""
    before = devices.dtype_unet, devices.unet_needs_upcast
    devices.dtype_unet, devices.unet_needs_upcast = torch.float32, False
    try:
        yield
    finally:
        devices.dtype_unet, devices.unet_needs_upcast = before
