"""Writes Anima's forward pass as a graph."""

from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar

from ..._graphs import transformers as parts
from ..._graphs.builder import Value
from ..._graphs.dit import Modulation, Rope
from ..dit import DiTWriter, Streams
from ..latent_dit import LAST_TIMESTEP, PIXELS_PER_PATCH, transposed_channels
from ..mmdit import IMAGE_LAYERS

if TYPE_CHECKING:
    from .architecture import Anima

BRANCHES = {"norm1": "self_attn", "norm2": "cross_attn", "norm3": "mlp"}
"""Each branch's modulation, and the branch's original name."""


class AnimaWriter(DiTWriter["Anima"]):
    model: "Anima"
    stream_axes: ClassVar[Mapping[str, str]] = {"image": "tokens"}
    rope_axis = "tokens"
    is_rope_interleaved = False

    def first_layer(self) -> Streams:
        return {"image": self.nn.widen(self.nn.project("patch_embed.proj", self.latent))}

    def block(self, index: int, streams: Streams) -> Streams:
        nn, dit, name, x = self.nn, self.dit, self.model.blocks[index], streams["image"]
        first, second, third = (self.modulation(f"{name}.{norm}", 3) for norm in BRANCHES)
        x = dit.add(x, self.attention(f"{name}.attn1", dit.ada_norm(x, first), self.rope), first.gate)
        x = dit.add(
            x, self.attention(f"{name}.attn2", dit.ada_norm(x, second), None, self.context), second.gate
        )
        hidden = dit.activated(f"{name}.ff.net.0.proj", dit.ada_norm(x, third), nn.gelu)
        return {"image": dit.add(x, nn.project(f"{name}.ff.net.2", hidden), third.gate)}

    def last_layer(self, streams: Streams) -> Value:
        x = self.nn.project("proj_out", self.dit.ada_norm(streams["image"], self.modulation("norm_out", 2)))
        return transposed_channels(self.nn, x, PIXELS_PER_PATCH, self.model.out_channels // PIXELS_PER_PATCH)

    def attention(self, name: str, x: Value, rope: Rope | None, source: Value = "") -> Value:
        operands = self.dit.qkv(name, IMAGE_LAYERS, x, rope, source, self.model.qk_eps)
        return self.nn.project(f"{name}.to_out.0", self.dit.attention(*operands))

    def modulation(self, name: str, count: int) -> Modulation:
        nn, (embedding, shared) = self.nn, self.time
        own = self.dit.chunks(
            nn.project(f"{name}.linear_2", nn.project(f"{name}.linear_1", embedding)), count
        )
        return Modulation(*(self.graph.op("Add", *pair) for pair in zip(own, shared, strict=False)))

    @cached_property
    def time(self) -> tuple[Value, list[Value]]:
        """The input of each low-rank layer, and the shared shift, scale and gate."""
        nn, width = self.nn, self.model.width
        sigmas = self.graph.op("Div", self.timesteps, self.graph.floats(float(LAST_TIMESTEP)))
        sinusoids = nn.reshape(nn.sinusoids(sigmas, width), 0, 1, width)
        shared = self.dit.chunks(parts.mlp(nn, "time_embed.t_embedder", sinusoids, nn.silu), 3)
        return nn.narrow(nn.silu(self.dit.rms_norm("time_embed.norm", sinusoids))), shared
