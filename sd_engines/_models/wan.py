"""Wan 2.1 and 2.2, for text to video and image to video.

Each block has self-attention over the whole video, cross-attention and an MLP. All blocks share one
modulation from the timestep, to which each adds a learned table. Wan 2.2's two experts are two sets of
weights for one architecture, so they share an engine.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import torch

from .._base.errors import EngineError
from .._base.precision import Precision
from .._base.profiles import PIXELS_PER_LATENT, Bounds, CallShape, Range
from .._graphs import transformers as parts
from .._graphs.builder import Graph, Value
from .._graphs.dit import DiTLayers, Modulation
from .._graphs.layers import Layers
from .._graphs.ports import Sizes, Tensors
from .._weights.configs import Config, require_reproduced
from .._weights.lazy import Weights
from .architecture import DrawInputs, GraphSpec, Role, TensorShapes, affine
from .bridge import Bridge, Translation, on_meta_device, with_weights
from .call import Examples, Outputs, require
from .denoiser import PREFIXES, Conditioning, DenoiserCall
from .dit import DiTWriter, LayerMap, Streams, TokenLimits, count_blocks, reading_shapes, renamed_layers
from .family import Family, PipelineType
from .latent_dit import (
    PATCH,
    PIXELS_PER_PATCH,
    LatentDiT,
    as_returned,
    patches_of,
    require_patches_of_2x2,
    transposed_channels,
)
from .limits import MAX_ELEMENTS
from .mmdit import IMAGE_LAYERS
from .model import Model
from .rope import grid_positions, rope_tables, video_axis_widths

_BY_TOKEN = "timesteps-by-token"
"""The option for tokens that differ in their noise, as when a clean first frame conditions the others."""
RUN_TIMESTEPS, IMAGE = "timesteps.by_run", "image_context"
_TIME, _TEXT, _CLIP = (f"condition_embedder.{name}_embedder" for name in ("time", "text", "image"))
_MODULATIONS = [f"condition_embedder.time_proj.{index}" for index in range(6)]
"""The parts of one layer. With a timestep for each token, its whole result would be too large to address."""
_TEXT_LENGTH = 512
_IMAGE_TOKENS = Range(1, 257, 1028)
_STEP_FRAMES = 4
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
        tokens_per_cell = 1.05 / (_STEP_FRAMES * (step_px / PIXELS_PER_LATENT) ** 2)
        widest = max(self.width, self.mlp_width)
        return _Limits(
            most_tokens=MAX_ELEMENTS // widest,
            usual_context_length=_TEXT_LENGTH,
            usual_frames=Range(1, frames, frames),
            usual_limit_px=1280,
            step_px=step_px,
            step_frames=_STEP_FRAMES,
            peak_channels=widest * tokens_per_cell,
            peak_scores=self.heads * tokens_per_cell**2,
        )

    @property
    def bridge(self) -> "_Bridge":
        return _Bridge(self)

    @property
    def blocks(self) -> Sequence[str]:
        return [f"blocks.{index}" for index in range(self.depth)]

    @property
    def options(self) -> Mapping[str, DrawInputs]:
        def draw_timesteps(draw: Examples, shape: CallShape) -> Tensors:
            timesteps = draw.timesteps()[:, None].repeat(1, self.limits.sizes(shape)["frames"])
            timesteps[:, 0] = 0
            return {RUN_TIMESTEPS: timesteps}

        return {_BY_TOKEN: draw_timesteps}

    def tensor_shapes(self) -> TensorShapes:
        width, image_width = self.width, self.image_width
        yield from affine("patch_embedding", width, self.in_channels // PIXELS_PER_PATCH, 1, PATCH, PATCH)
        for name, inputs in ((_TIME, self.time_width), (_TEXT, self.context_width)):
            yield from affine(f"{name}.linear_1", width, inputs)
            yield from affine(f"{name}.linear_2", width, width)
        for name in _MODULATIONS:
            yield from affine(name, width, width)
        if image_width:
            yield from affine(f"{_CLIP}.norm1", image_width)
            yield from affine(f"{_CLIP}.ff.net.0.proj", image_width, image_width)
            yield from affine(f"{_CLIP}.ff.net.2", width, image_width)
            yield from affine(f"{_CLIP}.norm2", width)
        if self.image_positions:
            yield f"{_CLIP}.pos_embed", (1, self.image_positions, image_width)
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
        return {"condition_embedder.time_proj": _MODULATIONS}

    @property
    def original_layers(self) -> LayerMap:
        layers = {"head.head": "proj_out"}
        for theirs, ours in (("time_embedding", _TIME), ("text_embedding", _TEXT)):
            layers |= {f"{theirs}.0": f"{ours}.linear_1", f"{theirs}.2": f"{ours}.linear_2"}
        for index, name in ((0, "norm1"), (1, "ff.net.0.proj"), (3, "ff.net.2"), (4, "norm2")):
            layers[f"img_emb.proj.{index}"] = f"{_CLIP}.{name}"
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
        return {old: [new] for old, new in layers.items()} | {"time_projection.1": _MODULATIONS}

    @property
    def original_tables(self) -> Mapping[str, str]:
        tables = {f"{block}.modulation": f"{block}.scale_shift_table" for block in self.blocks}
        return tables | {"head.modulation": "scale_shift_table", "img_emb.emb_pos": f"{_CLIP}.pos_embed"}

    def from_original(self, weights: Weights) -> Weights:
        tables = {theirs: [ours] for theirs, ours in self.original_tables.items()}
        return renamed_layers(weights.split(tables), self.original_layers)

    def write(self, layers: Layers, spec: GraphSpec) -> Graph:
        return _Writer(self, layers, spec).finish()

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
            call = call.with_options([_BY_TOKEN], {RUN_TIMESTEPS: by_run})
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
        length = _TEXT_LENGTH if self.attends_to_image_apart else shape.context_length
        return self.call_at(
            self._draw_latent(draw, self.limits.sizes(shape)),
            draw.timesteps(),
            draw.noise(length, self.context_width),
            draw.noise(self.image_positions or _IMAGE_TOKENS.opt, self.image_width)
            if self.image_width
            else None,
        )


class _LayersByRun(DiTLayers):
    """Takes modulations of [batch, runs, channels], each for an equal run of the tokens."""

    def broadcast(self, op_type: str, x: Value, values: Value) -> Value:
        nn = self.nn
        x, values = (self.graph.op("Unsqueeze", each, self.graph.ints(1)) for each in (x, values))
        return self.graph.op("Squeeze", nn.by_runs(op_type, x, values), self.graph.ints(1))


class _Writer(DiTWriter[Wan]):
    stream_axes: ClassVar[Mapping[str, str]] = {"video": "tokens"}
    rope_axis = "tokens"

    def __init__(self, model: Wan, nn: Layers, spec: GraphSpec) -> None:
        super().__init__(model, nn, spec)
        if _BY_TOKEN in spec.options:
            self.dit = _LayersByRun(nn, model.heads, model.head_width, model.eps)
            self.graph.input("timesteps", Precision.FP32, ["batch"])  # Only the step cache reads them.

    def first_layer(self) -> Streams:
        return {"video": self.nn.widen(self.nn.project("patch_embedding", self.latent))}

    def block(self, index: int, streams: Streams) -> Streams:
        nn, dit, name, x = self.nn, self.dit, self.model.blocks[index], streams["video"]
        six = self.with_table(f"{name}.scale_shift_table", self.shared_modulation)
        first, second = Modulation(*six[:3]), Modulation(*six[3:])
        mixed = dit.attention(*dit.qkv(f"{name}.attn1", IMAGE_LAYERS, dit.ada_norm(x, first), self.rope))
        x = dit.add(x, nn.project(f"{name}.attn1.to_out.0", mixed), first.gate)
        x = dit.add(x, self.cross_attention(f"{name}.attn2", self.affine_norm(f"{name}.norm2", x)))
        hidden = dit.activated(f"{name}.ffn.net.0.proj", dit.ada_norm(x, second), nn.gelu_tanh)
        return {"video": dit.add(x, nn.project(f"{name}.ffn.net.2", hidden), second.gate)}

    def last_layer(self, streams: Streams) -> Value:
        modulation = Modulation(*self.with_table("scale_shift_table", [self.nn.widen(self.time)] * 2))
        x = self.nn.project("proj_out", self.dit.ada_norm(streams["video"], modulation))
        return transposed_channels(self.nn, x, PIXELS_PER_PATCH, self.model.out_channels // PIXELS_PER_PATCH)

    def cross_attention(self, name: str, x: Value) -> Value:
        nn, dit = self.nn, self.dit
        query, key, value = dit.qkv(name, IMAGE_LAYERS, x, source=self.prompt)
        mixed = dit.attention(query, key, value)
        if self.model.attends_to_image_apart:
            key = dit.query_or_key(f"{name}.add_k_proj", f"{name}.norm_added_k", self.image)
            value = nn.project(f"{name}.add_v_proj", self.image)
            mixed = self.graph.op("Add", mixed, dit.attention(query, key, value))
        return nn.project(f"{name}.to_out.0", mixed)

    def affine_norm(self, name: str, x: Value, eps: float | None = None) -> Value:
        """Writes a layer norm with weights, from fp32 to the graph's precision."""
        weights, eps = map(self.nn.widen, self.nn.parameters(name)), eps or self.model.eps
        return self.nn.narrow(self.graph.op("LayerNormalization", x, *weights, axis=-1, epsilon=eps))

    def with_table(self, name: str, values: Sequence[Value]) -> list[Value]:
        rows = parts.chunks(self.nn, self.nn.widen(self.nn.weight(name)), len(values), axis=1)
        return [self.graph.op("Add", *pair) for pair in zip(values, rows, strict=True)]

    @cached_property
    def time(self) -> Value:
        """The embedding of the timesteps, of [batch, runs, width]."""
        nn = self.nn
        if _BY_TOKEN in self.options:
            timesteps = self.graph.input(RUN_TIMESTEPS, Precision.FP32, ["batch", "runs"])
            rows: Sequence[int | Value] = [self.graph.op("Shape", timesteps)]
        else:
            timesteps, rows = self.timesteps, [0, 1]
        embedding = parts.mlp(nn, _TIME, nn.sinusoids(timesteps, self.model.time_width), nn.silu)
        return nn.reshape(embedding, *rows, self.model.width)

    @cached_property
    def shared_modulation(self) -> list[Value]:
        nn, activated = self.nn, self.nn.silu(self.time)
        return [nn.widen(nn.project(name, activated)) for name in _MODULATIONS]

    @cached_property
    def prompt(self) -> Value:
        text = parts.mlp(self.nn, _TEXT, self.context, self.nn.gelu_tanh)
        is_joined = self.model.image_width and not self.model.attends_to_image_apart
        return self.dit.join(self.image, text) if is_joined else text

    @cached_property
    def image(self) -> Value:
        model, nn = self.model, self.nn
        x = nn.widen(nn.input(IMAGE, "batch", model.image_positions or "image_tokens", model.image_width))
        if model.image_positions:
            x = self.graph.op("Add", x, nn.widen(nn.weight(f"{_CLIP}.pos_embed")))
        hidden = self.dit.activated(
            f"{_CLIP}.ff.net.0.proj", self.affine_norm(f"{_CLIP}.norm1", x, 1e-5), nn.gelu
        )
        return self.affine_norm(f"{_CLIP}.norm2", nn.widen(nn.project(f"{_CLIP}.ff.net.2", hidden)), 1e-5)


