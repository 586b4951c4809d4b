"""The UNet with its graph options in plain PyTorch, which engines that have options are checked against.

A host's patched module cannot serve for that: its patches take their strengths from the host's own state and
not from a call, and many count the calls that they see. This module shares no code with the graph.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch
from torch.nn import functional

from ..._graphs.tiling import wrapped_axes
from ..architecture import Upsampling
from ..call import Outputs, RunLayer
from ..denoiser import DenoiserCall
from . import freeu
from .blocks import Block, Downsample, Layer, ResBlock, Transformer, Upsample
from .cross_attention import IMAGE_PROMPTS, REGIONS
from .layerwise import layer_inputs

if TYPE_CHECKING:
    from .architecture import UNetArchitecture


class _Affine(torch.nn.Module):
    """A linear layer or a convolution. It is a module so that calibration can observe its input."""

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        super().__init__()
        self.weight, self.bias = weight, bias

    def forward(self, x: torch.Tensor, stride: int = 1, wrapped: str = "") -> torch.Tensor:
        if self.weight.ndim == 2:
            return functional.linear(x, self.weight, self.bias)
        margin = self.weight.shape[-1] // 2
        rows, columns = (margin * (axis in wrapped) for axis in "HW")
        if rows or columns:
            x = functional.pad(x, (columns, columns, rows, rows), "circular")
        return functional.conv2d(x, self.weight, self.bias, stride, (margin - rows, margin - columns))


class EagerUNet(torch.nn.Module):
    def __init__(
        self, architecture: UNetArchitecture, weights: Mapping[str, torch.Tensor], upsampling: Upsampling
    ) -> None:
        super().__init__()
        self.architecture, self.weights, self.upsampling = architecture, dict(weights), upsampling
        for name, weight in self.weights.items():
            if weight.ndim > 1:  # `add_module` would refuse the dots in the name
                layer = name.removesuffix(".weight")
                self._modules[layer] = _Affine(weight, self.weights.get(f"{layer}.bias"))

    def forward(self, call: DenoiserCall, dtype: torch.dtype, run_layer: RunLayer | None = None) -> Outputs:
        """With `run_layer`, only what lies between the layers is computed here."""
        return [_Pass(self, call, dtype, run_layer).noise()]

    def own_layers(self, call: DenoiserCall, dtype: torch.dtype) -> RunLayer:
        """Returns a `run_layer` for this call that computes the layers here, so that each can be timed."""
        one_pass, layers = _Pass(self, call, dtype, None), {x.name: x for x in self.architecture.layers}
        return lambda name, inputs: one_pass.layer(
            layers[name], inputs["image"], inputs.get("like", inputs["image"]).shape[2:]
        )


class _Pass:
    def __init__(
        self, unet: EagerUNet, call: DenoiserCall, dtype: torch.dtype, run_layer: RunLayer | None
    ) -> None:
        self.unet, self.architecture, self.run_layer = unet, unet.architecture, run_layer
        self.call, self.dtype, self.wrapped = call, dtype, wrapped_axes(call.options)
        # A job's call may leave the inputs of options on the CPU, since an engine copies them anyway.
        self.extra = {name: x.to(call.latent.device) for name, x in call.extra.items()}
        self.time, self.context = self.embedding(), call.context.to(dtype)

    def noise(self) -> torch.Tensor:
        architecture = self.architecture
        skips = [self.affine("input_blocks.0.0", self.call.latent.to(self.dtype))]
        for block in architecture.encoder:
            skips.append(self.block(block, skips[-1]))
        x = self.block(architecture.middle, skips[-1])
        for index, block in enumerate(architecture.decoder):
            joined = torch.cat(self.freeu(index, x, skips.pop()), dim=1)
            x = self.block(block, joined, skips[-1] if skips else None)
        return self.affine("out.2", self.norm_and_silu("out.0", x))

    def embedding(self) -> torch.Tensor:
        call, half = self.call, self.architecture.width // 2
        frequencies = torch.exp(-math.log(10_000) * torch.arange(half, dtype=torch.float32) / half)
        angles = call.timesteps.float()[:, None] * frequencies.to(call.timesteps.device)
        sinusoids = torch.cat([angles.cos(), angles.sin()], dim=1).to(self.dtype)
        if call.guidance is not None:
            sinusoids = sinusoids + self.affine("time_embed.cond_proj", call.guidance.to(self.dtype))
        time = self.mlp("time_embed", sinusoids)
        if call.embedding is not None:
            time = time + call.embedding.to(self.dtype)
        return time if call.y is None else time + self.mlp("label_emb.0", call.y.to(self.dtype))

    def block(self, block: Block, x: torch.Tensor, next_skip: torch.Tensor | None = None) -> torch.Tensor:
        for layer in block:
            size = next_skip.shape[2:] if next_skip is not None else torch.Size()
            x = self.on_engine(layer, x, size) if self.run_layer else self.layer(layer, x, size)
        return x

    def layer(self, layer: Layer, x: torch.Tensor, size: torch.Size) -> torch.Tensor:
        match layer:
            case ResBlock():
                return self.res_block(layer, x)
            case Transformer():
                return self.transformer(layer, x)
            case Downsample():
                return self.affine(f"{layer.name}.op", x, stride=2)
            case Upsample():
                x, (height, width) = functional.interpolate(x, scale_factor=2), size
                x = x[..., :height, :width] if self.unet.upsampling is Upsampling.CROP_FIRST else x
                return self.affine(f"{layer.name}.conv", x)[..., :height, :width]

    def on_engine(self, layer: Layer, x: torch.Tensor, size: torch.Size) -> torch.Tensor:
        assert self.run_layer is not None
        if isinstance(layer, Upsample) and self.unet.upsampling is Upsampling.CROP_LAST:
            return self.run_layer(layer.name, layer_inputs(layer, x))[..., : size[0], : size[1]]
        return self.run_layer(layer.name, layer_inputs(layer, x, self.time, self.context, size))

    def res_block(self, block: ResBlock, x: torch.Tensor) -> torch.Tensor:
        name = block.name
        h = self.affine(f"{name}.in_layers.2", self.norm_and_silu(f"{name}.in_layers.0", x))
        h = h + self.affine(f"{name}.emb_layers.1", functional.silu(self.time))[..., None, None]
        h = self.affine(f"{name}.out_layers.3", self.norm_and_silu(f"{name}.out_layers.0", h))
        return h + (x if block.in_channels == block.channels else self.affine(f"{name}.skip_connection", x))

    def transformer(self, transformer: Transformer, x: torch.Tensor) -> torch.Tensor:
        name, heads, is_linear = transformer.name, transformer.heads, transformer.linear_projection
        h = functional.group_norm(x, self.architecture.norm_groups, *self.scales(f"{name}.norm"), 1e-6)
        h = (h if is_linear else self.affine(f"{name}.proj_in", h)).flatten(2).transpose(1, 2).contiguous()
        h = self.affine(f"{name}.proj_in", h) if is_linear else h
        for block in (f"{name}.transformer_blocks.{index}" for index in range(transformer.depth)):
            normal = self.layer_norm(f"{block}.norm1", h)
            source = self.context if transformer.only_cross_attention else normal
            query = self.affine(f"{block}.attn1.to_q", normal)
            key, value = (self.affine(f"{block}.attn1.to_{each}", source) for each in "kv")
            h = h + self.affine(f"{block}.attn1.to_out.0", _attention(query, key, value, heads))
            mixed = self.cross_attention(f"{block}.attn2", self.layer_norm(f"{block}.norm2", h), heads)
            h = h + self.affine(f"{block}.attn2.to_out.0", mixed)
            value, gate = self.affine(f"{block}.ff.net.0.proj", self.layer_norm(f"{block}.norm3", h)).chunk(
                2, -1
            )
            h = h + self.affine(f"{block}.ff.net.2", value * functional.gelu(gate))
        h = self.affine(f"{name}.proj_out", h) if is_linear else h
        h = h.transpose(1, 2).reshape(x.shape).contiguous()
        return x + (h if is_linear else self.affine(f"{name}.proj_out", h))

    def cross_attention(self, name: str, tokens: torch.Tensor, heads: int) -> torch.Tensor:
        sites, options = self.architecture.cross_attentions, self.call.options
        place = [each.name for each in sites].index(name)
        query = self.affine(f"{name}.to_q", tokens)

        def given(term: str, part: str) -> torch.Tensor:
            return self.extra[f"{term}.{part}"].to(self.dtype)

        def masked(term: str, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
            mask = given(term, f"mask.{sites[place].level}")
            return _attention(query, key, value, heads) * mask.flatten(1)[..., None]

        terms = []
        for term in REGIONS.terms(options):
            key, value = (self.affine(f"{name}.to_{each}", given(term, "context")) for each in "kv")
            terms.append(masked(term, key, value * given(term, "signs")[..., None]))
        if not terms:
            key, value = (self.affine(f"{name}.to_{each}", self.context) for each in "kv")
            terms.append(_attention(query, key, value, heads))
        widths = [each.channels for each in sites]
        for term in IMAGE_PROMPTS.terms(options):
            key, value = (given(term, part).split(widths, -1)[place] for part in ("keys", "values"))
            terms.append(masked(term, key, value))
        return sum(terms[1:], terms[0])

    def freeu(self, block: int, x: torch.Tensor, skip: torch.Tensor) -> list[torch.Tensor]:
        if (version := freeu.version_in(self.call.options)) is None:
            return [x, skip]
        widths = [channels for channels, _ in self.architecture.backbones]
        gains = self.extra[freeu.GAINS].to(x.dtype).split(widths, 1)[block][..., None, None]
        if version == 2:
            mean = x.mean(1, keepdim=True)
            least, most = mean.amin((2, 3), keepdim=True), mean.amax((2, 3), keepdim=True)
            gains = gains * ((mean - least) / (most - least)).nan_to_num()
        low, high = self.extra[freeu.FILTERS][:, block, :, None, None, None].float().unbind(1)
        is_low = torch.zeros(skip.shape[2:], dtype=torch.bool, device=skip.device)
        is_low[[0, 0, -1, -1], [0, -1, 0, -1]] = True
        spectrum = torch.fft.fft2(skip.float()) * torch.where(is_low, low, high)
        return [x * (1 + gains), torch.fft.ifft2(spectrum).real.to(skip.dtype)]

    def mlp(self, name: str, x: torch.Tensor) -> torch.Tensor:
        return self.affine(f"{name}.2", functional.silu(self.affine(f"{name}.0", x)))

    def affine(self, name: str, x: torch.Tensor, stride: int = 1) -> torch.Tensor:
        layer = self.unet._modules[name]
        assert layer is not None
        result: torch.Tensor = layer(x, stride, self.wrapped)
        return result

    def norm_and_silu(self, name: str, x: torch.Tensor) -> torch.Tensor:
        groups, eps = self.architecture.norm_groups, self.architecture.norm_eps
        return functional.silu(functional.group_norm(x, groups, *self.scales(name), eps))

    def layer_norm(self, name: str, x: torch.Tensor) -> torch.Tensor:
        return functional.layer_norm(x, x.shape[-1:], *self.scales(name))

    def scales(self, norm: str) -> tuple[torch.Tensor, torch.Tensor]:
        return self.unet.weights[f"{norm}.weight"], self.unet.weights[f"{norm}.bias"]


def _attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, heads: int) -> torch.Tensor:
    query, key, value = (x.unflatten(2, (heads, -1)).transpose(1, 2) for x in (query, key, value))
    return functional.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
