"""Calibration: measures the activations that enter each layer while a short DDIM sampler runs on PyTorch."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from ..._base.device import torch_memory_errors
from ..._base.errors import EngineError
from ..._base.progress import Progress
from ..._models.denoiser import Conditioning, Denoiser, DenoiserCall
from ..._models.storages import quantisable_layers
from ..reference import Reference
from .conditioning import CalibrationSet

_STEPS = 6
_CFG_SCALE = 5.0
_FLOW_SHIFT = 3.0
_FEWEST_RUNS, _MOST_RUNS = 2, 8
_CPU_BUDGET = 2e12
"""The limit on parameters times latent pixels, over all runs. One run of SD 1.5 at 512x512 exceeds it."""


@dataclass
class ActivationStats:
    """The statistics of one layer's input, with a value for each channel."""

    peak: torch.Tensor
    power: torch.Tensor
    """The mean square, summed over calls."""
    calls: int = 1


@torch.no_grad()
def calibrate(
    architecture: Denoiser,
    reference: Reference,
    like: DenoiserCall,
    prompts: CalibrationSet,
    progress: Progress,
) -> dict[str, ActivationStats]:
    """Returns the statistics of each layer that may be quantised and that ran."""
    runs, calls = _MOST_RUNS, itertools.count()
    if like.latent.device.type == "cpu":
        affordable = int(_CPU_BUDGET / architecture.parameter_count / like.shape.cells)
        runs = max(_FEWEST_RUNS, min(runs, affordable))

    def denoise(call: DenoiserCall) -> torch.Tensor:
        progress.report(next(calls) / (runs * _STEPS), f"Calibrating on {prompts.source}")
        return reference.run(call)[0]

    with _observed(_candidates(architecture, reference.module)) as stats, torch_memory_errors():
        for seed, pair in zip(range(runs), itertools.cycle(prompts.pairs)):
            _sample(denoise, architecture, like, pair, seed)
    if not stats or not all(each.power.isfinite().all() for each in stats.values()):
        raise EngineError(
            "The model cannot be calibrated: on PyTorch it gave NaN, or ran none of its layers.",
            remedy="Check that it generates without an engine.",
        )
    return stats


def _sample(
    denoise: Callable[[DenoiserCall], torch.Tensor],
    architecture: Denoiser,
    like: DenoiserCall,
    pair: Sequence[Conditioning],
    seed: int,
) -> None:
    """Samples one image with guidance, so that the model sees the latents that it would in a job.

    `like` gives the size, the device, the inputs of graph options, and further channels such as a mask.
    """
    like, axis = like.rows(len(like.latent) - 1, len(like.latent)), architecture.channel_axis
    device, channels = like.latent.device, min(architecture.in_channels, architecture.out_channels)
    start, further = like.latent.float().tensor_split([channels], axis)
    x = torch.randn(start.shape, generator=torch.Generator().manual_seed(seed)).to(device)
    context, y, mask = (
        None if rows[0] is None else torch.cat(rows).to(device).float() for rows in zip(*pair, strict=True)
    )
    assert context is not None
    like = replace(like.padded(2), context=context, y=y, mask=mask)

    predicts_noise, levels = None, _noise_levels(architecture.is_flow)
    for (timestep, signal, noise), (_, next_signal, next_noise) in itertools.pairwise(levels):
        timesteps = torch.full(like.timesteps.shape, timestep, device=device)
        call = replace(like, latent=torch.cat([torch.cat([x, further], axis)] * 2), timesteps=timesteps)
        unguided, prompted = denoise(call).float().narrow(axis, 0, channels).chunk(2)
        guided = torch.lerp(unguided, prompted, _CFG_SCALE)
        if predicts_noise is None:  # A checkpoint does not say, but an epsilon model first echoes its input.
            predicts_noise = bool(torch.cosine_similarity(unguided.flatten(), x.flatten(), 0) > 0.8)
        if predicts_noise:
            clean = (x - noise * guided) / signal
        else:
            clean = (x if architecture.is_flow else signal * x) - noise * guided
        x = next_signal * clean + next_noise * (x - signal * clean) / noise


def _noise_levels(is_flow: bool) -> list[tuple[float, float, float]]:
    """Returns the timestep, alpha and sigma of each step, and last those of the clean image."""
    times = torch.linspace(0.999, 0.03, _STEPS)
    if is_flow:
        noise = _FLOW_SHIFT * times / (1 + (_FLOW_SHIFT - 1) * times)
        levels = 1000 * noise, 1 - noise, noise
    else:
        timesteps = (1000 * times).round()
        kept = (1 - torch.linspace(0.00085**0.5, 0.012**0.5, 1000) ** 2).cumprod(0)[timesteps.long()]
        levels = timesteps, kept.sqrt(), (1 - kept).sqrt()
    return [*zip(*(each.tolist() for each in levels), strict=True), (0.0, 1.0, 0.0)]


def _candidates(architecture: Denoiser, module: torch.nn.Module) -> dict[str, torch.nn.Module]:
    modules = {name: layer for name, layer in module.named_modules() if hasattr(layer, "weight")}
    wanted = set(quantisable_layers(architecture))
    return {
        ours: modules[theirs] for ours, theirs in architecture.layer_names(modules).items() if ours in wanted
    }


@contextlib.contextmanager
def _observed(layers: Mapping[str, torch.nn.Module]) -> Iterator[dict[str, ActivationStats]]:
    stats: dict[str, ActivationStats] = {}

    def observe(name: str, layer: Any, arguments: tuple[torch.Tensor, ...]) -> None:
        x = arguments[0].float()
        is_image = layer.weight.ndim == 4
        axes = (0, 2, 3) if is_image else tuple(range(x.ndim - 1))
        peak, power = x.abs().amax(axes).cpu(), x.square().mean(axes).cpu()
        if old := stats.get(name):
            stats[name] = ActivationStats(torch.maximum(old.peak, peak), old.power + power, old.calls + 1)
        else:
            stats[name] = ActivationStats(peak, power)

    with contextlib.ExitStack() as hooks:
        for name, layer in layers.items():
            hooks.enter_context(layer.register_forward_pre_hook(functools.partial(observe, name)))
        yield stats
