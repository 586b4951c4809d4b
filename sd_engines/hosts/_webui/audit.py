"""Audits a WebUI's model, in which foreign code comes from extensions."""

import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import ClassVar

import torch
from modules import paths

from ..._base.errors import Fallback
from .._ldm.structure import check_structure
from .._server.audit import Audit
from .._server.code_review import CodeReview
from . import taesd
from .components import TINY_DECODER, component_of
from .control_lora import with_plain_layers

_CONTROLNET_LAYERS = ("scripts.controlnet_lora", "scripts.controlnet_core.controlnet_union")
"""The modules in which sd-webui-controlnet has the layers of a Control-LoRA and of a Union."""


class WebUIAudit(Audit):
    features: ClassVar[dict[str, str]] = {
        "controlnet": "ControlNet",
        "tomesd": "token merging",
        "hypertile": "Hypertile",
    }
    harmless_arguments: tuple[str, ...] = ()
    """The arguments that the WebUI itself passes its UNet, which ignores them."""

    def check_arguments(self, others: Mapping[str, object]) -> None:
        """Raises `Fallback` for an argument of a UNet's call that is not among the usual ones."""
        given = (name for name, value in others.items() if value is not None)
        if names := [name for name in given if name not in self.harmless_arguments]:
            raise Fallback(f"an extension passes the UNet {', '.join(names)}, which engines do not take")

    def explain_bypass(self, module: torch.nn.Module) -> Fallback:
        """Says why a step never reached the `forward` of the module's class."""
        try:
            self.check(module)
        except Fallback as fallback:
            return Fallback.of(fallback)
        return Fallback(f"another extension runs the {self.subject(module)} in its own way")

    def subject(self, module: torch.nn.Module) -> str:
        return component_of(module).noun

    def check_structure(self, module: torch.nn.Module, review: CodeReview) -> None:
        with with_plain_layers(module):
            super().check_structure(module, review)
            if component_of(module) is TINY_DECODER:
                taesd.check_structure(module)
            else:
                check_structure(module, review.reads)

    def host_places(self) -> Iterator[Path]:
        yield from super().host_places()
        yield from self.places_of("modules.hypernetworks")
        loaded = (sys.modules[name] for name in (*_CONTROLNET_LAYERS, taesd.CODE) if name in sys.modules)
        yield from (Path(code.__file__) for code in loaded if code.__file__)

    def place_of(self, file: str) -> str:
        for folder in (paths.extensions_builtin_dir, paths.extensions_dir):
            if Path(file).is_relative_to(folder):
                return f"the extension {Path(file).relative_to(folder).parts[0]}"
        return super().place_of(file)
