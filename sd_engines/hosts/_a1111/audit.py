"""The code that is known to leave a model's maths alone in AUTOMATIC1111's WebUI."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from modules import paths, sd_hijack_utils

from ..._base.errors import Fallback
from .._server.code_review import CodeReview
from .._server.layer_watch import Table
from .._webui.audit import WebUIAudit
from . import controlnet, freeu, ip_adapter

_HYPERTILE = "__webui_hypertile_params"
_UNITS = {"plugable_ipadapter.py": "an IP-Adapter unit", "controlnet_lllite.py": "an LLLite unit"}
"""The files of sd-webui-controlnet that patch the UNet for one kind of unit. Most kinds run on engines."""


class A1111Audit(WebUIAudit):
    libraries = ("torch", "ldm", "sgm")

    def host_places(self) -> Iterator[Path]:
        yield from super().host_places()
        yield from self.places_of("modules")
        yield Path(paths.extensions_builtin_dir, "Lora")
        if (model_code := sys.modules.get(controlnet.MODEL_MODULE)) and model_code.__file__:
            yield Path(model_code.__file__)

    def tables(self, module: torch.nn.Module) -> Iterator[Table]:
        yield from super().tables(module)
        yield from map(vars, freeu.joiners(module))
        for layer in module.modules():
            if _HYPERTILE in vars(layer):
                yield vars(vars(layer)[_HYPERTILE])
            if ip_adapter.TERMS in vars(layer):
                yield vars(layer)[ip_adapter.TERMS]

    def behind_patch(self, layer: torch.nn.Module, patch: Any) -> list[object]:
        # Hypertile's wrapper stays for good, and passes straight through while it is off.
        tiles = vars(layer).get(_HYPERTILE)
        if tiles and not tiles.enabled and getattr(patch, "__wrapped__", None) == tiles.forward:
            return [patch.__wrapped__]
        return controlnet.behind_patch(layer, patch)

    def check_code(self, module: torch.nn.Module, review: CodeReview) -> None:
        if review.faults and controlnet.has_reference_unit(module):
            raise Fallback("a reference unit changes the UNet in a way that engines do not reproduce")
        super().check_code(module, review)

    def place_of(self, file: str) -> str:
        place = super().place_of(file)
        return _UNITS.get(Path(file).name, place) if "controlnet" in place.lower() else place

    def inside(self, item: object) -> list[object] | None:
        return list(vars(item).values()) if isinstance(item, sd_hijack_utils.CondFunc) else None
