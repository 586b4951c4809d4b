"""The encoder and decoder of LTX-Video's VAE, in the forms of 0.9, 0.9.1 and 0.9.5.

diffusers says which tensors a config calls for, and the graph follows their names. The latents' statistics
are no part of either half: they stay with the VAE, where the pipeline applies them.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .._base.errors import EngineError
from .._base.precision import Precision
from .._base.profiles import PIXELS_PER_LATENT, CallShape
from .._graphs import transformers as parts
from .._graphs.builder import Graph, Value
from .._graphs.layers import Layers
from .._graphs.video import Strides, Video
from .._weights.configs import Config
from .._weights.lazy import Weights
from .architecture import Architecture, GraphSpec, Role, TensorShapes
from .bridge import Bridge, Translation, on_meta_device, with_weights
from .call import Examples, NamedCall, Outputs, require
from .family import Family
from .limits import Limits
from .ltx import USUAL_FRAMES, USUAL_LIMIT_PX
from .model import Model

_HALVING = (2, 2, 2)
_STRIDES = {"spatial": (1, 2, 2), "temporal": (2, 1, 1), "spatiotemporal": _HALVING, "conv": _HALVING}
_EXAMPLE_TIMESTEP = 1 / 16


@dataclass(frozen=True)
class LTXHalf(Architecture):
    is_decoder: bool
    config: Config
    """The whole VAE's config, with every option set."""

    is_convolutional = True

    @property
    def family(self) -> str:
        return f"LTX-Video VAE {self._part}"

    @property
    def role(self) -> Role:
        return Role.VAE_DECODER if self.is_decoder else Role.VAE_ENCODER

    @property
    def settings(self) -> Sequence[object]:
        options = ("resnet_norm_eps", f"{self._part}_causal", *["upsample_residual"] * self.is_decoder)
        return self.patch, list(self.samplers.items()), *(self.config[option] for option in options)

    @property
    def patch(self) -> Strides:
        return self.config["patch_size_t"], self.config["patch_size"], self.config["patch_size"]

    @cached_property
    def samplers(self) -> dict[str, Strides]:
        """The strides of each block that changes the size."""
        strides = {}
        for index, block in enumerate(self.levels):
            if self.has(f"{block}.downsamplers.0.conv.conv"):
                strides[block] = _STRIDES[self.config["downsample_type"][index]]
            elif self.has(f"{block}.downsamplers") or self.has(f"{block}.upsamplers"):
                strides[block] = _HALVING
        return strides

    @property
    def levels(self) -> list[str]:
        return self.children("up_blocks" if self.is_decoder else "down_blocks")

    @cached_property
    def noise_scales(self) -> dict[str, int]:
        """The weight of each noise that the decoder draws, in order, and the latent's growth by then."""
        found: dict[str, int] = {}
        growth = 1
        for block in ("mid_block", *self.levels):
            first = [f"{block}.conv_in"], growth
            growth *= self.samplers.get(block, (1, 1, 1))[1]
            for names, scale in (first, (self.children(f"{block}.resnets"), growth)):
                found |= {f"{name}.per_channel_scale{index}": scale for name in names for index in (1, 2)}
        return {name: scale for name, scale in found.items() if name in self.weight_shapes}

    @property
    def step_px(self) -> int:
        return math.prod(strides[1] for strides in (self.patch, *self.samplers.values()))

    @property
    def step_frames(self) -> int:
        return math.prod(strides[0] for strides in (self.patch, *self.samplers.values()))

    @cached_property
    def limits(self) -> Limits:
        outer = self.weight_shapes[f"conv_{'out' if self.is_decoder else 'in'}.conv.weight"]
        return Limits(
            usual_frames=USUAL_FRAMES,
            usual_limit_px=USUAL_LIMIT_PX,
            step_px=self.step_px,
            step_frames=self.step_frames,
            # The peak is on the largest level, where a decoder starts with twice its final channels.
            peak_channels=2 * max(outer[:2]) * PIXELS_PER_LATENT**2 / math.prod(self.patch),
        )

    @property
    def bridge(self) -> "_Bridge":
        return _Bridge(self)

    @property
    def in_channels(self) -> int:
        return int(self.config["latent_channels" if self.is_decoder else "in_channels"])

    @property
    def is_timed(self) -> bool:
        return self.has("time_embedder")

    def has(self, layer: str) -> bool:
        return layer in self._layers

    def children(self, parent: str) -> list[str]:
        return list(itertools.takewhile(self.has, (f"{parent}.{index}" for index in itertools.count())))

    def tensor_shapes(self) -> TensorShapes:
        return ((name, tuple(x.shape)) for name, x in self.meta_module().state_dict().items())

    def write(self, layers: Layers, spec: GraphSpec) -> Graph:
        return _Writer(self, layers).finish()

    def example(self, shape: CallShape, device: torch.device) -> NamedCall:
        draw, sizes = Examples(shape.unet_batch, device), self.limits.sizes(shape)
        frames, height, width = sizes["frames"], sizes["height"], sizes["width"]
        if not self.is_decoder:
            frames, height, width = (
                (frames - 1) * self.step_frames + 1,
                height * self.step_px,
                width * self.step_px,
            )
        timesteps = torch.full([shape.unet_batch], _EXAMPLE_TIMESTEP, device=device)
        return self.checked_call(
            draw.noise(self.in_channels, frames, height, width), timesteps, lambda size: draw.noise(*size)[0]
        )

    def checked_call(
        self, x: torch.Tensor, timesteps: torch.Tensor | None, draw: Callable[[Sequence[int]], torch.Tensor]
    ) -> NamedCall:
        batch, _, frames, height, width = x.shape
        tensors = {"sample": x}
        if not self.is_decoder:
            if (frames - 1) % self.step_frames or height % self.step_px or width % self.step_px:
                raise EngineError(
                    f"The video is {width}x{height} with {frames} frames. Engines encode multiples of "
                    f"{self.step_px} pixels, and one frame more than a multiple of {self.step_frames}."
                )
            frames, height, width = (
                (frames - 1) // self.step_frames + 1,
                height // self.step_px,
                width // self.step_px,
            )
        if self.is_timed:
            tensors["timesteps"] = require(
                "temb", None if timesteps is None else timesteps.float().flatten(), batch
            )
        for index, scale in enumerate(self.noise_scales.values()):
            tensors[f"noise.{index}"] = draw((height * scale, width * scale)).expand(batch, 1, 1, -1, -1)
        return NamedCall(tensors, self.limits.call_shape(batch, height, width, frames))

    @property
    def _part(self) -> str:
        return "decoder" if self.is_decoder else "encoder"

    @cached_property
    def _layers(self) -> set[str]:
        paths = [name.split(".") for name in self.weight_shapes]
        return {".".join(path[: end + 1]) for path in paths for end in range(len(path))}

    def meta_module(self) -> torch.nn.Module:
        vae: torch.nn.Module = _meta_vae(self.config)
        return vae.get_submodule(self._part)


