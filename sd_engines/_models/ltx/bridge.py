"""diffusers' own LTX-Video: how it is built, run, and called by a pipeline."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from ..._base.errors import EngineError
from ..bridge import Bridge, Translation, on_meta_device, with_weights
from ..call import Outputs, require
from ..denoiser import DenoiserCall

if TYPE_CHECKING:
    from .architecture import LTX

_POSITION_UNITS = (20, 2048, 2048)
"""The seconds, pixels down and pixels across at which a position reaches 1."""
EXAMPLE_STEPS = (8 / 25, 32, 32)


class LTXBridge(Bridge["LTX"]):
    model: "LTX"

    @property
    def has_own_code(self) -> bool:
        return bool(self.model.most_views)

    def build_module(self, weights: Mapping[str, torch.Tensor]) -> torch.nn.Module:
        from diffusers import LTXVideoTransformer3DModel

        if self.model.most_views:
            raise EngineError("diffusers has no multi-view LTX-Video.")
        config = {
            "in_channels": self.model.in_channels,
            "out_channels": self.model.out_channels,
            "num_attention_heads": self.model.heads,
            "attention_head_dim": self.model.head_width,
            "cross_attention_dim": self.model.width,
            "num_layers": self.model.depth,
            "norm_eps": self.model.eps,
            "caption_channels": self.model.context_width,
        }
        module: torch.nn.Module = on_meta_device(lambda: LTXVideoTransformer3DModel(**config))
        return with_weights(module, dict(weights))

    def run_module(self, module: Any, call: DenoiserCall, dtype: torch.dtype) -> Outputs:
        batch, views = call.lead.shape[:2]
        (result,) = module(
            hidden_states=call.latent.flatten(0, 1).to(dtype),
            encoder_hidden_states=call.context.to(dtype),
            timestep=call.timesteps.flatten(0, 1),
            encoder_attention_mask=call.mask,
            rope_interpolation_scale=EXAMPLE_STEPS,
            return_dict=False,
            **dict(zip(("num_frames", "height", "width"), self.model.grid(call.shape), strict=True)),
            **({"n_view": views} if self.model.most_views else {}),
        )
        return [(result["video"] if self.model.most_views else result).unflatten(0, (batch, views))]

    def translate(
        self,
        module: Any,
        hidden_states: torch.Tensor,
        encoder_hidden_states: torch.Tensor,
        timestep: torch.Tensor,
        encoder_attention_mask: torch.Tensor | None = None,
        num_frames: int = 0,
        height: int = 0,
        width: int = 0,
        rope_interpolation_scale: Sequence[float] | None = None,
        video_coords: torch.Tensor | None = None,
        n_view: int = 1,
        return_dict: bool = True,
    ) -> Translation:
        from diffusers.models.modeling_outputs import Transformer2DModelOutput

        context = require(
            "encoder_hidden_states", encoder_hidden_states, "batch", "length", self.model.context_width
        )
        batch, length, _ = context.shape
        latent = require("hidden_states", hidden_states, batch * n_view, "tokens", self.model.in_channels)
        tokens = latent.shape[1]
        mask = context.new_ones(batch, length) if encoder_attention_mask is None else encoder_attention_mask
        if video_coords is None:
            grid = num_frames, height, width
            positions = scaled_positions(grid, rope_interpolation_scale, latent.device)
        else:  # frames that guide the video come on top of its own
            height, width = (len(video_coords[0, axis].unique()) for axis in (1, 2))
            grid = math.ceil(tokens / (height * width)), height, width
            positions = torch.stack([video_coords[:, i] / unit for i, unit in enumerate(_POSITION_UNITS)], -1)
        if positions.shape[1] != tokens or timestep.numel() not in (len(latent), len(latent) * tokens):
            raise EngineError(f"The positions or the timesteps do not fit the {tokens} tokens.")
        if n_view > max(1, self.model.most_views):
            raise EngineError(
                f"The model's config allows {max(1, self.model.most_views)} views, not {n_view}."
            )
        call = self.model.call_at(
            latent.unflatten(0, (batch, n_view)),
            _by_frame(timestep.float().reshape(batch, n_view, -1), grid[0]),
            context,
            require("encoder_attention_mask", mask.float(), batch, length),
            positions,
            grid,
        )

        def finish(outputs: Outputs) -> object:
            video = outputs[0].flatten(0, 1)
            sample = {"video": video} if self.model.most_views else video
            return Transformer2DModelOutput(sample=sample) if return_dict else (sample,)

        return Translation(call, finish)


def scaled_positions(
    grid: Sequence[int], steps: Sequence[float] | None, device: torch.device
) -> torch.Tensor:
    """Returns positions of [1, tokens, 3]. `steps` are the seconds and pixels from one token to the next."""
    axes = [torch.arange(size, dtype=torch.float32, device=device) for size in grid]
    if steps is not None:
        axes = [axis * step / unit for axis, step, unit in zip(axes, steps, _POSITION_UNITS, strict=True)]
    return torch.stack(torch.meshgrid(*axes, indexing="ij"), -1).view(1, -1, 3)


def _by_frame(timesteps: torch.Tensor, frames: int) -> torch.Tensor:
    """Reduces image-to-video's timestep for each token to one for each frame, if that is exact."""
    if timesteps.shape[2] % frames == 0:
        by_frame = timesteps.view(*timesteps.shape[:2], frames, -1)
        if by_frame.shape[-1] == 1 or (by_frame == by_frame[..., :1]).all():
            return by_frame[..., 0]
    return timesteps
