"""Reads the `control` argument of a UNet's call in the Forge family and in ComfyUI.

It has lists of finished residuals, which the UNet takes from the end.
"""

from collections.abc import Iterable, Mapping

import torch

from ..._models.denoiser import Denoiser, DenoiserCall, Residuals

Control = Mapping[str, list[torch.Tensor | None]]


def with_control(call: DenoiserCall, architecture: Denoiser, control: Control) -> DenoiserCall:
    """Adds the residuals to the call, and leaves the lists alone, since PyTorch may yet run it."""
    sites = _sites(architecture)

    def taken(name: str) -> Residuals:
        pairs = zip(sites[name], reversed(control.get(name, [])), strict=False)
        return {site: residual for site, residual in pairs if residual is not None}

    return call.with_residuals(architecture, {**taken("output"), **taken("middle")}, taken("input"))


def use_up(architecture: Denoiser, control: Control) -> None:
    """Empties the lists as the UNet does: a wrapper that calls it again with them gets no control."""
    for name, sites in _sites(architecture).items():
        del control.get(name, [])[-len(list(sites)) :]


def _sites(architecture: Denoiser) -> dict[str, Iterable[int]]:
    middle = len(architecture.residuals) - 1
    return {"input": range(middle), "middle": [middle], "output": range(middle)[::-1]}
