"""ComfyUI's denoiser or ControlNet as a `LiveModule`."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ... import _install
from ..._base.device import with_index
from ..._base.errors import EngineError, Fallback
from ..._base.precision import FLOATS, Precision
from ..._models.architecture import Architecture
from ..._models.call import ModelCall, Outputs
from ..._models.model import Model
from ..._runtime.backends import open_backends
from ..._runtime.binding import Binding
from ..._runtime.dispatch import Choice
from ..._runtime.reference import Reference
from ..._weights.lazy import Weights
from .._ldm.kitchen import plain_tensors
from .._ldm.layers import UNetLayers
from .._ldm.options import check_layer_options
from .._ldm.structure import check_structure
from .._server.layer_watch import LayerWatch
from .._server.live_module import LiveModule, Patches
from .audit import AUDIT, ComfyTwin
from .translator import Translator
from .weights import in_floats, stored_tensors


class ComfyModule(LiveModule):
    may_park_weights = False  # ComfyUI keeps its own account of where they are

    def __init__(self, module: torch.nn.Module, translator: type[Translator]) -> None:
        super().__init__(module)
        self._translator = translator
        self.config: Mapping[str, Any] = {}
        """The arguments with which ComfyUI built a denoiser."""
        self.lead = torch.empty(0)
        """An empty tensor with the type and the device of the latest call's latent."""
        self.precision: Precision | None = None
        self.only_faster = True

    @property
    def device(self) -> torch.device:
        return with_index(self.lead.device)

    def choice(self, binding: Binding) -> Choice:
        precision = self.precision or binding.precision_beside(self.lead.dtype)
        return Choice(precision, only_faster=self.only_faster)

    def audit(self) -> Patches | None:
        AUDIT.check(self.module)
        if self._translator.noun != "transformer":
            check_structure(self.module, AUDIT.review(self.module).reads)
            return None
        for name, value in self._translator.settings.items():
            if (found := self.config.get(name)) != value:
                raise Fallback(f"the model has {name} {found}, which engines do not reproduce")
        ComfyTwin(self.module, self.config).check(self.module)
        return None

    def watch_layers(self) -> LayerWatch:
        return AUDIT.watch(self.module)

    def read(self) -> Model:
        try:
            open_backends("auto", self.device)
        except EngineError as error:
            raise EngineError(" ".join(filter(None, [_install.failure(), str(error)]))) from None
        AUDIT.check_weights(self.module)
        if (model := self._translator.read(self.module, Weights.of(stored_tensors(self.module)))) is None:
            raise EngineError("The transformer's layers are not those of a family that has engines.")
        return model

    def tensors(self) -> list[torch.Tensor]:
        return plain_tensors(stored_tensors(self.module).values())

    def reference(self, architecture: Architecture) -> Reference:
        module, dtype, run = self.module, self.lead.dtype, self._translator.run

        def run_widened(call: ModelCall) -> Outputs:
            with in_floats(module):
                return run(module, architecture, call, torch.float32)

        # On a CPU, the run that is timed is also the truth for an engine in floats.
        is_truth = (self.device.type, dtype) == ("cpu", torch.float32) and self.precision in FLOATS
        timed = run_widened if is_truth else lambda call: run(module, architecture, call, dtype)
        return Reference(f"ComfyUI's {self._translator.noun}", module, dtype, timed, run_widened)

    def check_devices(self, tensors: Sequence[torch.Tensor]) -> None:
        if any(with_index(device) != self.device for device in {x.device for x in tensors}):
            raise Fallback("ComfyUI keeps part of the model off the GPU to save memory", is_temporary=True)


class ComfyLayers(UNetLayers, ComfyModule):
    def __init__(self, module: torch.nn.Module, translator: type[Translator]) -> None:
        super().__init__(module, translator)
        self.audit_with(AUDIT, functools.partial(check_layer_options, AUDIT))

    def read(self) -> Model:
        return self.noting_layers(super().read())
