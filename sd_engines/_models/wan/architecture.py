"""Wan's sizes and tensors, and the calls that its graph takes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from ..._base.errors import EngineError
from ..._base.profiles import PIXELS_PER_LATENT, Bounds, CallShape, Range
from ..._graphs import transformers as parts
from ..._graphs.builder import Graph
from ..._graphs.layers import Layers
from ..._graphs.ports import Sizes, Tensors
from ..._weights.lazy import Weights
from ..architecture import DrawInputs, GraphSpec, TensorShapes, affine
from ..call import Examples, require
from ..denoiser import DenoiserCall
from ..dit import LayerMap, TokenLimits, renamed_layers
from ..latent_dit import PATCH, PIXELS_PER_PATCH, LatentDiT
from ..limits import MAX_ELEMENTS
from ..mmdit import IMAGE_LAYERS
from ..rope import grid_positions, rope_tables, video_axis_widths
from .bridge import TEXT_LENGTH, WanBridge
from .graph import BY_TOKEN, CLIP, IMAGE, MODULATIONS, RUN_TIMESTEPS, TEXT, TIME, WanWriter

_IMAGE_TOKENS = Range(1, 257, 1028)
STEP_FRAMES = 4
_CHANNELS_AT_16X = 48
"""The channels of Wan 2.2's own VAE, whose latent pixel is 16 pixels wide and not 8."""


@dataclass(frozen=True, kw_only=True)
class _Limits(TokenLimits):
    most_tokens: int
    """A profile's longest video at its largest size may have more, and no engine can address those."""

    def corners(self, bounds: Bounds) -> list[Sizes]:
        corners = super().corners(bounds)
        tokens = [min(each["tokens"], self.most_tokens) for each in corners]
        axes = zip(corners, tokens, (1, corners[1]["frames"], tokens[2]), _IMAGE_TOKENS, strict=True)
        return [{**each, "tokens": n, "runs": runs, "image_tokens": image} for each, n, runs, image in axes]


