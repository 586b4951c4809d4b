"""Anima, whose denoiser is the image model of NVIDIA's Cosmos Predict2.

Each block has self-attention, cross-attention and an MLP. All three are modulated by a low-rank layer of
their own (adaLN-LoRA), on top of a modulation that the whole model shares. The adapter that turns Qwen3's
tokens into the context is a text encoder of its own, and stays with the host.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch.nn import functional

from .._base.errors import EngineError
from .._base.profiles import CallShape
from .._graphs import transformers as parts
from .._graphs.builder import Graph, Value
from .._graphs.dit import Modulation, Rope
from .._graphs.layers import Layers
from .._weights.configs import Config, require_reproduced
from .._weights.lazy import Weights
from .architecture import GraphSpec, Role, TensorShapes
from .bridge import Bridge, Translation, on_meta_device, with_weights
from .call import Examples, Outputs, require
from .denoiser import PREFIXES, DenoiserCall
from .dit import DiTWriter, LayerMap, Streams, TokenLimits, count_blocks, reading_shapes, renamed_layers
from .family import Family, PipelineType
from .latent_dit import (
    LAST_TIMESTEP,
    PATCH,
    PIXELS_PER_PATCH,
    LatentDiT,
    as_returned,
    draw_sigmas,
    patches_of,
    require_patches_of_2x2,
    transposed_channels,
)
from .mmdit import IMAGE_LAYERS
from .model import Model
from .rope import grid_positions, rope_tables, video_axis_widths

_LIBRARY_QK_EPS = 1e-5
"""diffusers differs here from the original code. Files get its value, to share engines with its folders."""
_BRANCHES = {"norm1": "self_attn", "norm2": "cross_attn", "norm3": "mlp"}
"""Each branch's modulation, and the branch's original name."""
TEXT_ADAPTER = "llm_adapter."
_NOT_OF_THE_DENOISER = (TEXT_ADAPTER, "pos_embedder.", "accum_")
_REPRODUCED: dict[str, tuple[object, ...]] = {
    "extra_pos_embed_type": (None,),
    "img_context_dim_in": (None, 0),
    "use_crossattn_projection": (False,),
}


@dataclass(frozen=True)
class Anima(LatentDiT):
    heads: int = 16
    head_width: int = 128
    depth: int = 28
    mlp_width: int = 8192
    modulation_rank: int = 256
    in_channels: int = 68
    """The latent's 16 channels and the padding mask, for each pixel of a patch."""
    out_channels: int = 64
    context_width: int = 1024
    rope_scales: tuple[float, ...] = (1, 4, 4)
    """The factors by which NTK scaling extends RoPE's frames, rows and columns."""
    eps: float = 1e-6
    qk_eps: float = 1e-6

    never_quantised = ("patch_embed.*", "time_embed.*", "norm_out.*", "proj_out")

    @property
    def family(self) -> str:
        return "Anima"

    @property
    def settings(self) -> Sequence[object]:
        return *super().settings, self.qk_eps

    @cached_property
    def limits(self) -> TokenLimits:
        return TokenLimits(
            usual_context_length=512,
            usual_limit_px=2048,
            is_xl=True,
            step_px=16,
            peak_channels=self.mlp_width / PIXELS_PER_PATCH,
            peak_scores=self.heads / PIXELS_PER_PATCH**2,
        )

    @property
    def bridge(self) -> "_Bridge":
        return _Bridge(self)

    @property
    def blocks(self) -> Sequence[str]:
        return [f"transformer_blocks.{index}" for index in range(self.depth)]

    def tensor_shapes(self) -> TensorShapes:
        width, rank = self.width, self.modulation_rank
        yield "patch_embed.proj.weight", (width, self.in_channels)
        yield "time_embed.t_embedder.linear_1.weight", (width, width)
        yield "time_embed.t_embedder.linear_2.weight", (3 * width, width)
        yield "time_embed.norm.weight", (width,)
        for block in self.blocks:
            for norm in _BRANCHES:
                yield f"{block}.{norm}.linear_1.weight", (rank, width)
                yield f"{block}.{norm}.linear_2.weight", (3 * width, rank)
            for name, source in ((f"{block}.attn1", width), (f"{block}.attn2", self.context_width)):
                yield from ((f"{name}.{layer}.weight", (width, width)) for layer in ("to_q", "to_out.0"))
                yield from ((f"{name}.{layer}.weight", (width, source)) for layer in ("to_k", "to_v"))
                yield from ((f"{name}.{norm}.weight", (self.head_width,)) for norm in IMAGE_LAYERS[3:])
            yield f"{block}.ff.net.0.proj.weight", (self.mlp_width, width)
            yield f"{block}.ff.net.2.weight", (width, self.mlp_width)
        yield "norm_out.linear_1.weight", (rank, width)
        yield "norm_out.linear_2.weight", (2 * width, rank)
        yield "proj_out.weight", (self.out_channels, width)

    @property
    def original_layers(self) -> LayerMap:
        layers = {
            "x_embedder.proj.1": "patch_embed.proj",
            "t_embedding_norm": "time_embed.norm",
            "final_layer.linear": "proj_out",
        }
        for number in (1, 2):
            layers[f"t_embedder.1.linear_{number}"] = f"time_embed.t_embedder.linear_{number}"
            layers[f"final_layer.adaln_modulation.{number}"] = f"norm_out.linear_{number}"
        attention = dict(zip(("q_proj", "k_proj", "v_proj", "q_norm", "k_norm"), IMAGE_LAYERS, strict=True))
        in_block = {"mlp.layer1": "ff.net.0.proj", "mlp.layer2": "ff.net.2"}
        for norm, branch in _BRANCHES.items():
            in_block |= {f"adaln_modulation_{branch}.{n}": f"{norm}.linear_{n}" for n in (1, 2)}
        for theirs, ours in (("self_attn", "attn1"), ("cross_attn", "attn2")):
            in_block |= {f"{theirs}.{old}": f"{ours}.{new}" for old, new in attention.items()}
            in_block[f"{theirs}.output_proj"] = f"{ours}.to_out.0"
        for index, block in enumerate(self.blocks):
            layers |= {f"blocks.{index}.{old}": f"{block}.{new}" for old, new in in_block.items()}
        return {old: [new] for old, new in layers.items()}

    def write(self, layers: Layers, spec: GraphSpec) -> Graph:
        return _Writer(self, layers, spec).finish()

    def call_at(self, latent: torch.Tensor, sigmas: torch.Tensor, context: torch.Tensor) -> DenoiserCall:
        """Makes the call for a latent of [batch, channels, 1, height, width]. Sigmas run from 1 to 0.

        A latent without the padding mask as its last channel gets zeros there, which mean no padding.
        """
        if latent.ndim == 5 and (latent.shape[1] + 1) * PIXELS_PER_PATCH == self.in_channels:
            latent = functional.pad(latent, (0, 0, 0, 0, 0, 0, 0, 1))
        tokens, grid = self.patchified(latent)
        widths = video_axis_widths(self.head_width)
        thetas = [10_000 * x ** (n / (n - 2)) for x, n in zip(self.rope_scales, widths, strict=True)]
        rope = rope_tables(grid_positions(grid, latent.device), widths, thetas)
        return self._call(tokens, grid, sigmas.float() * LAST_TIMESTEP, context, rope)

    def example(self, shape: CallShape, device: torch.device) -> DenoiserCall:
        draw = Examples(shape.unet_batch, device)
        latent = self._draw_latent(draw, self.limits.sizes(shape))
        return self.call_at(
            latent[:, :-1], draw_sigmas(draw), draw.noise(shape.context_length, self.context_width)
        )


