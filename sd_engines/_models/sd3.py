"""The transformer of SD3 and SD3.5.

Tensors go by diffusers' names. A checkpoint's joined ones are read as views, so neither form is copied.
"""

import functools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from .._base.errors import EngineError
from .._base.profiles import CallShape
from .._graphs import transformers as parts
from .._graphs.builder import Axes, Graph, Value
from .._graphs.layers import Layers
from .._graphs.ports import Tensors
from .._weights.configs import Config, require_reproduced
from .._weights.lazy import Weights
from .architecture import DrawInputs, GraphSpec, Role, TensorShapes, affine
from .bridge import Bridge, Translation, on_meta_device, with_weights
from .call import Examples, Options, Outputs, require
from .denoiser import PREFIXES, Conditioning, Denoiser, DenoiserCall
from .dit import count_blocks, reading_shapes
from .family import Family, PipelineType
from .mmdit import BLOCK_LISTS, IMAGE_LAYERS, TEXT_LAYERS, USUAL_HEAD_WIDTH, MMDiT, MMDiTWriter, read_sizes
from .model import Model

_CONTROL = "control"
"""The option that adds a ControlNet's residual to the image after each block but the last."""
_SKIP_LAYERS = "skip-layers"
"""The option for skip-layer guidance. It still computes a skipped block, and shuts that block's gates."""
_KEPT_BLOCKS = "kept_blocks"


