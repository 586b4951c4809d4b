"""Anima's sizes and tensors, and the calls that its graph takes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch.nn import functional

from ..._base.profiles import CallShape
from ..._graphs.builder import Graph
from ..._graphs.layers import Layers
from ..architecture import GraphSpec, TensorShapes
from ..call import Examples
from ..denoiser import DenoiserCall
from ..dit import LayerMap, TokenLimits
from ..latent_dit import LAST_TIMESTEP, PIXELS_PER_PATCH, LatentDiT, draw_sigmas
from ..mmdit import IMAGE_LAYERS
from ..rope import grid_positions, rope_tables, video_axis_widths
from .bridge import AnimaBridge
from .graph import BRANCHES, AnimaWriter


@dataclass(frozen=True)
class Anima(LatentDiT):
    heads: int = 16
    head_width: int = 128
    depth: int = 28
    mlp_width: int = 8192
    modulation_rank: int = 256
    in_channels: int = 68
    """The latent's 16 channels and the padding mask, for each pixel of a patch."""
    out_channels: int = 64
    context_width: int = 1024
    rope_scales: tuple[float, ...] = (1, 4, 4)
    """The factors by which NTK scaling extends RoPE's frames, rows and columns."""
    eps: float = 1e-6
    qk_eps: float = 1e-6

    never_quantised = ("patch_embed.*", "time_embed.*", "norm_out.*", "proj_out")

    @property
    def family(self) -> str:
        return "Anima"

    @property
    def settings(self) -> Sequence[object]:
        return *super().settings, self.qk_eps

    @cached_property
    def limits(self) -> TokenLimits:
        return TokenLimits(
            usual_context_length=512,
            usual_limit_px=2048,
            is_xl=True,
            step_px=16,
            peak_channels=self.mlp_width / PIXELS_PER_PATCH,
            peak_scores=self.heads / PIXELS_PER_PATCH**2,
        )

    @property
    def bridge(self) -> AnimaBridge:
        return AnimaBridge(self)

    @property
    def blocks(self) -> Sequence[str]:
        return [f"transformer_blocks.{index}" for index in range(self.depth)]

    def tensor_shapes(self) -> TensorShapes:
        width, rank = self.width, self.modulation_rank
        yield "patch_embed.proj.weight", (width, self.in_channels)
        yield "time_embed.t_embedder.linear_1.weight", (width, width)
        yield "time_embed.t_embedder.linear_2.weight", (3 * width, width)
        yield "time_embed.norm.weight", (width,)
        for block in self.blocks:
            for norm in BRANCHES:
                yield f"{block}.{norm}.linear_1.weight", (rank, width)
                yield f"{block}.{norm}.linear_2.weight", (3 * width, rank)
            for name, source in ((f"{block}.attn1", width), (f"{block}.attn2", self.context_width)):
                yield from ((f"{name}.{layer}.weight", (width, width)) for layer in ("to_q", "to_out.0"))
                yield from ((f"{name}.{layer}.weight", (width, source)) for layer in ("to_k", "to_v"))
                yield from ((f"{name}.{norm}.weight", (self.head_width,)) for norm in IMAGE_LAYERS[3:])
            yield f"{block}.ff.net.0.proj.weight", (self.mlp_width, width)
            yield f"{block}.ff.net.2.weight", (width, self.mlp_width)
        yield "norm_out.linear_1.weight", (rank, width)
        yield "norm_out.linear_2.weight", (2 * width, rank)
        yield "proj_out.weight", (self.out_channels, width)

    @property
    def original_layers(self) -> LayerMap:
        layers = {
            "x_embedder.proj.1": "patch_embed.proj",
            "t_embedding_norm": "time_embed.norm",
            "final_layer.linear": "proj_out",
        }
        for number in (1, 2):
            layers[f"t_embedder.1.linear_{number}"] = f"time_embed.t_embedder.linear_{number}"
            layers[f"final_layer.adaln_modulation.{number}"] = f"norm_out.linear_{number}"
        attention = dict(zip(("q_proj", "k_proj", "v_proj", "q_norm", "k_norm"), IMAGE_LAYERS, strict=True))
        in_block = {"mlp.layer1": "ff.net.0.proj", "mlp.layer2": "ff.net.2"}
        for norm, branch in BRANCHES.items():
            in_block |= {f"adaln_modulation_{branch}.{n}": f"{norm}.linear_{n}" for n in (1, 2)}
        for theirs, ours in (("self_attn", "attn1"), ("cross_attn", "attn2")):
            in_block |= {f"{theirs}.{old}": f"{ours}.{new}" for old, new in attention.items()}
            in_block[f"{theirs}.output_proj"] = f"{ours}.to_out.0"
        for index, block in enumerate(self.blocks):
            layers |= {f"blocks.{index}.{old}": f"{block}.{new}" for old, new in in_block.items()}
        return {old: [new] for old, new in layers.items()}

    def write(self, layers: Layers, spec: GraphSpec) -> Graph:
        return AnimaWriter(self, layers, spec).finish()

    def call_at(self, latent: torch.Tensor, sigmas: torch.Tensor, context: torch.Tensor) -> DenoiserCall:
        """Makes the call for a latent of [batch, channels, 1, height, width]. Sigmas run from 1 to 0.

        A latent without the padding mask as its last channel gets zeros there, which mean no padding.
        """
        if latent.ndim == 5 and (latent.shape[1] + 1) * PIXELS_PER_PATCH == self.in_channels:
            latent = functional.pad(latent, (0, 0, 0, 0, 0, 0, 0, 1))
        tokens, grid = self.patchified(latent)
        widths = video_axis_widths(self.head_width)
        thetas = [10_000 * x ** (n / (n - 2)) for x, n in zip(self.rope_scales, widths, strict=True)]
        rope = rope_tables(grid_positions(grid, latent.device), widths, thetas)
        return self._call(tokens, grid, sigmas.float() * LAST_TIMESTEP, context, rope)

    def example(self, shape: CallShape, device: torch.device) -> DenoiserCall:
        draw = Examples(shape.unet_batch, device)
        latent = self._draw_latent(draw, self.limits.sizes(shape))
        return self.call_at(
            latent[:, :-1], draw_sigmas(draw), draw.noise(shape.context_length, self.context_width)
        )
