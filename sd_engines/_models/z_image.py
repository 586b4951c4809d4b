"""Z-Image and Z-Image Turbo: a single-stream DiT, with a norm before and after each branch.

The caption and the image are each filled up to a multiple of 32 tokens with a learned token, which is
attended to like any other. Each goes through refiner blocks of its own, and then both are one sequence.
"""

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch.nn import functional

from .._base.errors import EngineError
from .._base.precision import Precision
from .._base.profiles import CallShape
from .._graphs import transformers as parts
from .._graphs.builder import Graph, Value
from .._graphs.dit import Rope
from .._graphs.layers import Layers
from .._weights.configs import Config, require_reproduced
from .._weights.lazy import Weights
from .architecture import GraphSpec, Role, TensorShapes
from .bridge import Bridge, Translation, on_meta_device, with_weights
from .call import Examples, Outputs, require
from .denoiser import PREFIXES, DenoiserCall
from .dit import DiTWriter, LayerMap, Streams, TokenLimits, count_blocks, linear, reading_shapes
from .family import Family, PipelineType
from .latent_dit import (
    LAST_TIMESTEP,
    PIXELS_PER_PATCH,
    Grid,
    LatentDiT,
    as_returned,
    draw_sigmas,
    patches_of,
    transposed_channels,
)
from .mmdit import IMAGE_LAYERS
from .model import Model
from .rope import grid_positions, rope_tables

_MULTIPLE = 32
_TIME_MLP_WIDTH = 1024
_FIRST, _LAST = "all_x_embedder.2-1", "all_final_layer.2-1"
_LAST_EPS = 1e-6
_FP16_DIVISORS = 16, 128
"""In fp16, attention and the MLP would overflow, so they are divided by these. Their norms undo that."""
_REPRODUCED: dict[str, tuple[object, ...]] = {"qk_norm": (True,), "siglip_feat_dim": (None,)}


def _filled(length: int) -> int:
    return length + -length % _MULTIPLE


