"""What SD3's transformer and its ControlNets share: MMDiT, where image and text tokens attend jointly."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from .._base.errors import EngineError
from .._base.precision import Precision
from .._base.profiles import PIXELS_PER_LATENT
from .._graphs import transformers as parts
from .._graphs.builder import Value
from .._graphs.layers import Layers
from .._weights.lazy import Weights
from .architecture import Architecture, TensorShapes, affine
from .dit import count_blocks
from .limits import Limits

USUAL_HEAD_WIDTH = 64
BLOCK_LISTS = r"\w+_blocks"
"""Matches the lists of blocks in diffusers, in single files and in ControlNets, which are equally long."""
IMAGE_LAYERS = ("to_q", "to_k", "to_v", "norm_q", "norm_k")
TEXT_LAYERS = ("add_q_proj", "add_k_proj", "add_v_proj", "norm_added_q", "norm_added_k")
_EPS = 1e-6


@dataclass(frozen=True)
class MMDiT(Architecture):
    width: int
    depth: int
    heads: int
    table_side: int = 192
    """The number of patches along each side of the position embedding."""
    dual_blocks: tuple[int, ...] = ()
    """The blocks that have a second attention, over the image alone."""
    has_qk_norm: bool = False
    patch: int = 2
    in_channels: int = 16
    context_width: int = 4096
    """The width of the prompt's tokens, or 0 if the blocks see only the image."""
    label_width: int = 2048

    @property
    def settings(self) -> Sequence[object]:
        return [self.heads]

    @cached_property
    def limits(self) -> Limits:
        step_px = self.patch * PIXELS_PER_LATENT
        return Limits(
            usual_context_length=77 + 256 if self.context_width else 0,  # CLIP's tokens and T5's
            encodings_per_prompt=2,  # In AUTOMATIC1111, T5's encoding is as long as CLIP's.
            max_side_px=self.table_side * step_px,
            is_xl=True,
            step_px=step_px,
            peak_channels=4 * self.width / self.patch**2,
            peak_scores=self.heads / self.patch**4,
        )

    def require_size(self, latent_height: int, latent_width: int) -> None:
        if any(
            side % self.patch or side > self.patch * self.table_side for side in (latent_height, latent_width)
        ):
            raise EngineError(
                f"This {self.family} model takes no latent of {latent_width}x{latent_height}.",
                remedy=f"Use an image whose sides are multiples of {self.limits.step_px} pixels, up to "
                f"{self.limits.max_side_px}.",
            )

    @property
    def token_axes(self) -> tuple[int | str, ...]:
        """The axes of the image's tokens as an input or an output, where they keep their grid."""
        return "batch", "height", "width", self.width

    def library_config(self) -> dict[str, Any]:
        return {
            "patch_size": self.patch,
            "in_channels": self.in_channels,
            "num_layers": self.depth,
            "num_attention_heads": self.heads,
            "attention_head_dim": self.width // self.heads,
            "joint_attention_dim": self.context_width or None,
            "caption_projection_dim": self.width,
            "pooled_projection_dim": self.label_width,
            "pos_embed_max_size": self.table_side,
            "dual_attention_layers": self.dual_blocks,
            "qk_norm": "rms_norm" if self.has_qk_norm else None,
        }

    def _embedding_tensors(self) -> TensorShapes:
        width = self.width
        yield "pos_embed.pos_embed", (1, self.table_side**2, width)
        yield from affine("pos_embed.proj", width, self.in_channels, self.patch, self.patch)
        for embedder, inputs in (("timestep", parts.TIME_WIDTH), ("text", self.label_width)):
            yield from affine(f"time_text_embed.{embedder}_embedder.linear_1", width, inputs)
            yield from affine(f"time_text_embed.{embedder}_embedder.linear_2", width, width)
        if self.context_width:
            yield from affine("context_embedder", width, self.context_width)

    def _block_tensors(self, index: int, updates_text: bool) -> TensorShapes:
        width, name, is_dual = self.width, f"transformer_blocks.{index}", index in self.dual_blocks

        def attention(name: str, layers: Sequence[str]) -> TensorShapes:
            for layer in layers[:3]:
                yield from affine(f"{name}.{layer}", width, width)
            for layer in layers[3:] if self.has_qk_norm else ():
                yield f"{name}.{layer}.weight", (width // self.heads,)

        def stream(out: str, feed_forward: str) -> TensorShapes:
            yield from affine(out, width, width)
            yield from affine(f"{feed_forward}.net.0.proj", 4 * width, width)
            yield from affine(f"{feed_forward}.net.2", width, 4 * width)

        yield from affine(f"{name}.norm1.linear", (9 if is_dual else 6) * width, width)
        yield from attention(f"{name}.attn", IMAGE_LAYERS)
        if self.context_width:
            yield from attention(f"{name}.attn", TEXT_LAYERS)
        yield from stream(f"{name}.attn.to_out.0", f"{name}.ff")
        if is_dual:
            yield from attention(f"{name}.attn2", IMAGE_LAYERS)
            yield from affine(f"{name}.attn2.to_out.0", width, width)
        if updates_text:
            yield from affine(f"{name}.norm1_context.linear", 6 * width, width)
            yield from stream(f"{name}.attn.to_add_out", f"{name}.ff_context")


class MMDiTWriter:
    """Writes the embeddings and the blocks, on tokens of [batch, length, width]."""

    def __init__(self, model: MMDiT, nn: Layers) -> None:
        self.model, self.nn, self.graph = model, nn, nn.graph
        self.sides = f"height*{model.patch}", f"width*{model.patch}"
        self.latent = nn.input("latent", "batch", model.in_channels, *self.sides)
        self.grid = [
            self.graph.op("Div", nn.size(self.latent, axis), self.graph.ints(model.patch)) for axis in (2, 3)
        ]

    @cached_property
    def time(self) -> Value:
        nn, timesteps = self.nn, self.graph.input("timesteps", Precision.FP32, ["batch"])
        label = nn.input("y", "batch", self.model.label_width)
        embedding = self.graph.op(
            "Add",
            parts.time_embedding(nn, "time_text_embed", timesteps),
            parts.mlp(nn, "time_text_embed.text_embedder", label, nn.silu),
        )
        return nn.reshape(nn.silu(embedding), 0, 1, self.model.width)

    def context(self) -> Value:
        return self.nn.input("context", "batch", "context_length", self.model.context_width)

    def embedded_latent(self) -> Value:
        patches = self.patches("pos_embed.proj", self.latent)
        return self.graph.op("Add", patches, self.central_positions(*self.grid))

    def patches(self, layer: str, image: Value) -> Value:
        """Embeds each patch of an image of the latent's size as a token."""
        nn, (rows, columns), (_, channels, patch, _) = self.nn, self.grid, self.nn.shape(f"{layer}.weight")
        x = nn.reshape(image, 0, channels, rows, patch, columns, patch)
        x = nn.reshape(self.graph.op("Transpose", x, perm=[0, 2, 4, 1, 3, 5]), 0, -1, channels * patch**2)
        return nn.project(layer, x)

    def token_input(self, name: str) -> Value:
        return self.nn.reshape(self.nn.input(name, *self.model.token_axes), 0, -1, self.model.width)

    def on_grid(self, x: Value) -> Value:
        return self.nn.reshape(x, 0, *self.grid, self.model.width)

    def central_positions(self, rows: Value, columns: Value) -> Value:
        nn, graph, side, width = self.nn, self.graph, self.model.table_side, self.model.width
        table = nn.reshape(nn.weight("pos_embed.pos_embed"), side, side, width)
        size = graph.op("Concat", rows, columns, axis=0)
        start = graph.op("Div", graph.op("Sub", graph.ints(side, side), size), graph.ints(2, 2))
        window = graph.op("Slice", table, start, graph.op("Add", start, size), graph.ints(0, 1))
        return nn.reshape(window, 1, -1, width)

    def block(self, index: int, x: Value, text: Value) -> tuple[Value, Value]:
        """Writes a block, whose attention is joint if there is `text`. The last leaves the text as it is."""
        nn, name = self.nn, f"transformer_blocks.{index}"
        is_dual, is_last = index in self.model.dual_blocks, index == self.model.depth - 1
        shift, scale, gate, *rest = self.modulation(f"{name}.norm1", 9 if is_dual else 6)
        normal = self.norm(x)
        modulated = parts.modulate(nn, normal, shift, scale)
        query, *sources = self.projections(f"{name}.attn", IMAGE_LAYERS, modulated)
        if text:
            normal_text, text_modulation = self.text_norm(f"{name}.norm1_context", text, is_last)
            text_query, *texts = self.projections(f"{name}.attn", TEXT_LAYERS, normal_text)
            # Each side's queries go by themselves, which spares joining them and parting the results.
            sources = [self.graph.op("Concat", *pair, axis=1) for pair in zip(sources, texts, strict=True)]

        x = self.add_gated(index, x, self.attention(f"{name}.attn.to_out.0", query, *sources), gate)
        if is_dual:
            modulated = parts.modulate(nn, normal, *rest[3:5])
            operands = self.projections(f"{name}.attn2", IMAGE_LAYERS, modulated)
            x = self.add_gated(index, x, self.attention(f"{name}.attn2.to_out.0", *operands), rest[5])
        if text and not is_last:
            gate, *text_rest = text_modulation
            mixed = self.attention(f"{name}.attn.to_add_out", text_query, *sources)
            text = self.feed_forward(
                index, "ff_context", self.add_gated(index, text, mixed, gate), *text_rest
            )
        return self.feed_forward(index, "ff", x, *rest[:3]), text

    def text_norm(self, name: str, text: Value, is_last: bool) -> tuple[Value, list[Value]]:
        """Returns the text as the attention reads it, and the rest of the text's modulation."""
        shift, scale, *rest = self.modulation(name, 6)
        return parts.modulate(self.nn, self.norm(text), shift, scale), rest

    def add_gated(self, index: int, x: Value, branch: Value, gate: Value) -> Value:
        """Adds one of a block's branches. Nothing else in a block changes its tokens."""
        return parts.add_gated(self.nn, x, branch, gate)

    def projections(self, name: str, layers: Sequence[str], x: Value) -> list[Value]:
        nn, heads = self.nn, self.model.heads
        operands = [nn.project(f"{name}.{layer}", x) for layer in layers[:3]]
        for index, norm in enumerate(layers[3:] if self.model.has_qk_norm else ()):
            by_head = nn.reshape(operands[index], 0, 0, heads, self.model.width // heads)
            normal = parts.rms_norm(nn, by_head, nn.weight(f"{name}.{norm}.weight"), _EPS)
            operands[index] = nn.reshape(normal, 0, 0, self.model.width)
        return operands

    def attention(self, out: str, query: Value, key: Value, value: Value) -> Value:
        heads = self.model.heads
        return self.nn.project(out, self.nn.attention(query, key, value, heads, self.model.width // heads))

    def feed_forward(self, index: int, name: str, x: Value, shift: Value, scale: Value, gate: Value) -> Value:
        normal = parts.modulate(self.nn, self.norm(x), shift, scale)
        branch = parts.feed_forward(self.nn, f"transformer_blocks.{index}.{name}", normal)
        return self.add_gated(index, x, branch, gate)

    def modulation(self, name: str, count: int) -> list[Value]:
        return parts.chunks(self.nn, self.nn.project(f"{name}.linear", self.time), count)

    def norm(self, x: Value) -> Value:
        return self.nn.bare_layer_norm(x, self.model.width, _EPS)


def read_sizes(weights: Weights, head_width: int) -> dict[str, Any]:
    """Reads the fields of `MMDiT` off tensors that go by diffusers' names."""
    shapes, depth = weights.shapes, count_blocks(weights, BLOCK_LISTS)
    width, in_channels, patch, _ = shapes["pos_embed.proj.weight"]
    return {
        "width": width,
        "depth": depth,
        "heads": max(1, width // head_width),
        "table_side": math.isqrt(shapes["pos_embed.pos_embed"][1]),
        "dual_blocks": tuple(
            x for x in range(depth) if f"transformer_blocks.{x}.attn2.to_q.weight" in shapes
        ),
        "has_qk_norm": "transformer_blocks.0.attn.norm_q.weight" in shapes,
        "patch": patch,
        "in_channels": in_channels,
        "label_width": shapes["time_text_embed.text_embedder.linear_1.weight"][1],
    }
