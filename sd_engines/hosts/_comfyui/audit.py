"""The code and the layers that are known to leave a model's maths alone in ComfyUI."""

import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar

import comfy.ops
import folder_paths
import torch

from ..._base.errors import Fallback
from .._server.audit import Audit, check_settings
from .._server.layer_watch import Table
from .weights import RUN_TIME_PATCHES, check_layer_weights

_PACKAGE = Path(comfy.ops.__file__).parent
_PLAIN_VALUES = (bool, int, float, str)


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


def check_against_config(module: torch.nn.Module, config: Mapping[str, Any]) -> None:
    """Compares each layer's class and settings with those of a twin that ComfyUI builds without weights."""
    twin = type(module)(**config, device="meta", operations=comfy.ops.manual_cast)
    layers, usual_layers = (dict(each.named_modules(remove_duplicate=False)) for each in (module, twin))
    for path in sorted(layers.keys() | usual_layers.keys()):
        layer, usual = layers.get(path), usual_layers.get(path)
        if layer is None or usual is None or type(layer).__name__ != type(usual).__name__:
            raise Fallback(f"the layer {path} is not as ComfyUI built it")
        settings = {name: x for name, x in vars(usual).items() if name != "training" and _is_plain(x)}
        check_settings(layer, settings)


def _is_plain(value: object) -> bool:
    if dataclasses.is_dataclass(value):  # as Flux's `params`
        return True
    return all(map(_is_plain, value)) if isinstance(value, list | tuple) else isinstance(value, _PLAIN_VALUES)


AUDIT = ComfyAudit()
