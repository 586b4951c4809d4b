"""The encoder and decoder of the image models' VAE. The 1x1 convolutions around the latent stay outside."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch

from .._base.errors import EngineError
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

_EPS = 1e-6
_ATTENTION = "mid_block.attentions.0"
_PROJECTIONS = ("to_q", "to_k", "to_v", "to_out.0")
_REPRODUCED: dict[str, tuple[object, ...]] = {
    "act_fn": ("silu", "swish"),
    "down_block_types": ("DownEncoderBlock2D",),
    "up_block_types": ("UpDecoderBlock2D",),
}
_OTHER_NAMES = {
    r"^mid\.block_1": "mid_block.resnets.0",
    r"^mid\.block_2": "mid_block.resnets.1",
    r"^mid\.attn_1\.norm": f"{_ATTENTION}.group_norm",
    r"^(mid\.attn_1|mid_block\.attentions\.0)\.(q|k|v)(uery|ey|alue)?\.": rf"{_ATTENTION}.to_\2.",
    r"^(mid\.attn_1|mid_block\.attentions\.0)\.proj_(out|attn)": f"{_ATTENTION}.to_out.0",
    r"^down\.": "down_blocks.",
    r"\.block\.": ".resnets.",
    r"\.(up|down)sample\.": r".\1samplers.0.",
    r"nin_shortcut": "conv_shortcut",
    r"^norm_out": "conv_norm_out",
}
"""Patterns that turn the names in a checkpoint, or in diffusers' first releases, into today's."""


class _Layer(NamedTuple):
    kind: str
    name: str
    in_channels: int
    channels: int


@dataclass(frozen=True)
class KLHalf(VaeHalf):
    widths: tuple[int, ...] = (128, 256, 512, 512)
    """The channels of each level, from the largest level to the smallest."""
    blocks_per_level: int = 2
    """The residual blocks on each of an encoder's levels. A decoder has one more."""
    groups: int = 32
    has_attention: bool = True

    @property
    def family(self) -> str:
        return "VAE decoder" if self.is_decoder else "VAE encoder"

    @property
    def settings(self) -> Sequence[object]:
        return [self.groups]

    @property
    def step_px(self) -> int:
        return 1 << (len(self.widths) - 1)

    @cached_property
    def limits(self) -> Limits:
        return Limits(
            usual_limit_px=2048,
            step_px=self.step_px,
            peak_channels=max(self.widths[: 1 + self.is_decoder]) * PIXELS_PER_LATENT**2,
            peak_scores=(PIXELS_PER_LATENT / self.step_px) ** 4,
        )

    @property
    def bridge(self) -> "_Bridge":
        return _Bridge(self)

    def _layers(self) -> Iterator[_Layer]:
        """Yields the layers between the first convolution and the last norm, in running order."""
        deepest = self.widths[-1]
        middle = [_Layer("res", f"mid_block.resnets.{index}", deepest, deepest) for index in (0, 1)]
        middle[1:1] = [_Layer("attention", _ATTENTION, deepest, deepest)] * self.has_attention
        side, widths = ("up", self.widths[::-1]) if self.is_decoder else ("down", self.widths)
        yield from middle * self.is_decoder
        for level, (before, width) in enumerate(zip((widths[0], *widths), widths, strict=False)):
            for index in range(self.blocks_per_level + self.is_decoder):
                yield _Layer(
                    "res", f"{side}_blocks.{level}.resnets.{index}", width if index else before, width
                )
            if level < len(widths) - 1:
                yield _Layer(side, f"{side}_blocks.{level}.{side}samplers.0.conv", width, width)
        yield from middle * (not self.is_decoder)

    def tensor_shapes(self) -> TensorShapes:
        layers = list(self._layers())
        yield from affine("conv_in", layers[0].in_channels, self.in_channels, 3, 3)
        for kind, name, in_channels, channels in layers:
            if kind == "res":
                for index, inputs in ((1, in_channels), (2, channels)):
                    yield from affine(f"{name}.norm{index}", inputs)
                    yield from affine(f"{name}.conv{index}", channels, inputs, 3, 3)
                if in_channels != channels:
                    yield from affine(f"{name}.conv_shortcut", channels, in_channels, 1, 1)
            elif kind == "attention":
                yield from affine(f"{name}.group_norm", channels)
                for part in _PROJECTIONS:
                    yield from affine(f"{name}.{part}", channels, channels)
            else:
                yield from affine(name, channels, channels, 3, 3)
        yield from affine("conv_norm_out", layers[-1].channels)
        yield from affine("conv_out", self.out_channels, layers[-1].channels, 3, 3)

    def _forward(self, nn: Layers, x: Value) -> Value:
        x = nn.conv("conv_in", x)
        for layer in self._layers():
            match layer.kind:
                case "res":
                    x = self._res_block(nn, layer, x)
                case "attention":
                    x = self._attention(nn, layer, x)
                case "up":
                    x = nn.double_and_conv(layer.name, x)
                case "down":
                    x = nn.conv(layer.name, nn.pad_far_sides(x), stride=2, is_padded=False)
        return nn.conv("conv_out", nn.group_norm_silu("conv_norm_out", x, self.groups, _EPS))

    def _res_block(self, nn: Layers, layer: _Layer, x: Value) -> Value:
        h, name = x, layer.name
        for index in (1, 2):
            h = nn.conv(
                f"{name}.conv{index}", nn.group_norm_silu(f"{name}.norm{index}", h, self.groups, _EPS)
            )
        return nn.add(h, x if layer.in_channels == layer.channels else nn.conv(f"{name}.conv_shortcut", x))

    def _attention(self, nn: Layers, layer: _Layer, x: Value) -> Value:
        pixels = nn.image_as("NHWC", nn.group_norm(f"{layer.name}.group_norm", x, self.groups, _EPS))
        tokens = nn.reshape(pixels, 0, -1, layer.channels)
        query, key, value = (nn.project(f"{layer.name}.{part}", tokens) for part in _PROJECTIONS[:3])
        mixed = nn.project(f"{layer.name}.to_out.0", nn.attention(query, key, value, 1, layer.channels))
        return nn.add(x, nn.image_from("NHWC", nn.reshape_like(mixed, pixels)))