class _Bridge(Bridge[LTXHalf]):
    def build_module(self, weights: Mapping[str, torch.Tensor]) -> torch.nn.Module:
        return with_weights(self.model.meta_module(), dict(weights))

    def run_module(self, module: Any, call: NamedCall, dtype: torch.dtype) -> Outputs:
        noises = (x[0, 0, 0].to(dtype) for name, x in call.tensors.items() if name.startswith("noise"))
        with _FixedNoise(noises):
            return [module(call.lead.to(dtype), *([call["timesteps"]] if self.model.is_timed else []))]

    def translate(
        self, module: Any, hidden_states: torch.Tensor, temb: torch.Tensor | None = None
    ) -> Translation:
        x = require(
            "hidden_states", hidden_states, "batch", self.model.in_channels, "frames", "height", "width"
        )
        call = self.model.checked_call(
            x, temb, lambda size: torch.randn(size, device=x.device, dtype=x.dtype)
        )
        return Translation(call, lambda outputs: outputs[0])


class _Writer:
    def __init__(self, model: LTXHalf, nn: Layers) -> None:
        self.model, self.nn, self.graph = model, nn, nn.graph
        self.video = Video(nn, model.config["decoder_causal" if model.is_decoder else "encoder_causal"])
        frames, side = model.step_frames, model.step_px
        axes = [
            ("frames", "height", "width"),
            (f"frames*{frames}-{frames - 1}", f"height*{side}", f"width*{side}"),
        ]
        before, self.after = axes if model.is_decoder else axes[::-1]
        self.sample = nn.input("sample", "batch", model.in_channels, *before)
        if model.is_timed:
            timesteps = self.graph.input("timesteps", Precision.FP32, ["batch"])
            self.timesteps = self.graph.op("Mul", timesteps, nn.widen(nn.weight("timestep_scale_multiplier")))
        self.noises = {
            name: nn.input(f"noise.{index}", "batch", 1, 1, f"height*{scale}", f"width*{scale}")
            for index, (name, scale) in enumerate(model.noise_scales.items())
        }

    def finish(self) -> Graph:
        x, channels = self.decode() if self.model.is_decoder else self.encode()
        return self.graph.finish({"result": (x, ("batch", channels, *self.after))}, self.nn.precision)

    def encode(self) -> tuple[Value, int]:
        model, video = self.model, self.video
        x = video.conv("conv_in", video.scaled(video.to_channels(self.sample, model.patch, width_first=True)))
        for block in model.levels:
            x = self.res_blocks(block, x)
            if block in model.samplers:
                x = self.downsample(f"{block}.downsamplers.0", x, model.samplers[block])
            if model.has(f"{block}.conv_out"):
                x = self.res_block(f"{block}.conv_out", x)
        x = video.last_conv("conv_out", self.nn.silu(video.rms_norm(self.res_blocks("mid_block", x))))
        # All channels of the latent share one log-variance.
        count = model.config["latent_channels"]
        return self.graph.op("Gather", x, self.graph.ints(*range(count), *[count] * count), axis=1), 2 * count

    def decode(self) -> tuple[Value, int]:
        model, video = self.model, self.video
        x = self.res_blocks("mid_block", video.conv("conv_in", video.scaled(self.sample)))
        for block, is_residual in zip(model.levels, model.config["upsample_residual"][::-1], strict=False):
            if model.has(f"{block}.conv_in"):
                x = self.res_block(f"{block}.conv_in", x)
            if block in model.samplers:
                x = self.upsample(f"{block}.upsamplers.0.conv", x, is_residual)
            x = self.res_blocks(block, x)
        x = video.rms_norm(x)
        if model.is_timed:
            x = parts.modulate(self.nn, x, *self.modulation("scale_shift_table", self.time("time_embedder")))
        x = video.last_conv("conv_out", self.nn.silu(x))
        return video.from_channels(x, model.patch, width_first=True), model.config["out_channels"]

    def res_blocks(self, block: str, x: Value) -> Value:
        time = self.time(f"{block}.time_embedder") if self.model.is_timed else ""
        for name in self.model.children(f"{block}.resnets"):
            x = self.res_block(name, x, time)
        return x

    def res_block(self, name: str, x: Value, time: Value = "") -> Value:
        nn, graph, video, h = self.nn, self.graph, self.video, x
        modulation = self.modulation(f"{name}.scale_shift_table", time) if time else []
        for index in (1, 2):
            h = video.rms_norm(h)
            if modulation:
                h = parts.modulate(nn, h, *modulation[2 * index - 2 : 2 * index])
            h = video.conv(f"{name}.conv{index}", video.scaled(nn.silu(h)))
            if (strength := f"{name}.per_channel_scale{index}") in self.noises:
                per_channel = video.scaled(nn.reshape(nn.weight(strength), -1, 1, 1, 1))
                h = parts.add_gated(nn, h, self.noises[strength], per_channel)
        if self.model.has(f"{name}.conv_shortcut"):
            normal = video.layer_norm(f"{name}.norm3", x, self.model.config["resnet_norm_eps"])
            x = video.conv(f"{name}.conv_shortcut", video.scaled(normal))
        return graph.op("Add", h, x)

    def downsample(self, name: str, x: Value, strides: Strides) -> Value:
        nn, video = self.nn, self.video
        if not self.model.has(f"{name}.conv.conv"):
            return video.conv(name, x, strides)
        channels, in_channels, *_ = self.model.weight_shapes[f"{name}.conv.conv.weight"]
        x = video.repeat_ends(x, strides[0] - 1, 0)
        h = video.to_channels(video.conv(f"{name}.conv", x), strides)
        groups = nn.reshape(video.to_channels(x, strides), 0, -1, in_channels // channels, video.size(h))
        return self.graph.op("Add", h, self.graph.op("ReduceMean", groups, axes=[2], keepdims=0))

    def upsample(self, name: str, x: Value, is_residual: bool) -> Value:
        graph, h = self.graph, self.video.conv(name, x)
        if is_residual:
            channels, in_channels, *_ = self.model.weight_shapes[f"{name}.conv.weight"]
            h = graph.op("Add", h, graph.op("Concat", *[x] * (channels // in_channels), axis=1))
        return self.video.without_first_frame(self.video.from_channels(h, _HALVING))

    def time(self, name: str) -> Value:
        return parts.time_embedding(self.nn, name, self.timesteps)

    def modulation(self, table: str, time: Value) -> list[Value]:
        """Returns a block's adaLN shifts and scales, alternating."""
        nn, (count, channels) = self.nn, self.model.weight_shapes[table]
        total = self.graph.op("Add", time, nn.reshape(nn.weight(table), -1))
        return parts.chunks(nn, nn.reshape(total, 0, count * channels, 1, 1, 1), count, axis=1)


class _FixedNoise(TorchFunctionMode):
    """Hands a module these tensors as the noise that it draws."""

    def __init__(self, noises: Iterator[torch.Tensor]) -> None:
        super().__init__()
        self._noises = noises

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return next(self._noises) if func is torch.randn else func(*args, **kwargs or {})


def read_encoder(weights: Weights, config: Config) -> Model:
    return Model.checked(LTXHalf(False, _completed(config)), weights)


def read_decoder(weights: Weights, config: Config) -> Model:
    return Model.checked(LTXHalf(True, _completed(config)), weights)


def _completed(config: Config) -> Config:
    complete = {name: value for name, value in _meta_vae(config).config.items() if not name.startswith("_")}
    if complete["patch_size_t"] != 1:
        raise EngineError(
            "The VAE's config sets patch_size_t, which engines do not reproduce.", remedy="Run it on PyTorch."
        )
    return complete


def _meta_vae(config: Config) -> Any:
    from diffusers import AutoencoderKLLTXVideo

    return on_meta_device(lambda: AutoencoderKLLTXVideo.from_config(dict(config)))


FAMILIES = (
    Family("AutoencoderKLLTXVideo", Role.VAE_ENCODER, read_encoder, "encoder"),
    Family("AutoencoderKLLTXVideo", Role.VAE_DECODER, read_decoder, "decoder"),
)
