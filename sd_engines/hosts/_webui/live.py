"""A WebUI's loaded denoiser, ControlNet or VAE decoder as a `LiveModule`."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch

from ... import _install
from ..._base.device import with_index
from ..._base.errors import EngineError, Fallback
from ..._base.precision import Precision
from ..._graphs.tiling import tiled
from ..._models.architecture import Architecture
from ..._models.call import Outputs
from ..._models.model import Model
from ..._runtime.backends import open_backends
from ..._runtime.binding import Binding
from ..._runtime.dispatch import Choice
from ..._runtime.reference import Reference
from .._server.layer_watch import LayerWatch
from .._server.live_module import LiveModule, Patches
from .._server.recognised import lifted
from . import dropdown
from .components import CONTROLNET, UNET, component_of
from .webui import WebUI

_OFF_THE_DEVICE = "the WebUI keeps the model off the GPU to save memory, as with --lowvram"


class WebUIModule(LiveModule):
    def __init__(self, module: torch.nn.Module, webui: WebUI, name: str | None) -> None:
        super().__init__(module)
        self.component = component_of(module)
        self._webui, self._name = webui, name
        self.job_choice: dict[str, Any] = {}
        """The fields of `Choice` in which a job that has chosen its own precision overrides the settings."""
        if self.component is UNET:
            self.upsampling = webui.upsampling

    @property
    def device(self) -> torch.device:
        return self._webui.device

    def precision(self) -> Precision:
        """The precision in which the WebUI computes with the module."""
        return self._webui.precision()

    def engine_precision(self, binding: Binding) -> Precision:
        """The precision that "auto" stands for: the WebUI's own, or INT8 for a model that comes in it."""
        return binding.default_precision if binding.default_precision.is_quantised else self.precision()

    def choice(self, binding: Binding) -> Choice:
        choice = dropdown.current_choice(self.engine_precision(binding))._replace(**self.job_choice)
        if self.component is CONTROLNET:
            return choice._replace(engine_id=None)
        return choice._replace(may_substitute=not self.job_choice)

    def audit(self) -> Patches | None:
        with lifted(self.module, self._webui.recognisers) as patches:
            self._webui.audit.check(self.module)
        return patches

    def watch_layers(self) -> LayerWatch:
        return self._webui.audit.watch(self.module)

    def read(self) -> Model:
        if problem := runtime_problem(self.device):
            raise EngineError(problem)
        return replace(self.component.read(self.module), name=self._name)

    def reference(self, architecture: Architecture) -> Reference:
        name, dtype = f"the WebUI's {self.component.noun}", self.precision().dtype
        return Reference(name, self.module, dtype, self._run_as_in_a_job, self._run_widened)

    def lora_state(self) -> Hashable:
        return self._webui.wanted_loras()

    def merge_loras(self, before_writing: Callable[[], None]) -> bool:
        if layers := self._webui.unmerged_layers(self.module):
            before_writing()
            # On the CPU an older torch cannot multiply fp16, and a WebUI takes that failure for a merge.
            self.check_devices(list(self.module.parameters()))
            self._webui.merge_loras(layers)
        return bool(layers)

    def check_job(self) -> None:
        self._webui.check_job()

    def check_devices(self, tensors: Sequence[torch.Tensor]) -> None:
        if any(with_index(device) != self.device for device in {x.device for x in tensors}):
            raise Fallback(_OFF_THE_DEVICE, is_temporary=True)

    def _run_as_in_a_job(self, call: Any) -> Outputs:
        with tiled(call.options):
            return self._webui.run_as_in_a_job(self.module, call)

    def _run_widened(self, call: Any) -> Outputs:
        with tiled(call.options), self._webui.in_fp32(self.module):
            return self._webui.run(self.module, call)


class WebUIDecoder(WebUIModule):
    """A VAE decoder, which has a precision of its own."""

    def precision(self) -> Precision:
        """The VAE's precision, which the WebUI widens when it has seen NaN."""
        dtype = next(self.module.parameters()).dtype
        for precision in Precision:
            if precision.dtype == dtype:
                return precision
        raise EngineError(f"The VAE is in {dtype}, in which no engine computes.")

    def choice(self, binding: Binding) -> Choice:
        """Only an engine of the VAE's precision will do, since users widen a VAE because it overflows."""
        return Choice(self.precision(), only_faster=super().choice(binding).only_faster)

    def check_job(self) -> None:
        """Neither hypernetworks nor LoRAs reach the VAE."""

    def _run_as_in_a_job(self, call: Any) -> Outputs:
        with self._webui.decoder_casts():
            return self._run_widened(call.map(lambda x: x.to(self.precision().dtype)))

    def _run_widened(self, call: Any) -> Outputs:
        return [type(self.module).forward(self.module, call.lead)]


class WebUITinyDecoder(WebUIDecoder):
    def _run_widened(self, call: Any) -> Outputs:
        """The graph is diffusers' too, whose image lies between -1 and 1."""
        return [2 * image - 1 for image in super()._run_widened(call)]


def runtime_problem(device: torch.device) -> str | None:
    """Why no engine can run on this installation, with the remedy."""
    try:
        open_backends("auto", device)
    except EngineError as error:
        return " ".join(filter(None, [_install.failure(), str(error)]))
    return None
