"""ComfyUI's diffusion transformers."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from comfy.ldm.common_dit import pad_to_patch_size

from ..._models import anima, flux, sd3, wan, z_image
from ..._models.bridge import Translation
from ..._models.call import Outputs
from ..._models.denoiser import DenoiserCall
from ..._models.latent_dit import patches_of
from ..._models.model import Model
from ..._weights.lazy import Weights
from .._ldm.control import Control
from .._ldm.options import check_options
from .._ldm.transformers import (
    anima_arguments,
    flux_arguments,
    padded_tokens,
    read_flux,
    read_z_image,
    translate_latent,
    z_image_arguments,
)
from .audit import AUDIT
from .translator import Translator

_Options = Mapping[str, Any]


class SD3(Translator):
    class_path = "comfy.ldm.modules.diffusionmodules.mmdit.OpenAISignatureMMDITWrapper"
    method = "forward"

    @classmethod
    def read(cls, module: Any, weights: Weights) -> Model | None:
        return sd3.read_checkpoint(weights)

    def translate(
        self,
        _module: object,
        x: torch.Tensor,
        timesteps: torch.Tensor,
        context: torch.Tensor,
        y: torch.Tensor,
        transformer_options: _Options,
    ) -> Translation:
        check_options(transformer_options, AUDIT, self.noun)
        return Translation(DenoiserCall.checked(self.architecture, x, timesteps, context, y), lambda x: x[0])

    @classmethod
    def run(cls, module: Any, model: Any, call: DenoiserCall, dtype: torch.dtype) -> Outputs:
        cast = call.map(lambda x: x.to(dtype))
        return [type(module).forward(module, cast.latent, call.timesteps, cast.context, cast.y)]


class Flux(Translator):
    """Flux.1 and Flux.2, from the point at which ComfyUI has made tokens of the image and its references."""

    class_path = "comfy.ldm.flux.model.Flux"
    method = "forward_orig"

    @classmethod
    def read(cls, module: Any, weights: Weights) -> Model | None:
        params = module.params
        return read_flux(weights, params.axes_dim, params.theta, params.global_modulation)

    def translate(
        self,
        _module: object,
        img: torch.Tensor,
        img_ids: torch.Tensor,
        txt: torch.Tensor,
        txt_ids: torch.Tensor,
        timesteps: torch.Tensor,
        transformer_options: _Options,
        y: torch.Tensor | None = None,
        guidance: torch.Tensor | None = None,
        control: Control | None = None,
    ) -> Translation:
        in_the_ids = dict.fromkeys(("rope_options", "reference_image_num_tokens"))
        check_options({**transformer_options, **in_the_ids}, AUDIT, self.noun)
        model: flux.Flux = self.architecture
        if width := model.label_width:
            y = img.new_zeros(len(img), width) if y is None else y[:, :width]
        call = model.call_at(img, img_ids, txt, txt_ids, timesteps, y, guidance)

        def residuals(name: str, depth: int) -> list[torch.Tensor]:
            """A ControlNet may leave out blocks, and adds nothing to the tokens of reference images."""
            given, shape = (control or {}).get(name, [])[:depth], (*img.shape[:2], model.width)
            padded = [
                img.new_zeros(()).expand(shape) if x is None else padded_tokens(x, call)
                for x in (*given, *[None] * (depth - len(given)))
            ]
            return padded if any(x is not None for x in given) else []

        double, single = residuals("input", model.double_depth), residuals("output", model.single_depth)
        return Translation(model.with_control(call, double, single), lambda outputs: outputs[0])

    @classmethod
    def run(cls, module: Any, model: flux.Flux, call: DenoiserCall, dtype: torch.dtype) -> Outputs:
        extra, depth = call.map(lambda x: x.to(dtype)).extra, model.double_depth
        residuals = [extra.get(f"control.{index}") for index in range(len(model.blocks))]
        control = {"input": residuals[:depth], "output": residuals[depth:]}
        return [type(module).forward_orig(module, *flux_arguments(model, call, dtype), control)]


class _LatentDiT(Translator):
    """A transformer that ComfyUI calls with a latent, which it pads to whole patches."""

    def _translation(self, x: torch.Tensor, options: _Options, *others: object) -> Translation:
        check_options(options, AUDIT, self.noun)
        return translate_latent(self.architecture, pad_to_patch_size, x, *others)


class ZImage(_LatentDiT):
    class_path = "comfy.ldm.lumina.model.NextDiT"
    mark = "cap_pad_token"
    settings: ClassVar = {"z_image_modulation": True, "pad_tokens_multiple": 32, "time_scale": 1000}

    @classmethod
    def read(cls, module: Any, weights: Weights) -> Model | None:
        return read_z_image(module, weights)

    def translate(
        self,
        _module: object,
        x: torch.Tensor,
        timesteps: torch.Tensor,
        context: torch.Tensor,
        transformer_options: _Options,
        num_tokens: object = None,  # which the model never reads
    ) -> Translation:
        return self._translation(x, transformer_options, timesteps, context)

    @classmethod
    def run(cls, module: Any, model: z_image.ZImage, call: DenoiserCall, dtype: torch.dtype) -> Outputs:
        latent, sigmas, caption = z_image_arguments(model, call, dtype)
        length = caption.shape[1]
        result = type(module)._forward(module, latent, sigmas, caption, length, transformer_options={})
        return [padded_tokens(patches_of(result[:, :, None]), call)]


class Anima(_LatentDiT):
    class_path = "comfy.ldm.anima.model.Anima"
    settings: ClassVar = {
        "rope_t_extrapolation_ratio": 1,
        "rope_h_extrapolation_ratio": 4,
        "rope_w_extrapolation_ratio": 4,
        "rope_enable_fps_modulation": False,
    }

    @classmethod
    def read(cls, module: Any, weights: Weights) -> Model | None:
        return anima.read_checkpoint(weights)

    def translate(
        self,
        _module: object,
        x: torch.Tensor,
        timesteps: torch.Tensor,
        context: torch.Tensor,
        transformer_options: _Options,
    ) -> Translation:
        return self._translation(x, transformer_options, timesteps, context)

    @classmethod
    def run(cls, module: Any, model: anima.Anima, call: DenoiserCall, dtype: torch.dtype) -> Outputs:
        *arguments, mask = anima_arguments(model, call, dtype)
        return [patches_of(type(module)._forward(module, *arguments, None, mask))]


class Wan(_LatentDiT):
    class_path = "comfy.ldm.wan.model.WanModel"
    settings: ClassVar = {"patch_size": (1, 2, 2), "eps": 1e-6}

    @classmethod
    def read(cls, module: Any, weights: Weights) -> Model | None:
        return wan.read_checkpoint(weights, wan.Wan(head_width=module.dim // module.num_heads))

    def translate(
        self,
        _module: object,
        x: torch.Tensor,
        timestep: torch.Tensor,
        context: torch.Tensor,
        transformer_options: _Options,
        clip_fea: torch.Tensor | None = None,
        denoise_mask: object = None,  # which is in the timesteps by now
    ) -> Translation:
        image = clip_fea if self.architecture.image_width else None
        return self._translation(x, transformer_options, timestep, context, image)

    @classmethod
    def run(cls, module: Any, model: wan.Wan, call: DenoiserCall, dtype: torch.dtype) -> Outputs:
        cast, timesteps = call.map(lambda x: x.to(dtype)), call.extra.get(wan.RUN_TIMESTEPS, call.timesteps)
        arguments = model.unpatchified(cast.latent, call), timesteps, cast.context, cast.extra.get(wan.IMAGE)
        return [patches_of(type(module)._forward(module, *arguments, transformer_options={}))]
