"""diffusers' own Anima: how it is built, run, and called by a pipeline."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch.nn import functional

from ..._base.errors import EngineError
from ..bridge import Bridge, Translation, on_meta_device, with_weights
from ..call import Outputs, require
from ..denoiser import DenoiserCall
from ..latent_dit import LAST_TIMESTEP, PATCH, PIXELS_PER_PATCH, as_returned, patches_of
from ..mmdit import IMAGE_LAYERS

if TYPE_CHECKING:
    from .architecture import Anima


class AnimaBridge(Bridge["Anima"]):
    model: "Anima"

    def build_module(self, weights: Mapping[str, torch.Tensor]) -> torch.nn.Module:
        """diffusers resizes a padding mask with torchvision. Without that, the mask is a latent channel."""
        from diffusers.models.transformers import transformer_cosmos as cosmos

        model = self.model
        takes_mask = hasattr(cosmos, "transforms") and model.in_channels > model.out_channels
        config = {
            "in_channels": model.in_channels // PIXELS_PER_PATCH - takes_mask,
            "out_channels": model.out_channels // PIXELS_PER_PATCH,
            "num_attention_heads": model.heads,
            "attention_head_dim": model.head_width,
            "num_layers": model.depth,
            "mlp_ratio": model.mlp_width / model.width,
            "text_embed_dim": model.context_width,
            "adaln_lora_dim": model.modulation_rank,
            "max_size": (1, 2048, 2048),
            "rope_scale": model.rope_scales,
            "concat_padding_mask": takes_mask,
            "extra_pos_embed_type": None,
        }
        module: torch.nn.Module = on_meta_device(lambda: cosmos.CosmosTransformer3DModel(**config))
        for name, layer in module.named_modules():
            if name.endswith(IMAGE_LAYERS[3:]):
                vars(layer)["eps"] = model.qk_eps
        return with_weights(module, dict(weights))

    def run_module(self, module: Any, call: DenoiserCall, dtype: torch.dtype) -> Outputs:
        latent, context = self.model.unpatchified(call.latent, call).to(dtype), call.context.to(dtype)
        sigmas = call.timesteps / LAST_TIMESTEP
        if not module.config.concat_padding_mask:
            return [patches_of(module(latent, sigmas, context).sample)]
        # The module takes one mask for the whole batch.
        batch = len(latent) if (latent[:, -1] == latent[:1, -1]).all() else 1
        pieces = zip(*(x.split(batch) for x in (latent, sigmas, context)), strict=True)
        results = [module(x[:, :-1], *rest, padding_mask=x[:1, -1]).sample for x, *rest in pieces]
        return [patches_of(torch.cat(results))]

    def translate(
        self,
        module: Any,
        hidden_states: torch.Tensor,
        timestep: torch.Tensor,
        encoder_hidden_states: torch.Tensor,
        fps: float | None = None,
        padding_mask: torch.Tensor | None = None,
        return_dict: bool = True,
    ) -> Translation:
        """The frame rate changes nothing in a single frame."""
        axes = "batch", module.config.in_channels, "frames", "height", "width"
        latent = require("hidden_states", hidden_states, *axes)
        batch, _, frames, *sides = latent.shape
        if max(sides) // PATCH > max(module.rope.max_size):
            raise EngineError(f"The model's config allows no latent of {sides[1]}x{sides[0]}.")
        if module.config.concat_padding_mask:
            mask = functional.interpolate(
                require("padding_mask", padding_mask, 1, 1, "height", "width"), sides
            )
            latent = torch.cat([latent, mask[:, :, None].to(latent).expand(batch, 1, frames, -1, -1)], 1)
        call = self.model.call_at(latent, timestep, encoder_hidden_states)
        return Translation(call, lambda out: as_returned(self.model.unpatchified(out[0], call), return_dict))
