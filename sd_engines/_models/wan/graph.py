"""Writes Wan's forward pass as a graph."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar

from ..._base.precision import Precision
from ..._graphs import transformers as parts
from ..._graphs.builder import Value
from ..._graphs.dit import DiTLayers, Modulation
from ..._graphs.layers import Layers
from ..architecture import GraphSpec
from ..dit import DiTWriter, Streams
from ..latent_dit import PIXELS_PER_PATCH, transposed_channels
from ..mmdit import IMAGE_LAYERS

if TYPE_CHECKING:
    from .architecture import Wan

BY_TOKEN = "timesteps-by-token"
"""The option for tokens that differ in their noise, as when a clean first frame conditions the others."""
RUN_TIMESTEPS, IMAGE = "timesteps.by_run", "image_context"
TIME, TEXT, CLIP = (f"condition_embedder.{name}_embedder" for name in ("time", "text", "image"))
MODULATIONS = [f"condition_embedder.time_proj.{index}" for index in range(6)]
"""The parts of one layer. With a timestep for each token, its whole result would be too large to address."""


class _LayersByRun(DiTLayers):
    """Takes modulations of [batch, runs, channels], each for an equal run of the tokens."""

    def ada_norm(self, x: Value, modulation: Modulation) -> Value:
        return self.modulate(self.layer_norm(x), modulation.scale, modulation.shift)

    def broadcast(self, op_type: str, x: Value, values: Value) -> Value:
        nn = self.nn
        x, values = (self.graph.op("Unsqueeze", each, self.graph.ints(1)) for each in (x, values))
        return self.graph.op("Squeeze", nn.by_runs(op_type, x, values), self.graph.ints(1))


class WanWriter(DiTWriter["Wan"]):
    stream_axes: ClassVar[Mapping[str, str]] = {"video": "tokens"}
    rope_axis = "tokens"

    def __init__(self, model: "Wan", nn: Layers, spec: GraphSpec) -> None:
        super().__init__(model, nn, spec)
        if BY_TOKEN in spec.options:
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
        if BY_TOKEN in self.options:
            timesteps = self.graph.input(RUN_TIMESTEPS, Precision.FP32, ["batch", "runs"])
            rows: Sequence[int | Value] = [self.graph.op("Shape", timesteps)]
        else:
            timesteps, rows = self.timesteps, [0, 1]
        embedding = parts.mlp(nn, TIME, nn.sinusoids(timesteps, self.model.time_width), nn.silu)
        return nn.reshape(embedding, *rows, self.model.width)

    @cached_property
    def shared_modulation(self) -> list[Value]:
        nn, activated = self.nn, self.nn.silu(self.time)
        return [nn.widen(nn.project(name, activated)) for name in MODULATIONS]

    @cached_property
    def prompt(self) -> Value:
        text = parts.mlp(self.nn, TEXT, self.context, self.nn.gelu_tanh)
        is_joined = self.model.image_width and not self.model.attends_to_image_apart
        return self.dit.join(self.image, text) if is_joined else text

    @cached_property
    def image(self) -> Value:
        model, nn = self.model, self.nn
        x = nn.widen(nn.input(IMAGE, "batch", model.image_positions or "image_tokens", model.image_width))
        if model.image_positions:
            x = self.graph.op("Add", x, nn.widen(nn.weight(f"{CLIP}.pos_embed")))
        hidden = self.dit.activated(
            f"{CLIP}.ff.net.0.proj", self.affine_norm(f"{CLIP}.norm1", x, 1e-5), nn.gelu
        )
        return self.affine_norm(f"{CLIP}.norm2", nn.widen(nn.project(f"{CLIP}.ff.net.2", hidden)), 1e-5)
