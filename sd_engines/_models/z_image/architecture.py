"""Z-Image's sizes and tensors, and the calls that its graph takes."""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch.nn import functional

from ..._base.errors import EngineError
from ..._base.precision import Precision
from ..._base.profiles import CallShape
from ..._graphs import transformers as parts
from ..._graphs.builder import Graph
from ..._graphs.layers import Layers
from ..architecture import GraphSpec, TensorShapes
from ..call import Examples, require
from ..denoiser import DenoiserCall
from ..dit import LayerMap, TokenLimits, linear
from ..latent_dit import LAST_TIMESTEP, Grid, LatentDiT, draw_sigmas
from ..mmdit import IMAGE_LAYERS
from ..rope import grid_positions, rope_tables
from .bridge import ZImageBridge
from .graph import FIRST, LAST, MULTIPLE, ZImageWriter, filled_length

_TIME_MLP_WIDTH = 1024


@dataclass(frozen=True, kw_only=True)
class _Limits(TokenLimits):
    def sizes(self, shape: CallShape) -> dict[str, int]:
        sizes = super().sizes(shape)
        tokens = filled_length(sizes["tokens"])
        return sizes | {"tokens": tokens, "sequence": tokens + shape.context_length}


@dataclass(frozen=True)
class ZImage(LatentDiT):
    heads: int = 30
    depth: int = 30
    refiner_depth: int = 2
    mlp_width: int = 10_240
    in_channels: int = 64
    out_channels: int = 64
    context_width: int = 2560
    head_width: int = 128
    rope_widths: tuple[int, ...] = (32, 48, 48)
    rope_theta: float = 256
    eps: float = 1e-5
    qk_eps: float = 1e-5

    overflows_fp16 = True
    never_quantised = ("*embedder*", f"{LAST}.*")

    @property
    def family(self) -> str:
        return "Z-Image"

    @property
    def settings(self) -> Sequence[object]:
        return *super().settings, self.qk_eps

    @cached_property
    def limits(self) -> TokenLimits:
        return _Limits(
            usual_context_length=128,
            usual_limit_px=3072,
            is_xl=True,
            step_px=16,
            # A token is four cells, and the caption may have as many tokens as the image.
            peak_channels=2 * self.mlp_width / 4,
            peak_scores=self.heads * (2 / 4) ** 2,
        )

    @property
    def bridge(self) -> ZImageBridge:
        return ZImageBridge(self)

    @property
    def blocks(self) -> Sequence[str]:
        refiners = itertools.product(("context_refiner", "noise_refiner"), range(self.refiner_depth))
        return [*(f"{name}.{i}" for name, i in refiners), *(f"layers.{i}" for i in range(self.depth))]

    def gpu_precision(self, offered: Collection[Precision]) -> Precision:
        """Without bf16, the graph's own scaling in fp16 is preferred to a copy of the weights in fp32."""
        return Precision.BF16 if Precision.BF16 in offered else Precision.FP16

    def tensor_shapes(self) -> TensorShapes:
        width, time_width = self.width, min(self.width, parts.TIME_WIDTH)
        yield from linear(FIRST, width, self.in_channels)
        yield from linear("t_embedder.mlp.0", _TIME_MLP_WIDTH, parts.TIME_WIDTH)
        yield from linear("t_embedder.mlp.2", time_width, _TIME_MLP_WIDTH)
        yield "cap_embedder.0.weight", (self.context_width,)
        yield from linear("cap_embedder.1", width, self.context_width)
        yield from ((name, (1, width)) for name in ("x_pad_token", "cap_pad_token"))
        for block in self.blocks:
            if not block.startswith("context_refiner"):
                yield from linear(f"{block}.adaLN_modulation.0", 4 * width, time_width)
            for norm in ("attention_norm1", "attention_norm2", "ffn_norm1", "ffn_norm2"):
                yield f"{block}.{norm}.weight", (width,)
            for layer in (*IMAGE_LAYERS[:3], "to_out.0"):
                yield f"{block}.attention.{layer}.weight", (width, width)
            yield from ((f"{block}.attention.{x}.weight", (self.head_width,)) for x in IMAGE_LAYERS[3:])
            yield from ((f"{block}.feed_forward.{x}.weight", (self.mlp_width, width)) for x in ("w1", "w3"))
            yield f"{block}.feed_forward.w2.weight", (width, self.mlp_width)
        yield from linear(f"{LAST}.adaLN_modulation.1", width, time_width)
        yield from linear(f"{LAST}.linear", self.out_channels, width)

    @property
    def original_layers(self) -> LayerMap:
        layers = {f"final_layer.{x}": [f"{LAST}.{x}"] for x in ("adaLN_modulation.1", "linear")}
        for name in (f"{block}.attention" for block in self.blocks):
            layers[f"{name}.qkv"] = [f"{name}.{layer}" for layer in IMAGE_LAYERS[:3]]
            layers[f"{name}.out"] = [f"{name}.to_out.0"]
            layers |= {f"{name}.{x}_norm": [f"{name}.norm_{x}"] for x in "qk"}
        return layers | {"x_embedder": [FIRST]}

    def write(self, layers: Layers, spec: GraphSpec) -> Graph:
        return ZImageWriter(self, layers, spec).finish()

    def call_at(
        self, latent: torch.Tensor, sigmas: torch.Tensor, captions: torch.Tensor | Sequence[torch.Tensor]
    ) -> DenoiserCall:
        """Makes the call that predicts the velocity, for a latent of [batch, channels, 1, height, width].

        Sigmas run from 1 to 0. The captions are [length, width] each, and fill the same multiple of 32.
        """
        tokens, grid = self.patchified(latent)
        count, device = tokens.shape[1], latent.device
        lengths = [len(require("A caption", x, "length", self.context_width)) for x in captions]
        if len(lengths) != len(latent) or len(set(map(filled_length, lengths))) != 1:
            raise EngineError(f"Captions of {lengths} tokens do not make one batch of {len(latent)}.")
        length, filled = filled_length(lengths[0]), filled_length(count)
        context = torch.stack([functional.pad(x, (0, 0, 0, length - len(x))) for x in captions])
        places = torch.arange(-filled, length, device=device)
        is_given = torch.stack(
            [(places < each) & ((places >= 0) | (places < count - filled)) for each in lengths]
        )
        rope = rope_tables(self.positions(grid, length, device), self.rope_widths, self.rope_theta)
        tokens = functional.pad(tokens, (0, 0, 0, filled - count))
        call = self._call(tokens, grid, sigmas.float() * LAST_TIMESTEP, context, rope)
        return replace(call, mask=is_given.float())

    def positions(self, grid: Grid, length: int, device: torch.device) -> torch.Tensor:
        """Returns the image's positions and then the caption's. The image lies just after the caption."""
        image, caption = grid_positions(grid, device), grid_positions((length, 1, 1), device)
        image[:, 0] += length + 1
        caption[:, 0] += 1
        return torch.cat([functional.pad(image, (0, 0, 0, -len(image) % MULTIPLE)), caption])

    def example(self, shape: CallShape, device: torch.device) -> DenoiserCall:
        draw, length = (
            Examples(shape.unet_batch, device),
            max(1, shape.context_length // MULTIPLE) * MULTIPLE,
        )
        latent = self._draw_latent(draw, self.limits.sizes(shape))
        return self.call_at(latent, draw_sigmas(draw), draw.noise(length - 3, self.context_width))
