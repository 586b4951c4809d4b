"""Turns a WebUI's call to a ControlNet into its engine's call."""

import torch

from ..._models.call import Outputs
from ..._models.denoiser import Denoiser, DenoiserCall
from .adapter import Adapter


def run_controlnet(
    adapter: Adapter,
    controlnet: torch.nn.Module,
    x: torch.Tensor,
    hint: torch.Tensor,
    timesteps: torch.Tensor,
    context: torch.Tensor,
    y: torch.Tensor | None,
) -> Outputs | None:
    """Returns the unscaled residuals, with the middle block's last, or None when PyTorch must run."""

    def make_call(architecture: Denoiser) -> DenoiserCall:
        call = DenoiserCall.checked(
            architecture, x, timesteps, context, y if architecture.label_width else None
        )
        encoder, hints = controlnet.get_submodule("input_hint_block"), adapter.servers[controlnet].hints
        return call.with_hint(
            architecture, hints.encode(lambda hint: encoder(hint, None, None), hint, like=x)
        )

    return adapter.run(controlnet, make_call)
