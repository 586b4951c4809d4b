"""Writes a UNet's forward pass as a graph."""

import onnx

from .._graphs.builder import Value
from .._graphs.layers import Layers
from .._precision import Precision
from .architecture import Architecture, Block, Downsample, ResBlock, Transformer, Upsample, Upsampling


def write_unet(architecture: Architecture, layers: Layers, upsampling: Upsampling) -> onnx.ModelProto:
    return _UNet(architecture, layers, upsampling).write()


class _UNet:
    def __init__(self, architecture: Architecture, layers: Layers, upsampling: Upsampling) -> None:
        self.architecture = architecture
        self.nn = layers
        self.graph = layers.graph
        self.upsampling = upsampling

        latent = self.input("latent", "batch", architecture.in_channels, "height", "width")
        self.latent = layers.image_from("NCHW", latent)
        self.batch = self.graph.op("Shape", latent, end=1)
        self.time = layers.silu(self.embedding())
        context = self.input("context", "batch", "context_length", architecture.context_width)
        self.context = layers.tokens(context, architecture.context_width)

    def write(self) -> onnx.ModelProto:
        architecture, nn = self.architecture, self.nn
        skips = [nn.conv("input_blocks.0.0", self.latent)]
        for block in architecture.encoder:
            skips.append(self.block(block, skips[-1]))
        middle = self.block(architecture.middle, skips[-1])

        *skips, x = (nn.add_control(x, self.control(index)) for index, x in enumerate([*skips, middle]))
        *skip_channels, channels = (channels for channels, _ in architecture.residuals)
        for block in architecture.decoder:
            x = nn.concat(x, skips.pop(), (channels, skip_channels.pop()))
            x = self.block(block, x, next_skip=skips[-1] if skips else self.latent)
            channels = block[-1].channels

        noise = nn.image_as("NCHW", nn.conv("out.2", self.norm_and_silu("out.0", x)))
        axes = ("batch", architecture.out_channels, "height", "width")
        return self.graph.finish({"noise": (noise, axes)}, nn.precision)

    def input(self, name: str, *axes: int | str) -> Value:
        return self.graph.input(name, self.nn.precision, axes)

    def control(self, index: int) -> Value:
        """A ControlNet's residual. It has axes of its own so that zeros of [1, C, 1, 1] can mean "none"."""
        channels, level = self.architecture.residuals[index]
        axes = ("control_batch", channels, f"control_height_{level}", f"control_width_{level}")
        return self.input(f"control.{index}", *axes)

    def embedding(self) -> Value:
        nn = self.nn
        timesteps = self.graph.input("timesteps", Precision.FP32, ["batch"])
        time = self.perceptron("time_embed", nn.sinusoids(timesteps, self.architecture.width))
        if self.architecture.label_width is None:
            return time
        label = self.input("y", "batch", self.architecture.label_width)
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
