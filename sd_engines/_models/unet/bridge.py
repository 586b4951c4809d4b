"""diffusers' own UNet and ControlNet: how they are built, run, and called by a pipeline."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from ..._base.errors import EngineError
from ..._graphs.tiling import tiled
from ..bridge import Bridge, Encode, Translation, on_meta_device, with_weights
from ..call import Outputs, require
from ..denoiser import DenoiserCall
from .diffusers_format import checkpoint_names, config_for, has_class_embedding
from .embeddings import embedding_given

if TYPE_CHECKING:
    from .architecture import UNetArchitecture  # noqa: F401


class UNetBridge(Bridge["UNetArchitecture"]):
    def build_module(self, weights: Mapping[str, torch.Tensor]) -> torch.nn.Module:
        from diffusers import ControlNetModel, UNet2DConditionModel

        kind = ControlNetModel if self.model.is_controlnet else UNet2DConditionModel
        module: torch.nn.Module = on_meta_device(lambda: kind(**config_for(self.model)))
        if self.model.is_controlnet:
            module.controlnet_cond_embedding = torch.nn.Identity()  # a call's hint is encoded already
        names = checkpoint_names(module.state_dict())
        return with_weights(
            module, {theirs: weights[name] for name, theirs in names.items() if name in weights}
        )

    @staticmethod
    def run_module(module: Any, call: DenoiserCall, dtype: torch.dtype) -> Outputs:
        own_layer = "class_embedding" if has_class_embedding(module.config) else None
        with tiled(call.options), embedding_given(module, "time_embedding", own_layer, call.embedding):
            return _run(module, call, dtype)

    def with_hints_encoded(self, module: Any, arguments: dict[str, Any], encode: Encode) -> dict[str, Any]:
        hint = in_its_channel_order(module, arguments["controlnet_cond"])
        return arguments | {
            "controlnet_cond": encode(module.controlnet_cond_embedding, hint, arguments["sample"])
        }

    def translate(
        self,
        module: Any,
        sample: torch.Tensor,
        timestep: Any,
        encoder_hidden_states: torch.Tensor,
        class_labels: torch.Tensor | None = None,
        timestep_cond: torch.Tensor | None = None,
        added_cond_kwargs: Mapping[str, torch.Tensor] | None = None,
        down_block_additional_residuals: Sequence[torch.Tensor] | None = None,
        mid_block_additional_residual: torch.Tensor | None = None,
        down_intrablock_additional_residuals: Sequence[torch.Tensor] = (),
        controlnet_cond: torch.Tensor | None = None,
        conditioning_scale: Any = 1.0,
        guess_mode: bool = False,
        return_dict: bool = True,
    ) -> Translation:
        """Translates a call to a UNet, or to a ControlNet whose `controlnet_cond` is encoded already."""
        from diffusers.models.unets.unet_2d_condition import UNet2DConditionOutput

        call = DenoiserCall.checked(
            self.model,
            sample,
            timestep,
            encoder_hidden_states,
            label_of(module, class_labels, added_cond_kwargs),
            guidance=timestep_cond,
            embedding=_embedded_class(module, sample, class_labels) if self.model.takes_embedding else None,
        )
        if controlnet_cond is not None:
            return Translation(
                call.with_hint(self.model, controlnet_cond),
                lambda outputs: controlnet_output(
                    module, outputs, conditioning_scale, guess_mode, return_dict
                ),
            )

        control: dict[int, torch.Tensor] = {}
        if down_block_additional_residuals is not None:
            if mid_block_additional_residual is None:
                raise EngineError("A T2I-Adapter's features come in the deprecated way.")
            control |= enumerate([*down_block_additional_residuals, mid_block_additional_residual])
        sites, middle = self.model.adapter_sites, len(self.model.residuals) - 1
        for extra in down_intrablock_additional_residuals[len(sites) :][:1]:  # SDXL's has one for the middle
            if extra.shape == call.residual_shapes(self.model)[middle]:  # diffusers ignores any other
                control[middle] = control.get(middle, 0) + extra
        adapter = dict(zip(sites, down_intrablock_additional_residuals, strict=False))
        return Translation(
            call.with_residuals(self.model, control, adapter),
            lambda outputs: UNet2DConditionOutput(*outputs) if return_dict else tuple(outputs),
        )


def _run(module: Any, call: DenoiserCall, dtype: torch.dtype) -> Outputs:
    from diffusers import ControlNetModel

    arguments = call.latent.to(dtype), call.timesteps, call.context.to(dtype)
    extras: dict[str, object] = {"return_dict": False}
    if call.y is not None and module.config.addition_embed_type:
        # It joins the pooled text with the embedded sizes, which `y` holds already.
        extras["added_cond_kwargs"] = {"text_embeds": call.y.to(dtype), "time_ids": call.y[:, :0]}
    elif call.y is not None:
        extras["class_labels"] = call.y.to(dtype)
    if call.guidance is not None:
        extras["timestep_cond"] = call.guidance.to(dtype)
    if call.hint is not None:
        if module.config.global_pool_conditions:
            raise EngineError("This ControlNet gives only the means of its residuals.")
        # Once its hint is fused and its task embedded, a Union is an ordinary ControlNet.
        forward = module if call.embedding is None else functools.partial(ControlNetModel.forward, module)
        skips, middle = forward(*arguments, in_its_channel_order(module, call.hint.to(dtype)), **extras)
        return *skips, middle
    if call.control:
        extras["down_block_additional_residuals"] = call.control[:-1]
        extras["mid_block_additional_residual"] = call.control[-1]
    return tuple(module(*arguments, **extras))


def label_of(
    module: Any, class_labels: torch.Tensor | None, conditions: Mapping[str, torch.Tensor] | None
) -> torch.Tensor | None:
    """Returns the `y` that a pipeline's arguments stand for."""
    if module.config.addition_embed_type:
        return with_sizes(module, conditions or {})
    return class_labels if module.config.class_embed_type == "projection" else None


