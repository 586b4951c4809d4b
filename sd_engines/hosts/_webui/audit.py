"""The audit in a WebUI, where foreign code comes from extensions."""

from collections.abc import Iterator
from pathlib import Path
from typing import ClassVar

import torch
from modules import paths

from .._audit import Audit


class WebUIAudit(Audit):
    features: ClassVar[dict[str, str]] = {
        "controlnet": "ControlNet",
        "tomesd": "token merging",
        "hypertile": "Hypertile",
    }

    def replaced_forward(self, module: torch.nn.Module) -> str:
        """Why a step never reached the class's own `forward`."""
        return self.obstacle(module) or "another extension runs the UNet in its own way"

    def subject(self, module: torch.nn.Module) -> str:
        return "UNet" if hasattr(module, "output_blocks") else "ControlNet"

    def safe_places(self) -> Iterator[Path]:
        yield from super().safe_places()
        yield from self.places_of("modules.hypernetworks")

    def place_of(self, file: str) -> str:
        for folder in (paths.extensions_builtin_dir, paths.extensions_dir):
            if Path(file).is_relative_to(folder):
                return f"the extension {Path(file).relative_to(folder).parts[0]}"
        return super().place_of(file)
