"""The layers that a UNet's blocks are made of, and the settings that its tensors' shapes do not show."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from ..._base.profiles import CallShape
from ..call import ModelCall


@dataclass(frozen=True)
class ResBlock:
    name: str
    in_channels: int
    channels: int


@dataclass(frozen=True)
class Transformer:
    name: str
    channels: int
    depth: int
    """The number of transformer blocks. SDXL's small ControlNets have a transformer with none."""
    heads: int
    linear_projection: bool
    only_cross_attention: bool = False
    """Whether a block's first attention reads the context too, as in the x4 upscaler."""


@dataclass(frozen=True)
class Downsample:
    name: str
    channels: int


@dataclass(frozen=True)
class Upsample:
    name: str
    channels: int


Layer = ResBlock | Transformer | Downsample | Upsample
Block = tuple[Layer, ...]


class CrossAttention(NamedTuple):
    name: str
    channels: int
    level: int


def level_size(call: ModelCall | CallShape, level: int) -> tuple[int, int]:
    """Returns the height and width of the tensors on a level. Each level halves them, and rounds up."""
    shape = call if isinstance(call, CallShape) else call.shape
    return math.ceil(shape.latent_height / 2**level), math.ceil(shape.latent_width / 2**level)


def level_axes(level: int) -> tuple[str, str]:
    """Returns the names that those two axes have in a graph."""
    suffix = f"_{level}" if level else ""
    return f"height{suffix}", f"width{suffix}"


@dataclass(frozen=True)
class UNetSettings:
    """The settings that have to come from a config or a live module."""

    heads: Callable[[str, int, int], int] | None = None
    """The head count of a transformer, given its name, its channels and its level."""
    norm_groups: int = 32
    norm_eps: float = 1e-5
    only_cross_attention: Callable[[int], bool] = lambda level: False
    """Whether the input and output blocks on a level have no self-attention."""
    has_class_embedding: bool = False
    """Whether the model has a class embedding that its graph does not compute from `y`."""
