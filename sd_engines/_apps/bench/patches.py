"""The measurement behind --patches: how much of an engine's speed-up is left under each patch.

Each patch is diffusers' own, on a UNet that goes through `accelerate`, so the host's work counts too. It is
timed against the same patched UNet on PyTorch, in turn with the plain pair.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from statistics import median
from typing import Any

import torch

from ..._base.device import timed
from ..._base.errors import EngineError
from ..._base.progress import Progress
from ..._models.denoiser import DenoiserCall
from ..._runtime.reference import library_module, reference_dtype
from ..._runtime.self_check import relative_error
from ...hosts._diffusers.pipeline import accelerate, hooked_models, restore
from .engine import LoadedEngine
from .harness import warm_step

_IMAGE_WIDTH, _IMAGE_TOKENS = 1024, 4


@dataclass(eq=False)
class _Pipeline:
    """The least of a pipeline: a UNet, which a job calls with the same arguments at every step."""

    unet: Any
    call: DenoiserCall
    conditions: dict[str, Any] = field(default_factory=dict)

    @torch.no_grad()
    def __call__(self, steps: int = 1) -> list[torch.Tensor]:
        call, dtype = self.call, self.unet.dtype
        arguments = call.latent.to(dtype), call.timesteps, call.context.to(dtype)
        labels = None if call.y is None else call.y.to(dtype)
        step = partial(self.unet, *arguments, class_labels=labels, added_cond_kwargs=self.conditions)
        return [step().sample for _ in range(steps)][-1:]


def _ip_adapter(pipe: _Pipeline) -> None:
    from diffusers.models.attention_processor import IPAdapterAttnProcessor2_0
    from diffusers.models.embeddings import ImageProjection, MultiIPAdapterImageProjection

    unet, width = pipe.unet, pipe.call.context.shape[2]
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        for name, layer in list(unet.named_modules()):
            if name.endswith("attn2"):
                layer.set_processor(IPAdapterAttnProcessor2_0(layer.inner_dim, width, (_IMAGE_TOKENS,)))
        projection = ImageProjection(_IMAGE_WIDTH, width, _IMAGE_TOKENS)
        image = torch.randn(len(pipe.call.latent), 1, _IMAGE_WIDTH)
    unet.encoder_hid_proj = MultiIPAdapterImageProjection([projection])
    unet.register_to_config(encoder_hid_dim_type="ip_image_proj")
    like = unet.conv_in.weight
    torch.nn.Module.to(unet, like.device, like.dtype)  # diffusers' own `to` warns of every cast
    unet.eval().requires_grad_(False)
    pipe.conditions["image_embeds"] = [image.to(like)]


def _freeu(pipe: _Pipeline) -> None:
    pipe.unet.enable_freeu(s1=0.9, s2=0.2, b1=1.5, b2=1.6)


def _tiling(pipe: _Pipeline) -> None:
    for layer in pipe.unet.modules():
        if isinstance(layer, torch.nn.Conv2d):
            layer.padding_mode = "circular"


def _pag(pipe: _Pipeline) -> None:
    """Perturbs the middle block's self-attention for a third row of each image, as the pipelines do."""
    from diffusers.models.attention_processor import PAGCFGIdentitySelfAttnProcessor2_0

    for name, layer in list(pipe.unet.mid_block.named_modules()):
        if name.endswith("attn1"):
            layer.set_processor(PAGCFGIdentitySelfAttnProcessor2_0())
    images = (len(pipe.call.latent) + 1) // 2
    pipe.call = pipe.call.padded(3 * images)


PATCHES: Mapping[str, Callable[[_Pipeline], None]] = {
    "IP-Adapter": _ip_adapter,
    "FreeU": _freeu,
    "tiling": _tiling,
    "PAG": _pag,
}


@dataclass(frozen=True)
class PatchedStep:
    patch: str
    error: float
    speedups: Sequence[float]
    """The speed-up over PyTorch with the same patch, in each round."""
    plain_speedups: Sequence[float]

    @property
    def shares(self) -> list[float]:
        """The share of the plain engine's speed-up that is left, in each round."""
        return [ours / plain for ours, plain in zip(self.speedups, self.plain_speedups, strict=True)]

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"speedup": median(self.speedups), "share": median(self.shares)}

    def row(self) -> tuple[str, str]:
        shares = self.shares
        kept = f"{median(shares):.0%} ({min(shares):.0%} to {max(shares):.0%})"
        plain = f"the plain engine's {median(self.plain_speedups):.2f}x"
        return (
            f"With {self.patch}",
            f"{median(self.speedups):.2f}x eager, {kept} of {plain}; error {self.error:.1e}",
        )


def measure_patches(loaded: LoadedEngine, names: Sequence[str], progress: Progress) -> list[PatchedStep]:
    harness, recipe, call = loaded.harness, loaded.engine.recipe, loaded.dispatcher.call
    assert isinstance(call, DenoiserCall)
    binding, device = harness.binding, harness.binding.device
    binding.unload()

    def pipeline(patch: str | None) -> _Pipeline:
        pipe = _Pipeline(
            library_module(binding.model, device, reference_dtype(device, recipe.precision)), call
        )
        if patch:
            PATCHES[patch](pipe)
        return pipe

    pairs = {patch: (pipeline(patch), pipeline(patch)) for patch in (None, *names)}
    errors = {}
    speedups, plain_speedups = ({patch: list[float]() for patch in names} for _ in range(2))
    try:
        for patch, (eager, served) in pairs.items():
            progress.report(1, f"Exporting for {patch or 'the plain UNet'}")
            accelerate(served, recipe.backend, loaded.store.root, str(recipe.precision))
            errors[patch] = relative_error(*(warm_step(each, device)[0] for each in (served, eager)))
            (report,) = (each.report for each in hooked_models(served))
            if report.reasons or not report.engines:
                raise EngineError(f"With {patch or 'no patch'}, the UNet {report.summary()}.")
        for number in range(harness.rounds):
            progress.report(1, f"Timing the patches, round {number + 1} of {harness.rounds}")
            for patch in names:
                # The times that are nearly equal stand side by side, so a drifting machine moves both.
                plain, patched = pairs[None], pairs[patch]
                turn = (plain[0], patched[0], patched[1], plain[1])
                order = reversed(turn) if number % 2 else turn
                seconds = {each: timed(partial(each, harness.steps), device)[1] for each in order}
                for results, (eager, served) in ((speedups, patched), (plain_speedups, plain)):
                    results[patch].append(seconds[eager] / seconds[served])
    finally:
        for _, served in pairs.values():
            restore(served)
    return [PatchedStep(patch, errors[patch], speedups[patch], plain_speedups[patch]) for patch in names]
