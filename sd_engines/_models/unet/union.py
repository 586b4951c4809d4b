"""diffusers' ControlNet Union, which is a ControlNet with a task embedding and a fusion of control images.

Both of those stay on PyTorch. The fusion reads the latent, so it runs at every step.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from ..._base.errors import EngineError
from ..bridge import Encode, Translation
from ..call import Outputs
from ..denoiser import DenoiserCall
from .bridge import UNetBridge, controlnet_output, label_of


class UnionBridge(UNetBridge):
    def with_hints_encoded(self, module: Any, arguments: dict[str, Any], encode: Encode) -> dict[str, Any]:
        if module.config.controlnet_conditioning_channel_order != "rgb":
            raise EngineError("A ControlNet Union takes its control images only in RGB.")
        encoder, like = module.controlnet_cond_embedding, arguments["sample"]
        return arguments | {
            "controlnet_cond": [encode(encoder, x, like) for x in arguments["controlnet_cond"]]
        }

    def translate(  # type: ignore[override]
        self,
        module: Any,
        sample: torch.Tensor,
        timestep: Any,
        encoder_hidden_states: torch.Tensor,
        controlnet_cond: Sequence[torch.Tensor],
        control_type: torch.Tensor,
        control_type_idx: Sequence[int],
        conditioning_scale: float | Sequence[float] = 1.0,
        class_labels: torch.Tensor | None = None,
        added_cond_kwargs: Mapping[str, torch.Tensor] | None = None,
        from_multi: bool = False,
        guess_mode: bool = False,
        return_dict: bool = True,
    ) -> Translation:
        """Translates a call whose `controlnet_cond` is encoded already."""
        tasks = module.control_type_proj(control_type.flatten()).reshape(len(sample), -1)
        call = DenoiserCall.checked(
            self.model,
            sample,
            timestep,
            encoder_hidden_states,
            label_of(module, class_labels, added_cond_kwargs),
            embedding=module.control_add_embedding(tasks.to(sample.dtype)),
        )
        if not isinstance(conditioning_scale, Sequence):
            conditioning_scale = [conditioning_scale] * len(controlnet_cond)
        # Several images are weighted as they are fused. A single one's scale applies to the residuals.
        is_single = from_multi or len(control_type_idx) == 1
        weights = [1.0] * len(conditioning_scale) if is_single else conditioning_scale
        scale = conditioning_scale[0] if is_single else 1.0
        hint = _fused(module, sample, list(zip(controlnet_cond, control_type_idx, weights, strict=False)))

        def finish(residuals: Outputs) -> object:
            return controlnet_output(module, residuals, scale, guess_mode, return_dict)

        call = replace(call, hint_sources=tuple(zip(controlnet_cond, weights, strict=False)))
        return Translation(call.with_hint(self.model, hint), finish)


def _fused(
    module: Any, latent: torch.Tensor, images: Sequence[tuple[torch.Tensor, int, float]]
) -> torch.Tensor:
    """Sums the encoded images, of which each comes with its task and its weight.

    A small transformer reads the mean of each image and of the latent, and gives each image an offset.
    """
    means = [weight * (image.mean((2, 3)) + module.task_embedding[task]) for image, task, weight in images]
    tokens = torch.stack([*means, module.conv_in(latent).mean((2, 3))], dim=1)
    for layer in module.transformer_layes:
        tokens = layer(tokens)
    offsets = module.spatial_ch_projs(tokens[:, :-1])[..., None, None].unbind(1)
    terms = [weight * (image + offset) for (image, _, weight), offset in zip(images, offsets, strict=True)]
    return torch.stack(terms).sum(0)
