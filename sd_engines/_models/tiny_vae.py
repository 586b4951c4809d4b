"""The encoder and decoder of the tiny VAE (TAESD), which is only convolutions and ReLUs."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from .._base.profiles import PIXELS_PER_LATENT
from .._graphs.builder import Value
from .._graphs.layers import Layers
from .._weights.configs import Config, require_reproduced
from .._weights.lazy import Weights
from .architecture import Role, TensorShapes, affine
from .bridge import Translation, on_meta_device, with_weights
from .family import Family
from .image_vae import VaeBridge, VaeHalf
from .limits import Limits
from .model import Model

_REPRODUCED: dict[str, tuple[object, ...]] = {
    "act_fn": ("relu",),
    "upsample_fn": ("nearest",),
    "upsampling_scaling_factor": (2,),
}
_LATENT_BOUND = 3.0
"""The decoder clamps its latent softly to this magnitude."""
_BLOCK_CONVS = ("conv.0", "conv.2", "conv.4")


@dataclass(frozen=True)
class TinyHalf(VaeHalf):
    blocks_by_level: tuple[int, ...]
    """The number of residual blocks on each level, in running order."""
    width: int = 64

    @property
    def family(self) -> str:
        return "Tiny VAE decoder" if self.is_decoder else "Tiny VAE encoder"

    @property
    def settings(self) -> Sequence[object]:
        return []

    @property
    def step_px(self) -> int:
        return 1 << (len(self.blocks_by_level) - 1)

    @cached_property
    def limits(self) -> Limits:
        peak_channels = self.width * PIXELS_PER_LATENT**2
        return Limits(usual_limit_px=2048, step_px=self.step_px, peak_channels=peak_channels)

    @property
    def bridge(self) -> "_Bridge":
        return _Bridge(self)

    def _layers(self) -> Iterator[tuple[str, str]]:
        """Yields each layer's name and kind in running order. A layer without weights has a number too."""
        first, between = (["in", "relu"], ["double", "up"]) if self.is_decoder else (["in"], ["down"])
        levels = (
            (between if level else first) + ["block"] * count
            for level, count in enumerate(self.blocks_by_level)
        )
        for index, kind in enumerate(itertools.chain(*levels, ["out"])):
            yield f"layers.{index}", kind

    def tensor_shapes(self) -> TensorShapes:
        width = self.width
        for name, kind in self._layers():
            match kind:
                case "in":
                    yield from affine(name, width, self.in_channels, 3, 3)
                case "block":
                    for conv in _BLOCK_CONVS:
                        yield from affine(f"{name}.{conv}", width, width, 3, 3)
                case "up" | "down":
                    yield f"{name}.weight", (width, width, 3, 3)
                case "out":
                    yield from affine(name, self.out_channels, width, 3, 3)

    def _forward(self, nn: Layers, x: Value) -> Value:
        """Writes the layers, which hold images between 0 and 1, for a caller whose are between -1 and 1."""
        op = nn.graph.op
        one, two, bound = (nn.narrow(nn.graph.floats(value)) for value in (1.0, 2.0, _LATENT_BOUND))
        if not self.is_decoder:
            return self._sequence(nn, op("Div", op("Add", x, one), two))
        clamped = op("Mul", op("Tanh", op("Div", x, bound)), bound)
        return op("Sub", op("Mul", self._sequence(nn, clamped), two), one)

    def _sequence(self, nn: Layers, x: Value) -> Value:
        for name, kind in self._layers():
            match kind:
                case "relu":
                    x = nn.graph.op("Relu", x)
                case "double":
                    x = nn.double(x)
                case "block":
                    x = _block(nn, name, x)
                case _:
                    x = nn.conv(name, x, stride=2 if kind == "down" else 1)
        return x


def _block(nn: Layers, name: str, x: Value) -> Value:
    h = x
    for conv in _BLOCK_CONVS[:-1]:
        h = nn.graph.op("Relu", nn.conv(f"{name}.{conv}", h))
    return nn.graph.op("Relu", nn.add(nn.conv(f"{name}.{_BLOCK_CONVS[-1]}", h), x))


class _Bridge(VaeBridge[TinyHalf]):
    def build_module(self, weights: Mapping[str, torch.Tensor]) -> torch.nn.Module:
        from diffusers.models.autoencoders.vae import DecoderTiny, EncoderTiny

        model = self.model
        widths = (model.width,) * len(model.blocks_by_level)
        layout = model.in_channels, model.out_channels, model.blocks_by_level, widths
        module: torch.nn.Module = on_meta_device(
            lambda: (
                DecoderTiny(*layout, 2, "relu", "nearest")
                if model.is_decoder
                else EncoderTiny(*layout, "relu")
            )
        )
        return with_weights(module, dict(weights))

    def translate(self, module: Any, x: torch.Tensor) -> Translation:
        return Translation(self.model.checked_call(x), lambda outputs: outputs[0])


def read_encoder(weights: Weights, config: Config) -> Model:
    return _read(weights, config, False, config.get("num_encoder_blocks", (1, 3, 3, 3)))


def read_decoder(weights: Weights, config: Config) -> Model:
    return _read(weights, config, True, config.get("num_decoder_blocks", (3, 3, 3, 1)))


def _read(weights: Weights, config: Config, is_decoder: bool, blocks_by_level: Sequence[int]) -> Model:
    require_reproduced("VAE", config, _REPRODUCED)
    if not all(0 <= count < len(weights) for count in blocks_by_level):
        raise ValueError(f"its tensors do not hold {list(blocks_by_level)} blocks")
    width, in_channels, *_ = weights.shapes["layers.0.weight"]
    last = max(int(name.split(".")[1]) for name in weights)
    out_channels = weights.shapes[f"layers.{last}.weight"][0]
    architecture = TinyHalf(is_decoder, in_channels, out_channels, tuple(blocks_by_level), width)
    return Model.checked(architecture, weights)


FAMILIES = (
    Family("AutoencoderTiny", Role.VAE_ENCODER, read_encoder, "encoder"),
    Family("AutoencoderTiny", Role.VAE_DECODER, read_decoder, "decoder"),
)
