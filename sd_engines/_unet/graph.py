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

        self.latent = self.input("latent", "batch", architecture.in_channels, "height", "width")
        self.batch = self.graph.op("Shape", self.latent, end=1)
        self.time = layers.silu(self.embedding())
        context = self.input("context", "batch", "context_length", architecture.context_width)
        self.context = layers.reshape(context, -1, architecture.context_width)

    def write(self) -> onnx.ModelProto:
        architecture, nn = self.architecture, self.nn
        skips = [nn.conv("input_blocks.0.0", self.latent)]
        for block in architecture.encoder:
            skips.append(self.block(block, skips[-1]))
        middle = self.block(architecture.middle, skips[-1])

        *skips, x = (nn.add_control(x, self.control(index)) for index, x in enumerate([*skips, middle]))
        for block in architecture.decoder:
            x = self.graph.op("Concat", x, skips.pop(), axis=1)
            x = self.block(block, x, next_skip=skips[-1] if skips else self.latent)

        noise = nn.conv("out.2", self.norm_and_silu("out.0", x))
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
        h = nn.add(h, nn.reshape(nn.linear(f"{name}.emb_layers.1", self.time), 0, -1, 1, 1))
        h = nn.conv(f"{name}.out_layers.3", self.norm_and_silu(f"{name}.out_layers.0", h))
        return nn.add(h, x if block.in_channels == block.channels else nn.conv(f"{name}.skip_connection", x))

    def norm_and_silu(self, name: str, x: Value) -> Value:
        architecture = self.architecture
        return self.nn.silu(self.nn.group_norm(name, x, architecture.norm_groups, architecture.norm_eps))

    def upsample(self, layer: Upsample, x: Value, skip: Value) -> Value:
        # A nearest resize to 2n - 1 pixels equals doubling and dropping the last one.
        nn, name = self.nn, f"{layer.name}.conv"
        if self.upsampling is Upsampling.CROP_FIRST:
            return nn.conv(name, nn.crop(nn.double(x), like=skip))
        return nn.crop(nn.conv(name, nn.double(x)), like=skip)

    def transformer(self, transformer: Transformer, x: Value) -> Value:
        graph, nn, name = self.graph, self.nn, transformer.name
        image = nn.group_norm(f"{name}.norm", x, self.architecture.norm_groups, eps=1e-6)
        image = graph.op("Transpose", image, perm=[0, 2, 3, 1])
        tokens = nn.linear(f"{name}.proj_in", nn.reshape(image, -1, transformer.channels))
        for index in range(transformer.depth):
            tokens = self.transformer_block(f"{name}.transformer_blocks.{index}", transformer, tokens)
        image = graph.op("Reshape", nn.linear(f"{name}.proj_out", tokens), graph.op("Shape", image))
        return nn.add(x, graph.op("Transpose", image, perm=[0, 3, 1, 2]))

    def transformer_block(self, name: str, transformer: Transformer, x: Value) -> Value:
        nn = self.nn
        h = nn.layer_norm(f"{name}.norm1", x)
        x = nn.add(x, self.attention(f"{name}.attn1", transformer, h, h))
        h = nn.layer_norm(f"{name}.norm2", x)
        x = nn.add(x, self.attention(f"{name}.attn2", transformer, h, self.context))
        h = nn.layer_norm(f"{name}.norm3", x)
        return nn.add(x, nn.linear(f"{name}.ff.net.2", nn.geglu(f"{name}.ff.net.0.proj", h)))

    def attention(self, name: str, transformer: Transformer, x: Value, source: Value) -> Value:
        graph, nn, channels = self.graph, self.nn, transformer.channels
        per_picture = graph.op("Concat", self.batch, graph.ints(-1, channels), axis=0)
        query, key, value = (
            graph.op("Reshape", nn.linear(f"{name}.{projection}", tokens), per_picture)
            for projection, tokens in (("to_q", x), ("to_k", source), ("to_v", source))
        )
        mixed = nn.attention(query, key, value, transformer.heads, channels // transformer.heads)
        return nn.linear(f"{name}.to_out.0", nn.reshape(mixed, -1, channels))