@dataclass(frozen=True)
class Wan(LatentDiT):
    heads: int = 40
    head_width: int = 128
    depth: int = 40
    mlp_width: int = 13_824
    in_channels: int = 64
    out_channels: int = 64
    context_width: int = 4096
    time_width: int = parts.TIME_WIDTH
    image_width: int = 0
    """The width of CLIP's tokens for the first frame, which Wan 2.1 reads for image to video, or else 0."""
    image_positions: int = 0
    """The number of those tokens in a model that reads the last frame too, or else 0."""
    attends_to_image_apart: bool = False
    """Whether those tokens have an attention of their own, rather than a place before the prompt's."""
    eps: float = 1e-6

    never_quantised = ("patch_embedding", "condition_embedder.*", "proj_out")

    @property
    def family(self) -> str:
        return "Wan"

    @cached_property
    def limits(self) -> TokenLimits:
        is_16x = self.out_channels == _CHANNELS_AT_16X * PIXELS_PER_PATCH
        step_px, frames = (32, 121) if is_16x else (16, 81)
        # The margin is there because the first frame has tokens to itself.
        tokens_per_cell = 1.05 / (STEP_FRAMES * (step_px / PIXELS_PER_LATENT) ** 2)
        widest = max(self.width, self.mlp_width)
        return _Limits(
            most_tokens=MAX_ELEMENTS // widest,
            usual_context_length=TEXT_LENGTH,
            usual_frames=Range(1, frames, frames),
            usual_limit_px=1280,
            step_px=step_px,
            step_frames=STEP_FRAMES,
            peak_channels=widest * tokens_per_cell,
            peak_scores=self.heads * tokens_per_cell**2,
        )

    @property
    def bridge(self) -> WanBridge:
        return WanBridge(self)

    @property
    def blocks(self) -> Sequence[str]:
        return [f"blocks.{index}" for index in range(self.depth)]

    @property
    def options(self) -> Mapping[str, DrawInputs]:
        def draw_timesteps(draw: Examples, shape: CallShape) -> Tensors:
            timesteps = draw.timesteps()[:, None].repeat(1, self.limits.sizes(shape)["frames"])
            timesteps[:, 0] = 0
            return {RUN_TIMESTEPS: timesteps}

        return {BY_TOKEN: draw_timesteps}

    def tensor_shapes(self) -> TensorShapes:
        width, image_width = self.width, self.image_width
        yield from affine("patch_embedding", width, self.in_channels // PIXELS_PER_PATCH, 1, PATCH, PATCH)
        for name, inputs in ((TIME, self.time_width), (TEXT, self.context_width)):
            yield from affine(f"{name}.linear_1", width, inputs)
            yield from affine(f"{name}.linear_2", width, width)
        for name in MODULATIONS:
            yield from affine(name, width, width)
        if image_width:
            yield from affine(f"{CLIP}.norm1", image_width)
            yield from affine(f"{CLIP}.ff.net.0.proj", image_width, image_width)
            yield from affine(f"{CLIP}.ff.net.2", width, image_width)
            yield from affine(f"{CLIP}.norm2", width)
        if self.image_positions:
            yield f"{CLIP}.pos_embed", (1, self.image_positions, image_width)
        for block in self.blocks:
            yield f"{block}.scale_shift_table", (1, 6, width)
            for name in (f"{block}.attn1", f"{block}.attn2"):
                for layer in (*IMAGE_LAYERS[:3], "to_out.0"):
                    yield from affine(f"{name}.{layer}", width, width)
                yield from ((f"{name}.{norm}.weight", (width,)) for norm in IMAGE_LAYERS[3:])
            if self.attends_to_image_apart:
                yield from affine(f"{block}.attn2.add_k_proj", width, width)
                yield from affine(f"{block}.attn2.add_v_proj", width, width)
                yield f"{block}.attn2.norm_added_k.weight", (width,)
            yield from affine(f"{block}.norm2", width)
            yield from affine(f"{block}.ffn.net.0.proj", self.mlp_width, width)
            yield from affine(f"{block}.ffn.net.2", width, self.mlp_width)
        yield "scale_shift_table", (1, 2, width)
        yield from affine("proj_out", self.out_channels, width)

    @property
    def library_layers(self) -> LayerMap:
        return {"condition_embedder.time_proj": MODULATIONS}

    @property
    def original_layers(self) -> LayerMap:
        layers = {"head.head": "proj_out"}
        for theirs, ours in (("time_embedding", TIME), ("text_embedding", TEXT)):
            layers |= {f"{theirs}.0": f"{ours}.linear_1", f"{theirs}.2": f"{ours}.linear_2"}
        for index, name in ((0, "norm1"), (1, "ff.net.0.proj"), (3, "ff.net.2"), (4, "norm2")):
            layers[f"img_emb.proj.{index}"] = f"{CLIP}.{name}"
        attention = dict(zip(("q", "k", "v", "norm_q", "norm_k"), IMAGE_LAYERS, strict=True))
        attention |= {
            "o": "to_out.0",
            "k_img": "add_k_proj",
            "v_img": "add_v_proj",
            "norm_k_img": "norm_added_k",
        }
        in_block = {"norm3": "norm2", "ffn.0": "ffn.net.0.proj", "ffn.2": "ffn.net.2"}
        for theirs, ours in (("self_attn", "attn1"), ("cross_attn", "attn2")):
            in_block |= {f"{theirs}.{old}": f"{ours}.{new}" for old, new in attention.items()}
        layers |= {f"{x}.{old}": f"{x}.{new}" for x in self.blocks for old, new in in_block.items()}
        return {old: [new] for old, new in layers.items()} | {"time_projection.1": MODULATIONS}

    @property
    def original_tables(self) -> Mapping[str, str]:
        tables = {f"{block}.modulation": f"{block}.scale_shift_table" for block in self.blocks}
        return tables | {"head.modulation": "scale_shift_table", "img_emb.emb_pos": f"{CLIP}.pos_embed"}

    def from_original(self, weights: Weights) -> Weights:
        tables = {theirs: [ours] for theirs, ours in self.original_tables.items()}
        return renamed_layers(weights.split(tables), self.original_layers)

    def write(self, layers: Layers, spec: GraphSpec) -> Graph:
        return WanWriter(self, layers, spec).finish()

    def call_at(
        self,
        latent: torch.Tensor,
        timesteps: torch.Tensor,
        context: torch.Tensor,
        image: torch.Tensor | None = None,
    ) -> DenoiserCall:
        """Makes the call for a latent of [batch, channels, frames, height, width].

        Timesteps run from 1000 to 0, and are [batch], [batch, frames] or [batch, tokens]. `image` has CLIP's
        tokens, for a model that reads them.
        """
        tokens, grid = self.patchified(latent)
        rope = rope_tables(grid_positions(grid, latent.device), video_axis_widths(self.head_width), 10_000)
        by_run = timesteps.float() if timesteps.ndim == 2 else None
        call = self._call(tokens, grid, timesteps if by_run is None else by_run.amax(1), context, rope)
        if by_run is not None:
            if by_run.shape[1] not in (1, grid[0], tokens.shape[1]):
                raise EngineError(f"The {by_run.shape[1]} timesteps fit neither the frames nor the tokens.")
            call = call.with_options([BY_TOKEN], {RUN_TIMESTEPS: by_run})
        if self.image_width:
            axes = len(latent), self.image_positions or "length", self.image_width
            if not _IMAGE_TOKENS.holds(require("The image's embedding", image, *axes).shape[1]):
                raise EngineError(f"Engines for Wan take up to {_IMAGE_TOKENS.max} of CLIP's tokens.")
        elif image is not None:
            raise EngineError("This Wan model takes no image embedding.", remedy="Leave it out.")
        return call if image is None else call.with_options([], {IMAGE: image})

    def calibration_call(self, job: DenoiserCall) -> DenoiserCall:
        """Leaves the option out, so that every token has the timestep that calibration gives."""
        return replace(job, options=(), extra={name: x for name, x in job.extra.items() if name == IMAGE})

    def example(self, shape: CallShape, device: torch.device) -> DenoiserCall:
        draw = Examples(shape.unet_batch, device)
        length = TEXT_LENGTH if self.attends_to_image_apart else shape.context_length
        return self.call_at(
            self._draw_latent(draw, self.limits.sizes(shape)),
            draw.timesteps(),
            draw.noise(length, self.context_width),
            draw.noise(self.image_positions or _IMAGE_TOKENS.opt, self.image_width)
            if self.image_width
            else None,
        )
