"""Writes the forward pass of a UNet or a ControlNet as a graph."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

from ..._base.precision import Precision
from ..._graphs.builder import Axes, Graph, Value
from ..._graphs.guidance import DISTINCT, SOURCE_ROWS
from ..._graphs.layers import Layers
from ..._graphs.tiling import wrapped_axes
from ..architecture import GraphSpec, Upsampling
from . import freeu
from .blocks import Block, Downsample, ResBlock, Transformer, Upsample, level_axes
from .cross_attention import CrossAttentionWriter

if TYPE_CHECKING:
    from .architecture import UNetArchitecture

_Outputs = dict[str, tuple[Value, Axes]]


def write_unet(architecture: UNetArchitecture, layers: Layers, spec: GraphSpec) -> Graph:
    layers.wrapped_axes = wrapped_axes(spec.options)
    writer, positions = _UNet(architecture, layers, spec), spec.stage or architecture.whole
    writer.announce_shared_inputs(positions)
    outputs = writer.residuals() if architecture.is_controlnet else writer.stage(positions)
    return layers.graph.finish(outputs, layers.precision)


class LayerWriter(ABC):
    """Writes the layers that a UNet's blocks are made of."""

    batch: Value

    def __init__(self, architecture: UNetArchitecture, layers: Layers) -> None:
        self.architecture = architecture
        self.nn = layers
        self.graph = layers.graph

    @property
    @abstractmethod
    def time(self) -> Value:
        """The embedding of the timestep and the label, after the SiLU that every ResBlock applies to it."""

    @functools.cached_property
    def context(self) -> Value:
        width = self.architecture.context_width
        return self.nn.tokens(self.nn.input("context", "batch", "context_length", width), width)

    def res_block(self, block: ResBlock, x: Value, rows: Value = "") -> Value:
        """Writes a residual block. If `x` has only some rows of the batch, `rows` has their indices."""
        nn, name = self.nn, block.name
        h = nn.conv(f"{name}.in_layers.2", self.norm_and_silu(f"{name}.in_layers.0", x))
        shift = nn.linear(f"{name}.emb_layers.1", self.time)
        if rows:
            shift = self.graph.op("Gather", shift, rows)
        h = nn.conv(f"{name}.out_layers.3", self.norm_and_silu(f"{name}.out_layers.0", h, shift))
        return nn.add(h, x if block.in_channels == block.channels else nn.conv(f"{name}.skip_connection", x))

    def norm_and_silu(self, name: str, x: Value, shift: Value = "") -> Value:
        architecture = self.architecture
        return self.nn.group_norm_silu(name, x, architecture.norm_groups, architecture.norm_eps, shift)

    def transformer(self, transformer: Transformer, x: Value, rows: Value) -> Value:
        """Writes a transformer. `x` has `rows` rows, which the batch repeats, and the result has all."""
        nn, name, heads = self.nn, transformer.name, transformer.heads
        pixels = nn.image_as("NHWC", nn.group_norm(f"{name}.norm", x, self.architecture.norm_groups, 1e-6))
        tokens = nn.linear(f"{name}.proj_in", nn.tokens(pixels, transformer.channels))
        for block in (f"{name}.transformer_blocks.{index}" for index in range(transformer.depth)):
            h = nn.layer_norm(f"{block}.norm1", tokens)
            source = self.context if transformer.only_cross_attention else h
            h = self.attention(f"{block}.attn1", heads, h, source, rows)
            tokens, h = nn.add_and_layer_norm(f"{block}.norm2", tokens, h)
            if rows != self.batch:
                # An index input has the batch's own length. TensorRT cannot bound a product of two lengths.
                sources = self.graph.indices(SOURCE_ROWS, ["batch"])
                tokens, h = (
                    nn.gather_tokens(each, rows, sources, transformer.channels) for each in (tokens, h)
                )
                x, rows = self.graph.op("Gather", x, sources), self.batch
                pixels = nn.image_as("NHWC", x)
            h = self.cross_attention(f"{block}.attn2", heads, h)
            tokens, h = nn.add_and_layer_norm(f"{block}.norm3", tokens, h)
            tokens = nn.add(tokens, nn.linear(f"{block}.ff.net.2", nn.geglu(f"{block}.ff.net.0.proj", h)))
        pixels = nn.pixels(nn.linear(f"{name}.proj_out", tokens), pixels, transformer.channels)
        return nn.add(x, nn.image_from("NHWC", pixels))

    def attention(self, name: str, heads: int, x: Value, source: Value, rows: Value) -> Value:
        return self.nn.linear(f"{name}.to_out.0", self.nn.attend(name, x, source, rows, heads))

    def cross_attention(self, name: str, heads: int, x: Value) -> Value:
        return self.attention(name, heads, x, self.context, self.batch)


