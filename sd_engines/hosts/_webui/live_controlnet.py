"""A WebUI's ControlNet as a `LiveModule`, be it an ordinary one, a Union or a Control-LoRA."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch

from ..._base.errors import EngineError, Fallback
from ..._models.architecture import Architecture
from ..._models.call import Outputs
from ..._models.denoiser import DenoiserCall
from ..._models.model import Model
from ..._models.unet.embeddings import TASK_EMBEDDING, embedding_given
from ..._models.unet.reading import read_module
from ..._runtime.reference import Reference
from ..._runtime.self_check import Unchecked
from .._server.layer_watch import LayerWatch
from . import control_lora
from .live import WebUIModule, runtime_problem
from .webui import WebUI


def live_controlnet(module: torch.nn.Module, webui: WebUI, name: str | None) -> WebUIModule:
    kind = WebUIControlLora if control_lora.low_rank_layers(module) else WebUIControlNet
    return kind(module, webui, name)


class WebUIControlNet(WebUIModule):
    """In a self-check, a Union takes its engine's call, whose task is embedded already."""

    def _run_as_in_a_job(self, call: DenoiserCall) -> Outputs:
        with self._taking(call):
            return super()._run_as_in_a_job(call)

    def _run_widened(self, call: DenoiserCall) -> Outputs:
        with self._taking(call):
            return super()._run_widened(call)

    def _taking(self, call: DenoiserCall) -> AbstractContextManager[None]:
        return embedding_given(self.module, "time_embed", TASK_EMBEDDING, call.embedding)


class WebUIControlLora(WebUIControlNet):
    """Its weights are merged for the engine, and again whenever the UNet's have changed."""

    derives_weights = True
    may_park_weights = False

    def watch_layers(self) -> LayerWatch:
        tables = [lender._parameters for lender in self._lenders()]
        return self._webui.audit.watch(self.module, tables)

    def read(self) -> Model:
        if problem := runtime_problem(self.device):
            raise EngineError(problem)
        tensors = control_lora.merged_tensors(self.module, self.device, self.precision().dtype)
        return replace(read_module(self.module, tensors=tensors), name=self._name)

    def reference(self, architecture: Architecture) -> Reference:
        """sd-webui-controlnet takes the UNet's weights away again after each job."""
        try:
            for layer in control_lora.low_rank_layers(self.module).values():
                control_lora.base_weight(layer)
        except Fallback as fallback:
            raise Unchecked(fallback.reason) from None
        return super().reference(architecture)

    def tensors(self) -> list[torch.Tensor]:
        return [*super().tensors(), *(lender.weight for lender in self._lenders())]

    def source_tensors(self) -> list[torch.Tensor]:
        return self.tensors()

    def check_devices(self, tensors: Sequence[torch.Tensor]) -> None:
        """The UNet's weights may be anywhere, as when they are parked for its own engine."""
        super().check_devices(super().tensors())

    def _lenders(self) -> list[Any]:
        lenders = map(control_lora.lender_of, control_lora.low_rank_layers(self.module).values())
        return [lender for lender in lenders if lender is not None]
