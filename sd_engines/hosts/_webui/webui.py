"""The interface that hides the differences between the WebUIs."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Hashable
from contextlib import AbstractContextManager

import torch

from ..._base.precision import Precision
from ..._models.architecture import Role, Upsampling
from ..._models.call import Outputs
from ..._models.denoiser import DenoiserCall
from .._server.recognised import Recogniser
from .audit import WebUIAudit
from .extensions import RECOGNISERS


class WebUI(ABC):
    """One kind of WebUI. A `module` is the UNet or a ControlNet, and SD3's transformer counts as a UNet."""

    upsampling: Upsampling
    audit: WebUIAudit
    recognisers: tuple[Recogniser, ...] = RECOGNISERS
    """They run in order, so that of a patch that is laid over another comes first."""
    runs_sd3_on_engines = False

    @property
    @abstractmethod
    def device(self) -> torch.device: ...

    @abstractmethod
    def precision(self) -> Precision:
        """The precision in which the loaded UNet computes."""

    @abstractmethod
    def loaded_unet(self) -> torch.nn.Module | None:
        """The loaded checkpoint's UNet, if there is one. This never starts loading a checkpoint."""

    @abstractmethod
    def loaded_decoder(self) -> torch.nn.Module | None:
        """The decoder of the VAE in use."""

    @abstractmethod
    def load_selected(self) -> None:
        """Loads the selected checkpoint, and takes back what the last job left, such as its refiner."""

    @abstractmethod
    def on_the_device(self, role: Role) -> AbstractContextManager[object]:
        """Puts the loaded UNet or VAE where a job would, with the extra networks that are active."""

    @abstractmethod
    def run(self, module: torch.nn.Module, call: DenoiserCall) -> Outputs:
        """Calls the `forward` of the module's class."""

    @abstractmethod
    def run_as_in_a_job(self, module: torch.nn.Module, call: DenoiserCall) -> Outputs:
        """Does `run` with the WebUI's casts. Raises `Unchecked` if that cannot be done outside a job."""

    def in_fp32(self, module: torch.nn.Module) -> AbstractContextManager[object]:
        """Keeps the host from rounding what `run` computes."""
        return contextlib.nullcontext()

    def decoder_casts(self) -> AbstractContextManager[object]:
        """The autocast context that a job decodes under."""
        return contextlib.nullcontext()

    def check_job(self) -> None:  # noqa: B027
        """Raises `Fallback` if no step may run on an engine, whatever the layers are. Each call asks this."""

    def wanted_loras(self) -> Hashable:
        """A value that changes whenever `merge_loras` has work to do. Each call asks for it."""
        return None

    def unmerged_layers(self, module: torch.nn.Module) -> list[torch.nn.Module]:
        """The layers that the WebUI would merge LoRAs into as they run. Under an engine they never run."""
        return []

    def merge_loras(self, layers: list[torch.nn.Module]) -> None:
        """Merges the wanted LoRAs into these layers, which are on the device."""
        raise NotImplementedError

    @abstractmethod
    def lora_fault(self, names: list[str]) -> str | None:
        """Why these LoRAs are not in the UNet after all. A host says that only on its console."""

    def offloads_after_a_pass(self) -> bool:
        return False