class _UNet(LayerWriter):
    """Writes a UNet. Position 0 is the first convolution, and a skip joins blocks that mirror each other."""

    def __init__(self, architecture: UNetArchitecture, layers: Layers, spec: GraphSpec) -> None:
        super().__init__(architecture, layers)
        self.upsampling = spec.upsampling
        self.terms = CrossAttentionWriter(architecture, layers, spec.options)
        version = freeu.version_in(spec.options)
        self.freeu = freeu.FreeUWriter(architecture, layers, version) if version else None
        self.blocks = ((), *architecture.encoder, architecture.middle, *architecture.decoder)
        self.middle = len(architecture.encoder) + 1
        self.results: dict[int, Value] = {}

        latent = self.nn.input("latent", "batch", architecture.in_channels, "height", "width")
        self.latent = layers.image_from("NCHW", latent)
        self.batch = self.graph.op("Shape", latent, end=1)

    def announce_shared_inputs(self, positions: range) -> None:
        """Names the layers that all read the timestep's embedding, and those that all read the context."""
        layers = [layer for block in self.blocks[positions.start : positions.stop] for layer in block]
        self.nn.share_input([f"{each.name}.emb_layers.1" for each in layers if isinstance(each, ResBlock)])
        self.nn.share_input(
            [
                f"{each.name}.transformer_blocks.{index}.attn2.to_{part}"
                for each in layers
                if isinstance(each, Transformer)
                for index in range(each.depth)
                for part in "kv"
            ]
        )

    def residuals(self) -> _Outputs:
        architecture, nn = self.architecture, self.nn
        hint = nn.input("hint", "batch", architecture.width, "height", "width")
        x = nn.add_control(nn.conv("input_blocks.0.0", self.latent), hint)
        outputs: _Outputs = {}
        for index, (channels, level) in enumerate(architecture.residuals):
            x = self.block(self.blocks[index], x)
            residual = nn.image_as("NCHW", nn.conv(architecture.residual_layers[index], x))
            outputs[f"residual.{index}"] = residual, ("batch", channels, f"height_{level}", f"width_{level}")
        return outputs

    def stage(self, positions: range) -> _Outputs:
        nn, end = self.nn, len(self.blocks)
        for position in range(positions.start, min(positions.stop, end)):
            self.results[position] = (
                self.encode(position) if position <= self.middle else self.decode(position)
            )
        if end in positions:
            noise = nn.image_as("NCHW", nn.conv("out.2", self.norm_and_silu("out.0", self.result(end - 1))))
            return {"noise": (noise, ("batch", self.architecture.out_channels, "height", "width"))}
        read_later = (at for at in positions if at == positions[-1] or self.mirror(at) >= positions.stop)
        return {f"block.{at}": (self.results[at], self.axes(at)) for at in read_later}

    def encode(self, position: int) -> Value:
        if position == 0:
            x = self.nn.conv("input_blocks.0.0", self.latent)
        elif position == 1 and self.architecture.shares_pairs:
            x = self.first_block(self.result(0))
        else:
            x = self.block(self.blocks[position], self.result(position - 1))
        if position not in (sites := self.architecture.adapter_sites):
            return x
        return self.nn.add_control(x, self.optional("adapter", sites.index(position), position))

    def decode(self, position: int) -> Value:
        before, skip = position - 1, self.mirror(position)
        x = self.controlled(before) if before == self.middle else self.result(before)
        skipped = self.controlled(skip)
        if self.freeu:
            x = self.freeu.amplified(before - self.middle, x)
            skipped = self.freeu.filtered(before - self.middle, skipped, self.channels(skip))
        x = self.nn.concat(x, skipped, (self.channels(before), self.channels(skip)))
        return self.block(self.blocks[position], x, next_skip=skip - 1)

    def result(self, position: int) -> Value:
        """Returns a block's result, which is an input if an earlier stage computed it."""
        if position not in self.results:
            self.results[position] = self.nn.input(f"block.{position}", *self.axes(position))
        return self.results[position]

    def controlled(self, site: int) -> Value:
        return self.nn.add_control(self.result(site), self.optional("control", site, site))

    def mirror(self, position: int) -> int:
        return 2 * self.middle - position

    def channels(self, position: int) -> int:
        return self.blocks[position][-1].channels if position else self.architecture.width

    def axes(self, position: int) -> Axes:
        """Returns the axes of a block's result. An output block's has the size of the next skip tensor."""
        site = position if position <= self.middle else max(0, self.mirror(position) - 1)
        _, level = self.architecture.residuals[site]
        names = dict(zip("NHW", ("batch", *level_axes(level)), strict=True))
        return [names.get(axis) or self.channels(position) for axis in self.nn.axis_order]

    def optional(self, kind: str, index: int, site: int) -> Value:
        """Declares a residual input. It has axes of its own, so that zeros of [1, C, 1, 1] can mean none."""
        channels, level = self.architecture.residuals[site]
        axes = (f"{kind}_batch", channels, f"{kind}_height_{level}", f"{kind}_width_{level}")
        return self.graph.input(f"{kind}.{index}", self.nn.precision, axes, is_optional=True)

    @functools.cached_property
    def time(self) -> Value:
        architecture, nn = self.architecture, self.nn
        timesteps = self.graph.input("timesteps", Precision.FP32, ["batch"])
        sinusoids = nn.sinusoids(timesteps, architecture.width)
        if architecture.guidance_width is not None:
            guidance = nn.input("guidance", "batch", architecture.guidance_width)
            sinusoids = nn.add(sinusoids, nn.linear("time_embed.cond_proj", guidance))
        time = self.mlp("time_embed", sinusoids)
        if architecture.label_width is not None:
            time = nn.add(time, self.mlp("label_emb.0", nn.input("y", "batch", architecture.label_width)))
        if architecture.takes_embedding:
            time = nn.add(time, nn.input("embedding", "batch", architecture.time_width))
        return nn.silu(time)

    def mlp(self, name: str, x: Value) -> Value:
        return self.nn.linear(f"{name}.2", self.nn.silu(self.nn.linear(f"{name}.0", x)))

    def block(self, block: Block, x: Value, next_skip: int = 0) -> Value:
        for layer in block:
            match layer:
                case ResBlock():
                    x = self.res_block(layer, x)
                case Transformer():
                    x = self.transformer(layer, x, self.batch)
                case Downsample():
                    x = self.nn.conv(f"{layer.name}.op", x, stride=2)
                case Upsample():
                    crops_first = self.upsampling is Upsampling.CROP_FIRST
                    x = self.nn.upsample(f"{layer.name}.conv", x, self.result(next_skip), crops_first)
        return x

    def first_block(self, x: Value) -> Value:
        """Writes the first block, which computes one row of each guidance pair up to the cross-attention."""
        match self.blocks[1]:
            case (ResBlock() as res_block, Transformer() as transformer):
                rows = self.graph.indices(DISTINCT, [DISTINCT])
                x = self.res_block(res_block, self.graph.op("Gather", x, rows), rows)
                return self.transformer(transformer, x, self.nn.size(rows, 0))
            case other:
                return self.block(other, x)

    def cross_attention(self, name: str, heads: int, x: Value) -> Value:
        if not self.terms.has_terms:
            return super().cross_attention(name, heads, x)
        return self.nn.linear(f"{name}.to_out.0", self.terms.attend(name, x, self.context, self.batch, heads))
