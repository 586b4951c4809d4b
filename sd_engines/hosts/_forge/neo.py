"""Z-Image, Anima and Wan in Forge Neo."""

import inspect
from dataclasses import replace
from typing import Any

import torch

from ..._base.errors import EngineError, Fallback
from ..._models import anima, wan, z_image
from ..._models.bridge import Translation
from ..._models.call import Outputs, require
from ..._models.denoiser import DenoiserCall
from ..._models.latent_dit import LAST_TIMESTEP, PATCH, patches_of
from ..._models.model import Model
from ..._weights.lazy import Weights
from .._ldm.transformers import (
    anima_arguments,
    padded_tokens,
    read_z_image,
    translate_latent,
    z_image_arguments,
)
from .._server.audit import check_settings
from .._server.recognised import attributes_set
from .fork import code
from .translator import Translator


class ZImage(Translator[z_image.ZImage]):
    family = "Z-Image"
    class_path = "backend.nn.lumina.NextDiT"
    first_layer = "t_embedder"

    @classmethod
    def read(cls, module: Any, weights: Weights) -> Model | None:
        if "cap_pad_token" not in weights:  # Lumina 2
            return None
        check_settings(module, {"patch_size": PATCH, "pad_tokens_multiple": 32, "time_scale": LAST_TIMESTEP})
        return read_z_image(module, weights)

    def translate(
        self, _module: object, x: torch.Tensor, timesteps: torch.Tensor, context: torch.Tensor
    ) -> Translation:
        _require_no_references()
        require("The latent", x, "batch", "channels", "height", "width")
        return translate_latent(self.model, code("backend.utils").pad_to_patch_size, x, timesteps, context)

    def run(self, module: Any, call: DenoiserCall, dtype: torch.dtype) -> Outputs:
        arguments = z_image_arguments(self.model, call, dtype)
        result = type(module).forward(module, *arguments, transformer_options={})
        return [padded_tokens(patches_of(result[:, :, None]), call)]


class Anima(Translator[anima.Anima]):
    """The engine gets the module's own RoPE tables, whose frequencies some releases round to fp16."""

    family = "Anima"
    class_path = "backend.nn.anima.Anima"
    first_layer = "x_embedder"

    @classmethod
    def read(cls, module: Any, weights: Weights) -> Model | None:
        check_settings(module, {"patch_spatial": PATCH, "patch_temporal": 1})
        return anima.read_checkpoint(weights)

    def translate(
        self, module: Any, x: torch.Tensor, timesteps: torch.Tensor, context: torch.Tensor
    ) -> Translation:
        _require_no_references()
        require("The latent", x, "batch", "channels", "frames", "height", "width")
        pad = code("backend.utils").pad_to_patch_size
        call, finish, _ = translate_latent(self.model, pad, x, timesteps, context)
        assert isinstance(call, DenoiserCall)
        tokens = x.new_empty(1, *self.model.grid_of(call), 0)
        without_fps = dict.fromkeys(
            {"fps"} & inspect.signature(module.pos_embedder.forward).parameters.keys()
        )
        rotations = module.pos_embedder(tokens, device=x.device, **without_fps)
        return Translation(_with_rotations(call, rotations[None]), finish)

    def run(self, module: Any, call: DenoiserCall, dtype: torch.dtype) -> Outputs:
        *arguments, mask = anima_arguments(self.model, call, dtype)
        with attributes_set([module.pos_embedder], forward=lambda *_, **__: _rotations(call)[0]):
            return [patches_of(type(module).forward(module, *arguments, padding_mask=mask))]


class Wan(Translator[wan.Wan]):
    """The engine takes over once Neo has joined any start image to the latent, and padded it."""

    family = "Wan"
    class_path = "backend.nn.wan.WanModel"
    methods = ("forward_orig",)
    first_layer = "patch_embedding"

    @classmethod
    def read(cls, module: Any, weights: Weights) -> Model | None:
        if getattr(module, "img_emb", None) is not None:
            raise Fallback("engines run no Wan model that reads CLIP's image tokens in this WebUI")
        return wan.read_checkpoint(
            weights, wan.Wan(head_width=module.dim // module.num_heads, eps=module.eps)
        )

    def translate(
        self, _module: object, x: torch.Tensor, t: torch.Tensor, context: torch.Tensor, freqs: torch.Tensor
    ) -> Translation:
        call = self.model.call_at(x, require("The timestep", t, "batch"), context)
        call = _with_rotations(call, freqs[:, :, 0])
        return Translation(call, lambda outputs: self.model.unpatchified(outputs[0], call))

    def run(self, module: Any, call: DenoiserCall, dtype: torch.dtype) -> Outputs:
        latent, freqs = self.model.unpatchified(call.latent, call).to(dtype), _rotations(call)[:, :, None]
        arguments = latent, call.timesteps, call.context.to(dtype)
        return [
            patches_of(type(module).forward_orig(module, *arguments, freqs=freqs, transformer_options={}))
        ]


def _require_no_references() -> None:
    """Neo hands a model its reference images in a global, so a call's arguments do not show them."""
    if code("backend.args").dynamic_args.get("ref_latents"):
        raise EngineError("The job has reference images, which engines do not take for this model.")


def _with_rotations(call: DenoiserCall, matrices: torch.Tensor) -> DenoiserCall:
    """Takes RoPE's tables from Neo's rotation matrices, of [batch or 1, tokens, pairs of channels, 2, 2]."""
    require("RoPE's table", matrices, "batch", *call.rope[0].shape[1:], 2, 2)
    tables = (matrices[..., row, 0].float().expand_as(call.rope[0]) for row in range(2))
    return replace(call, rope=tuple(tables))


def _rotations(call: DenoiserCall) -> torch.Tensor:
    cos, sin = call.rope
    return torch.stack([cos, -sin, sin, cos], -1).view(*cos.shape, 2, 2)