class _Bridge(VaeBridge[KLHalf]):
    def build_module(self, weights: Mapping[str, torch.Tensor]) -> torch.nn.Module:
        from diffusers.models.autoencoders.vae import Decoder, Encoder

        kind, block = (
            (Decoder, "UpDecoderBlock2D") if self.model.is_decoder else (Encoder, "DownEncoderBlock2D")
        )
        channels = self.model.in_channels, self.model.out_channels // (1 if self.model.is_decoder else 2)
        layout = (
            [block] * len(self.model.widths),
            self.model.widths,
            self.model.blocks_per_level,
            self.model.groups,
        )
        module: torch.nn.Module = on_meta_device(
            lambda: kind(*channels, *layout, mid_block_add_attention=self.model.has_attention)
        )
        return with_weights(module, dict(weights))

    def translate(self, module: Any, sample: torch.Tensor) -> Translation:
        return Translation(self.model.checked_call(sample), lambda outputs: outputs[0])


def read_encoder(weights: Weights, config: Config) -> Model:
    return _read(weights, config, is_decoder=False)


def read_decoder(weights: Weights, config: Config) -> Model:
    """Reads a decoder under diffusers' names or a checkpoint's. For the latter, `config` may be empty."""
    return _read(weights, config, is_decoder=True)


def _read(weights: Weights, config: Config, is_decoder: bool) -> Model:
    require_reproduced("VAE", config, _REPRODUCED)
    weights = _in_diffusers_form(weights)
    found = (
        re.fullmatch(r"(?:up|down)_blocks\.(\d+)\.resnets\.(\d+)\.conv2\.bias", name) for name in weights
    )
    blocks = sorted((int(match[1]), int(match[2]), weights.shapes[match[0]]) for match in found if match)
    widths = tuple(shape[0] for _, index, shape in blocks if index == 0)
    if not widths or any(len(weights.shapes.get(f"conv_{end}.weight", ())) != 4 for end in ("in", "out")):
        raise EngineError("The VAE is not a KL autoencoder, as those of Stable Diffusion are.")
    architecture = KLHalf(
        is_decoder,
        weights.shapes["conv_in.weight"][1],
        weights.shapes["conv_out.weight"][0],
        widths[::-1] if is_decoder else widths,
        len(blocks) // len(widths) - is_decoder,
        int(config.get("norm_num_groups", 32)),
        f"{_ATTENTION}.to_q.weight" in weights,
    )
    return Model.checked(architecture, weights)


def _in_diffusers_form(weights: Weights) -> Weights:
    levels = len({name.split(".")[1] for name in weights if name.startswith("up.")})

    def translated(name: str) -> str:
        # A checkpoint numbers the decoder's levels against their running order.
        name = re.sub(r"^up\.(\d+)", lambda match: f"up_blocks.{levels - 1 - int(match[1])}", name)
        for pattern, replacement in _OTHER_NAMES.items():
            name = re.sub(pattern, replacement, name)
        return name

    weights = weights.renamed({translated(name): name for name in weights})
    convolutions = (
        name for name, shape in weights.shapes.items() if shape[2:] == (1, 1) and _ATTENTION in name
    )
    return weights.reshaped({name: weights.shapes[name][:2] for name in convolutions})


FAMILIES = (
    Family("AutoencoderKL", Role.VAE_ENCODER, read_encoder, "encoder"),
    Family(
        "AutoencoderKL",
        Role.VAE_DECODER,
        read_decoder,
        "decoder",
        layouts={"vae-decoder": KLHalf(is_decoder=True, in_channels=4, out_channels=3)},
    ),
    Family("AutoencoderKLFlux2", Role.VAE_ENCODER, read_encoder, "encoder"),
    Family("AutoencoderKLFlux2", Role.VAE_DECODER, read_decoder, "decoder"),
)