@dataclass(frozen=True)
class SD3(MMDiT, Denoiser):
    out_channels: int = 16

    role = Role.DENOISER
    is_flow = True
    never_quantised = ("*embed*", "*norm*", "proj_out")

    @property
    def family(self) -> str:
        return "SD3.5" if self.has_qk_norm else "SD3"

    @property
    def bridge(self) -> "_Bridge":
        return _Bridge(self)

    @property
    def library_layers(self) -> Mapping[str, Sequence[str]]:
        """The layers that diffusers fuses, and the graph reads in parts."""
        return _library_layers(self.depth)

    def layer_names(self, theirs: Collection[str]) -> Mapping[str, str]:
        layers = _checkpoint_layers(self.depth)
        return {ours: name for name in theirs for ours in layers.get(name, [name])}

    def readings(self, weights: Weights) -> Iterable[Weights]:
        return _from_diffusers(weights, self.depth), _from_checkpoint(weights, self.depth)

    def tensor_shapes(self) -> TensorShapes:
        width = self.width
        yield from self._embedding_tensors()
        for index in range(self.depth):
            yield from self._block_tensors(index, updates_text=index < self.depth - 1)
        for norm in _last_norms(self.depth):
            yield from affine(f"{norm}.scale", width, width)
            yield from affine(f"{norm}.shift", width, width)
        yield from affine("proj_out", self.patch**2 * self.out_channels, width)

    def write(self, layers: Layers, spec: GraphSpec) -> Graph:
        return _Writer(self, layers, spec.options).stage(spec.stage or self.whole)

    @property
    def blocks(self) -> Sequence[str]:
        return [f"transformer_blocks.{index}" for index in range(self.depth)]

    @property
    def options(self) -> Mapping[str, DrawInputs]:
        return {_CONTROL: self._draw_residuals, _SKIP_LAYERS: self._draw_kept_blocks}

    def calibration_call(self, job: DenoiserCall) -> DenoiserCall:
        """Leaves the options out, so that every block runs, and on no residuals of another latent."""
        return replace(job, options=(), extra={})

    def _draw_residuals(self, draw: Examples, shape: CallShape) -> Tensors:
        sizes = self.limits.sizes(shape)
        axes = sizes["height"], sizes["width"], self.width
        return {f"control.{index}": draw.noise(*axes) / 4 for index in range(self.depth - 1)}

    def _draw_kept_blocks(self, draw: Examples, _shape: CallShape) -> Tensors:
        kept = torch.ones_like(draw.noise(self.depth))
        kept[:, self.depth // 3] = 0
        return {_KEPT_BLOCKS: kept}


class _Bridge(Bridge[SD3]):
    def build_module(self, weights: Mapping[str, torch.Tensor]) -> torch.nn.Module:
        from diffusers import SD3Transformer2DModel

        tensors = dict(weights)
        for norm in _last_norms(self.model.depth):
            for kind in ("weight", "bias"):
                halves = [tensors.pop(f"{norm}.{half}.{kind}") for half in ("scale", "shift")]
                tensors[f"{norm}.linear.{kind}"] = torch.cat(halves)
        config = self.model.library_config() | {"out_channels": self.model.out_channels}
        module: torch.nn.Module = on_meta_device(lambda: SD3Transformer2DModel(**config))
        return with_weights(module, tensors)

    def run_module(self, module: Any, call: DenoiserCall, dtype: torch.dtype) -> Outputs:
        assert call.y is not None
        patches: dict[str, object] = {}
        if _SKIP_LAYERS in call.options:
            kept = call.extra[_KEPT_BLOCKS][0].tolist()
            patches["skip_layers"] = [index for index, is_kept in enumerate(kept) if not is_kept]
        if _CONTROL in call.options:
            residuals = (call.extra[f"control.{index}"] for index in range(self.model.depth - 1))
            # With one for each block, diffusers takes them in order. It never reads the last block's.
            patches["block_controlnet_hidden_states"] = [
                *(x.flatten(1, 2).to(dtype) for x in residuals),
                None,
            ]
        arguments = call.latent.to(dtype), call.context.to(dtype), call.y.to(dtype), call.timesteps
        return [module(*arguments, **patches).sample]

    def translate(
        self,
        module: Any,
        hidden_states: torch.Tensor,
        encoder_hidden_states: torch.Tensor,
        pooled_projections: torch.Tensor,
        timestep: torch.Tensor,
        block_controlnet_hidden_states: Sequence[torch.Tensor] | None = None,
        skip_layers: Collection[int] | None = None,
        return_dict: bool = True,
    ) -> Translation:
        from diffusers.models.modeling_outputs import Transformer2DModelOutput

        call = DenoiserCall.checked(
            self.model, hidden_states, timestep, encoder_hidden_states, pooled_projections
        )
        if block_controlnet_hidden_states is not None:
            call = call.with_options([_CONTROL], self._residuals(call, block_controlnet_hidden_states))
        if skip_layers is not None:
            is_kept = tuple(index not in skip_layers for index in range(self.model.depth))
            call = call.with_options([_SKIP_LAYERS], {_KEPT_BLOCKS: _row(is_kept, call.latent.device)})
        return Translation(call, lambda out: Transformer2DModelOutput(*out) if return_dict else tuple(out))

    def _residuals(self, call: DenoiserCall, given: Sequence[torch.Tensor]) -> Tensors:
        """Gives each block its residual. Neighbouring blocks share one if the ControlNet has fewer."""
        model, grid = self.model, [side // self.model.patch for side in call.latent.shape[2:]]
        if not len(given):
            raise EngineError("block_controlnet_hidden_states is empty.", remedy="Leave it out.")
        axes = "batch", math.prod(grid), model.width
        residuals = [require("A ControlNet's residual", x, *axes).unflatten(1, grid) for x in given]
        interval = model.depth / len(residuals)
        return {f"control.{index}": residuals[int(index / interval)] for index in range(model.depth - 1)}


@functools.lru_cache(maxsize=8)
def _row(values: tuple[bool, ...], device: torch.device) -> torch.Tensor:
    """Remembers the tensor, since a copy to the GPU at every step would wait for that step's earlier work."""
    return torch.tensor([values], dtype=torch.float32, device=device)


class _Writer(MMDiTWriter):
    model: SD3

    def __init__(self, model: SD3, nn: Layers, options: Options) -> None:
        super().__init__(model, nn)
        self.options = options

    def stage(self, positions: range) -> Graph:
        """Writes a stage. Between stages the image keeps its grid, and the text ends with the last block."""
        model, nn, first, last = self.model, self.nn, positions.start, positions[-1]
        text_axes = "batch", "context_length", model.width
        if first == 0:
            context = self.context()
            x, text = self.embedded_latent(), nn.project("context_embedder", context)
        else:
            x = self.token_input(f"sum.picture.{first - 1}")
            text = nn.input(f"sum.text.{first - 1}", *text_axes) if first <= model.depth else ""
        for index in range(model.depth):
            if index + 1 in positions:
                x, text = self.block(index, x, text)
                if _CONTROL in self.options and index < model.depth - 1:
                    x = self.graph.op("Add", x, nn.reshape_like(self.token_input(f"control.{index}"), x))
        outputs: dict[str, tuple[Value, Axes]] = {}
        if last > model.depth:
            outputs["noise"] = self.noise(x), ("batch", model.out_channels, *self.sides)
        else:
            outputs[f"sum.picture.{last}"] = self.on_grid(x), model.token_axes
        if last < model.depth:
            outputs[f"sum.text.{last}"] = text, text_axes
        return self.graph.finish(outputs, nn.precision)

    def noise(self, x: Value) -> Value:
        nn, channels, patch = self.nn, self.model.out_channels, self.model.patch
        x = nn.reshape(
            nn.project("proj_out", self.last_norm("norm_out", x)), 0, *self.grid, patch, patch, channels
        )
        x = self.graph.op("Transpose", x, perm=[0, 5, 1, 3, 2, 4])
        return nn.reshape(x, 0, channels, self.graph.op("Shape", self.latent, start=2))

    def text_norm(self, name: str, text: Value, is_last: bool) -> tuple[Value, list[Value]]:
        return (self.last_norm(name, text), []) if is_last else super().text_norm(name, text, is_last)

    def last_norm(self, name: str, x: Value) -> Value:
        shift, scale = (self.nn.project(f"{name}.{half}", self.time) for half in ("shift", "scale"))
        return parts.modulate(self.nn, self.norm(x), shift, scale)

    def add_gated(self, index: int, x: Value, branch: Value, gate: Value) -> Value:
        if _SKIP_LAYERS in self.options:
            gate = self.graph.op("Mul", gate, self.nn.span(self.kept_blocks, 2, index, index + 1))
        return super().add_gated(index, x, branch, gate)

    @functools.cached_property
    def kept_blocks(self) -> Value:
        nn, depth = self.nn, self.model.depth
        return nn.reshape(nn.input(_KEPT_BLOCKS, "batch", depth), 0, 1, depth)


def read(weights: Weights, config: Config) -> Model:
    require_reproduced("transformer", config, {"qk_norm": (None, "rms_norm")})
    weights = _from_diffusers(weights, count_blocks(weights, BLOCK_LISTS))
    return _model(weights, config.get("attention_head_dim", USUAL_HEAD_WIDTH))


def read_checkpoint(weights: Weights) -> Model | None:
    """Reads the model under Stability AI's names, as in a single file or a WebUI, or returns None."""
    found = (
        x
        for x in map(weights.under, PREFIXES)
        if any(name.startswith("joint_blocks.0.x_block.") for name in x)
    )
    if (part := next(found, None)) is None:
        return None
    weights = _from_checkpoint(part, count_blocks(part, BLOCK_LISTS))
    norm = weights.shapes.get("transformer_blocks.0.attn.norm_q.weight", [USUAL_HEAD_WIDTH])
    return _model(weights, math.prod(norm))


def _model(weights: Weights, head_width: int) -> Model:
    with reading_shapes("SD3"):
        sizes = read_sizes(weights, head_width)
        architecture = SD3(
            **sizes,
            context_width=weights.shapes["context_embedder.weight"][1],
            out_channels=weights.shapes["proj_out.weight"][0] // sizes["patch"] ** 2,
        )
    return Model.checked(architecture, weights)


def _last_norms(depth: int) -> tuple[str, str]:
    """Names the norms without gates, whose shift and scale diffusers and checkpoints order differently."""
    return f"transformer_blocks.{depth - 1}.norm1_context", "norm_out"


def _library_layers(depth: int) -> Mapping[str, Sequence[str]]:
    return {f"{x}.linear": (f"{x}.scale", f"{x}.shift") for x in _last_norms(depth)}


def _from_diffusers(weights: Weights, depth: int) -> Weights:
    return _by_layer(weights, _library_layers(depth))


def _from_checkpoint(weights: Weights, depth: int) -> Weights:
    return _by_layer(weights.split({"pos_embed": ["pos_embed.pos_embed"]}), _checkpoint_layers(depth))


def _by_layer(weights: Weights, layers: Mapping[str, Sequence[str]]) -> Weights:
    return weights.split(
        {
            f"{old}.{kind}": [f"{x}.{kind}" for x in new]
            for old, new in layers.items()
            for kind in ("weight", "bias")
        }
    )


def _checkpoint_layers(depth: int) -> dict[str, Sequence[str]]:
    layers: dict[str, Sequence[str]] = {
        "x_embedder.proj": ["pos_embed.proj"],
        "final_layer.linear": ["proj_out"],
    }
    for theirs, ours in (("t", "timestep"), ("y", "text")):
        layers[f"{theirs}_embedder.mlp.0"] = [f"time_text_embed.{ours}_embedder.linear_1"]
        layers[f"{theirs}_embedder.mlp.2"] = [f"time_text_embed.{ours}_embedder.linear_2"]
    for index in range(depth):
        old, new = f"joint_blocks.{index}", f"transformer_blocks.{index}"
        for theirs, ours, names in (
            ("x_block.attn", "attn", (*IMAGE_LAYERS, "to_out.0")),
            ("x_block.attn2", "attn2", (*IMAGE_LAYERS, "to_out.0")),
            ("context_block.attn", "attn", (*TEXT_LAYERS, "to_add_out")),
        ):
            full = [f"{new}.{ours}.{name}" for name in names]
            found = {"qkv": full[:3], "ln_q": full[3:4], "ln_k": full[4:5], "proj": full[5:]}
            layers |= {f"{old}.{theirs}.{layer}": each for layer, each in found.items()}
        for side, suffix in (("x_block", ""), ("context_block", "_context")):
            layers[f"{old}.{side}.adaLN_modulation.1"] = [f"{new}.norm1{suffix}.linear"]
            layers[f"{old}.{side}.mlp.fc1"] = [f"{new}.ff{suffix}.net.0.proj"]
            layers[f"{old}.{side}.mlp.fc2"] = [f"{new}.ff{suffix}.net.2"]
    for old, new in zip(
        (f"joint_blocks.{depth - 1}.context_block", "final_layer"), _last_norms(depth), strict=True
    ):
        layers[f"{old}.adaLN_modulation.1"] = f"{new}.shift", f"{new}.scale"
    return layers


FAMILIES = (
    Family(
        "SD3Transformer2DModel",
        Role.DENOISER,
        read,
        layouts={"sd3-medium": SD3(width=1536, depth=24, heads=24)},
        read_single_file=lambda weights, _path, _like: read_checkpoint(weights),
        read_prompt=lambda _pipe, encoded: Conditioning(encoded[0], y=encoded[2]),
        pipeline_types=[
            PipelineType(
                "SD3",
                ("StableDiffusion3Pipeline", "StableDiffusion3Img2ImgPipeline"),
                "joint_blocks.",
                {
                    "text_encoder": "text_encoders.clip_l.",
                    "text_encoder_2": "text_encoders.clip_g.",
                    "text_encoder_3": "text_encoders.t5xxl.",
                },
                denoiser="transformer",
                multiple_px=16,
                is_xl=True,
                inpainting="StableDiffusion3InpaintPipeline",
            )
        ],
    ),
)
