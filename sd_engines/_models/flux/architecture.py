"""Flux's sizes and tensors, and the calls that its graph takes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import torch

from ..._base.errors import EngineError
from ..._base.profiles import CallShape
from ..._graphs import transformers as parts
from ..._graphs.builder import Graph
from ..._graphs.layers import Layers
from ..._graphs.ports import Tensors
from ..architecture import DrawInputs, GraphSpec, TensorShapes
from ..call import Examples, require
from ..denoiser import DenoiserCall
from ..dit import DiT, LayerMap, TokenLimits, linear
from ..mmdit import IMAGE_LAYERS, TEXT_LAYERS
from ..rope import grid_positions, rope_tables
from .bridge import FluxBridge
from .graph import CONTROL, SINGLE_CONTROL, TIME_FACTOR, FluxWriter


@dataclass(frozen=True)
class Flux(DiT):
    heads: int = 24
    head_width: int = 128
    double_depth: int = 19
    single_depth: int = 38
    mlp_width: int = 12_288
    in_channels: int = 64
    out_channels: int = 64
    context_width: int = 4096
    label_width: int | None = 768
    embeds_guidance: bool = True
    rope_widths: tuple[int, ...] = (16, 56, 56)
    """The channels of a head that each axis of a position turns."""
    rope_theta: float = 10_000
    eps: float = 1e-6

    overflows_fp16 = True
    never_quantised = ("*embed*", "norm_out.*", "proj_out")
    time_layer: ClassVar[str] = "time_text_embed"
    has_biases: ClassVar[bool] = True

    @property
    def family(self) -> str:
        return "Flux.1"

    @cached_property
    def limits(self) -> TokenLimits:
        return TokenLimits(
            usual_context_length=512,
            usual_limit_px=3072,
            is_xl=True,
            step_px=16,
            # A token is four cells, and the prompt may have as many tokens as the image.
            peak_channels=2 * (self.width + self.mlp_width) / 4,
            peak_scores=self.heads * (2 / 4) ** 2,
        )

    @property
    def bridge(self) -> FluxBridge:
        return FluxBridge(self)

    @property
    def blocks(self) -> Sequence[str]:
        double = [f"transformer_blocks.{index}" for index in range(self.double_depth)]
        return double + [f"single_transformer_blocks.{index}" for index in range(self.single_depth)]

    @property
    def options(self) -> Mapping[str, DrawInputs]:
        def drawing(option: str) -> DrawInputs:
            def draw_residuals(draw: Examples, shape: CallShape) -> Tensors:
                tokens = self.limits.sizes(shape)["tokens"]
                residuals = [draw.noise(tokens, self.width) / 4 for _ in range(2)]
                return {name: residuals[i % 2] for i, name in enumerate(self.residual_names(option))}

            return draw_residuals

        return {option: drawing(option) for option in (CONTROL, SINGLE_CONTROL)}

    def tensor_shapes(self) -> TensorShapes:
        width = self.width
        yield from self._linear("x_embedder", width, self.in_channels)
        yield from self._linear("context_embedder", width, self.context_width)
        guidance_width = parts.TIME_WIDTH * self.embeds_guidance
        for name, inputs in (
            ("timestep", parts.TIME_WIDTH),
            ("guidance", guidance_width),
            ("text", self.label_width),
        ):
            if inputs:
                yield from self._linear(f"{self.time_layer}.{name}_embedder.linear_1", width, inputs)
                yield from self._linear(f"{self.time_layer}.{name}_embedder.linear_2", width, width)
        for index in range(self.double_depth):
            block = f"transformer_blocks.{index}"
            for layers, out in ((IMAGE_LAYERS, "to_out.0"), (TEXT_LAYERS, "to_add_out")):
                yield from self._attention_tensors(block, layers)
                yield from self._linear(f"{block}.attn.{out}", width, width)
        for index in range(self.single_depth):
            yield from self._attention_tensors(f"single_transformer_blocks.{index}", IMAGE_LAYERS)
        yield from self._mlp_and_modulation_tensors()
        for half in ("scale", "shift"):
            yield from self._linear(f"norm_out.{half}", width, width)
        yield from self._linear("proj_out", self.out_channels, width)

    @property
    def library_layers(self) -> LayerMap:
        return {"norm_out.linear": ("norm_out.scale", "norm_out.shift")}

    @property
    def original_layers(self) -> LayerMap:
        layers = self._common_original_layers()
        for index in range(self.double_depth):
            for side, suffix in (("img", ""), ("txt", "_context")):
                old, new = f"double_blocks.{index}.{side}", f"transformer_blocks.{index}"
                layers[f"{old}_mod.lin"] = [f"{new}.norm1{suffix}.linear"]
                layers[f"{old}_mlp.0"] = [f"{new}.ff{suffix}.net.0.proj"]
                layers[f"{old}_mlp.2"] = [f"{new}.ff{suffix}.net.2"]
        for index in range(self.single_depth):
            old, new = f"single_blocks.{index}", f"single_transformer_blocks.{index}"
            layers[f"{old}.modulation.lin"] = [f"{new}.norm.linear"]
            layers[f"{old}.linear1"] = [*(f"{new}.attn.{x}" for x in IMAGE_LAYERS[:3]), f"{new}.proj_mlp"]
            layers[f"{old}.linear2"] = [f"{new}.proj_out"]
        return layers

    def write(self, layers: Layers, spec: GraphSpec) -> Graph:
        return FluxWriter(self, layers, spec).finish()

    def call_at(
        self,
        latent: torch.Tensor,
        image_ids: torch.Tensor,
        context: torch.Tensor,
        text_ids: torch.Tensor,
        timesteps: torch.Tensor,
        y: torch.Tensor | None = None,
        guidance: torch.Tensor | None = None,
        grid: tuple[int, int] | None = None,
    ) -> DenoiserCall:
        """Checks the arguments of Black Forest Labs' `forward`, and makes the call. It needs no diffusers.

        The latent is packed, with any reference tokens, and the result has as many tokens. Ids are
        [tokens, axes] or [batch, tokens, axes]. Timesteps run from 1 to 0. `grid` has the image's rows and
        columns of tokens, if the caller knows them. A model that embeds no `y` or `guidance` ignores it.
        """
        batch, tokens, _ = require("The latent", latent, "batch", "tokens", self.in_channels).shape
        length = require("The context", context, batch, "length", self.context_width).shape[1]
        ids = self._ids("text", text_ids, batch, length), self._ids("image", image_ids, batch, tokens)
        rows = max(map(len, ids))
        positions = torch.cat([x.to(latent.device).expand(rows, -1, -1) for x in ids], 1)
        tables = rope_tables(positions, self.rope_widths, self.rope_theta)
        is_whole_grid = grid is not None and math.prod(grid) == tokens
        return DenoiserCall(
            latent,
            _embedded_value("The timestep", timesteps, batch),
            context,
            require("The pooled prompt", y, batch, self.label_width) if self.label_width else None,
            guidance=_embedded_value("The guidance scale", guidance, batch) if self.embeds_guidance else None,
            rope=tuple(table.expand(batch, -1, -1) for table in tables),
            size=self.limits.call_shape(1, *grid)
            if grid and is_whole_grid
            else self.limits.shape_of_tokens(tokens),
        )

    def with_control(
        self, call: DenoiserCall, double: Sequence[torch.Tensor], single: Sequence[torch.Tensor]
    ) -> DenoiserCall:
        """Adds a ControlNet's residuals: none for a kind of block, or [batch, tokens, width] for each."""
        for option, given in ((CONTROL, double), (SINGLE_CONTROL, single)):
            if given:
                axes = "batch", call.latent.shape[1], self.width
                residuals = (require("A ControlNet's residual", x, *axes) for x in given)
                named = dict(zip(self.residual_names(option), residuals, strict=True))
                call = call.with_options([option], named)
        return call

    def residual_names(self, option: str) -> list[str]:
        indices = range(len(self.blocks))
        chosen = indices[: self.double_depth] if option == CONTROL else indices[self.double_depth :]
        return [f"control.{index}" for index in chosen]

    def example(self, shape: CallShape, device: torch.device) -> DenoiserCall:
        draw, sizes = Examples(shape.unet_batch, device), self.limits.sizes(shape)
        image_ids, text_ids = self.example_ids(shape, device)
        # Sixty-fourths come through the multiplication by `TIME_FACTOR` and back without rounding.
        timesteps = (draw.timesteps() * 64 / TIME_FACTOR).ceil() / 64
        return self.call_at(
            draw.noise(sizes["tokens"], self.in_channels),
            image_ids,
            draw.noise(shape.context_length, self.context_width),
            text_ids,
            timesteps,
            draw.noise(self.label_width) if self.label_width else None,
            torch.full_like(timesteps, 3.5),
            (sizes["height"], sizes["width"]),
        )

    def example_ids(self, shape: CallShape, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the positions of an example's image and text."""
        sizes, axes = self.limits.sizes(shape), len(self.rope_widths)
        image = grid_positions([1, sizes["height"], sizes["width"], *[1] * axes][:axes], device)
        return image, image.new_zeros(shape.context_length, axes)

    def calibration_call(self, job: DenoiserCall) -> DenoiserCall:
        """Returns an example, because the module takes positions and the job has only their RoPE tables."""
        return replace(self.example(job.shape, job.latent.device), guidance=job.guidance)

    def _ids(self, noun: str, ids: torch.Tensor, batch: int, count: int) -> torch.Tensor:
        axes = len(self.rope_widths)
        if not isinstance(ids, torch.Tensor) or ids.shape not in [
            (*rows, count, axes) for rows in ((), (1,), (batch,))
        ]:
            raise EngineError(
                f"The {noun}'s position ids do not fit its {count} tokens.",
                remedy=f"Pass a tensor of shape [{count}, {axes}].",
            )
        return ids.float().reshape(-1, count, axes)

    def _linear(self, name: str, outputs: int, inputs: int) -> TensorShapes:
        return linear(name, outputs, inputs, self.has_biases)

    def _attention_tensors(self, block: str, layers: Sequence[str]) -> TensorShapes:
        for layer in layers[:3]:
            yield from self._linear(f"{block}.attn.{layer}", self.width, self.width)
        yield from ((f"{block}.attn.{norm}.weight", (self.head_width,)) for norm in layers[3:])

    def _mlp_and_modulation_tensors(self) -> TensorShapes:
        width, mlp_width = self.width, self.mlp_width
        for index in range(self.double_depth):
            for suffix in ("", "_context"):
                block = f"transformer_blocks.{index}"
                yield from linear(f"{block}.norm1{suffix}.linear", 6 * width, width)
                yield from linear(f"{block}.ff{suffix}.net.0.proj", mlp_width, width)
                yield from linear(f"{block}.ff{suffix}.net.2", width, mlp_width)
        for index in range(self.single_depth):
            block = f"single_transformer_blocks.{index}"
            yield from linear(f"{block}.norm.linear", 3 * width, width)
            yield from linear(f"{block}.proj_mlp", mlp_width, width)
            yield from linear(f"{block}.proj_out", width, width + mlp_width)

    def _common_original_layers(self) -> dict[str, Sequence[str]]:
        layers: dict[str, Sequence[str]] = {
            "img_in": ["x_embedder"],
            "txt_in": ["context_embedder"],
            "final_layer.adaLN_modulation.1": ["norm_out.shift", "norm_out.scale"],
            "final_layer.linear": ["proj_out"],
        }
        for theirs, ours in (("time", "timestep"), ("guidance", "guidance"), ("vector", "text")):
            layers[f"{theirs}_in.in_layer"] = [f"{self.time_layer}.{ours}_embedder.linear_1"]
            layers[f"{theirs}_in.out_layer"] = [f"{self.time_layer}.{ours}_embedder.linear_2"]
        for index in range(self.double_depth):
            for side, names in (("img", (*IMAGE_LAYERS, "to_out.0")), ("txt", (*TEXT_LAYERS, "to_add_out"))):
                old = f"double_blocks.{index}.{side}_attn"
                new = [f"transformer_blocks.{index}.attn.{name}" for name in names]
                layers |= {f"{old}.qkv": new[:3], f"{old}.proj": new[5:]}
                layers |= {f"{old}.norm.query_norm": new[3:4], f"{old}.norm.key_norm": new[4:5]}
        for index in range(self.single_depth):
            old, attention = f"single_blocks.{index}.norm", f"single_transformer_blocks.{index}.attn"
            layers[f"{old}.query_norm"] = [f"{attention}.norm_q"]
            layers[f"{old}.key_norm"] = [f"{attention}.norm_k"]
        return layers


def _embedded_value(noun: str, x: torch.Tensor | None, batch: int) -> torch.Tensor:
    """Multiplies in the caller's type, as the model does. One value may stand for the whole batch."""
    if isinstance(x, torch.Tensor) and x.numel() == 1:
        x = x.reshape(1).expand(batch)
    return (require(noun, x, batch) * TIME_FACTOR).float()
