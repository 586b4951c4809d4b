"""Built-in architectures with seeded random weights, for benchmarks that need no download."""

import math
import zlib
from dataclasses import dataclass

import torch

from .._weights.lazy import Weights
from .architecture import Architecture, Block, Downsample, Layer, ResBlock, Transformer, Upsample
from .model import Model


@dataclass(frozen=True)
class Layout:
    channels: tuple[int, ...]
    depths: tuple[int, ...]
    """Transformer blocks per attention layer, for each level."""
    middle_depth: int
    context_width: int
    label_width: int | None = None
    head_width: int | None = None
    """None is SD 1.x's way: eight heads, between convolutions."""

    def architecture(self) -> Architecture:
        def block(name: str, in_channels: int, channels: int, depth: int) -> Block:
            heads = channels // self.head_width if self.head_width else 8
            transformer = Transformer(f"{name}.1", channels, depth, heads, self.head_width is not None)
            res_block = ResBlock(f"{name}.0", in_channels, channels)
            return (res_block, transformer) if depth else (res_block,)

        levels = list(enumerate(zip(self.channels, self.depths, strict=True)))
        encoder: list[Block] = []
        skips = [self.channels[0]]
        for level, (channels, depth) in levels:
            if level:
                encoder.append((Downsample(f"input_blocks.{len(skips)}.0", skips[-1]),))
                skips.append(skips[-1])
            for _ in range(2):
                encoder.append(block(f"input_blocks.{len(skips)}", skips[-1], channels, depth))
                skips.append(channels)

        last = skips[-1]
        middle = (
            *block("middle_block", last, last, self.middle_depth),
            ResBlock("middle_block.2", last, last),
        )

        decoder: list[Block] = []
        for level, (channels, depth) in reversed(levels):
            for index in range(3):
                name = f"output_blocks.{len(decoder)}"
                layers: list[Layer] = [*block(name, last + skips.pop(), channels, depth)]
                if level and index == 2:
                    layers.append(Upsample(f"{name}.{len(layers)}", channels))
                decoder.append(tuple(layers))
                last = channels

        width = self.channels[0]
        return Architecture(
            4,
            4,
            width,
            4 * width,
            self.context_width,
            self.label_width,
            tuple(encoder),
            middle,
            tuple(decoder),
        )


LAYOUTS = {
    "small": Layout((32, 64, 128, 128), (0, 1, 1, 0), 1, context_width=768),
    "sd15": Layout((320, 640, 1280, 1280), (1, 1, 1, 0), 1, context_width=768),
    "sd21": Layout((320, 640, 1280, 1280), (1, 1, 1, 0), 1, context_width=1024, head_width=64),
    "sdxl": Layout((320, 640, 1280), (0, 2, 10), 10, context_width=2048, label_width=2816, head_width=64),
}


def random_model(architecture: Architecture) -> Model:
    """A model whose every layer keeps the scale of its input. A tensor is drawn each time it is read."""

    def draw(name: str) -> torch.Tensor:
        shape = architecture.weight_shapes[name]
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        if len(shape) > 1:
            centre, spread = 0.0, math.sqrt(3 / math.prod(shape[1:]))
        else:
            centre, spread = float(name.endswith("weight")), 0.1
        return torch.empty(shape).uniform_(centre - spread, centre + spread, generator=generator)

    return Model(architecture, Weights(architecture.weight_shapes, draw))
