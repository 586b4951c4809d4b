"""SD3's ControlNets: a few of the transformer's blocks, each of which gives one residual.

Those for SD3.5 Large see no prompt. An inpainting one has the mask as one more channel of its control image.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from .._base.errors import EngineError
from .._base.profiles import CallShape
from .._graphs.builder import Axes, Graph, Value
from .._graphs.layers import Layers
from .._weights.configs import Config, require_reproduced
from .._weights.lazy import Weights
from .architecture import GraphSpec, Role, TensorShapes, affine
from .bridge import Bridge, Translation, on_meta_device, with_weights
from .call import Examples, NamedCall, Outputs, require
from .dit import reading_shapes
from .family import Family
from .mmdit import USUAL_HEAD_WIDTH, MMDiT, MMDiTWriter, read_sizes
from .model import Model

_HINT_LAYER = "pos_embed_input.proj"


@dataclass(frozen=True)
class SD3ControlNet(MMDiT):
    hint_channels: int = 16
    """The channels of the control image, which the pipeline has encoded with the VAE."""

    role = Role.CONTROLNET

    @property
    def family(self) -> str:
        return "SD3.5 ControlNet" if self.has_qk_norm or not self.context_width else "SD3 ControlNet"

    @property
    def bridge(self) -> "_Bridge":
        return _Bridge(self)

    def tensor_shapes(self) -> TensorShapes:
        yield from self._embedding_tensors()
        yield from affine(_HINT_LAYER, self.width, self.hint_channels, self.patch, self.patch)
        for index in range(self.depth):
            yield from self._block_tensors(index, updates_text=bool(self.context_width))
            yield from affine(f"controlnet_blocks.{index}", self.width, self.width)

    def write(self, layers: Layers, spec: GraphSpec) -> Graph:
        nn, writer = layers, MMDiTWriter(self, layers)
        hint = nn.input("hint", "batch", self.hint_channels, *writer.sides)
        x = nn.graph.op("Add", writer.embedded_latent(), writer.patches(_HINT_LAYER, hint))
        text = nn.project("context_embedder", writer.context()) if self.context_width else ""
        outputs: dict[str, tuple[Value, Axes]] = {}
        for index in range(self.depth):
            x, text = writer.block(index, x, text)
            residual = nn.project(f"controlnet_blocks.{index}", x)
            outputs[f"residual.{index}"] = writer.on_grid(residual), self.token_axes
        return nn.graph.finish(outputs, nn.precision)

    def example(self, shape: CallShape, device: torch.device) -> NamedCall:
        draw, sizes = Examples(shape.unet_batch, device), self.limits.sizes(shape)
        size = [sizes[side] * self.patch for side in ("height", "width")]
        return self.checked_call(
            draw.noise(self.in_channels, *size),
            draw.noise(self.hint_channels, *size),
            draw.timesteps(),
            draw.noise(self.label_width),
            draw.noise(shape.context_length, self.context_width) if self.context_width else None,
        )

    def checked_call(
        self,
        latent: torch.Tensor,
        hint: torch.Tensor,
        timesteps: torch.Tensor,
        y: torch.Tensor,
        context: torch.Tensor | None,
    ) -> NamedCall:
        batch, _, height, width = require(
            "latent", latent, "batch", self.in_channels, "height", "width"
        ).shape
        self.require_size(height, width)
        tensors = {
            "latent": latent,
            "hint": require("controlnet_cond", hint, batch, self.hint_channels, height, width),
            "timesteps": require("timestep", timesteps.float(), batch),
            "y": require("pooled_projections", y, batch, self.label_width),
        }
        if self.context_width:
            tensors["context"] = require("context", context, batch, "length", self.context_width)
        elif context is not None:
            raise EngineError(f"This {self.family} takes no prompt.", remedy="Leave it out.")
        return NamedCall(tensors, CallShape(batch, height, width, 0 if context is None else context.shape[1]))


class _Bridge(Bridge[SD3ControlNet]):
    def build_module(self, weights: Mapping[str, torch.Tensor]) -> torch.nn.Module:
        from diffusers import SD3ControlNetModel

        config = self.model.library_config()
        config["extra_conditioning_channels"] = self.model.hint_channels - self.model.in_channels
        module: torch.nn.Module = on_meta_device(lambda: SD3ControlNetModel(**config))
        return with_weights(module, dict(weights))

    def run_module(self, module: Any, call: NamedCall, dtype: torch.dtype) -> Outputs:
        (residuals,) = module(
            call["latent"].to(dtype),
            call["hint"].to(dtype),
            encoder_hidden_states=call["context"].to(dtype) if self.model.context_width else None,
            pooled_projections=call["y"].to(dtype),
            timestep=call["timesteps"],
            return_dict=False,
        )
        grid = [side // self.model.patch for side in call.lead.shape[2:]]
        return [x.unflatten(1, grid) for x in residuals]

    def translate(
        self,
        module: Any,
        hidden_states: torch.Tensor,
        controlnet_cond: torch.Tensor,
        pooled_projections: torch.Tensor,
        timestep: torch.Tensor,
        encoder_hidden_states: torch.Tensor | None = None,
        conditioning_scale: Any = 1.0,
        return_dict: bool = True,
    ) -> Translation:
        from diffusers.models.controlnets.controlnet_sd3 import SD3ControlNetOutput

        def finish(outputs: Outputs) -> object:
            residuals = [x.flatten(1, 2) * conditioning_scale for x in outputs]
            return SD3ControlNetOutput(residuals) if return_dict else (residuals,)

        tensors = hidden_states, controlnet_cond, timestep, pooled_projections, encoder_hidden_states
        return Translation(self.model.checked_call(*tensors), finish)


def read(weights: Weights, config: Config) -> Model:
    require_reproduced("ControlNet", config, {"qk_norm": (None, "rms_norm")})
    if "pos_embed.pos_embed" not in weights:
        raise EngineError(
            "This ControlNet has no position embedding of its own.",
            remedy="Accelerate its pipeline, which gives it the transformer's.",
        )
    with reading_shapes("SD3"):
        architecture = SD3ControlNet(
            **read_sizes(weights, config.get("attention_head_dim", USUAL_HEAD_WIDTH)),
            context_width=weights.shapes.get("context_embedder.weight", (0, 0))[1],
            hint_channels=weights.shapes[f"{_HINT_LAYER}.weight"][1],
        )
    return Model.checked(architecture, weights)


FAMILIES = (Family("SD3ControlNetModel", Role.CONTROLNET, read),)
