"""Flux.1 in Forge and Forge Neo, and Flux.2 in Neo, which builds both from one class.

The engine takes over once the host has cut the latent and any reference images into tokens with positions.
"""

from typing import Any

import torch

from ..._models import flux, flux2
from ..._models.bridge import Translation
from ..._models.call import Outputs
from ..._models.denoiser import DenoiserCall
from ..._models.model import Model
from ..._weights.lazy import Weights
from .translator import Translator

_TIME_FACTOR = 1000


class Flux(Translator[flux.Flux]):
    family = "Flux"
    class_path = "backend.nn.flux.IntegratedFluxTransformer2DModel"
    methods = ("inner_forward", "forward_orig")
    first_layer = "img_in"

    @classmethod
    def read(cls, module: Any, weights: Weights) -> Model | None:
        widths, theta = tuple(module.pe_embedder.axes_dim), module.pe_embedder.theta
        if getattr(module, "global_modulation", False):
            return flux2.read_checkpoint(weights, flux2.Flux2(rope_widths=widths, rope_theta=theta))
        return flux.read_checkpoint(weights, flux.Flux(rope_widths=widths, rope_theta=theta))

    def translate(
        self,
        _module: object,
        img: torch.Tensor,
        img_ids: torch.Tensor,
        txt: torch.Tensor,
        txt_ids: torch.Tensor,
        timesteps: torch.Tensor,
        y: torch.Tensor | None = None,
        guidance: torch.Tensor | None = None,
    ) -> Translation:
        call = self.model.call_at(img, img_ids, txt, txt_ids, timesteps, y, guidance)
        return Translation(call, lambda outputs: outputs[0])

    def run(self, module: Any, call: DenoiserCall, dtype: torch.dtype) -> Outputs:
        cast, batch = call.map(lambda x: x.to(dtype)), len(call.latent)
        ids = self.model.example_ids(call.shape, call.latent.device)
        image_ids, text_ids = (x.expand(batch, -1, -1) for x in ids)
        timesteps = call.timesteps / _TIME_FACTOR
        guidance = None if call.guidance is None else call.guidance / _TIME_FACTOR
        method = getattr(type(module), self.method_of(type(module)))
        return [method(module, cast.latent, image_ids, cast.context, text_ids, timesteps, cast.y, guidance)]
