"""diffusers' own Flux: how it is built, run, and called by a pipeline."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from ..._base.errors import EngineError
from ..bridge import Bridge, Translation, on_meta_device, with_weights
from ..call import Outputs
from ..denoiser import DenoiserCall
from .graph import CONTROL, SINGLE_CONTROL, TIME_FACTOR

if TYPE_CHECKING:
    from .architecture import Flux


class FluxBridge(Bridge["Flux"]):
    model: "Flux"

    def build_module(self, weights: Mapping[str, torch.Tensor]) -> torch.nn.Module:
        return with_weights(on_meta_device(self._new_module), self.model.to_library(weights))

    def run_module(self, module: Any, call: DenoiserCall, dtype: torch.dtype) -> Outputs:
        model = self.model
        image_ids, text_ids = model.example_ids(call.shape, call.latent.device)
        arguments: dict[str, object] = {}
        if call.y is not None:
            arguments["pooled_projections"] = call.y.to(dtype)
        if call.guidance is not None:
            arguments["guidance"] = call.guidance / TIME_FACTOR
        for option, name in ((CONTROL, "block"), (SINGLE_CONTROL, "single_block")):
            if option in call.options:
                residuals = [call.extra[each].to(dtype) for each in model.residual_names(option)]
                arguments[f"controlnet_{name}_samples"] = residuals
        (result,) = module(
            hidden_states=call.latent.to(dtype),
            encoder_hidden_states=call.context.to(dtype),
            timestep=call.timesteps / TIME_FACTOR,
            img_ids=image_ids,
            txt_ids=text_ids,
            return_dict=False,
            **arguments,
        )
        return [result]

    def translate(
        self,
        module: Any,
        hidden_states: torch.Tensor,
        encoder_hidden_states: torch.Tensor,
        timestep: torch.Tensor,
        img_ids: torch.Tensor,
        txt_ids: torch.Tensor,
        pooled_projections: torch.Tensor | None = None,
        guidance: torch.Tensor | None = None,
        controlnet_block_samples: Sequence[torch.Tensor] | None = None,
        controlnet_single_block_samples: Sequence[torch.Tensor] | None = None,
        controlnet_blocks_repeat: bool = False,
        return_dict: bool = True,
    ) -> Translation:
        model, dtype = self.model, hidden_states.dtype
        call = model.call_at(
            hidden_states,
            img_ids[0] if img_ids.ndim == 3 else img_ids,  # diffusers reads only the first row's
            encoder_hidden_states,
            txt_ids[0] if txt_ids.ndim == 3 else txt_ids,
            timestep.to(dtype),
            pooled_projections,
            None if guidance is None else guidance.to(dtype),
        )
        call = model.with_control(
            call,
            _for_each_block(controlnet_block_samples, model.double_depth, controlnet_blocks_repeat),
            _for_each_block(controlnet_single_block_samples, model.single_depth, False),
        )
        return Translation(call, lambda out: self._output(*out) if return_dict else tuple(out))

    def _output(self, sample: torch.Tensor) -> object:
        from diffusers.models.modeling_outputs import Transformer2DModelOutput

        return Transformer2DModelOutput(sample)

    def _new_module(self) -> torch.nn.Module:
        from diffusers import FluxTransformer2DModel

        module: torch.nn.Module = FluxTransformer2DModel(
            **self._common_config(), pooled_projection_dim=self.model.label_width
        )
        return module

    def _common_config(self) -> dict[str, Any]:
        model = self.model
        return {
            "in_channels": model.in_channels,
            "out_channels": model.out_channels,
            "num_layers": model.double_depth,
            "num_single_layers": model.single_depth,
            "attention_head_dim": model.head_width,
            "num_attention_heads": model.heads,
            "joint_attention_dim": model.context_width,
            "guidance_embeds": model.embeds_guidance,
            "axes_dims_rope": model.rope_widths,
        }


def _for_each_block(given: Sequence[torch.Tensor] | None, depth: int, repeats: bool) -> list[torch.Tensor]:
    """Spreads a ControlNet's residuals over the blocks, which share them if it has fewer."""
    if given is None:
        return []
    if not len(given):
        raise EngineError("A list of ControlNet residuals is empty.", remedy="Leave it out.")
    interval = math.ceil(depth / len(given))
    return [given[index % len(given) if repeats else index // interval] for index in range(depth)]