def _embedded_class(unet: Any, latent: torch.Tensor, labels: torch.Tensor | None) -> torch.Tensor:
    if labels is None:
        raise EngineError(
            "class_labels is missing.", remedy="Pass it, since this UNet has a class embedding."
        )
    if any(hasattr(layer, "base_layer") for layer in unet.class_embedding.modules()):
        raise EngineError("A LoRA changes the class embedding.", remedy="Fuse it, and unload its weights.")
    embedding: torch.Tensor = torch.atleast_2d(unet.get_class_embed(latent, labels))
    return embedding


def in_its_channel_order(controlnet: Any, image: torch.Tensor) -> torch.Tensor:
    return image.flip(1) if controlnet.config.controlnet_conditioning_channel_order == "bgr" else image


def with_sizes(module: Any, conditions: Mapping[str, torch.Tensor]) -> torch.Tensor:
    """Returns SDXL's `y`, which joins the pooled text embedding with the embedded sizes."""
    from diffusers.models.embeddings import get_timestep_embedding

    pooled = require("text_embeds", conditions.get("text_embeds"), "batch", "width")
    if "time_ids" not in conditions:
        raise EngineError("time_ids is missing.", remedy="Pass it in added_cond_kwargs.")
    width = module.config.addition_time_embed_dim
    sizes = get_timestep_embedding(conditions["time_ids"].flatten(), width, True, 0)
    return torch.cat([pooled, sizes.reshape(len(pooled), -1)], dim=1)


def controlnet_output(
    module: Any, residuals: Outputs, scale: Any, is_guessing: bool, return_dict: bool
) -> object:
    """Scales or pools an engine's residuals, and packs them as the module's `forward` does."""
    from diffusers.models.controlnets.controlnet import ControlNetOutput

    scales = [scale] * len(residuals)
    if module.config.global_pool_conditions:
        residuals = [x.mean(dim=(2, 3), keepdim=True) for x in residuals]
    elif is_guessing:
        scales = list(torch.logspace(-1, 0, len(residuals), device=residuals[0].device) * scale)
    *skips, middle = (x * each for x, each in zip(residuals, scales, strict=True))
    return ControlNetOutput(skips, middle) if return_dict else (skips, middle)
