"""diffusers' own Z-Image: how it is built, run, and called by a pipeline."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch.nn import functional

from ..._base.errors import EngineError
from ..bridge import Bridge, Translation, on_meta_device, with_weights
from ..call import Outputs, require
from ..denoiser import DenoiserCall
from ..latent_dit import LAST_TIMESTEP, PIXELS_PER_PATCH, as_returned, patches_of
from ..mmdit import IMAGE_LAYERS
from .graph import filled_length

if TYPE_CHECKING:
    from .architecture import ZImage


class ZImageBridge(Bridge["ZImage"]):
    model: "ZImage"

    def build_module(self, weights: Mapping[str, torch.Tensor]) -> torch.nn.Module:
        from diffusers import ZImageTransformer2DModel

        model = self.model
        config = {
            "in_channels": model.in_channels // PIXELS_PER_PATCH,
            "dim": model.width,
            "n_layers": model.depth,
            "n_refiner_layers": model.refiner_depth,
            "n_heads": model.heads,
            "n_kv_heads": model.heads,
            "norm_eps": model.eps,
            "cap_feat_dim": model.context_width,
            "rope_theta": model.rope_theta,
            "axes_dims": model.rope_widths,
            "axes_lens": (1536, 512, 512),
        }
        module: torch.nn.Module = on_meta_device(lambda: ZImageTransformer2DModel(**config))
        for name in (f"{block}.attention.{norm}" for block in model.blocks for norm in IMAGE_LAYERS[3:]):
            vars(module.get_submodule(name))["eps"] = model.qk_eps
        return with_weights(module, dict(weights))

    def run_module(self, module: Any, call: DenoiserCall, dtype: torch.dtype) -> Outputs:
        captions, length = list(call.context.to(dtype)), call.context.shape[1]
        if call.mask is not None:
            counts = call.mask[:, -length:].sum(1).int().tolist()
            captions = [x[:count] for x, count in zip(captions, counts, strict=True)]
        images = list(self.model.unpatchified(call.latent, call).to(dtype))
        (results,) = module(images, (LAST_TIMESTEP - call.timesteps) / module.t_scale, captions, False)
        tokens = -patches_of(torch.stack(results))
        return [functional.pad(tokens, (0, 0, 0, call.latent.shape[1] - tokens.shape[1]))]

    def translate(
        self,
        module: Any,
        x: Sequence[torch.Tensor],
        t: torch.Tensor,
        cap_feats: Sequence[torch.Tensor],
        return_dict: bool = True,
    ) -> Translation:
        """Gives rows of unlike sizes calls of their own, since a mask would rule flash attention out."""
        if not len(x) or len(cap_feats) != len(x) or not all(map(torch.is_tensor, (*x, *cap_feats))):
            raise EngineError("Engines for Z-Image take one image and one caption for each row.")
        timesteps = require("t", LAST_TIMESTEP - (t * module.t_scale).float(), len(x))
        groups: dict[object, list[int]] = {}
        for row, (image, caption) in enumerate(zip(x, cap_feats, strict=True)):
            groups.setdefault((image.shape, filled_length(len(caption))), []).append(row)

        def call_for(rows: list[int]) -> DenoiserCall:
            model, own = self.model, torch.stack([timesteps[row] for row in rows])
            latent, captions = torch.stack([x[row] for row in rows]), [cap_feats[row] for row in rows]
            call = model.call_at(latent, own / LAST_TIMESTEP, captions)
            positions = model.positions(model.grid_of(call), call.context.shape[1], latent.device)
            turns = module.rope_embedder(positions.long()).expand(len(rows), -1, -1)
            return replace(call, timesteps=own, rope=(turns.real, turns.imag))

        calls = list(map(call_for, groups.values()))

        def finish(outputs: Outputs) -> object:
            images = itertools.chain(*(-x for x in map(self.model.unpatchified, outputs, calls)))
            by_row = dict(zip(itertools.chain(*groups.values()), images, strict=True))
            return as_returned([by_row[row] for row in range(len(x))], return_dict)

        return Translation(calls[0], finish, calls[1:])
