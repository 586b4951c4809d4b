"""The audit in a WebUI, where foreign code comes from extensions."""

import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import ClassVar

import torch
from modules import paths

from .._audit import Audit
from .parts import DECODER, TRANSFORMER, part_of

# What SD3's transformer and the VAEs run through beside `forward`: methods, and functions of their files.
_HELPERS = (
    *("cropped_pos_embed", "forward_core_with_concat", "pre_attention", "post_attention", "unpatchify"),
    *("attention", "block_mixing", "modulate", "split_qkv", "timestep_embedding"),
    *("attention_function_single_head_spatial", "nonlinearity", "optimized_attention"),
)


class WebUIAudit(Audit):
    features: ClassVar[dict[str, str]] = {
        "controlnet": "ControlNet",
        "tomesd": "token merging",
        "hypertile": "Hypertile",
    }
    harmless_arguments: tuple[str, ...] = ()
    """Those that the host itself passes its UNet, which ignores them."""

    def objection_to_arguments(self, others: Mapping[str, object]) -> str | None:
        """Why PyTorch must run a UNet call that has these beside the usual ones, if it must."""
        if names := [
            name for name, x in others.items() if x is not None and name not in self.harmless_arguments
        ]:
            return f"an extension passes the UNet {', '.join(names)}, which engines do not take"
        return None

    def replaced_forward(self, module: torch.nn.Module) -> str:
        """Why a step never reached the class's own `forward`."""
        return self.obstacle(module) or f"another extension runs the {self.subject(module)} in its own way"

    def subject(self, module: torch.nn.Module) -> str:
        return part_of(module).noun

    def safe_places(self) -> Iterator[Path]:
        yield from super().safe_places()
        yield from self.places_of("modules.hypernetworks")

    def place_of(self, file: str) -> str:
        for folder in (paths.extensions_builtin_dir, paths.extensions_dir):
            if Path(file).is_relative_to(folder):
                return f"the extension {Path(file).relative_to(folder).parts[0]}"
        return super().place_of(file)

    def _code_in(self, module: torch.nn.Module) -> Iterator[str]:
        yield from super()._code_in(module)
        if part_of(module) in (TRANSFORMER, DECODER):
            layers = list(module.modules())
            holders = [*layers, *{sys.modules.get(type(layer).__module__) for layer in layers}]
            yield from self._files_of(*(getattr(each, name, None) for each in holders for name in _HELPERS))