class _Bridge(Bridge[Wan]):
    def build_module(self, weights: Mapping[str, torch.Tensor]) -> torch.nn.Module:
        from diffusers import WanTransformer3DModel

        model, tensors = self.model, self.model.to_library(weights)
        config = {
            "num_attention_heads": model.heads,
            "attention_head_dim": model.head_width,
            "in_channels": model.in_channels // PIXELS_PER_PATCH,
            "out_channels": model.out_channels // PIXELS_PER_PATCH,
            "text_dim": model.context_width,
            "freq_dim": model.time_width,
            "ffn_dim": model.mlp_width,
            "num_layers": model.depth,
            "eps": model.eps,
            "image_dim": model.image_width or None,
            "added_kv_proj_dim": model.width if model.attends_to_image_apart else None,
            "pos_embed_seq_len": model.image_positions or None,
        }
        module: Any = on_meta_device(lambda: WanTransformer3DModel(**config))
        rope = type(module.rope)(model.head_width, module.rope.patch_size, module.rope.max_seq_len)
        module.rope = rope.to(tensors["proj_out.bias"].device)  # Its tables are not among the weights.
        built: torch.nn.Module = with_weights(module, tensors)
        return built

    def run_module(self, module: Any, call: DenoiserCall, dtype: torch.dtype) -> Outputs:
        timesteps, image = call.timesteps, call.extra.get(IMAGE)
        if (by_run := call.extra.get(RUN_TIMESTEPS)) is not None:
            timesteps = by_run.repeat_interleave(call.latent.shape[1] // by_run.shape[1], 1)
        if image is not None:  # The module takes the first and the last frame as two rows.
            rows = len(image) * (2 if self.model.image_positions else 1)
            image = image.reshape(rows, -1, image.shape[2]).to(dtype)
        latent = self.model.unpatchified(call.latent, call).to(dtype)
        return [patches_of(module(latent, timesteps, call.context.to(dtype), image).sample)]

    def translate(
        self,
        module: Any,
        hidden_states: torch.Tensor,
        timestep: torch.Tensor,
        encoder_hidden_states: torch.Tensor,
        encoder_hidden_states_image: torch.Tensor | None = None,
        return_dict: bool = True,
    ) -> Translation:
        model, image = self.model, encoder_hidden_states_image
        if model.image_positions and image is not None and len(image) % 2 == 0:
            image = image.reshape(len(image) // 2, -1, image.shape[-1])
        if timestep.ndim == 2 and timestep.device.type == "cpu":
            timestep = _by_frame(timestep, hidden_states.shape[2])
        call = model.call_at(hidden_states, timestep, encoder_hidden_states, image)
        if model.attends_to_image_apart and call.context.shape[1] != _TEXT_LENGTH:
            raise EngineError(
                f"diffusers takes the last {_TEXT_LENGTH} tokens for the prompt, which has another length.",
                remedy="Leave max_sequence_length as it is.",
            )
        if max(model.grid_of(call)) > module.rope.max_seq_len:
            raise EngineError(f"The model's config allows no video of {call.shape.size}.")
        # Ways to extend a video, such as RIFLEx, change the module's tables.
        tables = (x[:, :, 0, start::2].float() for start, x in enumerate(module.rope(hidden_states)))
        call = replace(call, rope=tuple(x.expand(len(call.latent), -1, -1) for x in tables))
        return Translation(call, lambda out: as_returned(model.unpatchified(out[0], call), return_dict))


def _by_frame(timesteps: torch.Tensor, frames: int) -> torch.Tensor:
    """Keeps one timestep for each frame, if that is exact. On a GPU, finding out would cost a wait."""
    if timesteps.shape[1] % frames:
        return timesteps
    by_frame = timesteps.unflatten(1, (frames, -1))
    return by_frame[..., 0] if (by_frame == by_frame[..., :1]).all() else timesteps


def _measured(usual: Wan, weights: Weights) -> Wan:
    """Gives `usual` the sizes of tensors that have our names."""
    shapes = weights.shapes
    with reading_shapes(usual.family):
        width, channels, *_ = shapes["patch_embedding.weight"]
        model = replace(
            usual,
            heads=max(1, width // usual.head_width),
            mlp_width=shapes["blocks.0.ffn.net.2.weight"][1],
            in_channels=channels * PIXELS_PER_PATCH,
            out_channels=shapes["proj_out.weight"][0],
            context_width=shapes[f"{_TEXT}.linear_1.weight"][1],
            time_width=shapes[f"{_TIME}.linear_1.weight"][1],
            image_width=shapes.get(f"{_CLIP}.norm1.weight", (0,))[0],
            image_positions=shapes.get(f"{_CLIP}.pos_embed", (1, 0))[1],
        )
    is_apart = bool(model.image_width) and "blocks.0.attn2.add_k_proj.weight" in shapes
    return replace(model, attends_to_image_apart=is_apart)


def _without_unused(weights: Weights) -> Weights:
    """Early conversions to diffusers hold a norm that no forward pass reads."""
    return weights.only(lambda name: ".norm_added_q." not in name)


def read(weights: Weights, config: Config) -> Model:
    require_reproduced("transformer", config, {"cross_attn_norm": (True,)})
    require_patches_of_2x2(config)
    usual = Wan(
        head_width=int(config.get("attention_head_dim", Wan.head_width)),
        depth=count_blocks(weights, "blocks"),
        eps=float(config.get("eps", Wan.eps)),
    )
    model = _measured(usual, weights)
    return Model.checked(model, model.from_library(_without_unused(weights)))


def read_checkpoint(weights: Weights, usual: Wan | None = None) -> Model | None:
    """Reads Wan under its original names, as in a single file or a host's module, or returns None.

    The tensors do not show the heads' width or the norms' epsilon. A host passes its own in `usual`.
    """
    if (part := next((x for x in map(weights.under, PREFIXES) if "head.modulation" in x), None)) is None:
        return None
    usual = replace(usual or Wan(), depth=count_blocks(part, "blocks"))
    return Model.checked(_measured(usual, renamed := usual.from_original(part)), renamed)


_SMALL = Wan(heads=12, depth=30, mlp_width=8960)
_MEDIUM = Wan(heads=24, depth=30, mlp_width=14_336, in_channels=192, out_channels=192)
_FROM_IMAGE = "WanImageToVideoPipeline"
_FROM_TEXT = PipelineType(
    "Wan",
    ("WanPipeline",),
    "head.modulation",
    {"text_encoder": "text_encoders.umt5xxl."},
    denoiser="transformer",
    multiple_px=16,
    is_video=True,
    overflows_fp16=True,
    frame_step=_STEP_FRAMES,
    fps=16,
)

FAMILIES = (
    Family(
        "WanTransformer3DModel",
        Role.DENOISER,
        read,
        layouts={
            "wan-1.3b": _SMALL,
            "wan-1.3b-short": replace(_SMALL, depth=6),
            "wan-5b": _MEDIUM,
            "wan-5b-short": replace(_MEDIUM, depth=3),
            "wan-14b": Wan(),
            "wan-14b-short": Wan(depth=1),
        },
        read_single_file=lambda weights, _path, _like: read_checkpoint(weights),
        read_prompt=lambda _pipe, encoded: Conditioning(encoded[0]),
        pipeline_types=[
            _FROM_TEXT,
            replace(
                _FROM_TEXT,
                title="Wan for image to video",
                pipelines=(_FROM_IMAGE, _FROM_IMAGE),
                encoders={**_FROM_TEXT.encoders, "image_encoder": "clip_vision."},
                packages={"ftfy": "video"},
            ),
            replace(
                _FROM_TEXT,
                title="Wan 2.2 5B",
                pipelines=("WanPipeline", _FROM_IMAGE),
                flag="expand_timesteps",
                multiple_px=32,
                fps=24,
                packages={"ftfy": "video"},
            ),
        ],
    ),
)
