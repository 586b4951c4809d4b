"""Writes Flux's forward pass as a graph."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from ..._base.precision import Precision
from ..._graphs import transformers as parts
from ..._graphs.builder import Value
from ..._graphs.dit import Modulation, Rope
from ..dit import DiTWriter, Streams
from ..mmdit import IMAGE_LAYERS, TEXT_LAYERS

if TYPE_CHECKING:
    from .architecture import Flux

TIME_FACTOR = 1000
"""Timesteps and guidance scales are embedded at this multiple of what callers give."""
CONTROL, SINGLE_CONTROL = "control", "single-control"
"""The options that add a ControlNet's residual to the image after each double or single block."""


class FluxWriter(DiTWriter["Flux"]):
    model: "Flux"

    def first_layer(self) -> Streams:
        nn = self.nn
        image, text = nn.project("x_embedder", self.latent), nn.project("context_embedder", self.context)
        return {"image": nn.widen(image), "text": nn.widen(text)}

    def block(self, index: int, streams: Streams) -> Streams:
        is_double = index < self.model.double_depth
        write = self.double_block if is_double else self.single_block
        text, image = write(self.model.blocks[index], streams["text"], streams["image"])
        if (CONTROL if is_double else SINGLE_CONTROL) in self.options:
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
