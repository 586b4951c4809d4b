"""A pipeline's patched UNet as a `SeparableModule`, whose unpatched layers run on a layerwise engine."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from ..._base.errors import EngineError, Fallback
from ..._base.profiles import CallShape
from ..._models.family import Family
from ..._models.model import Model
from ..._models.unet.architecture import UNetArchitecture
from ..._models.unet.blocks import Downsample, Layer, ResBlock, Transformer, Upsample
from ..._models.unet.diffusers_format import diffusers_layers
from ..._models.unet.layerwise import layer_inputs
from ..._weights.lazy import Weights
from .._server.layer_server import LayerCall, SeparableModule
from .._server.layer_watch import LayerWatch
from .._server.report import ServedByLayer
from . import loras
from .audit import live_config
from .fused import recognise_fused_projections
from .ip_adapter import is_ip_processor
from .live import PipelineModule, as_read
from .motion import MOTION_UNET

SEPARABLE_CLASSES = ("UNet2DConditionModel", MOTION_UNET.class_name)

_HAS_AN_IP_ADAPTER = "an IP-Adapter needs an engine for the whole call"
_LAYER_PATH = re.compile(r".+?\.(resnets|attentions|downsamplers|upsamplers)\.\d+")
_PARAMETERS = {
    ResBlock: {"input_tensor": "image", "temb": "time"},
    Transformer: {"hidden_states": "image", "encoder_hidden_states": "context"},
    Downsample: {"hidden_states": "image"},
    Upsample: {"hidden_states": "image", "output_size": "size"},
}
"""The first parameters of each layer's `forward`, with their names in `layer_inputs`."""


class PipelineLayers(SeparableModule, PipelineModule):
    def __init__(self, component: torch.nn.Module, family: Family) -> None:
        super().__init__(component, family)
        self._layers: dict[str, Layer] = {}
        self._paths: dict[str, str] = {}
        self._merged_scales: dict[str, list[tuple[dict[str, Any], str, float]]] = {}
        """For each layer, its LoRAs' tables of scales, and the entries that the engine's weights contain."""

    def read(self) -> Model:
        """Leaves out the tensors that a patch has added. Zeros stand in for those that it has replaced."""
        found = as_read(self.module, loras.effective_tensors(self.module, self.lora_scale))
        like = next(self.module.parameters())
        tensors = {
            name: found[name] if name in found and found[name].shape == x.shape else like.new_zeros(x.shape)
            for name, x in loras.saved_tensors(self._audit.twin).items()
        }
        model = self._family.read(Weights.of(tensors), live_config(self._component))
        assert isinstance(model.architecture, UNetArchitecture)
        self._layers = {layer.name: layer for layer in model.architecture.layers}
        self._paths = _paths_of(model.architecture)
        for path in self._paths.values():
            _require_within_reach(self.module, path)
        self._merged_scales = {
            name: [
                (each.scaling, adapter, float(scale) * self.lora_scale)
                for each in loras.adapted_layers(self.layer(name)).values()
                for adapter, scale in each.scaling.items()
            ]
            for name in self._layers
        }
        return model

    def check_devices(self, tensors: Sequence[torch.Tensor]) -> None:
        if len({x.device for x in self.module.parameters()}) > 1:
            raise Fallback("its weights are on several devices")

    def layer(self, name: str) -> torch.nn.Module:
        return self.module.get_submodule(self._paths[name])

    def audit_layer(self, name: str) -> None:
        layer, path = self.layer(name), self._paths[name]
        if any(map(is_ip_processor, layer.modules())):
            raise Fallback(_HAS_AN_IP_ADAPTER)
        self._audit.check_separately(layer, path, recognise_fused_projections(layer).places)
        own, usual = as_read(layer, loras.base_tensors(layer)), self._audit.twin.get_submodule(path)
        if _shapes_of(own) != _shapes_of(loras.saved_tensors(usual)):
            raise Fallback("it has other weights than its config builds")

    def watch_layer(self, name: str) -> LayerWatch:
        return self._audit.watch(self.layer(name))

    def layer_call(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> LayerCall:
        layer = self._layers[name]
        # The UNet's `forward` scales the LoRAs while it runs, so no watch can tell whether they are right.
        for table, adapter, merged in self._merged_scales[name]:
            if not math.isclose(table.get(adapter, math.nan), merged, rel_tol=1e-6):
                raise Fallback("a patch changes its LoRA scale during the call")
        parameters = _PARAMETERS[type(layer)]
        given = dict(zip(parameters, args, strict=False)) | {k: x for k, x in kwargs.items() if x is not None}
        returns_dict = given.pop("return_dict", True)
        # diffusers' own processors ignore what the call brings for other ones.
        if "gligen" not in given.get("cross_attention_kwargs", ()):
            given.pop("cross_attention_kwargs", None)
        if others := sorted(given.keys() - parameters.keys()) + ["more arguments"] * (
            len(args) > len(parameters)
        ):
            raise Fallback(f"the call passes it {', '.join(others)}, which engines do not take")
        inputs = layer_inputs(layer, **{parameters[name]: x for name, x in given.items()})
        if not isinstance(layer, Transformer):
            return LayerCall(inputs)
        return LayerCall(inputs, _as_output if returns_dict else lambda result: (result,))

    def shape_of(self, arguments: Mapping[str, Any]) -> CallShape:
        """The size of the UNet's call. A video's frames reach the layers as rows."""
        sample, context = arguments.get("sample"), arguments.get("encoder_hidden_states")
        if not (isinstance(sample, torch.Tensor) and isinstance(context, torch.Tensor) and sample.ndim > 3):
            raise Fallback("the call has no latent or no prompt")
        if sample.device != self.device:
            raise Fallback("its weights are offloaded")
        batch, _, *frames, height, width = sample.shape
        return CallShape(batch * math.prod(frames), height, width, context.shape[-2])

    def with_paths(self, served: ServedByLayer) -> ServedByLayer:
        """Names the layers as diffusers does, and says what has cost an IP-Adapter its engine."""
        in_full = {_HAS_AN_IP_ADAPTER: f"{_HAS_AN_IP_ADAPTER}, and there is none: {served.cause}"}
        return replace(
            served,
            kinds={self._paths[name]: kind for name, kind in served.kinds.items()},
            on_engine={self._paths[name] for name in served.on_engine},
            on_pytorch={self._paths[name]: in_full.get(x, x) for name, x in served.on_pytorch.items()},
        )


def _paths_of(architecture: UNetArchitecture) -> dict[str, str]:
    parts = diffusers_layers(architecture).items()
    return {
        layer.name: match[0]
        for layer in architecture.layers
        for theirs, ours in parts
        if ours.startswith(f"{layer.name}.") and (match := _LAYER_PATH.match(theirs))
    }


def _require_within_reach(unet: torch.nn.Module, path: str) -> None:
    """The layer must be there, and outside `torch.compile`, which would trace into the engine."""
    holder = unet
    for name in path.split("."):
        child = holder._modules.get(name)
        if child is None or "_orig_mod" in child._modules or vars(child).get("_compiled_call_impl"):
            raise EngineError(f"The layer {path} is compiled or gone.")
        holder = child


def _shapes_of(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Size]:
    return {name: x.shape for name, x in tensors.items()}


def _as_output(result: torch.Tensor) -> object:
    from diffusers.models.modeling_outputs import Transformer2DModelOutput

    return Transformer2DModelOutput(result)
