"""diffusers' own Wan: how it is built, run, and called by a pipeline."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from ..._base.errors import EngineError
from ..bridge import Bridge, Translation, on_meta_device, with_weights
from ..call import Outputs
from ..denoiser import DenoiserCall
from ..latent_dit import PIXELS_PER_PATCH, as_returned, patches_of
from .graph import IMAGE, RUN_TIMESTEPS

if TYPE_CHECKING:
    from .architecture import Wan

TEXT_LENGTH = 512
"""The length to which pipelines pad a prompt, and by which diffusers tells it from CLIP's tokens."""


class WanBridge(Bridge["Wan"]):
    model: "Wan"

    def build_module(self, weights: Mapping[str, torch.Tensor]) -> torch.nn.Module:
        from diffusers import WanTransformer3DModel

        model, tensors = self.model, self.model.to_library(weights)
        config = {
            "num_attention_heads": model.heads,
            "attention_head_dim": model.head_width,
            "in_channels": model.in_channels // PIXELS_PER_PATCH,
            "out_channels": model.out_channels // PIXELS_PER_PATCH,
            "text_dim": model.context_width,
            "freq_dim": model.time_width,
            "ffn_dim": model.mlp_width,
            "num_layers": model.depth,
            "eps": model.eps,
            "image_dim": model.image_width or None,
            "added_kv_proj_dim": model.width if model.attends_to_image_apart else None,
            "pos_embed_seq_len": model.image_positions or None,
        }
        module: Any = on_meta_device(lambda: WanTransformer3DModel(**config))
        rope = type(module.rope)(model.head_width, module.rope.patch_size, module.rope.max_seq_len)
        module.rope = rope.to(tensors["proj_out.bias"].device)  # Its tables are not among the weights.
        built: torch.nn.Module = with_weights(module, tensors)
        return built

    def run_module(self, module: Any, call: DenoiserCall, dtype: torch.dtype) -> Outputs:
        timesteps, image = call.timesteps, call.extra.get(IMAGE)
        if (by_run := call.extra.get(RUN_TIMESTEPS)) is not None:
            timesteps = by_run.repeat_interleave(call.latent.shape[1] // by_run.shape[1], 1)
        if image is not None:  # The module takes the first and the last frame as two rows.
            rows = len(image) * (2 if self.model.image_positions else 1)
            image = image.reshape(rows, -1, image.shape[2]).to(dtype)
        latent = self.model.unpatchified(call.latent, call).to(dtype)
        return [patches_of(module(latent, timesteps, call.context.to(dtype), image).sample)]

    def translate(
        self,
        module: Any,
        hidden_states: torch.Tensor,
        timestep: torch.Tensor,
        encoder_hidden_states: torch.Tensor,
        encoder_hidden_states_image: torch.Tensor | None = None,
        return_dict: bool = True,
    ) -> Translation:
        model, image = self.model, encoder_hidden_states_image
        if model.image_positions and image is not None and len(image) % 2 == 0:
            image = image.reshape(len(image) // 2, -1, image.shape[-1])
        if timestep.ndim == 2 and timestep.device.type == "cpu":
            timestep = _by_frame(timestep, hidden_states.shape[2])
        call = model.call_at(hidden_states, timestep, encoder_hidden_states, image)
        if model.attends_to_image_apart and call.context.shape[1] != TEXT_LENGTH:
            raise EngineError(
                f"diffusers takes the last {TEXT_LENGTH} tokens for the prompt, which has another length.",
                remedy="Leave max_sequence_length as it is.",
            )
        if max(model.grid_of(call)) > module.rope.max_seq_len:
            raise EngineError(f"The model's config allows no video of {call.shape.size}.")
        # Ways to extend a video, such as RIFLEx, change the module's tables.
        tables = (x[:, :, 0, start::2].float() for start, x in enumerate(module.rope(hidden_states)))
        call = replace(call, rope=tuple(x.expand(len(call.latent), -1, -1) for x in tables))
        return Translation(call, lambda out: as_returned(model.unpatchified(out[0], call), return_dict))


def _by_frame(timesteps: torch.Tensor, frames: int) -> torch.Tensor:
    """Keeps one timestep for each frame, if that is exact. On a GPU, finding out would cost a wait."""
    if timesteps.shape[1] % frames:
        return timesteps
    by_frame = timesteps.unflatten(1, (frames, -1))
    return by_frame[..., 0] if (by_frame == by_frame[..., :1]).all() else timesteps
