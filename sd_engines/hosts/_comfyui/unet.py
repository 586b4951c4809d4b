"""ComfyUI's UNet, with the patches that graph options reproduce, and its ControlNet."""

from collections.abc import Mapping
from typing import Any

import torch

from ..._models.bridge import Translation
from ..._models.call import Outputs
from ..._models.denoiser import DenoiserCall
from ..._models.model import Model
from ..._models.unet.embeddings import TASK_EMBEDDING, embedding_given
from ..._models.unet.reading import read_module
from ..._weights.lazy import Weights
from .._ldm.control import Control, use_up, with_control
from .._ldm.controlnet import controlnet_call
from .._ldm.freeu import BuiltInFreeU, is_freeu
from .._ldm.options import check_options
from .._server.server import ModuleServer
from .audit import AUDIT
from .ip_adapter import IPAdapter, is_ip_adapter
from .translator import Translator


class UNet(Translator):
    class_path = "comfy.ldm.modules.diffusionmodules.openaimodel.UNetModel"
    noun = "UNet"

    def __init__(self, server: ModuleServer) -> None:
        super().__init__(server)
        self._freeu: dict[object, BuiltInFreeU] = {}
        self._ip_adapter = IPAdapter()

    @classmethod
    def read(cls, module: Any, weights: Weights) -> Model:
        return read_module(module, tensors=weights)

    def translate(
        self,
        _module: object,
        x: torch.Tensor,
        timesteps: torch.Tensor,
        context: torch.Tensor,
        transformer_options: Mapping[str, Any],
        y: torch.Tensor | None = None,
        control: Control | None = None,
        crossattn_controlnet: object = None,  # which only a ControlNet reads
    ) -> Translation:
        architecture, options = self.architecture, transformer_options
        call = DenoiserCall.checked(architecture, x, timesteps, context, y)
        call = with_control(call, architecture, control or {})
        patches, replaced = (dict(options.get(name) or {}) for name in ("patches", "patches_replace"))
        if len(of_blocks := patches.get("output_block_patch", ())) == 1 and is_freeu(of_blocks[0]):
            (patch,) = patches.pop("output_block_patch")
            call = self._freeu.setdefault(patch, BuiltInFreeU(patch)).extend(call, architecture)
        if replaced.get("attn2") and all(map(is_ip_adapter, replaced["attn2"].values())):
            call = self._ip_adapter.extend(call, architecture, replaced.pop("attn2"), options)
        check_options({**options, "patches": patches, "patches_replace": replaced}, AUDIT)

        def finish(outputs: Outputs) -> torch.Tensor:
            use_up(architecture, control or {})
            return outputs[0]

        return Translation(call, finish)

    @classmethod
    def run(cls, module: Any, model: Any, call: DenoiserCall, dtype: torch.dtype) -> Outputs:
        cast = call.map(lambda x: x.to(dtype))
        return [type(module)._forward(module, cast.latent, call.timesteps, cast.context, cast.y, None, {})]


class ControlNet(Translator):
    class_path = "comfy.cldm.cldm.ControlNet"
    noun, method = "ControlNet", "forward"

    @classmethod
    def read(cls, module: Any, weights: Weights) -> Model:
        return read_module(module, tensors=weights)

    def translate(
        self,
        module: torch.nn.Module,
        x: torch.Tensor,
        hint: torch.Tensor,
        timesteps: torch.Tensor,
        context: torch.Tensor,
        y: torch.Tensor | None = None,
        control_type: list[int] | None = None,
    ) -> Translation:
        arguments = x, hint, timesteps, context, y, control_type or []
        call = controlnet_call(self.architecture, module, self.server.hints, *arguments)
        return Translation(call, lambda outputs: {"middle": [outputs[-1]], "output": list(outputs[:-1])})

    @classmethod
    def run(cls, module: Any, model: Any, call: DenoiserCall, dtype: torch.dtype) -> Outputs:
        cast = call.map(lambda x: x.to(dtype))
        with embedding_given(module, "time_embed", TASK_EMBEDDING, cast.embedding):
            residuals = type(module).forward(
                module, cast.latent, cast.hint, call.timesteps, cast.context, cast.y
            )
        return [*residuals["output"], *residuals["middle"]]
