"""LTX-Video's sizes and tensors, and the calls that its graph takes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from ..._base.profiles import Bounds, CallShape, Range
from ..._graphs import transformers as parts
from ..._graphs.builder import Graph
from ..._graphs.layers import Layers
from ..._graphs.ports import Sizes
from ..architecture import GraphSpec, Role, TensorShapes, affine
from ..call import Examples
from ..denoiser import Denoiser, DenoiserCall
from ..limits import Limits
from .bridge import EXAMPLE_STEPS, LTXBridge, scaled_positions
from .graph import LTXWriter

USUAL_FRAMES = Range(1, 49, 257)
USUAL_LIMIT_PX = 1280
STEP_PX, _STEP_FRAMES = 32, 8


@dataclass(frozen=True, kw_only=True)
class _Limits(Limits):
    most_views: int

    def corners(self, bounds: Bounds) -> list[Sizes]:
        corners = super().corners(bounds)
        tokens = [each["frames"] * each["height"] * each["width"] for each in corners]
        axes = zip(corners, tokens, (1, 1, tokens[2]), (1, self.most_views, self.most_views), strict=True)
        return [
            {**each, "tokens": count, "times": times, "views": views} for each, count, times, views in axes
        ]


@dataclass(frozen=True)
class LTX(Denoiser):
    heads: int = 32
    head_width: int = 64
    depth: int = 28
    in_channels: int = 128
    out_channels: int = 128
    context_width: int = 4096
    eps: float = 1e-6
    most_views: int = 0
    """The most views that a multi-view model takes, or 0 for any other model."""
    embeds_views: bool = False

    role = Role.DENOISER
    label_width = None
    is_flow = True
    channel_axis = -1
    never_quantised = ("*embed*", "view_ada.*", "caption_projection.*", "proj_*", "*.attn2.to_[kv]")

    @property
    def family(self) -> str:
        return "LTX-Video multi-view" if self.most_views else "LTX-Video"

    @property
    def width(self) -> int:
        return self.heads * self.head_width

    @property
    def settings(self) -> Sequence[object]:
        return self.heads, self.eps, self.most_views

    @cached_property
    def limits(self) -> Limits:
        tokens_per_cell = max(1, self.most_views) / (4 * 4 * _STEP_FRAMES)
        return _Limits(
            most_views=self.most_views,
            usual_context_length=256,
            usual_frames=USUAL_FRAMES,
            usual_limit_px=USUAL_LIMIT_PX,
            step_px=STEP_PX,
            step_frames=_STEP_FRAMES,
            peak_channels=6 * self.width * tokens_per_cell,
            # The margin is there because the frames and the sides are rounded up to whole tokens.
            peak_scores=1.25 * self.heads * tokens_per_cell**2,
        )

    @property
    def bridge(self) -> LTXBridge:
        return LTXBridge(self)

    @property
    def blocks(self) -> Sequence[str]:
        return [f"transformer_blocks.{index}" for index in range(self.depth)]

    def tensor_shapes(self) -> TensorShapes:
        width = self.width
        yield from affine("proj_in", width, self.in_channels)
        for name, inputs in (
            ("time_embed.emb.timestep_embedder", parts.TIME_WIDTH),
            ("caption_projection", self.context_width),
        ):
            yield from affine(f"{name}.linear_1", width, inputs)
            yield from affine(f"{name}.linear_2", width, width)
        yield from affine("time_embed.linear", 6 * width, width)
        if self.embeds_views:
            yield "view_embed", (self.most_views, width)
            yield from affine("view_ada.1", 6 * width, width)
        for index in range(self.depth):  # not `blocks`, a list that a damaged config can make endless
            block = f"transformer_blocks.{index}"
            yield f"{block}.scale_shift_table", (6, width)
            for attention in (f"{block}.attn1", f"{block}.attn2"):
                for layer in ("to_q", "to_k", "to_v", "to_out.0"):
                    yield from affine(f"{attention}.{layer}", width, width)
                yield from ((f"{attention}.{norm}.weight", (width,)) for norm in ("norm_q", "norm_k"))
            yield from affine(f"{block}.ff.net.0.proj", 4 * width, width)
            yield from affine(f"{block}.ff.net.2", width, 4 * width)
        yield "scale_shift_table", (2, width)
        yield from affine("proj_out", self.out_channels, width)

    def write(self, layers: Layers, spec: GraphSpec) -> Graph:
        return LTXWriter(self, layers, spec.stage or self.whole).finish()

    def example(self, shape: CallShape, device: torch.device) -> DenoiserCall:
        draw, grid, views = Examples(shape.unet_batch, device), self.grid(shape), max(1, self.most_views)
        return self.call_at(
            draw.noise(views, math.prod(grid), self.in_channels),
            draw.timesteps().view(-1, 1, 1).expand(-1, views, 1),
            draw.noise(shape.context_length, self.context_width),
            draw.mask(shape.context_length),
            scaled_positions(grid, EXAMPLE_STEPS, device),
            grid,
        )

    def calibration_call(self, job: DenoiserCall) -> DenoiserCall:
        """Returns an example, because the module takes positions and the job has only their RoPE tables."""
        return replace(self.example(job.shape, job.latent.device), options=job.options, extra=job.extra)

    def grid(self, shape: CallShape) -> tuple[int, int, int]:
        sizes = self.limits.sizes(shape)
        return sizes["frames"], sizes["height"], sizes["width"]

    def call_at(
        self,
        latent: torch.Tensor,
        timesteps: torch.Tensor,
        context: torch.Tensor,
        mask: torch.Tensor,
        positions: torch.Tensor,
        grid: tuple[int, int, int],
    ) -> DenoiserCall:
        """Makes a call whose tokens are at these positions, from which it computes the RoPE tables."""
        rates = 10_000.0 ** torch.linspace(0, 1, self.width // 6, device=latent.device) * math.pi / 2
        angles = (rates[:, None] * (positions[..., None, :] * 2 - 1)).flatten(2)
        angles = torch.nn.functional.pad(angles, (self.width % 6 // 2, 0))[:, None]
        cos, sin = (table.expand(*latent.shape[:3], -1) for table in (angles.cos(), angles.sin()))
        frames, height, width = grid
        size = self.limits.call_shape(len(latent), height, width, frames)
        return DenoiserCall(latent, timesteps, context, mask=mask, rope=(cos, sin), size=size)