@dataclass(frozen=True, kw_only=True)
class _Limits(TokenLimits):
    def sizes(self, shape: CallShape) -> dict[str, int]:
        sizes = super().sizes(shape)
        tokens = _filled(sizes["tokens"])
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
    never_quantised = ("*embedder*", f"{_LAST}.*")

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
    def bridge(self) -> "_Bridge":
        return _Bridge(self)

    @property
    def blocks(self) -> Sequence[str]:
        refiners = itertools.product(("context_refiner", "noise_refiner"), range(self.refiner_depth))
        return [*(f"{name}.{i}" for name, i in refiners), *(f"layers.{i}" for i in range(self.depth))]

    def gpu_precision(self, offered: Collection[Precision]) -> Precision:
        """Without bf16, the graph's own scaling in fp16 is preferred to a copy of the weights in fp32."""
        return Precision.BF16 if Precision.BF16 in offered else Precision.FP16

    def tensor_shapes(self) -> TensorShapes:
        width, time_width = self.width, min(self.width, parts.TIME_WIDTH)
        yield from linear(_FIRST, width, self.in_channels)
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
        yield from linear(f"{_LAST}.adaLN_modulation.1", width, time_width)
        yield from linear(f"{_LAST}.linear", self.out_channels, width)

    @property
    def original_layers(self) -> LayerMap:
        layers = {f"final_layer.{x}": [f"{_LAST}.{x}"] for x in ("adaLN_modulation.1", "linear")}
        for name in (f"{block}.attention" for block in self.blocks):
            layers[f"{name}.qkv"] = [f"{name}.{layer}" for layer in IMAGE_LAYERS[:3]]
            layers[f"{name}.out"] = [f"{name}.to_out.0"]
            layers |= {f"{name}.{x}_norm": [f"{name}.norm_{x}"] for x in "qk"}
        return layers | {"x_embedder": [_FIRST]}

    def write(self, layers: Layers, spec: GraphSpec) -> Graph:
        return _Writer(self, layers, spec).finish()

    def call_at(
        self, latent: torch.Tensor, sigmas: torch.Tensor, captions: torch.Tensor | Sequence[torch.Tensor]
    ) -> DenoiserCall:
        """Makes the call that predicts the velocity, for a latent of [batch, channels, 1, height, width].

        Sigmas run from 1 to 0. The captions are [length, width] each, and fill the same multiple of 32.
        """
        tokens, grid = self.patchified(latent)
        count, device = tokens.shape[1], latent.device
        lengths = [len(require("A caption", x, "length", self.context_width)) for x in captions]
        if len(lengths) != len(latent) or len(set(map(_filled, lengths))) != 1:
            raise EngineError(f"Captions of {lengths} tokens do not make one batch of {len(latent)}.")
        length, filled = _filled(lengths[0]), _filled(count)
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
        return torch.cat([functional.pad(image, (0, 0, 0, -len(image) % _MULTIPLE)), caption])

    def example(self, shape: CallShape, device: torch.device) -> DenoiserCall:
        draw, length = (
            Examples(shape.unet_batch, device),
            max(1, shape.context_length // _MULTIPLE) * _MULTIPLE,
        )
        latent = self._draw_latent(draw, self.limits.sizes(shape))
        return self.call_at(latent, draw_sigmas(draw), draw.noise(length - 3, self.context_width))


class _Writer(DiTWriter[ZImage]):
    def first_layer(self) -> Streams:
        nn, channels = self.nn, self.model.in_channels // PIXELS_PER_PATCH
        image = nn.project(_FIRST, transposed_channels(nn, self.latent, channels, PIXELS_PER_PATCH))
        text = nn.project("cap_embedder.1", nn.narrow(self.dit.rms_norm("cap_embedder.0", self.context)))
        image_mask, text_mask = self.masks
        return {
            "image": self.filled(image, image_mask, "x_pad_token"),
            "text": self.filled(text, text_mask, "cap_pad_token"),
        }

    def block(self, index: int, streams: Streams) -> Streams:
        dit, name, image, text = self.dit, self.model.blocks[index], streams["image"], streams["text"]
        if name.startswith("context_refiner"):
            text = self.transformer_block(name, text, self.ropes[1], [""] * 4)
        elif name.startswith("noise_refiner"):
            image = self.transformer_block(name, image, self.ropes[0], self.modulation(name))
        else:
            both = self.transformer_block(name, dit.join(image, text), self.rope, self.modulation(name))
            image, text = dit.part(both, self.tokens)
        return {"image": image, "text": text}

    def last_layer(self, streams: Streams) -> Value:
        """The model predicts the negative velocity. The learned tokens' results become zeros."""
        nn, op, channels = self.nn, self.graph.op, self.model.out_channels // PIXELS_PER_PATCH
        scale = nn.widen(nn.project(f"{_LAST}.adaLN_modulation.1", nn.silu(self.time)))
        x = self.dit.modulate(self.dit.layer_norm(streams["image"], _LAST_EPS), scale)
        x = transposed_channels(nn, nn.project(f"{_LAST}.linear", x), PIXELS_PER_PATCH, channels)
        return op("Mul", x, nn.narrow(op("Neg", self.masks[0])))

    def transformer_block(self, name: str, x: Value, rope: Rope, modulation: Sequence[Value]) -> Value:
        nn, dit, (scale, gate, mlp_scale, mlp_gate) = self.nn, self.dit, modulation
        attention_divisor, mlp_divisor = _FP16_DIVISORS if nn.precision is Precision.FP16 else (1, 1)

        normal = self.norm_before(f"{name}.attention_norm1", x, scale)
        mixed = dit.attention(
            *dit.qkv(f"{name}.attention", IMAGE_LAYERS, normal, rope, eps=self.model.qk_eps)
        )
        branch = nn.project(f"{name}.attention.to_out.0", dit.divided(mixed, attention_divisor))
        x = self.add_after_norm(f"{name}.attention_norm2", x, branch, gate, attention_divisor)

        normal = self.norm_before(f"{name}.ffn_norm1", x, mlp_scale)
        w1, w2, w3 = (f"{name}.feed_forward.w{number}" for number in (1, 2, 3))
        branch = nn.project(w2, dit.swiglu(w1, w3, normal, mlp_divisor))
        return self.add_after_norm(f"{name}.ffn_norm2", x, branch, mlp_gate, mlp_divisor)

    def norm_before(self, name: str, x: Value, scale: Value) -> Value:
        normal = self.dit.rms_norm(name, x)
        return self.dit.modulate(normal, scale) if scale else self.nn.narrow(normal)

    def add_after_norm(self, name: str, x: Value, branch: Value, gate: Value, divisor: int) -> Value:
        op, normal = self.graph.op, self.dit.rms_norm(name, branch, self.model.eps / divisor**2)
        return op("Add", x, op("Mul", normal, op("Tanh", gate)) if gate else normal)

    def modulation(self, name: str) -> list[Value]:
        return self.dit.chunks(self.nn.project(f"{name}.adaLN_modulation.0", self.time), 4)

    def filled(self, x: Value, is_given: Value, token: str) -> Value:
        nn, op = self.nn, self.graph.op
        learned = op("Mul", op("Sub", self.graph.floats(1.0), is_given), nn.widen(nn.weight(token)))
        return op("Add", op("Mul", nn.widen(x), is_given), learned)

    @cached_property
    def time(self) -> Value:
        """The model counts time from noise to image, against a call's timesteps."""
        nn, graph = self.nn, self.graph
        x = nn.sinusoids(
            graph.op("Sub", graph.floats(float(LAST_TIMESTEP)), self.timesteps), parts.TIME_WIDTH
        )
        x = nn.project("t_embedder.mlp.2", nn.silu(nn.project("t_embedder.mlp.0", x)))
        return nn.reshape(x, 0, 1, min(self.model.width, parts.TIME_WIDTH))

    @cached_property
    def tokens(self) -> Value:
        return self.nn.size(self.latent, 1)

    @cached_property
    def masks(self) -> tuple[Value, Value]:
        """Ones for the image's own tokens and for the caption's, and zeros for the learned ones."""
        mask = self.graph.input("mask", Precision.FP32, ["batch", "sequence"])
        return self.dit.part(self.nn.reshape(mask, 0, 0, 1), self.tokens)

    @cached_property
    def ropes(self) -> tuple[Rope, Rope]:
        return self.dit.part_rope(self.rope, self.tokens)


class _Bridge(Bridge[ZImage]):
    def build_module(self, weights: Mapping[str, torch.Tensor]) -> torch.nn.Module:
        from diffusers import ZImageTransformer2DModel

        model = self.model
        config = {
            "in_channels": model.in_channels // PIXELS_PER_PATCH,
            "dim": model.width,
            "n_layers": model.depth,
            "n_refiner_layers": model.refiner_depth,
            "n_heads": model.heads,
            "n_kv_heads": model.heads,
            "norm_eps": model.eps,
            "cap_feat_dim": model.context_width,
            "rope_theta": model.rope_theta,
            "axes_dims": model.rope_widths,
            "axes_lens": (1536, 512, 512),
        }
        module: torch.nn.Module = on_meta_device(lambda: ZImageTransformer2DModel(**config))
        for name in (f"{block}.attention.{norm}" for block in model.blocks for norm in IMAGE_LAYERS[3:]):
            vars(module.get_submodule(name))["eps"] = model.qk_eps
        return with_weights(module, dict(weights))

    def run_module(self, module: Any, call: DenoiserCall, dtype: torch.dtype) -> Outputs:
        captions, length = list(call.context.to(dtype)), call.context.shape[1]
        if call.mask is not None:
            counts = call.mask[:, -length:].sum(1).int().tolist()
            captions = [x[:count] for x, count in zip(captions, counts, strict=True)]
        images = list(self.model.unpatchified(call.latent, call).to(dtype))
        (results,) = module(images, (LAST_TIMESTEP - call.timesteps) / module.t_scale, captions, False)
        tokens = -patches_of(torch.stack(results))
        return [functional.pad(tokens, (0, 0, 0, call.latent.shape[1] - tokens.shape[1]))]

    def translate(
        self,
        module: Any,
        x: Sequence[torch.Tensor],
        t: torch.Tensor,
        cap_feats: Sequence[torch.Tensor],
        return_dict: bool = True,
    ) -> Translation:
        """Gives rows of unlike sizes calls of their own, since a mask would rule flash attention out."""
        if not len(x) or len(cap_feats) != len(x) or not all(map(torch.is_tensor, (*x, *cap_feats))):
            raise EngineError("Engines for Z-Image take one image and one caption for each row.")
        timesteps = require("t", LAST_TIMESTEP - (t * module.t_scale).float(), len(x))
        groups: dict[object, list[int]] = {}
        for row, (image, caption) in enumerate(zip(x, cap_feats, strict=True)):
            groups.setdefault((image.shape, _filled(len(caption))), []).append(row)

        def call_for(rows: list[int]) -> DenoiserCall:
            model, own = self.model, torch.stack([timesteps[row] for row in rows])
            latent, captions = torch.stack([x[row] for row in rows]), [cap_feats[row] for row in rows]
            call = model.call_at(latent, own / LAST_TIMESTEP, captions)
            positions = model.positions(model.grid_of(call), call.context.shape[1], latent.device)
            turns = module.rope_embedder(positions.long()).expand(len(rows), -1, -1)
            return replace(call, timesteps=own, rope=(turns.real, turns.imag))

        calls = list(map(call_for, groups.values()))

        def finish(outputs: Outputs) -> object:
            images = itertools.chain(*(-x for x in map(self.model.unpatchified, outputs, calls)))
            by_row = dict(zip(itertools.chain(*groups.values()), images, strict=True))
            return as_returned([by_row[row] for row in range(len(x))], return_dict)

        return Translation(calls[0], finish, calls[1:])


def _measured(usual: ZImage, weights: Weights, first_layer: str) -> ZImage:
    with reading_shapes(usual.family):
        (width, channels), head_width = weights.shapes[f"{first_layer}.weight"], sum(usual.rope_widths)
        return replace(
            usual,
            heads=max(1, width // head_width),
            head_width=head_width,
            depth=count_blocks(weights, "layers"),
            refiner_depth=count_blocks(weights, "noise_refiner"),
            mlp_width=weights.shapes["layers.0.feed_forward.w1.weight"][0],
            in_channels=channels,
            out_channels=channels,
            context_width=weights.shapes["cap_embedder.1.weight"][1],
        )


def read(weights: Weights, config: Config) -> Model:
    require_reproduced("transformer", config, _REPRODUCED)
    usual = ZImage(
        rope_widths=tuple(map(int, config.get("axes_dims", ZImage.rope_widths))),
        rope_theta=float(config.get("rope_theta", ZImage.rope_theta)),
        eps=float(config.get("norm_eps", ZImage.eps)),
    )
    return Model.checked(_measured(usual, weights, _FIRST), weights)


def read_checkpoint(weights: Weights, usual: ZImage | None = None) -> Model | None:
    """Reads Z-Image under its original names, as in a single file or a host's module, or returns None.

    The tensors do not show the settings of RoPE and of the norms. A host passes its own in `usual`.
    """
    found = (x for x in map(weights.under, PREFIXES) if "cap_pad_token" in x and "x_embedder.weight" in x)
    if (part := next(found, None)) is None:
        return None
    part = part.only(lambda name: name != "norm_final.weight")  # which no forward pass reads
    model = _measured(usual or ZImage(), part, "x_embedder")
    return Model.checked(model, model.from_original(part))


FAMILIES = (
    Family(
        "ZImageTransformer2DModel",
        Role.DENOISER,
        read,
        layouts={"z-image": ZImage(), "z-image-short": ZImage(depth=2, refiner_depth=1)},
        read_single_file=lambda weights, _path, _like: read_checkpoint(weights),
        rescales_timestep=True,
        pipeline_types=[
            PipelineType(
                "Z-Image",
                ("ZImagePipeline", "ZImageImg2ImgPipeline"),
                "cap_pad_token",
                {"text_encoder": "text_encoders.qwen3_4b."},
                denoiser="transformer",
                multiple_px=16,
                is_xl=True,
                overflows_fp16=True,
                inpainting="ZImageInpaintPipeline",
            )
        ],
    ),
)
