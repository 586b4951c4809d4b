"""What ComfyUI's diffusion transformers and the Forge family's have in common.

Each `..._arguments` function turns an engine's call into the first arguments of the host's method, for a
self-check.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional

from ..._models import flux, flux2, z_image
from ..._models.bridge import Translation
from ..._models.call import Outputs
from ..._models.denoiser import DenoiserCall
from ..._models.flux.graph import TIME_FACTOR
from ..._models.latent_dit import LAST_TIMESTEP, PATCH, LatentDiT
from ..._models.model import Model
from ..._weights.lazy import Weights

PadToPatches = Callable[[torch.Tensor, tuple[int, int, int]], torch.Tensor]
"""The host's `pad_to_patch_size`."""


def read_flux(weights: Weights, rope_widths: Sequence[int], theta: float, is_flux2: bool) -> Model | None:
    """The hosts build Flux.1 and Flux.2 from one class."""
    if is_flux2:
        return flux2.read_checkpoint(weights, flux2.Flux2(rope_widths=tuple(rope_widths), rope_theta=theta))
    return flux.read_checkpoint(weights, flux.Flux(rope_widths=tuple(rope_widths), rope_theta=theta))


def read_z_image(module: Any, weights: Weights) -> Model | None:
    rope, block = module.rope_embedder, module.get_submodule("layers.0")
    usual = z_image.ZImage(
        rope_widths=tuple(rope.axes_dim),
        rope_theta=rope.theta,
        eps=block.ffn_norm1.eps,
        qk_eps=block.attention.q_norm.eps or torch.finfo(torch.float32).eps,
    )
    return z_image.read_checkpoint(weights, usual)


def translate_latent(model: Any, pad: PadToPatches, latent: torch.Tensor, *others: object) -> Translation:
    """Pads an image or a video to whole patches as the host does, and crops the result to its size again.

    `others` are the arguments that follow the latent in the `call_at` of the model, which is a `LatentDiT`.
    """
    is_video, (height, width) = latent.ndim == 5, latent.shape[-2:]
    call = model.call_at(pad(latent if is_video else latent[:, :, None], (1, PATCH, PATCH)), *others)

    def finish(outputs: Outputs) -> object:
        result = model.unpatchified(outputs[0], call)[..., :height, :width]
        return result if is_video else result[:, :, 0]

    return Translation(call, finish)


def flux_arguments(model: flux.Flux, call: DenoiserCall, dtype: torch.dtype) -> Sequence[torch.Tensor | None]:
    cast, ids = call.map(lambda x: x.to(dtype)), model.example_ids(call.shape, call.latent.device)
    image_ids, text_ids = (x.expand(len(call.latent), -1, -1) for x in ids)
    timesteps, guidance = (None if x is None else x / TIME_FACTOR for x in (call.timesteps, call.guidance))
    return cast.latent, image_ids, cast.context, text_ids, timesteps, cast.y, guidance


def z_image_arguments(model: LatentDiT, call: DenoiserCall, dtype: torch.dtype) -> Sequence[torch.Tensor]:
    """Returns the latent, the sigmas and the caption, without the places of the learned tokens."""
    assert call.mask is not None
    length = int(call.mask[0, -call.context.shape[1] :].sum())
    latent, caption = model.unpatchified(call.latent, call)[:, :, 0], call.context[:, :length]
    return latent.to(dtype), call.timesteps / LAST_TIMESTEP, caption.to(dtype)


def anima_arguments(model: LatentDiT, call: DenoiserCall, dtype: torch.dtype) -> Sequence[torch.Tensor]:
    """Returns the latent, the sigmas, the context and the padding mask, which extreme inputs fill too."""
    latent = model.unpatchified(call.latent, call).to(dtype)
    return latent[:, :-1], call.timesteps / LAST_TIMESTEP, call.context.to(dtype), latent[:, -1]


def padded_tokens(tokens: torch.Tensor, call: DenoiserCall) -> torch.Tensor:
    """Appends zeros to [batch, tokens, channels], up to the number of tokens in the call's latent."""
    missing = call.latent.shape[1] - tokens.shape[1]
    return functional.pad(tokens, (0, 0, 0, missing)) if missing > 0 else tokens
