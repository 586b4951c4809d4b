"""Writes LTX-Video's forward pass as a graph."""

from typing import TYPE_CHECKING

from ..._base.precision import Precision
from ..._graphs import transformers as parts
from ..._graphs.builder import Graph, Value
from ..._graphs.layers import Layers

if TYPE_CHECKING:
    from .architecture import LTX

_BLOCKS_PER_JOINING = 3
_MASK_PENALTY = 10_000.0
_QK_EPS = 1e-5


class LTXWriter:
    """Writes the graph on tokens of [batch, views, tokens, width]. Each run of tokens shares a timestep."""

    def __init__(self, model: "LTX", nn: Layers, positions: range) -> None:
        self.model, self.nn, self.graph, self.positions = model, nn, nn.graph, positions
        self.axes = ("batch", "views" if model.most_views else 1, "tokens")
        self.blocks = [index for index in range(model.depth) if index + 1 in positions]
        self.latent = nn.input("latent", *self.axes, model.in_channels)
        if positions[-1] > 0:
            self.timesteps = self.graph.input("timesteps", Precision.FP32, (*self.axes[:2], "times"))
        if self.blocks:
            context = nn.input("context", "batch", "context_length", model.context_width)
            self.text = parts.mlp(nn, "caption_projection", context, nn.gelu_tanh)
            self.bias = parts.mask_bias(nn, nn.input("mask", "batch", "context_length"), _MASK_PENALTY)
            self.cos, self.sin = (
                self.graph.input(name, Precision.FP32, (*self.axes, model.width // 2))
                for name in ("cos", "sin")
            )

    def finish(self) -> Graph:
        model, nn, first, last = self.model, self.nn, self.positions[0], self.positions[-1]
        time, modulations = self.time() if last > 0 else ("", [])
        if first == 0:
            x = nn.project("proj_in", self.latent)
        else:
            x = nn.input(f"sum.video.{first - 1}", *self.axes, model.width)
        for index in self.blocks:
            x = self.block(f"transformer_blocks.{index}", x, modulations, index % _BLOCKS_PER_JOINING == 0)
        if last <= model.depth:
            return self.graph.finish({f"sum.video.{last}": (x, (*self.axes, model.width))}, nn.precision)
        shift, scale = self.with_table("scale_shift_table", [time, time])
        noise = nn.project("proj_out", self.modulate(nn.bare_layer_norm(x, model.width, 1e-6), shift, scale))
        return self.graph.finish({"noise": (noise, (*self.axes, model.out_channels))}, nn.precision)

    def time(self) -> tuple[Value, list[Value]]:
        """Returns the timesteps' embedding, and the six adaLN modulations that all blocks share."""
        model, nn, graph = self.model, self.nn, self.graph
        groups = graph.op("Shape", self.timesteps)
        time = nn.reshape(parts.time_embedding(nn, "time_embed.emb", self.timesteps), groups, model.width)
        modulation = nn.project("time_embed.linear", nn.silu(time))
        if model.embeds_views:
            views = nn.head(nn.weight("view_embed"), nn.size(self.latent, 1))
            views = nn.reshape(views, 1, -1, 1, model.width)
            modulation = graph.op("Add", modulation, nn.project("view_ada.1", nn.silu(views)))
            time = graph.op("Add", time, views)
        return time, parts.chunks(nn, modulation, 6)

    def block(self, name: str, x: Value, modulations: list[Value], joins_views: bool) -> Value:
        nn = self.nn
        shift, scale, gate, *rest = self.with_table(f"{name}.scale_shift_table", modulations)
        mixed = self.self_attention(f"{name}.attn1", self.norm(x, shift, scale), joins_views)
        x = self.add_gated(x, mixed, gate)
        x = self.graph.op("Add", x, self.text_attention(f"{name}.attn2", x))
        shift, scale, gate = rest
        return self.add_gated(x, parts.feed_forward(nn, f"{name}.ff", self.norm(x, shift, scale)), gate)

    def self_attention(self, name: str, x: Value, joins_views: bool) -> Value:
        model, nn = self.model, self.nn
        sequences = (0, -1) if joins_views else (-1, nn.size(self.latent, 2))
        tokens = nn.reshape(x, *sequences, model.width)
        query, key = (
            nn.narrow(nn.rope(self.normal(name, part, tokens), self.cos, self.sin, model.head_width))
            for part in "qk"
        )
        mixed = nn.attention(query, key, nn.project(f"{name}.to_v", tokens), model.heads, model.head_width)
        return nn.reshape_like(nn.project(f"{name}.to_out.0", mixed), x)

    def text_attention(self, name: str, x: Value) -> Value:
        model, nn = self.model, self.nn
        query = nn.narrow(self.normal(name, "q", nn.reshape(x, 0, -1, model.width)))
        key, value = nn.narrow(self.normal(name, "k", self.text)), nn.project(f"{name}.to_v", self.text)
        mixed = parts.text_attention(nn, query, key, value, self.bias, model.heads, model.head_width**-0.5)
        return nn.reshape_like(nn.project(f"{name}.to_out.0", mixed), x)

    def normal(self, attention: str, part: str, x: Value) -> Value:
        """Returns the queries or keys after QK norm across all heads, in fp32."""
        nn = self.nn
        projected, scale = (
            nn.project(f"{attention}.to_{part}", x),
            nn.weight(f"{attention}.norm_{part}.weight"),
        )
        return nn.rms_norm(nn.widen(projected), nn.widen(scale), _QK_EPS)

    def norm(self, x: Value, shift: Value, scale: Value) -> Value:
        nn, ones = self.nn, self.graph.floats([1.0] * self.model.width)
        return self.modulate(nn.narrow(nn.rms_norm(nn.widen(x), ones, self.model.eps)), shift, scale)

    def modulate(self, x: Value, shift: Value, scale: Value) -> Value:
        nn = self.nn
        factor = self.graph.op("Add", scale, nn.narrow(self.graph.floats(1.0)))
        return nn.by_runs("Add", nn.by_runs("Mul", x, factor), shift)

    def add_gated(self, x: Value, branch: Value, gate: Value) -> Value:
        return self.graph.op("Add", x, self.nn.by_runs("Mul", branch, gate))

    def with_table(self, name: str, values: list[Value]) -> list[Value]:
        rows = parts.chunks(self.nn, self.nn.weight(name), len(values), axis=0)
        return [self.graph.op("Add", value, row) for value, row in zip(values, rows, strict=True)]
