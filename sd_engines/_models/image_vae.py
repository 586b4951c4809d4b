"""What the encoders and decoders of all image VAEs share: one image goes in, and one comes out."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from .._base.errors import EngineError
from .._base.profiles import CallShape
from .._graphs.builder import Graph, Value
from .._graphs.layers import Layers
from .._graphs.tiling import TILING, tiled, wrapped_axes
from .architecture import Architecture, DrawInputs, GraphSpec, Role
from .bridge import Bridge
from .call import Examples, NamedCall, Outputs, require

_Half = TypeVar("_Half", bound="VaeHalf")


@dataclass(frozen=True)
class VaeHalf(Architecture):
    is_decoder: bool
    in_channels: int
    out_channels: int

    is_convolutional = True

    @property
    @abstractmethod
    def step_px(self) -> int:
        """The pixels along each side of one latent pixel."""

    @abstractmethod
    def _forward(self, nn: Layers, x: Value) -> Value:
        """Writes the layers. Both images are in the back end's own axis order."""

    @property
    def role(self) -> Role:
        return Role.VAE_DECODER if self.is_decoder else Role.VAE_ENCODER

    @property
    def options(self) -> Mapping[str, DrawInputs]:
        return dict.fromkeys(TILING, lambda *_: {})

    def write(self, layers: Layers, spec: GraphSpec) -> Graph:
        layers.wrapped_axes = wrapped_axes(spec.options)
        nn, sides = layers, [("height", "width"), (f"height*{self.step_px}", f"width*{self.step_px}")]
        before, after = sides if self.is_decoder else sides[::-1]
        x = nn.image_from("NCHW", nn.input("sample", "batch", self.in_channels, *before))
        x = nn.image_as("NCHW", self._forward(nn, x))
        return nn.graph.finish({"result": (x, ("batch", self.out_channels, *after))}, nn.precision)

    def example(self, shape: CallShape, device: torch.device) -> NamedCall:
        sizes, factor = self.limits.sizes(shape), 1 if self.is_decoder else self.step_px
        draw = Examples(shape.unet_batch, device)
        return self.checked_call(
            draw.noise(self.in_channels, sizes["height"] * factor, sizes["width"] * factor)
        )

    def checked_call(self, sample: torch.Tensor) -> NamedCall:
        batch, _, height, width = require(
            "sample", sample, "batch", self.in_channels, "height", "width"
        ).shape
        factor = 1 if self.is_decoder else self.step_px
        if height % factor or width % factor:
            raise EngineError(f"The image is {width}x{height}, and engines encode multiples of {factor}.")
        return NamedCall({"sample": sample}, self.limits.call_shape(batch, height // factor, width // factor))


class VaeBridge(Bridge[_Half]):
    def run_module(self, module: Any, call: NamedCall, dtype: torch.dtype) -> Outputs:
        with tiled(call.options):
            return [module(call.lead.to(dtype))]
