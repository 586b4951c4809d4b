"""Flux.2 and Flux.2 Klein: Flux.1 with gated MLPs, one modulation for all blocks of a kind, and no biases."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch

from .._graphs import transformers as parts
from .._graphs.builder import Graph, Value
from .._graphs.dit import Modulation
from .._graphs.layers import Layers
from .._weights.configs import Config, require_reproduced
from .._weights.lazy import Weights
from .architecture import DrawInputs, GraphSpec, Role, TensorShapes
from .denoiser import Conditioning
from .dit import LayerMap
from .family import Family, PipelineType
from .flux.architecture import Flux
from .flux.bridge import FluxBridge
from .flux.graph import FluxWriter
from .flux.reading import from_library, from_original
from .model import Model

_MODULATIONS = {
    "double_stream_modulation_txt": 2,
    "double_stream_modulation_img": 2,
    "single_stream_modulation": 1,
}
"""The shared modulation layers, and the number of branches that each modulates in a block."""
_PARALLEL_LAYERS = ("to_q", "to_k", "to_v", "mlp_gate", "mlp_up")
_MARK = "double_stream_modulation_img.lin.weight"


@dataclass(frozen=True)
class Flux2(Flux):
    """The defaults are those of Klein 4B."""

    double_depth: int = 5
    single_depth: int = 20
    mlp_width: int = 9216
    in_channels: int = 128
    out_channels: int = 128
    context_width: int = 7680
    label_width: int | None = None
    embeds_guidance: bool = False
    rope_widths: tuple[int, ...] = (32, 32, 32, 32)
    rope_theta: float = 2000

    time_layer = "time_guidance_embed"
    has_biases = False

    @property
    def family(self) -> str:
        return "Flux.2"

    @property
    def bridge(self) -> "_Bridge":
        return _Bridge(self)

    @property
    def options(self) -> dict[str, DrawInputs]:
        return {}

    @property
    def library_layers(self) -> LayerMap:
        layers = dict(super().library_layers)
        for block in self.blocks[: self.double_depth]:
            for mlp in (f"{block}.ff", f"{block}.ff_context"):
                layers[f"{mlp}.linear_in"] = f"{mlp}.gate", f"{mlp}.up"
        for block in self.blocks[self.double_depth :]:
            layers[f"{block}.attn.to_qkv_mlp_proj"] = [f"{block}.attn.{x}" for x in _PARALLEL_LAYERS]
        return layers

    @property
    def original_layers(self) -> LayerMap:
        layers = self._common_original_layers() | {f"{x}.lin": [f"{x}.linear"] for x in _MODULATIONS}
        for index in range(self.double_depth):
            for side, mlp in (("img", "ff"), ("txt", "ff_context")):
                old, new = f"double_blocks.{index}.{side}_mlp", f"transformer_blocks.{index}.{mlp}"
                layers |= {f"{old}.0": [f"{new}.gate", f"{new}.up"], f"{old}.2": [f"{new}.linear_out"]}
        for index in range(self.single_depth):
            old, new = f"single_blocks.{index}", f"single_transformer_blocks.{index}.attn"
            layers[f"{old}.linear1"] = [f"{new}.{x}" for x in _PARALLEL_LAYERS]
            layers[f"{old}.linear2"] = [f"{new}.to_out"]
        return layers

    def write(self, layers: Layers, spec: GraphSpec) -> Graph:
        return _Writer(self, layers, spec).finish()

    def _mlp_and_modulation_tensors(self) -> TensorShapes:
        width, mlp_width = self.width, self.mlp_width
        for name, branches in _MODULATIONS.items():
            yield f"{name}.linear.weight", (3 * branches * width, width)
        for block in self.blocks[: self.double_depth]:
            for mlp in (f"{block}.ff", f"{block}.ff_context"):
                yield from ((f"{mlp}.{half}.weight", (mlp_width, width)) for half in ("gate", "up"))
                yield f"{mlp}.linear_out.weight", (width, mlp_width)
        for block in self.blocks[self.double_depth :]:
            yield from ((f"{block}.attn.mlp_{half}.weight", (mlp_width, width)) for half in ("gate", "up"))
            yield f"{block}.attn.to_out.weight", (width, width + mlp_width)


class _Writer(FluxWriter):
    def double_modulations(self, name: str) -> tuple[list[Modulation], list[Modulation]]:
        return self._for_double_blocks

    def single_modulation(self, name: str) -> Modulation:
        return self._for_single_blocks

    def feed_forward(self, name: str, x: Value) -> Value:
        return self.nn.project(f"{name}.linear_out", self.dit.swiglu(f"{name}.gate", f"{name}.up", x))

    def parallel_mlp(self, name: str, x: Value) -> tuple[str, Value]:
        return f"{name}.attn.to_out", self.dit.swiglu(f"{name}.attn.mlp_gate", f"{name}.attn.mlp_up", x)

    @cached_property
    def _for_double_blocks(self) -> tuple[list[Modulation], list[Modulation]]:
        text, image = (self.modulations(f"double_stream_modulation_{side}", 2) for side in ("txt", "img"))
        return text, image

    @cached_property
    def _for_single_blocks(self) -> Modulation:
        return self.modulations("single_stream_modulation", 1)[0]


class _Bridge(FluxBridge):
    def _output(self, sample: torch.Tensor) -> object:
        from diffusers.models.transformers import transformer_flux2

        own_class = getattr(transformer_flux2, "Flux2Transformer2DModelOutput", None)  # in later releases
        return own_class(sample) if own_class else super()._output(sample)

    def _new_module(self) -> torch.nn.Module:
        from diffusers import Flux2Transformer2DModel

        model = self.model
        module: torch.nn.Module = Flux2Transformer2DModel(
            **self._common_config(),
            mlp_ratio=(model.mlp_width + 0.5) / model.width,  # which diffusers rounds down
            rope_theta=model.rope_theta,
            eps=model.eps,
        )
        return module


def read(weights: Weights, config: Config) -> Model:
    require_reproduced("transformer", config, {"timestep_guidance_channels": (parts.TIME_WIDTH,)})
    usual = Flux2()
    usual = replace(
        usual,
        rope_theta=float(config.get("rope_theta", usual.rope_theta)),
        eps=float(config.get("eps", usual.eps)),
    )
    return from_library(usual, weights, config, "ff.linear_out")


def read_checkpoint(weights: Weights, usual: Flux2 | None = None) -> Model | None:
    """Reads Flux.2 as `flux.read_checkpoint` reads Flux.1."""
    return from_original(usual or Flux2(), weights, _MARK, "ff.linear_out")


_KLEIN_9B = Flux2(heads=32, double_depth=8, single_depth=24, mlp_width=12_288, context_width=12_288)

FAMILIES = (
    Family(
        "Flux2Transformer2DModel",
        Role.DENOISER,
        read,
        layouts={
            "flux2-klein-4b": Flux2(),
            "flux2-klein-4b-short": Flux2(double_depth=1, single_depth=2),
            "flux2-klein-9b": _KLEIN_9B,
        },
        read_single_file=lambda weights, _path, _like: read_checkpoint(weights),
        read_prompt=lambda _pipe, encoded: Conditioning(encoded[0]),
        rescales_timestep=True,
        pipeline_types=[
            PipelineType(
                "Flux.2 Klein",
                ("Flux2KleinPipeline", "Flux2KleinPipeline"),
                _MARK,
                {"text_encoder": "text_encoders.qwen3_"},
                denoiser="transformer",
                multiple_px=16,
                is_xl=True,
                overflows_fp16=True,
                inpainting="Flux2KleinInpaintPipeline",
                most_inpainted_px=1024 * 1024,
            )
        ],
    ),
)
