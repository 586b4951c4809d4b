"""Writes Z-Image's forward pass as a graph."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from ..._base.precision import Precision
from ..._graphs import transformers as parts
from ..._graphs.builder import Value
from ..._graphs.dit import Rope
from ..dit import DiTWriter, Streams
from ..latent_dit import LAST_TIMESTEP, PIXELS_PER_PATCH, transposed_channels
from ..mmdit import IMAGE_LAYERS

if TYPE_CHECKING:
    from .architecture import ZImage

MULTIPLE = 32
"""The caption and the image are each filled up to a multiple of this many tokens."""
FIRST, LAST = "all_x_embedder.2-1", "all_final_layer.2-1"
_LAST_EPS = 1e-6
_FP16_DIVISORS = 16, 128
"""In fp16, attention and the MLP would overflow, so they are divided by these. Their norms undo that."""


def filled_length(length: int) -> int:
    return length + -length % MULTIPLE


class ZImageWriter(DiTWriter["ZImage"]):
    model: "ZImage"

    def first_layer(self) -> Streams:
        nn, channels = self.nn, self.model.in_channels // PIXELS_PER_PATCH
        image = nn.project(FIRST, transposed_channels(nn, self.latent, channels, PIXELS_PER_PATCH))
        text = nn.project("cap_embedder.1", nn.narrow(self.dit.rms_norm("cap_embedder.0", self.context)))
        image_mask, text_mask = self.masks
        return {
            "image": self.filled(image, image_mask, "x_pad_token"),
            "text": self.filled(text, text_mask, "cap_pad_token"),
        }

    def block(self, index: int, streams: Streams) -> Streams:
        dit, name, image, text = self.dit, self.model.blocks[index], streams["image"], streams["text"]
        if name.startswith("context_refiner"):
            text = self.transformer_block(name, text, self.ropes[1], [""] * 4)
        elif name.startswith("noise_refiner"):
            image = self.transformer_block(name, image, self.ropes[0], self.modulation(name))
        else:
            both = self.transformer_block(name, dit.join(image, text), self.rope, self.modulation(name))
            image, text = dit.part(both, self.tokens)
        return {"image": image, "text": text}

    def last_layer(self, streams: Streams) -> Value:
        """The model predicts the negative velocity. The learned tokens' results become zeros."""
        nn, op, channels = self.nn, self.graph.op, self.model.out_channels // PIXELS_PER_PATCH
        scale = nn.widen(nn.project(f"{LAST}.adaLN_modulation.1", nn.silu(self.time)))
        x = self.dit.modulate(self.dit.layer_norm(streams["image"], _LAST_EPS), scale)
        x = transposed_channels(nn, nn.project(f"{LAST}.linear", x), PIXELS_PER_PATCH, channels)
        return op("Mul", x, nn.narrow(op("Neg", self.masks[0])))

    def transformer_block(self, name: str, x: Value, rope: Rope, modulation: Sequence[Value]) -> Value:
        nn, dit, (scale, gate, mlp_scale, mlp_gate) = self.nn, self.dit, modulation
        attention_divisor, mlp_divisor = _FP16_DIVISORS if nn.precision is Precision.FP16 else (1, 1)

        normal = self.norm_before(f"{name}.attention_norm1", x, scale)
        mixed = dit.attention(
            *dit.qkv(f"{name}.attention", IMAGE_LAYERS, normal, rope, eps=self.model.qk_eps)
        )
        branch = nn.project(f"{name}.attention.to_out.0", dit.divided(mixed, attention_divisor))
        x = self.add_after_norm(f"{name}.attention_norm2", x, branch, gate, attention_divisor)

        normal = self.norm_before(f"{name}.ffn_norm1", x, mlp_scale)
        w1, w2, w3 = (f"{name}.feed_forward.w{number}" for number in (1, 2, 3))
        branch = nn.project(w2, dit.swiglu(w1, w3, normal, mlp_divisor))
        return self.add_after_norm(f"{name}.ffn_norm2", x, branch, mlp_gate, mlp_divisor)

    def norm_before(self, name: str, x: Value, scale: Value) -> Value:
        normal = self.dit.rms_norm(name, x)
        return self.dit.modulate(normal, scale) if scale else self.nn.narrow(normal)

    def add_after_norm(self, name: str, x: Value, branch: Value, gate: Value, divisor: int) -> Value:
        op, normal = self.graph.op, self.dit.rms_norm(name, branch, self.model.eps / divisor**2)
        return op("Add", x, op("Mul", normal, op("Tanh", gate)) if gate else normal)

    def modulation(self, name: str) -> list[Value]:
        return self.dit.chunks(self.nn.project(f"{name}.adaLN_modulation.0", self.time), 4)

    def filled(self, x: Value, is_given: Value, token: str) -> Value:
        nn, op = self.nn, self.graph.op
        learned = op("Mul", op("Sub", self.graph.floats(1.0), is_given), nn.widen(nn.weight(token)))
        return op("Add", op("Mul", nn.widen(x), is_given), learned)

    @cached_property
    def time(self) -> Value:
        """The model counts time from noise to image, against a call's timesteps."""
        nn, graph = self.nn, self.graph
        x = nn.sinusoids(
            graph.op("Sub", graph.floats(float(LAST_TIMESTEP)), self.timesteps), parts.TIME_WIDTH
        )
        x = nn.project("t_embedder.mlp.2", nn.silu(nn.project("t_embedder.mlp.0", x)))
        return nn.reshape(x, 0, 1, min(self.model.width, parts.TIME_WIDTH))

    @cached_property
    def tokens(self) -> Value:
        return self.nn.size(self.latent, 1)

    @cached_property
    def masks(self) -> tuple[Value, Value]:
        """Ones for the image's own tokens and for the caption's, and zeros for the learned ones."""
        mask = self.graph.input("mask", Precision.FP32, ["batch", "sequence"])
        return self.dit.part(self.nn.reshape(mask, 0, 0, 1), self.tokens)

    @cached_property
    def ropes(self) -> tuple[Rope, Rope]:
        return self.dit.part_rope(self.rope, self.tokens)
