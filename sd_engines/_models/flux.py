"""Flux.1 (dev, schnell, Kontext and Fill), and all that Flux.2 has in common with it.

Double-stream blocks keep the text and the image apart except in attention. Single-stream blocks then treat
both as one sequence. Reference images, as Kontext has them, are more image tokens at other positions.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, TypeVar

import torch

from .._base.errors import EngineError
from .._base.precision import Precision
from .._base.profiles import CallShape
from .._graphs import transformers as parts
from .._graphs.builder import Graph, Value
from .._graphs.dit import Modulation, Rope
from .._graphs.layers import Layers
from .._graphs.ports import Tensors
from .._weights.configs import Config
from .._weights.lazy import Weights
from .architecture import DrawInputs, GraphSpec, Role, TensorShapes
from .bridge import Bridge, Translation, on_meta_device, with_weights
from .call import Examples, Outputs, require
from .denoiser import PREFIXES, Conditioning, DenoiserCall
from .dit import (
    DiT,
    DiTWriter,
    LayerMap,
    Streams,
    TokenLimits,
    count_blocks,
    linear,
    reading_shapes,
    renamed_layers,
)
from .family import Family, PipelineType
from .mmdit import IMAGE_LAYERS, TEXT_LAYERS
from .model import Model
from .rope import grid_positions, rope_tables

_TIME_FACTOR = 1000
"""Timesteps and guidance scales are embedded at this multiple of what callers give."""
_CONTROL, _SINGLE_CONTROL = "control", "single-control"
"""The options that add a ControlNet's residual to the image after each double or single block."""

_Flux = TypeVar("_Flux", bound="Flux")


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
    def bridge(self) -> "FluxBridge":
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
                return {name: residuals[i % 2] for i, name in enumerate(self._residual_names(option))}

            return draw_residuals

        return {option: drawing(option) for option in (_CONTROL, _SINGLE_CONTROL)}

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
        for option, given in ((_CONTROL, double), (_SINGLE_CONTROL, single)):
            if given:
                axes = "batch", call.latent.shape[1], self.width
                residuals = (require("A ControlNet's residual", x, *axes) for x in given)
                named = dict(zip(self._residual_names(option), residuals, strict=True))
                call = call.with_options([option], named)
        return call

    def example(self, shape: CallShape, device: torch.device) -> DenoiserCall:
        draw, sizes = Examples(shape.unet_batch, device), self.limits.sizes(shape)
        image_ids, text_ids = self.example_ids(shape, device)
        # Sixty-fourths come through the multiplication by `_TIME_FACTOR` and back without rounding.
        timesteps = (draw.timesteps() * 64 / _TIME_FACTOR).ceil() / 64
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

    def _residual_names(self, option: str) -> list[str]:
        indices = range(len(self.blocks))
        chosen = indices[: self.double_depth] if option == _CONTROL else indices[self.double_depth :]
        return [f"control.{index}" for index in chosen]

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
    return (require(noun, x, batch) * _TIME_FACTOR).float()


