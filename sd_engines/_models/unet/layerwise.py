"""The UNet's layers as graphs of their own, which a host's patched forward pass can call one at a time.

Each graph takes what the layer's `forward` takes, and gives what it gives.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from ..._base.errors import EngineError
from ..._graphs.builder import Graph, Value
from ..._graphs.layers import Layers
from ..._graphs.ports import Tensors
from ..architecture import GraphSpec
from ..call import require
from .blocks import Downsample, Layer, ResBlock, Transformer, Upsample, level_axes
from .graph import LayerWriter

if TYPE_CHECKING:
    from .architecture import UNetArchitecture


def layer_inputs(
    layer: Layer,
    image: torch.Tensor,
    time: torch.Tensor | None = None,
    context: torch.Tensor | None = None,
    size: Sequence[int] | None = None,
) -> Tensors:
    """Returns the inputs of a layer's graph. `size` is the one that an upsampler is asked for."""
    channels = layer.in_channels if isinstance(layer, ResBlock) else layer.channels
    batch, _, *own_size = require("The layer's input", image, "batch", channels, "height", "width").shape
    match layer:
        case ResBlock():
            return {"image": image, "time": require("The time embedding", time, batch, "width")}
        case Transformer():
            return {"image": image, "context": require("The context", context, batch, "length", "width")}
        case Downsample():
            return {"image": image}
        case Upsample():
            size = size or [2 * side for side in own_size]
            if [math.ceil(side / 2) for side in size] != own_size:
                raise EngineError("The upsampler is to do more than double its input.")
            return {"like": image.new_zeros(batch, 1, *size), "image": image}


def write_layer(architecture: UNetArchitecture, layers: Layers, spec: GraphSpec) -> Graph:
    (layer,) = (each for each in architecture.layers if each.name == spec.layer)
    return _OneLayer(architecture, layers).write(layer)


class _OneLayer(LayerWriter):
    def write(self, layer: Layer) -> Graph:
        nn, name, level = self.nn, layer.name, self.architecture.layer_levels[layer.name]
        if isinstance(
            layer, Upsample
        ):  # The first input gives the sizes, and only this one has the result's.
            like = nn.image_from("NCHW", nn.input("like", "batch", 1, *level_axes(level - 1)))
        channels = layer.in_channels if isinstance(layer, ResBlock) else layer.channels
        image = nn.input("image", "batch", channels, *level_axes(level))
        x, self.batch = nn.image_from("NCHW", image), nn.size(image, 0)
        match layer:
            case ResBlock():
                x = self.res_block(layer, x)
            case Transformer():
                x = self.transformer(layer, x, self.batch)
            case Downsample():
                x, level = nn.conv(f"{name}.op", x, stride=2), level + 1
            case Upsample():
                x, level = nn.upsample(f"{name}.conv", x, like, crops_first=True), level - 1
        result = nn.image_as("NCHW", x), ("batch", layer.channels, *level_axes(level))
        return nn.graph.finish({"result": result}, nn.precision)

    @functools.cached_property
    def time(self) -> Value:
        return self.nn.silu(self.nn.input("time", "batch", self.architecture.time_width))
