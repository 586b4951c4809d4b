"""Writes the forward pass of a UNet or a ControlNet as a graph."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .._engine import Upsampling
from .._graphs.builder import Axes, Graph, Value
from .._graphs.layers import Layers
from .._precision import Precision
from .blocks import Block, Downsample, ResBlock, Transformer, Upsample

if TYPE_CHECKING:
    from .architecture import UNetArchitecture


def write_unet(architecture: UNetArchitecture, layers: Layers, upsampling: Upsampling) -> Graph:
    writer = _UNet(architecture, layers, upsampling)
    outputs = writer.residuals() if architecture.is_controlnet else writer.noise()
    return layers.graph.finish(outputs, layers.precision)


class _UNet:
    def __init__(self, architecture: UNetArchitecture, layers: Layers, upsampling: Upsampling) -> None:
        self.architecture = architecture
        self.nn = layers
        self.graph = layers.graph
        self.upsampling = upsampling

        latent = self.nn.input("latent", "batch", architecture.in_channels, "height", "width")
        self.latent = layers.image_from("NCHW", latent)
        self.batch = self.graph.op("Shape", latent, end=1)
        self.time = layers.silu(self.embedding())
        context = self.nn.input("context", "batch", "context_length", architecture.context_width)
        self.context = layers.tokens(context, architecture.context_width)

    def encode(self, additions: dict[int, Value]) -> list[Value]:
        """The result of each input block, with what is added to it, and then the middle block's."""
        results: list[Value] = []
        for index, block in enumerate((None, *self.architecture.encoder, self.architecture.middle)):
            x = self.block(block, results[-1]) if block else self.nn.conv("input_blocks.0.0", self.latent)
            results.append(self.nn.add_control(x, additions[index]) if index in additions else x)
        return results

    def residuals(self) -> dict[str, tuple[Value, Axes]]:
        architecture, nn = self.architecture, self.nn
        results = self.encode({0: self.nn.input("hint", "batch", architecture.width, "height", "width")})
        outputs: dict[str, tuple[Value, Axes]] = {}
        for index, (channels, level) in enumerate(architecture.residuals):
            residual = nn.image_as("NCHW", nn.conv(architecture.residual_layers[index], results[index]))
            outputs[f"residual.{index}"] = residual, ("batch", channels, f"height_{level}", f"width_{level}")
        return outputs

    def noise(self) -> dict[str, tuple[Value, Axes]]:
        architecture, nn = self.architecture, self.nn
        sites = enumerate(architecture.adapter_sites)
        results = self.encode({site: self.optional("adapter", index, site) for index, site in sites})

        *skips, x = (
            nn.add_control(x, self.optional("control", site, site)) for site, x in enumerate(results)
        )
        *skip_channels, channels = (channels for channels, _ in architecture.residuals)
        for block in architecture.decoder:
            x = nn.concat(x, skips.pop(), (channels, skip_channels.pop()))
            x = self.block(block, x, next_skip=skips[-1] if skips else self.latent)
            channels = block[-1].channels

        noise = nn.image_as("NCHW", nn.conv("out.2", self.norm_and_silu("out.0", x)))
        return {"noise": (noise, ("batch", architecture.out_channels, "height", "width"))}

    def optional(self, kind: str, index: int, site: int) -> Value:
        """A residual. It has axes of its own so that zeros of [1, C, 1, 1] can mean "none"."""
        channels, level = self.architecture.residuals[site]
        axes = (f"{kind}_batch", channels, f"{kind}_height_{level}", f"{kind}_width_{level}")
        return self.nn.input(f"{kind}.{index}", *axes)

    def embedding(self) -> Value:
        nn = self.nn
        timesteps = self.graph.input("timesteps", Precision.FP32, ["batch"])
        time = self.perceptron("time_embed", nn.sinusoids(timesteps, self.architecture.width))
        if self.architecture.label_width is None:
            return time
        label = self.nn.input("y", "batch", self.architecture.label_width)
        return nn.add(time, self.perceptron("label_emb.0", label))

    def perceptron(self, name: str, x: Value) -> Value:
        return self.nn.linear(f"{name}.2", self.nn.silu(self.nn.linear(f"{name}.0", x)))

    def block(self, block: Block, x: Value, next_skip: Value = "") -> Value:
        for layer in block:
            match layer:
                case ResBlock():
                    x = self.res_block(layer, x)
                case Transformer():
                    x = self.transformer(layer, x)
                case Downsample():
                    x = self.nn.conv(f"{layer.name}.op", x, stride=2)
                case Upsample():
                    x = self.upsample(layer, x, next_skip)
        return x

    def res_block(self, block: ResBlock, x: Value) -> Value:
        nn, name = self.nn, block.name
        h = nn.conv(f"{name}.in_layers.2", self.norm_and_silu(f"{name}.in_layers.0", x))
        time = nn.linear(f"{name}.emb_layers.1", self.time)
        h = nn.conv(f"{name}.out_layers.3", self.norm_and_silu(f"{name}.out_layers.0", h, shift=time))
        return nn.add(h, x if block.in_channels == block.channels else nn.conv(f"{name}.skip_connection", x))

    def norm_and_silu(self, name: str, x: Value, shift: Value = "") -> Value:
        architecture = self.architecture
        return self.nn.group_norm_silu(name, x, architecture.norm_groups, architecture.norm_eps, shift)

    def upsample(self, layer: Upsample, x: Value, skip: Value) -> Value:
        # A nearest resize to 2n - 1 pixels equals doubling and dropping the last one.
        nn, name = self.nn, f"{layer.name}.conv"
        if self.upsampling is Upsampling.CROP_FIRST:
            return nn.conv(name, nn.crop(nn.double(x), like=skip))
        return nn.crop(nn.conv(name, nn.double(x)), like=skip)

    def transformer(self, transformer: Transformer, x: Value) -> Value:
        nn, name = self.nn, transformer.name
        pixels = nn.image_as("NHWC", nn.group_norm(f"{name}.norm", x, self.architecture.norm_groups, 1e-6))
        tokens = nn.linear(f"{name}.proj_in", nn.tokens(pixels, transformer.channels))
        for index in range(transformer.depth):
            tokens = self.transformer_block(f"{name}.transformer_blocks.{index}", transformer.heads, tokens)
        pixels = nn.reshape_like(nn.linear(f"{name}.proj_out", tokens), pixels)
        return nn.add(x, nn.image_from("NHWC", pixels))

    def transformer_block(self, name: str, heads: int, x: Value) -> Value:
        nn = self.nn
        h = nn.layer_norm(f"{name}.norm1", x)
        h = self.attention(f"{name}.attn1", heads, h, h)
        x, h = nn.add_and_layer_norm(f"{name}.norm2", x, h)
        h = self.attention(f"{name}.attn2", heads, h, self.context)
        x, h = nn.add_and_layer_norm(f"{name}.norm3", x, h)
        return nn.add(x, nn.linear(f"{name}.ff.net.2", nn.geglu(f"{name}.ff.net.0.proj", h)))

    def attention(self, name: str, heads: int, x: Value, source: Value) -> Value:
        return self.nn.linear(f"{name}.to_out.0", self.nn.attend(name, x, source, self.batch, heads))
