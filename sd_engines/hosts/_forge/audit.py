"""The code and the layers that are known to leave a model's maths alone in the Forge family."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import ClassVar

import torch

from ..._base.errors import Fallback
from .._server.layer_watch import Table
from .._webui.audit import WebUIAudit
from .._webui.control_lora import low_rank_layers
from .fork import FORK, code

_MODEL_CODE = (FORK.unet, FORK.controlnet, FORK.control_units, *FORK.layers)
# A host nests its layer classes in one class for each way of storing weights. These at most cast them.
_PLAIN_OPERATIONS = ("", "ForgeOperations", "disable_weight_init", "manual_cast")
_RUN_TIME_PATCHES = ("forge_online_loras", "weight_function", "bias_function")


class ForgeAudit(WebUIAudit):
    libraries = ("torch", "diffusers")  # Forge's models inherit their config from diffusers
    harmless_arguments = ("control_model",)
    features: ClassVar[dict[str, str]] = {
        **WebUIAudit.features,
        "controlllite": "ControlNet-LLLite",
        "fooocus_inpaint": "Fooocus inpainting",
        "freelunch": "FreeU",
        "freeu": "FreeU",
        "ipadapter": "IP-Adapter",
        "kohya_hrfix": "Kohya HRFix",
        "nodes_sag": "Self-Attention Guidance",
        "perturbed_attention": "Perturbed-Attention Guidance",
        "preprocessor_reference": "a reference unit",
        "sd_forge_sag": "Self-Attention Guidance",
        "stylealign": "StyleAlign",
    }

    def check_weights(self, module: torch.nn.Module) -> None:
        low_rank = set(low_rank_layers(module).values())
        for layer in module.modules():
            _check_weights(layer, is_low_rank=layer in low_rank)

    def library_places(self) -> Iterator[Path]:
        """A Control-LoRA's layers import a context manager. The function inside it is still reviewed."""
        yield from super().library_places()
        yield Path(contextlib.__file__)

    def host_places(self) -> Iterator[Path]:
        """Lists single files, since the WebUI's package also holds patches such as token merging."""
        yield from super().host_places()
        yield from (Path(code(name).__file__) for name in _MODEL_CODE)
        if (vae := sys.modules.get(FORK.vae)) and vae.__file__:
            yield Path(vae.__file__)

    def tables(self, module: torch.nn.Module) -> Iterator[Table]:
        yield from super().tables(module)
        patches = (getattr(layer, name, None) for layer in module.modules() for name in _RUN_TIME_PATCHES)
        yield from {id(each): each for each in patches if isinstance(each, list | dict)}.values()


def _check_weights(layer: torch.nn.Module, is_low_rank: bool) -> None:
    if any(getattr(layer, name, None) for name in _RUN_TIME_PATCHES):
        raise Fallback(
            "the WebUI applies LoRAs as each layer runs, as it does with low bits or little memory"
        )
    if not isinstance(weight := getattr(layer, "weight", None), torch.Tensor):
        return
    operations = "" if is_low_rank else type(layer).__qualname__.rpartition(".")[0]
    if operations == "ControlLoraOps":
        raise Fallback("a Control-LoRA's layer is in a model that is no ControlNet")
    is_plain = operations in _PLAIN_OPERATIONS and type(weight) in (torch.nn.Parameter, torch.Tensor)
    if not is_plain or not weight.is_floating_point() or getattr(layer, "scale_weight", None) is not None:
        raise Fallback("the model's weights are quantised or scaled, which engines do not reproduce")
