"""A host's patched UNet as a `SeparableModule`, whose unpatched layers run on a layerwise engine."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ..._base.errors import Fallback
from ..._models.model import Model
from ..._models.unet.architecture import UNetArchitecture
from ..._models.unet.blocks import Downsample, Layer, ResBlock, Transformer, Upsample
from ..._models.unet.layerwise import layer_inputs
from .._server.audit import Audit
from .._server.layer_server import LayerCall, SeparableModule
from .._server.layer_watch import LayerWatch
from .structure import check_structure

CheckOptions = Callable[[Layer, Mapping[str, Any]], None]
"""Raises `Fallback` if the `transformer_options` that a layer is called with hold a patch for that layer."""

_CLASS_NAMES = {
    ResBlock: "ResBlock",
    Transformer: "SpatialTransformer",
    Downsample: "Downsample",
    Upsample: "Upsample",
}
_PARAMETERS = {
    ResBlock: ("x", "emb", "transformer_options"),
    Transformer: ("x", "context", "transformer_options"),
    Downsample: ("x",),
    Upsample: ("x", "output_shape"),
}
"""The parameters of each `forward`. AUTOMATIC1111 has no `transformer_options` or `output_shape`."""


class UNetLayers(SeparableModule):
    """A host's subclass also inherits its `LiveModule`, and passes what that reads to `noting_layers`."""

    def audit_with(self, audit: Audit, check_options: CheckOptions | None) -> None:
        self._audit, self._check_options = audit, check_options
        self._layers: dict[str, Layer] = {}

    def noting_layers(self, model: Model) -> Model:
        assert isinstance(model.architecture, UNetArchitecture)
        self._layers = {layer.name: layer for layer in model.architecture.layers}
        return model

    def layer(self, name: str) -> torch.nn.Module:
        return self.module.get_submodule(name)

    def audit_layer(self, name: str) -> None:
        if (found := type(self.layer(name)).__name__) != _CLASS_NAMES[type(self._layers[name])]:
            raise Fallback(f"it is a {found}, which engines do not reproduce")
        audit, layer = self._audit, self.layer(name)
        review = audit.review(layer)
        audit.check_weights(layer)
        audit.check_code(self.module, review)
        for each in layer.modules():
            audit.check_layer(each, review)
        check_structure(self.module, review.reads, within=name)

    def watch_layer(self, name: str) -> LayerWatch:
        return self._audit.watch(self.layer(name))

    def layer_call(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> LayerCall:
        layer = self._layers[name]
        parameters = _PARAMETERS[type(layer)]
        given = dict(zip(parameters, args, strict=False)) | dict(kwargs)
        options = given.get("transformer_options")
        if len(args) > len(parameters) or given.keys() - parameters or (options and not self._check_options):
            raise Fallback("an extension passes it arguments that engines do not take")
        if options and self._check_options:
            self._check_options(layer, options)
        shape = given.get("output_shape")
        return LayerCall(
            layer_inputs(layer, given.get("x"), given.get("emb"), given.get("context"), shape and shape[2:])  # type: ignore[arg-type]
        )
