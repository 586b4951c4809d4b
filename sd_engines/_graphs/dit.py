"""The layers that diffusion transformers (DiTs) share, on tokens of [batch, length, channels].

The residual stream is fp32 in every precision, since it grows from block to block until it overflows fp16.
Norms, modulation and RoPE are fp32 too. Linear layers and attention are in the graph's precision.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from .builder import Value
from .layers import Layers


class Rope(NamedTuple):
    """The fp32 tables of a rotary position embedding (RoPE), of [batch, length, head_width / 2]."""

    cos: Value
    sin: Value
    is_interleaved: bool = True
    """Whether neighbouring channels form a pair, rather than a head's two halves."""


class Modulation(NamedTuple):
    """What adaptive layer norm (adaLN) does around one branch. Each is fp32, and broadcasts over tokens."""

    shift: Value
    scale: Value
    gate: Value = ""


class DiTLayers:
    def __init__(self, nn: Layers, heads: int, head_width: int, eps: float = 1e-6) -> None:
        self.nn, self.graph = nn, nn.graph
        self.heads, self.head_width, self.width, self.eps = heads, head_width, heads * head_width, eps
        self._joined: dict[tuple[Value, Value], Value] = {}

    def chunks(self, x: Value, count: int) -> list[Value]:
        """Splits the channels into equal parts, in fp32."""
        return self.graph.op_with_outputs(count, "Split", self.nn.widen(x), axis=-1)

    def modulations(self, x: Value, count: int) -> list[Modulation]:
        """Splits the channels into a shift, a scale and a gate for each of `count` branches."""
        parts = self.chunks(x, 3 * count)
        return [Modulation(*parts[start : start + 3]) for start in range(0, len(parts), 3)]

    def layer_norm(self, x: Value, eps: float | None = None) -> Value:
        """Writes a layer norm without weights, from fp32 to fp32."""
        ones = self.graph.floats([1.0] * self.width)
        return self.graph.op("LayerNormalization", x, ones, axis=-1, epsilon=eps or self.eps)

    def rms_norm(self, name: str, x: Value, eps: float | None = None) -> Value:
        """Writes RMSNorm over the last axis. The result is fp32."""
        nn = self.nn
        return nn.rms_norm(nn.widen(x), nn.widen(nn.weight(f"{name}.weight")), eps or self.eps)

    def modulate(self, normal: Value, scale: Value, shift: Value = "") -> Value:
        """Turns a norm's fp32 result into a branch's input, in the graph's precision."""
        scaled = self.broadcast("Mul", normal, self.graph.op("Add", scale, self.graph.floats(1.0)))
        return self.nn.narrow(self.broadcast("Add", scaled, shift) if shift else scaled)

    def ada_norm(self, x: Value, modulation: Modulation) -> Value:
        if not self.nn.fuses_dit_layers:
            return self.modulate(self.layer_norm(x), modulation.scale, modulation.shift)
        operands = x, self.graph.op("Add", modulation.scale, self.graph.floats(1.0)), modulation.shift
        return self.nn.narrow(self.graph.op("LayerNormalization", *operands, axis=-1, epsilon=self.eps))

    def add(self, x: Value, branch: Value, gate: Value = "") -> Value:
        """Adds a branch to the residual stream."""
        wide = self.nn.widen(branch)
        return self.graph.op("Add", x, self.broadcast("Mul", wide, gate) if gate else wide)

    def broadcast(self, op_type: str, x: Value, values: Value) -> Value:
        """Applies one part of a modulation to the tokens."""
        return self.graph.op(op_type, x, values)

    def divided(self, x: Value, divisor: int) -> Value:
        """Divides a tensor of the graph's precision, so that what is computed from it fits fp16."""
        return x if divisor == 1 else self.graph.op("Mul", x, self.nn.narrow(self.graph.floats(1 / divisor)))

    def query_or_key(
        self, layer: str, norm: str, x: Value, rope: Rope | None = None, eps: float | None = None
    ) -> Value:
        """Projects `x`, and applies QK norm and RoPE. The norm's weight spans one head, or all of them."""
        nn = self.nn
        x, scale = nn.project(layer, x), nn.weight(f"{norm}.weight")
        is_by_head = nn.shape(f"{norm}.weight") != (self.width,)
        x = self._by_head(x) if is_by_head else x
        if not nn.fuses_dit_layers:
            x, scale = nn.widen(x), nn.widen(scale)
        x = nn.rms_norm(x, scale, eps or self.eps)
        x = self._from_heads(x) if is_by_head else x
        if rope:
            x = nn.rope_on_heads(x, rope.cos, rope.sin, self.heads, self.head_width, rope.is_interleaved)
        return x if nn.fuses_dit_layers else nn.narrow(x)

    def qkv(
        self,
        name: str,
        layers: Sequence[str],
        x: Value,
        rope: Rope | None = None,
        source: Value = "",
        eps: float | None = None,
    ) -> tuple[Value, Value, Value]:
        """Returns the queries of `x`, and the keys and values of `source` or else of `x`.

        `layers` names the projections of queries, keys and values, and then the norms of queries and keys.
        """
        to_q, to_k, to_v, norm_q, norm_k = (f"{name}.{layer}" for layer in layers)
        return (
            self.query_or_key(to_q, norm_q, x, rope, eps),
            self.query_or_key(to_k, norm_k, source or x, rope, eps),
            self.nn.project(to_v, source or x),
        )

    def attention(self, query: Value, key: Value, value: Value) -> Value:
        return self.nn.attention(query, key, value, self.heads, self.head_width)

    def joint_attention(self, *streams: tuple[Value, Value, Value]) -> list[Value]:
        """Has each stream's queries attend to the keys and values of all streams, in the order given."""
        queries, *sources = zip(*streams, strict=True)
        key, value = (self.graph.op("Concat", *each, axis=1) for each in sources)
        return [self.attention(query, key, value) for query in queries]

    def swiglu(self, gate: str, up: str, x: Value, divisor: int = 1) -> Value:
        """Writes the hidden tokens of a gated MLP, from the names of its two first layers."""
        nn = self.nn

        def hidden(x: Value) -> Value:
            return self.graph.op(
                "Mul", self.divided(nn.silu(nn.project(gate, x)), divisor), nn.project(up, x)
            )

        return self._on_rows(x, hidden, up)

    def activated(self, layer: str, x: Value, activation: Callable[[Value], Value]) -> Value:
        """Writes a linear layer and its activation."""
        return self._on_rows(x, lambda x: activation(self.nn.project(layer, x)), layer)

    def join(self, first: Value, second: Value) -> Value:
        """Lays two streams end to end. Joining what `part` has just parted costs nothing."""
        return self._joined.get((first, second)) or self.graph.op("Concat", first, second, axis=1)

    def part(self, x: Value, length: Value) -> tuple[Value, Value]:
        """Returns the first `length` tokens, and the others."""
        graph, total = self.graph, self.nn.size(x, 1)
        rest = graph.op("Slice", x, length, total, graph.ints(1))
        # TensorRT cannot tell that this part is never empty, and warns of any reshape to its size.
        rest = self.nn.reshape(rest, 0, graph.op("Max", graph.op("Sub", total, length), graph.ints(1)), -1)
        parts = self.nn.head(x, length, axis=1), rest
        self._joined[parts] = x
        return parts

    def part_rope(self, rope: Rope, length: Value) -> tuple[Rope, Rope]:
        (cos, other_cos), (sin, other_sin) = self.part(rope.cos, length), self.part(rope.sin, length)
        return rope._replace(cos=cos, sin=sin), rope._replace(cos=other_cos, sin=other_sin)

    def _on_rows(self, x: Value, write: Callable[[Value], Value], layer: str) -> Value:
        """Writes on one matrix, since a reshape after a GEMM keeps TensorRT from fusing the activation."""
        nn, (outputs, inputs) = self.nn, self.nn.shape(f"{layer}.weight")
        return nn.reshape(write(nn.reshape(x, -1, inputs)), self.graph.op("Shape", x, end=-1), outputs)

    def _by_head(self, x: Value) -> Value:
        return self.nn.reshape(x, 0, 0, self.heads, self.head_width)

    def _from_heads(self, x: Value) -> Value:
        return self.nn.reshape(x, 0, 0, self.width)
