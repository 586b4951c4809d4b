"""What a UNet or a ControlNet is, apart from the values of its weights."""

import itertools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch.nn import functional

from ..._base.profiles import Bounds, CallShape
from ..._graphs.builder import Graph
from ..._graphs.guidance import DISTINCT
from ..._graphs.layers import Layers
from ..._graphs.ports import Sizes
from ..._graphs.tiling import tiled
from ..._weights.lazy import Weights
from ..architecture import DrawInputs, GraphSpec, Role, TensorShapes, Upsampling, affine
from ..call import Examples, ModelCall, Outputs
from ..denoiser import Denoiser, DenoiserCall
from ..limits import Limits
from .blocks import Block, CrossAttention, Downsample, Layer, ResBlock, Transformer, Upsample
from .bridge import UNetBridge
from .cross_attention import TOKEN_AXES
from .diffusers_format import checkpoint_names, from_diffusers
from .eager import EagerUNet
from .embeddings import in_the_graph
from .graph import write_unet
from .layerwise import write_layer
from .options import options_of
from .union import UnionBridge

_AREA_FACTORS = {Downsample: 0.25, Upsample: 4.0}
_KINDS_OF_INPUT = {4: "", 5: " depth", 7: " upscaler", 8: " pix2pix", 9: " inpainting"}


class _Limits(Limits):
    def sizes(self, shape: CallShape) -> dict[str, int]:
        return super().sizes(shape) | {DISTINCT: shape.unet_batch} | _token_axes("opt")

    def corners(self, bounds: Bounds) -> list[Sizes]:
        """Adds the count of distinct rows. Any batch may be one of guidance pairs, and the optimal one is."""
        *smaller, largest = super().corners(bounds)
        smallest, optimal = ({**sizes, DISTINCT: math.ceil(sizes["batch"] / 2)} for sizes in smaller)
        return [smallest | _token_axes("min"), optimal, {**largest, **_token_axes("max")}]


def _token_axes(corner: str) -> dict[str, int]:
    return {axis: getattr(lengths, corner) for axis, lengths in TOKEN_AXES.items()}


