"""Flux.1 in Forge and Forge Neo, and Flux.2 in Neo, which builds both from one class.

The engine takes over once the host has cut the latent and any reference images into tokens with positions.
"""

from typing import Any

import torch

from ..._models import flux
from ..._models.bridge import Translation
from ..._models.call import Outputs
from ..._models.denoiser import DenoiserCall
from ..._models.model import Model
from ..._weights.lazy import Weights
from .._ldm.transformers import flux_arguments, read_flux
from .translator import Translator


class Flux(Translator[flux.Flux]):
    family = "Flux"
    class_path = "backend.nn.flux.IntegratedFluxTransformer2DModel"
    methods = ("inner_forward", "forward_orig")
    first_layer = "img_in"

    @classmethod
    def read(cls, module: Any, weights: Weights) -> Model | None:
        rope, is_flux2 = module.pe_embedder, getattr(module, "global_modulation", False)
        return read_flux(weights, rope.axes_dim, rope.theta, is_flux2)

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
        method = getattr(type(module), self.method_of(type(module)))
        return [method(module, *flux_arguments(self.model, call, dtype))]