class _Writer(DiTWriter[Anima]):
    stream_axes: ClassVar[Mapping[str, str]] = {"image": "tokens"}
    rope_axis = "tokens"
    is_rope_interleaved = False

    def first_layer(self) -> Streams:
        return {"image": self.nn.widen(self.nn.project("patch_embed.proj", self.latent))}

    def block(self, index: int, streams: Streams) -> Streams:
        nn, dit, name, x = self.nn, self.dit, self.model.blocks[index], streams["image"]
        first, second, third = (self.modulation(f"{name}.{norm}", 3) for norm in _BRANCHES)
        x = dit.add(x, self.attention(f"{name}.attn1", dit.ada_norm(x, first), self.rope), first.gate)
        x = dit.add(
            x, self.attention(f"{name}.attn2", dit.ada_norm(x, second), None, self.context), second.gate
        )
        hidden = dit.activated(f"{name}.ff.net.0.proj", dit.ada_norm(x, third), nn.gelu)
        return {"image": dit.add(x, nn.project(f"{name}.ff.net.2", hidden), third.gate)}

    def last_layer(self, streams: Streams) -> Value:
        x = self.nn.project("proj_out", self.dit.ada_norm(streams["image"], self.modulation("norm_out", 2)))
        return transposed_channels(self.nn, x, PIXELS_PER_PATCH, self.model.out_channels // PIXELS_PER_PATCH)

    def attention(self, name: str, x: Value, rope: Rope | None, source: Value = "") -> Value:
        operands = self.dit.qkv(name, IMAGE_LAYERS, x, rope, source, self.model.qk_eps)
        return self.nn.project(f"{name}.to_out.0", self.dit.attention(*operands))

    def modulation(self, name: str, count: int) -> Modulation:
        nn, (embedding, shared) = self.nn, self.time
        own = self.dit.chunks(
            nn.project(f"{name}.linear_2", nn.project(f"{name}.linear_1", embedding)), count
        )
        return Modulation(*(self.graph.op("Add", *pair) for pair in zip(own, shared, strict=False)))

    @cached_property
    def time(self) -> tuple[Value, list[Value]]:
        """The input of each low-rank layer, and the shared shift, scale and gate."""
        nn, width = self.nn, self.model.width
        sigmas = self.graph.op("Div", self.timesteps, self.graph.floats(float(LAST_TIMESTEP)))
        sinusoids = nn.reshape(nn.sinusoids(sigmas, width), 0, 1, width)
        shared = self.dit.chunks(parts.mlp(nn, "time_embed.t_embedder", sinusoids, nn.silu), 3)
        return nn.narrow(nn.silu(self.dit.rms_norm("time_embed.norm", sinusoids))), shared


class _Bridge(Bridge[Anima]):
    def build_module(self, weights: Mapping[str, torch.Tensor]) -> torch.nn.Module:
        """diffusers resizes a padding mask with torchvision. Without that, the mask is a latent channel."""
        from diffusers.models.transformers import transformer_cosmos as cosmos

        model = self.model
        takes_mask = hasattr(cosmos, "transforms") and model.in_channels > model.out_channels
        config = {
            "in_channels": model.in_channels // PIXELS_PER_PATCH - takes_mask,
            "out_channels": model.out_channels // PIXELS_PER_PATCH,
            "num_attention_heads": model.heads,
            "attention_head_dim": model.head_width,
            "num_layers": model.depth,
            "mlp_ratio": model.mlp_width / model.width,
            "text_embed_dim": model.context_width,
            "adaln_lora_dim": model.modulation_rank,
            "max_size": (1, 2048, 2048),
            "rope_scale": model.rope_scales,
            "concat_padding_mask": takes_mask,
            "extra_pos_embed_type": None,
        }
        module: torch.nn.Module = on_meta_device(lambda: cosmos.CosmosTransformer3DModel(**config))
        for name, layer in module.named_modules():
            if name.endswith(IMAGE_LAYERS[3:]):
                vars(layer)["eps"] = model.qk_eps
        return with_weights(module, dict(weights))

    def run_module(self, module: Any, call: DenoiserCall, dtype: torch.dtype) -> Outputs:
        latent, context = self.model.unpatchified(call.latent, call).to(dtype), call.context.to(dtype)
        sigmas = call.timesteps / LAST_TIMESTEP
        if not module.config.concat_padding_mask:
            return [patches_of(module(latent, sigmas, context).sample)]
        # The module takes one mask for the whole batch.
        batch = len(latent) if (latent[:, -1] == latent[:1, -1]).all() else 1
        pieces = zip(*(x.split(batch) for x in (latent, sigmas, context)), strict=True)
        results = [module(x[:, :-1], *rest, padding_mask=x[:1, -1]).sample for x, *rest in pieces]
        return [patches_of(torch.cat(results))]

    def translate(
        self,
        module: Any,
        hidden_states: torch.Tensor,
        timestep: torch.Tensor,
        encoder_hidden_states: torch.Tensor,
        fps: float | None = None,
        padding_mask: torch.Tensor | None = None,
        return_dict: bool = True,
    ) -> Translation:
        """The frame rate changes nothing in a single frame."""
        axes = "batch", module.config.in_channels, "frames", "height", "width"
        latent = require("hidden_states", hidden_states, *axes)
        batch, _, frames, *sides = latent.shape
        if max(sides) // PATCH > max(module.rope.max_size):
            raise EngineError(f"The model's config allows no latent of {sides[1]}x{sides[0]}.")
        if module.config.concat_padding_mask:
            mask = functional.interpolate(
                require("padding_mask", padding_mask, 1, 1, "height", "width"), sides
            )
            latent = torch.cat([latent, mask[:, :, None].to(latent).expand(batch, 1, frames, -1, -1)], 1)
        call = self.model.call_at(latent, timestep, encoder_hidden_states)
        return Translation(call, lambda out: as_returned(self.model.unpatchified(out[0], call), return_dict))


def _measured(usual: Anima, weights: Weights) -> Anima:
    """Gives `usual` the sizes of tensors that have our names."""
    shapes, block = weights.shapes, "transformer_blocks.0"
    with reading_shapes(usual.family):
        (width, in_channels), (head_width,) = (
            shapes["patch_embed.proj.weight"],
            shapes[f"{block}.attn1.norm_q.weight"],
        )
        return replace(
            usual,
            heads=max(1, width // head_width),
            head_width=head_width,
            mlp_width=shapes[f"{block}.ff.net.2.weight"][1],
            modulation_rank=shapes["norm_out.linear_1.weight"][0],
            in_channels=in_channels,
            out_channels=shapes["proj_out.weight"][0],
            context_width=shapes[f"{block}.attn2.to_k.weight"][1],
        )


def read(weights: Weights, config: Config) -> Model:
    require_reproduced("transformer", config, _REPRODUCED)
    require_patches_of_2x2(config)
    scales = tuple(map(float, config.get("rope_scale", (2, 1, 1))))
    usual = Anima(
        depth=count_blocks(weights, "transformer_blocks"), rope_scales=scales, qk_eps=_LIBRARY_QK_EPS
    )
    return Model.checked(_measured(usual, weights), weights)


def read_checkpoint(weights: Weights, usual: Anima | None = None) -> Model | None:
    """Reads Anima under its original names, as in a single file or a host's module, or returns None.

    The tensors do not show RoPE's scales. A host whose module has its own passes them in `usual`.
    """
    found = (x for x in map(weights.under, ("net.", *PREFIXES)) if "blocks.0.mlp.layer1.weight" in x)
    if (part := next(found, None)) is None:
        return None
    part = part.only(
        lambda name: not (name.startswith(_NOT_OF_THE_DENOISER) or name.endswith("_extra_state"))
    )
    usual = replace(usual or Anima(), depth=count_blocks(part, "blocks"))
    model = _measured(usual, renamed_layers(part, usual.original_layers))
    if model.in_channels != model.out_channels + PIXELS_PER_PATCH:
        raise EngineError(
            "This is a Cosmos model for video, which has no engines.", remedy="Use Anima, or one for images."
        )
    return Model.checked(model, model.from_original(part))


FAMILIES = (
    Family(
        "CosmosTransformer3DModel",
        Role.DENOISER,
        read,
        layouts={"anima": Anima(), "anima-short": Anima(depth=6)},
        read_single_file=lambda weights, _path, _like: read_checkpoint(
            weights, Anima(qk_eps=_LIBRARY_QK_EPS)
        ),
        rescales_timestep=True,
        pipeline_types=[
            PipelineType(
                "Anima",
                ("AnimaModularPipeline",),
                "blocks.0.adaln_modulation_self_attn.",
                {"text_encoder": "text_encoders.qwen3_06b.", "text_conditioner": "text_conditioner."},
                denoiser="transformer",
                multiple_px=16,
                is_xl=True,
                overflows_fp16=True,  # Its engine does not, but diffusers keeps no residual stream in fp32.
                packages={"torchvision": "anima"},
            )
        ],
    ),
)