@dataclass(frozen=True)
class UNetArchitecture(Denoiser):
    in_channels: int
    out_channels: int
    width: int
    time_width: int
    context_width: int
    label_width: int | None
    encoder: tuple[Block, ...]
    """The blocks after the first convolution. Each leaves a skip tensor, as that convolution does."""
    middle: Block
    decoder: tuple[Block, ...]
    """The output blocks. A ControlNet has none, and its hint encoder stays on PyTorch."""
    norm_groups: int = 32
    norm_eps: float = 1e-5
    guidance_width: int | None = None
    takes_embedding: bool = False
    """Whether PyTorch computes a term of the time embedding: a UNet's class, or a ControlNet Union's task."""

    is_launch_bound = True
    is_convolutional = True
    never_quantised = (
        *("input_blocks.0.0", "out.2", "*emb*", "*.attn2.to_[kv]"),
        # These do under a tenth of SD 1.5's work, and their rounding would be half of its squared error.
        *("*.skip_connection", "*.proj_in", "*.proj_out"),
    )

    def layer_names(self, theirs: Collection[str]) -> Mapping[str, str]:
        names = checkpoint_names([f"{name}.weight" for name in theirs])
        return {ours.removesuffix(".weight"): name.removesuffix(".weight") for ours, name in names.items()}

    def readings(self, weights: Weights) -> Iterable[Weights]:
        weights = in_the_graph(weights, self.takes_embedding)
        return weights, from_diffusers(self, weights)

    def write(self, layers: Layers, spec: GraphSpec) -> Graph:
        return write_layer(self, layers, spec) if spec.layer else write_unet(self, layers, spec)

    @property
    def options(self) -> Mapping[str, DrawInputs]:
        return options_of(self)

    @cached_property
    def separable_layers(self) -> Mapping[str, float]:
        """A layer's share of the work goes by its parameters and by the pixels of its level."""
        if self.is_controlnet:
            return {}
        work = dict.fromkeys(self.layer_levels, 0.0)
        for name, shape in self.weight_shapes.items():
            if layer := next((each for each in work if name.startswith(f"{each}.")), None):
                work[layer] += math.prod(shape) / 4 ** self.layer_levels[layer]
        total = sum(work.values())
        return {layer: each / total for layer, each in work.items()}

    def eager_module(self, weights: Mapping[str, torch.Tensor], upsampling: Upsampling) -> EagerUNet | None:
        return None if self.is_controlnet else EagerUNet(self, weights, upsampling)

    @cached_property
    def limits(self) -> Limits:
        peak_channels, peak_scores, area = float(self.width), 0.0, 1.0
        for layer in self.layers:
            area *= _AREA_FACTORS.get(type(layer), 1.0)
            channels = max(layer.channels, layer.in_channels if isinstance(layer, ResBlock) else 0)
            if isinstance(layer, Transformer):
                channels *= 8  # Its feed-forward layer is this much wider.
                peak_scores = max(peak_scores, layer.heads * area**2)
            peak_channels = max(peak_channels, area * channels)
        return _Limits(
            usual_context_length=77 if self.context_width else 0,
            repeats_context=bool(self.context_width),
            is_xl=self.is_xl,
            upsampling_multiple=1 << (self.levels - 1),
            peak_channels=peak_channels,
            peak_scores=peak_scores,
        )

    @property
    def bridge(self) -> UNetBridge:
        return UnionBridge(self) if self.is_union else UNetBridge(self)

    @cached_property
    def blocks(self) -> Sequence[str]:
        if self.is_controlnet:
            return ()
        inputs = (f"input_blocks.{index + 1}" for index in range(len(self.encoder)))
        return (*inputs, "middle_block", *(f"output_blocks.{index}" for index in range(len(self.decoder))))

    def outputs_before_blocks(self, weights: Weights, call: ModelCall) -> Outputs:
        latent, hint = call.lead, call.inputs()["hint"]

        def conv(name: str, x: torch.Tensor, padding: int) -> torch.Tensor:
            weight, bias = (weights[f"{name}.{part}"].to(x) for part in ("weight", "bias"))
            return functional.conv2d(x, weight, bias, padding=padding)

        with tiled(call.options):
            x = conv("input_blocks.0.0", latent.float(), 1) + hint
        return [conv(self.residual_layers[0], x, 0).to(latent.dtype)]

    def _draw_example(self, draw: Examples, shape: CallShape) -> DenoiserCall:
        call = super()._draw_example(draw, shape)
        if self.is_controlnet:
            return replace(call, hint=draw.noise(self.width, *call.latent.shape[2:]))
        return call

    @property
    def role(self) -> Role:
        return Role.CONTROLNET if self.is_controlnet else Role.DENOISER

    @property
    def shares_pairs(self) -> bool:
        has_label = self.label_width or self.guidance_width or self.takes_embedding
        reads_context_first = any(transformer.only_cross_attention for transformer in self.transformers)
        return not (has_label or reads_context_first or self.is_controlnet)

    @property
    def embedding_width(self) -> int | None:
        return self.time_width if self.takes_embedding else None

    @property
    def is_union(self) -> bool:
        return self.is_controlnet and self.takes_embedding

    @property
    def is_controlnet(self) -> bool:
        return not self.decoder

    def controlnet(self) -> "UNetArchitecture":
        """Returns the architecture of this UNet's usual ControlNet, which is a copy of its encoder."""
        return replace(
            self, in_channels=4, out_channels=0, decoder=(), guidance_width=None, takes_embedding=False
        )

    @cached_property
    def layers(self) -> tuple[Layer, ...]:
        return tuple(layer for block in (*self.encoder, self.middle, *self.decoder) for layer in block)

    @cached_property
    def levels(self) -> int:
        return 1 + sum(isinstance(layer, Downsample) for layer in self.layers)

    @cached_property
    def layer_levels(self) -> Mapping[str, int]:
        """The level of each layer's input, by the layer's name. Level 0 has the latent's size."""
        levels, level = {}, 0
        for layer in self.layers:
            levels[layer.name] = level
            level += isinstance(layer, Downsample) - isinstance(layer, Upsample)
        return levels

    @cached_property
    def cross_attentions(self) -> tuple[CrossAttention, ...]:
        """Every cross-attention, in the order in which they run."""
        return tuple(
            CrossAttention(
                f"{each.name}.transformer_blocks.{index}.attn2", each.channels, self.layer_levels[each.name]
            )
            for each in self.transformers
            for index in range(each.depth)
        )

    @cached_property
    def cross_attention_levels(self) -> tuple[int, ...]:
        """The levels that have a cross-attention, in ascending order."""
        return tuple(sorted({each.level for each in self.cross_attentions}))

    @cached_property
    def backbones(self) -> tuple[tuple[int, int], ...]:
        """The channels and level of the tensor that each output block joins with a skip tensor."""
        pairs = itertools.pairwise((self.middle, *self.decoder))
        return tuple((before[-1].channels, self.layer_levels[block[0].name]) for before, block in pairs)

    @cached_property
    def transformers(self) -> tuple[Transformer, ...]:
        return tuple(layer for layer in self.layers if isinstance(layer, Transformer))

    @cached_property
    def residuals(self) -> tuple[tuple[int, int], ...]:
        """The channels and level of each tensor that a ControlNet adds to: every skip, then the middle."""
        found, level = [(self.width, 0)], 0
        for block in (*self.encoder, self.middle):
            level += isinstance(block[0], Downsample)
            found.append((block[-1].channels, level))
        return tuple(found)

    @cached_property
    def residual_layers(self) -> tuple[str, ...]:
        """A ControlNet's convolution for each of its `residuals`."""
        return (*(f"zero_convs.{index}.0" for index in range(len(self.encoder) + 1)), "middle_block_out.0")

    @cached_property
    def adapter_sites(self) -> tuple[int, ...]:
        """The input blocks that a T2I-Adapter adds to: one on each level, after its attention if any."""
        blocks = self.encoder
        ends = [index for index, block in enumerate(blocks, 1) if isinstance(block[0], Downsample)]
        return (*(end - (len(blocks[end - 2]) > 1) for end in ends), len(blocks))

    @property
    def settings(self) -> Sequence[object]:
        """Those that the usual UNets lack are listed only where they are set, so that stored keys hold."""
        rare = [
            f"{each.name}.only_cross_attention" for each in self.transformers if each.only_cross_attention
        ]
        rare += ["embedding"] * self.takes_embedding
        return [each.heads for each in self.transformers], self.norm_groups, self.norm_eps, *rare

    @cached_property
    def is_xl(self) -> bool:
        # unCLIP takes a label as well, but has SD 2's attention on the first level.
        return self.label_width is not None and len(self.encoder[0]) == 1

    @cached_property
    def family(self) -> str:
        if not self.is_xl:
            name = "SD 2.x" if any(each.linear_projection for each in self.transformers) else "SD 1.x"
        elif len(self.middle) == 1 and self.transformers:
            name = "SSD-1B" if max(transformer.depth for transformer in self.transformers) > 2 else "Vega"
        else:
            name = "SDXL refiner" if self.levels == 4 else "SDXL"
        if self.is_controlnet:
            return f"{name}{' small' * (not self.context_width)} ControlNet{' Union' * self.is_union}"
        kind = _KINDS_OF_INPUT.get(self.in_channels, f" with {self.in_channels} input channels")
        return f"{name}{' LCM' * bool(self.guidance_width)}{kind}"

    def tensor_shapes(self) -> TensorShapes:
        yield from affine("time_embed.0", self.time_width, self.width)
        yield from affine("time_embed.2", self.time_width, self.time_width)
        if self.guidance_width is not None:
            yield "time_embed.cond_proj.weight", (self.width, self.guidance_width)
        if self.label_width is not None:
            yield from affine("label_emb.0.0", self.time_width, self.label_width)
            yield from affine("label_emb.0.2", self.time_width, self.time_width)
        yield from affine("input_blocks.0.0", self.width, self.in_channels, 3, 3)
        for layer in self.layers:
            match layer:
                case ResBlock():
                    yield from self._res_block_tensors(layer)
                case Transformer():
                    yield from self._transformer_tensors(layer)
                case Downsample(name, channels):
                    yield from affine(f"{name}.op", channels, channels, 3, 3)
                case Upsample(name, channels):
                    yield from affine(f"{name}.conv", channels, channels, 3, 3)
        if self.is_controlnet:
            for name, (channels, _) in zip(self.residual_layers, self.residuals, strict=True):
                yield from affine(name, channels, channels, 1, 1)
        else:
            yield from affine("out.0", self.layers[-1].channels)
            yield from affine("out.2", self.out_channels, self.layers[-1].channels, 3, 3)

    def _res_block_tensors(self, block: ResBlock) -> TensorShapes:
        name, channels = block.name, block.channels
        yield from affine(f"{name}.in_layers.0", block.in_channels)
        yield from affine(f"{name}.in_layers.2", channels, block.in_channels, 3, 3)
        yield from affine(f"{name}.emb_layers.1", channels, self.time_width)
        yield from affine(f"{name}.out_layers.0", channels)
        yield from affine(f"{name}.out_layers.3", channels, channels, 3, 3)
        if block.in_channels != channels:
            yield from affine(f"{name}.skip_connection", channels, block.in_channels, 1, 1)

    def _transformer_tensors(self, transformer: Transformer) -> TensorShapes:
        name, channels = transformer.name, transformer.channels
        kernel = () if transformer.linear_projection else (1, 1)
        first_width = self.context_width if transformer.only_cross_attention else channels
        yield from affine(f"{name}.norm", channels)
        yield from affine(f"{name}.proj_in", channels, channels, *kernel)
        for index in range(transformer.depth):
            block = f"{name}.transformer_blocks.{index}"
            for attention, source_width in (("attn1", first_width), ("attn2", self.context_width)):
                yield f"{block}.{attention}.to_q.weight", (channels, channels)
                yield f"{block}.{attention}.to_k.weight", (channels, source_width)
                yield f"{block}.{attention}.to_v.weight", (channels, source_width)
                yield from affine(f"{block}.{attention}.to_out.0", channels, channels)
            yield from affine(f"{block}.ff.net.0.proj", 8 * channels, channels)
            yield from affine(f"{block}.ff.net.2", channels, 4 * channels)
            for norm in ("norm1", "norm2", "norm3"):
                yield from affine(f"{block}.{norm}", channels)
        yield from affine(f"{name}.proj_out", channels, channels, *kernel)