class FluxWriter(DiTWriter[Flux]):
    def first_layer(self) -> Streams:
        nn = self.nn
        image, text = nn.project("x_embedder", self.latent), nn.project("context_embedder", self.context)
        return {"image": nn.widen(image), "text": nn.widen(text)}

    def block(self, index: int, streams: Streams) -> Streams:
        is_double = index < self.model.double_depth
        write = self.double_block if is_double else self.single_block
        text, image = write(self.model.blocks[index], streams["text"], streams["image"])
        if (_CONTROL if is_double else _SINGLE_CONTROL) in self.options:
            image = self.dit.add(
                image, self.nn.input(f"control.{index}", "batch", "tokens", self.model.width)
            )
        return {"image": image, "text": text}

    def last_layer(self, streams: Streams) -> Value:
        nn = self.nn
        shift, scale = (nn.widen(nn.project(f"norm_out.{half}", self.time)) for half in ("shift", "scale"))
        return nn.project("proj_out", self.dit.ada_norm(streams["image"], Modulation(shift, scale)))

    def double_block(self, name: str, text: Value, image: Value) -> tuple[Value, Value]:
        dit, (text_rope, image_rope) = self.dit, self.ropes
        for_text, for_image = self.double_modulations(name)
        mixed_text, mixed_image = dit.joint_attention(
            dit.qkv(f"{name}.attn", TEXT_LAYERS, dit.ada_norm(text, for_text[0]), text_rope),
            dit.qkv(f"{name}.attn", IMAGE_LAYERS, dit.ada_norm(image, for_image[0]), image_rope),
        )

        def updated(x: Value, mixed: Value, out: str, mlp: str, modulations: Sequence[Modulation]) -> Value:
            x = dit.add(x, self.nn.project(f"{name}.attn.{out}", mixed), modulations[0].gate)
            branch = self.feed_forward(f"{name}.{mlp}", dit.ada_norm(x, modulations[1]))
            return dit.add(x, branch, modulations[1].gate)

        return (
            updated(text, mixed_text, "to_add_out", "ff_context", for_text),
            updated(image, mixed_image, "to_out.0", "ff", for_image),
        )

    def single_block(self, name: str, text: Value, image: Value) -> tuple[Value, Value]:
        """Writes attention and the MLP side by side, with one output layer for both."""
        dit, modulation = self.dit, self.single_modulation(name)
        x = dit.join(text, image)
        normal = dit.ada_norm(x, modulation)
        mixed = dit.attention(*dit.qkv(f"{name}.attn", IMAGE_LAYERS, normal, self.rope))
        out, hidden = self.parallel_mlp(name, normal)
        branch = self.nn.project(out, self.graph.op("Concat", mixed, hidden, axis=2))
        return dit.part(dit.add(x, branch, modulation.gate), self.text_length)

    def double_modulations(self, name: str) -> tuple[list[Modulation], list[Modulation]]:
        """Returns the text's modulations and the image's, for attention and for the MLP."""
        return self.modulations(f"{name}.norm1_context", 2), self.modulations(f"{name}.norm1", 2)

    def single_modulation(self, name: str) -> Modulation:
        return self.modulations(f"{name}.norm", 1)[0]

    def feed_forward(self, name: str, x: Value) -> Value:
        return self.nn.project(
            f"{name}.net.2", self.dit.activated(f"{name}.net.0.proj", x, self.nn.gelu_tanh)
        )

    def parallel_mlp(self, name: str, x: Value) -> tuple[str, Value]:
        """Returns the name of a single block's output layer, and the hidden tokens of its MLP."""
        return f"{name}.proj_out", self.dit.activated(f"{name}.proj_mlp", x, self.nn.gelu_tanh)

    def modulations(self, name: str, count: int) -> list[Modulation]:
        return self.dit.modulations(self.nn.project(f"{name}.linear", self.time), count)

    @cached_property
    def time(self) -> Value:
        """The embedding of the timestep, the guidance scale and the pooled prompt, after SiLU."""
        model, nn, graph = self.model, self.nn, self.graph
        total = parts.time_embedding(nn, model.time_layer, self.timesteps)
        others = {}
        if model.embeds_guidance:
            guidance = graph.input("guidance", Precision.FP32, ["batch"])
            others["guidance"] = nn.sinusoids(guidance, parts.TIME_WIDTH)
        if model.label_width:
            others["text"] = nn.input("y", "batch", model.label_width)
        for name, x in others.items():
            total = graph.op("Add", total, parts.mlp(nn, f"{model.time_layer}.{name}_embedder", x, nn.silu))
        return nn.reshape(nn.silu(total), 0, 1, model.width)

    @cached_property
    def text_length(self) -> Value:
        return self.nn.size(self.context, 1)

    @cached_property
    def ropes(self) -> tuple[Rope, Rope]:
        return self.dit.part_rope(self.rope, self.text_length)


