"""Connects an adapter to AUTOMATIC1111's WebUI.

The WebUI's own `sd_unet` slot is used for its dropdown alone. An `SdUnet` would park the UNet on the CPU,
where an engine on the GPU cannot share its weights; is not told which UNet was called; and is not always
put back after a change of checkpoint. So we wrap the UNet classes' `forward`, and likewise that of
SD3's transformer, which never goes through the slot.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from ldm.modules.diffusionmodules import openaimodel as ldm_unet
from modules import script_callbacks, sd_models
from sgm.modules.diffusionmodules import openaimodel as sgm_unet

from ..._models.denoiser import DenoiserCall
from .._server.wrapping import wrap
from .._webui.adapter import Adapter
from .._webui.controlnet import run_controlnet
from .._webui.hooks import (
    patch_in,
    register_callbacks,
    release_before,
    serve_decoders,
    serve_layers,
    wrap_if_present,
)
from . import controlnet
from .control_lora import reading_old_weights
from .webui import A1111

_DECODERS = (
    "ldm.modules.diffusionmodules.model.Decoder",
    "sgm.modules.diffusionmodules.model.Decoder",
    "modules.models.sd3.sd3_impls.VAEDecoder",
)


def register() -> None:
    register_callbacks(_patched_in_adapter())
    # Whichever of the two extensions loads first, the other is there by the first step.
    script_callbacks.on_cfg_denoiser(
        lambda _params: _wrap_controlnets(sys.modules.get(controlnet.MODEL_MODULE))
    )


@functools.cache
def _patched_in_adapter() -> Adapter:
    adapter = Adapter(A1111())

    def forward(original: Callable[..., Any], unet: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        noise = _run_unet(adapter, unet, *args, **kwargs)
        return original(unet, *args, **kwargs) if noise is None else noise

    def call(original: Callable[..., Any], unet: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        has_units = controlnet.is_its_forward(vars(unet).get("forward"))
        if not has_units:
            return original(unet, *args, **kwargs)
        with reading_old_weights(adapter, unet):
            if not (unet._forward_hooks or unet._forward_pre_hooks) and adapter.may_serve(unet):
                return controlnet.run_with_units(adapter, unet, *args, **kwargs)
            return original(unet, *args, **kwargs)

    def forward_sd3(
        original: Callable[..., Any],
        transformer: torch.nn.Module,
        x: torch.Tensor,
        t: torch.Tensor,
        y: torch.Tensor | None = None,
        context: torch.Tensor | None = None,
        **others: Any,
    ) -> Any:
        velocity = _run_unet(adapter, transformer, x, t, context, y, **others)
        return original(transformer, x, t, y=y, context=context, **others) if velocity is None else velocity

    patch_in(adapter)
    wrap_if_present("modules.models.sd3.mmdit.MMDiT.forward", forward_sd3)
    serve_decoders(adapter, *_DECODERS)
    for unet_class in (ldm_unet.UNetModel, sgm_unet.UNetModel):
        serve_layers(adapter, unet_class)
        wrap(unet_class, "forward", forward)
        wrap(unet_class, "__call__", call)
    release_before(adapter, sd_models, "send_model_to_cpu")
    release_before(adapter, sd_models, "send_model_to_trash")
    return adapter


def _run_unet(
    adapter: Adapter,
    unet: torch.nn.Module,
    x: torch.Tensor,
    timesteps: Any = None,
    context: Any = None,
    y: torch.Tensor | None = None,
    **others: object,
) -> torch.Tensor | None:
    outputs = adapter.run(
        unet,
        lambda architecture: DenoiserCall.checked(architecture, x, timesteps, context, y),
        lambda: adapter.webui.audit.check_arguments(others),
    )
    return outputs[0] if outputs else None


@functools.cache
def _wrap_controlnets(model_code: Any) -> None:
    def forward(
        original: Callable[..., Any],
        model: torch.nn.Module,
        x: torch.Tensor,
        hint: torch.Tensor,
        timesteps: torch.Tensor,
        context: torch.Tensor,
        y: torch.Tensor | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        tasks = args[0] if args else kwargs.get("control_type")
        residuals = run_controlnet(_patched_in_adapter(), model, x, hint, timesteps, context, y, tasks)
        return list(residuals or original(model, x, hint, timesteps, context, y, *args, **kwargs))

    if hasattr(model_code, "ControlNet"):
        wrap(model_code.ControlNet, "forward", forward)
