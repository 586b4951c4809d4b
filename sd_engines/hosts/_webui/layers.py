"""A WebUI's patched UNet, whose unpatched layers run on a layerwise engine."""

import torch

from ..._models.model import Model
from .._ldm.layers import CheckOptions, UNetLayers
from .live import WebUIModule
from .webui import WebUI

__all__ = ["CheckOptions", "WebUILayers"]


class WebUILayers(UNetLayers, WebUIModule):
    def __init__(self, module: torch.nn.Module, webui: WebUI, check_options: CheckOptions | None) -> None:
        super().__init__(module, webui, name=None)
        self.audit_with(webui.audit, check_options)

    def read(self) -> Model:
        return self.noting_layers(super().read())