class FluxBridge(Bridge[Flux]):
    def build_module(self, weights: Mapping[str, torch.Tensor]) -> torch.nn.Module:
        return with_weights(on_meta_device(self._new_module), self.model.to_library(weights))

    def run_module(self, module: Any, call: DenoiserCall, dtype: torch.dtype) -> Outputs:
        model = self.model
        image_ids, text_ids = model.example_ids(call.shape, call.latent.device)
        arguments: dict[str, object] = {}
        if call.y is not None:
            arguments["pooled_projections"] = call.y.to(dtype)
        if call.guidance is not None:
            arguments["guidance"] = call.guidance / _TIME_FACTOR
        for option, name in ((_CONTROL, "block"), (_SINGLE_CONTROL, "single_block")):
            if option in call.options:
                residuals = [call.extra[each].to(dtype) for each in model._residual_names(option)]
                arguments[f"controlnet_{name}_samples"] = residuals
        (result,) = module(
            hidden_states=call.latent.to(dtype),
            encoder_hidden_states=call.context.to(dtype),
            timestep=call.timesteps / _TIME_FACTOR,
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


def measured(usual: _Flux, weights: Weights, mlp_layer: str) -> _Flux:
    """Gives `usual` the sizes of tensors that have our names. `mlp_layer` is the last layer of an MLP."""
    shapes, embedders = weights.shapes, usual.time_layer
    width, in_channels = shapes["x_embedder.weight"]
    (head_width,) = shapes["transformer_blocks.0.attn.norm_q.weight"]
    model = replace(
        usual,
        heads=max(1, width // head_width),
        head_width=head_width,
        mlp_width=shapes[f"transformer_blocks.0.{mlp_layer}.weight"][1],
        in_channels=in_channels,
        out_channels=shapes["proj_out.weight"][0],
        context_width=shapes["context_embedder.weight"][1],
        label_width=usual.label_width and shapes[f"{embedders}.text_embedder.linear_1.weight"][1],
        embeds_guidance=f"{embedders}.guidance_embedder.linear_1.weight" in shapes,
    )
    if sum(model.rope_widths) != head_width or any(each % 2 or each < 0 for each in model.rope_widths):
        raise EngineError(
            f"This {model.family} model's heads have {head_width} channels, which RoPE's axes of "
            f"{list(model.rope_widths)} do not fill.",
            remedy="Use the model's diffusers folder, whose config has the axes.",
        )
    return model


def from_library(usual: Flux, weights: Weights, config: Config, mlp_layer: str) -> Model:
    usual = replace(
        usual,
        double_depth=count_blocks(weights, "transformer_blocks"),
        single_depth=count_blocks(weights, "single_transformer_blocks"),
        rope_widths=tuple(map(int, config.get("axes_dims_rope", usual.rope_widths))),
    )
    with reading_shapes(usual.family):
        model = measured(usual, weights, mlp_layer)
    return Model.checked(model, model.from_library(weights))


def from_original(usual: Flux, weights: Weights, mark: str, mlp_layer: str) -> Model | None:
    """Reads the model under whichever prefix has a tensor named `mark`, or returns None."""
    if (part := next((x for x in map(weights.under, PREFIXES) if mark in x), None)) is None:
        return None
    depths = (count_blocks(part, f"{kind}_blocks") for kind in ("double", "single"))
    usual = replace(usual, double_depth=next(depths), single_depth=next(depths))
    with reading_shapes(usual.family):
        model = measured(usual, renamed_layers(part, usual.original_layers), mlp_layer)
    return Model.checked(model, model.from_original(part))


def read(weights: Weights, config: Config) -> Model:
    return from_library(Flux(), weights, config, "ff.net.2")


def read_checkpoint(weights: Weights, usual: Flux | None = None) -> Model | None:
    """Reads Flux.1 under Black Forest Labs' names, as in a single file or a host's module, or returns None.

    The tensors do not show RoPE's settings. A host whose module has its own passes them in `usual`.
    """
    return from_original(usual or Flux(), weights, "double_blocks.0.img_mod.lin.weight", "ff.net.2")


_PIPELINE = PipelineType(
    "Flux.1",
    ("FluxPipeline", "FluxImg2ImgPipeline"),
    "double_blocks.0.img_mod.",
    {"text_encoder": "text_encoders.clip_l.", "text_encoder_2": "text_encoders.t5xxl."},
    denoiser="transformer",
    multiple_px=16,
    is_xl=True,
    overflows_fp16=True,
    inpainting="FluxInpaintPipeline",
    mask_channels=16 * 16,
)
_FILL = "FluxFillPipeline"

FAMILIES = (
    Family(
        "FluxTransformer2DModel",
        Role.DENOISER,
        read,
        layouts={"flux1": Flux(), "flux1-short": Flux(double_depth=1, single_depth=2)},
        read_single_file=lambda weights, _path, _like: read_checkpoint(weights),
        read_prompt=lambda _pipe, encoded: Conditioning(encoded[0], y=encoded[1]),
        rescales_timestep=True,
        pipeline_types=[
            _PIPELINE,  # A single file does not show that it is Kontext, and is taken for the first.
            replace(
                _PIPELINE, title="Flux.1 Kontext", pipelines=("FluxKontextPipeline",) * 2, inpainting=None
            ),
            replace(_PIPELINE, title="Flux.1 Fill", pipelines=(_FILL,) * 2, inpainting=_FILL),
        ],
    ),
)
