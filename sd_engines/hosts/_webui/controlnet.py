"""Turns a WebUI's call to a ControlNet into its engine's call."""

from typing import Any

import torch

from ..._models.call import Outputs
from ..._models.denoiser import Denoiser, DenoiserCall
from .._ldm.controlnet import controlnet_call
from .adapter import Adapter


def run_controlnet(
    adapter: Adapter,
    controlnet: Any,
    x: torch.Tensor,
    hint: torch.Tensor,
    timesteps: torch.Tensor,
    context: torch.Tensor,
    y: torch.Tensor | None,
    tasks: list[int] | None = None,
) -> Outputs | None:
    """Returns the unscaled residuals, with the middle block's last, or None when PyTorch must run.

    `tasks` has the control types that sd-webui-controlnet gives a Union.
    """

    def make_call(architecture: Denoiser) -> DenoiserCall:
        hints = adapter.servers[controlnet].hints
        return controlnet_call(architecture, controlnet, hints, x, hint, timesteps, context, y, tasks)

    return adapter.run(controlnet, make_call)
