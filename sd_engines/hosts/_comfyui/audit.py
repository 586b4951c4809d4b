"""The code and the layers that are known to leave a model's maths alone in ComfyUI."""

import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar

import comfy.ops
import folder_paths
import torch

from .._ldm.twin import Twin
from .._server.audit import Audit
from .._server.layer_watch import Table
from .weights import RUN_TIME_PATCHES, check_layer_weights

_PACKAGE = Path(comfy.ops.__file__).parent


class ComfyAudit(Audit):
    libraries = ("torch", "comfy", "comfy_kitchen", "einops")
    features: ClassVar[dict[str, str]] = {
        "nodes_freelunch": "FreeU",
        "nodes_hypertile": "HyperTile",
        "nodes_pag": "Perturbed-Attention Guidance",
        "nodes_sag": "Self-Attention Guidance",
        "nodes_slg": "skip-layer guidance",
        "nodes_tomesd": "token merging",
    }

    def check_weights(self, module: torch.nn.Module) -> None:
        for layer in module.modules():
            check_layer_weights(layer)

    def host_places(self) -> Iterator[Path]:
        """ComfyUI binds whichever attention function it has chosen to one name."""
        yield from super().host_places()
        yield from (_PACKAGE / "ldm/modules/attention.py", _PACKAGE / "ops.py")

    def tables(self, module: torch.nn.Module) -> Iterator[Table]:
        yield from super().tables(module)
        patches = (getattr(layer, name, None) for layer in module.modules() for name in RUN_TIME_PATCHES)
        yield from {id(each): each for each in patches if isinstance(each, list)}.values()

    def place_of(self, file: str) -> str:
        for folder in folder_paths.get_folder_paths("custom_nodes"):
            if Path(file).is_relative_to(folder):
                return f"the custom node {Path(file).relative_to(folder).parts[0]}"
        return super().place_of(file)


class ComfyTwin(Twin):
    def __init__(self, module: torch.nn.Module, config: Mapping[str, Any]) -> None:
        super().__init__(type(module)(**config, device="meta", operations=comfy.ops.manual_cast))

    def reason_for(self, path: str, layer: torch.nn.Module | None) -> str:
        return f"the layer {path} is not as ComfyUI built it"

    def is_setting(self, name: str, value: object) -> bool:
        return dataclasses.is_dataclass(value) or super().is_setting(name, value)  # as Flux's `params`


AUDIT = ComfyAudit()
