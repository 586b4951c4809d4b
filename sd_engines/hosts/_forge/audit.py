"""The code and the layers that are known to leave a model's maths alone in the Forge family."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

import torch

from ..._base.errors import Fallback, one_line
from .._ldm.twin import Twin
from .._server.code_review import CodeReview
from .._server.layer_watch import Table
from .._webui.audit import WebUIAudit
from .._webui.components import BY_CLASS
from .._webui.control_lora import low_rank_layers
from .fork import FORK, code
from .weights import check_plain_weight, stored_tensors

_MODEL_CODE = (FORK.unet, FORK.controlnet, FORK.control_units, *FORK.layers)
_NEO_8_BIT_LAYERS = "backend.operations_mixed_precision"
_RUN_TIME_PATCHES = ("forge_online_loras", "weight_function", "bias_function")

_twins: WeakKeyDictionary[torch.nn.Module, Twin] = WeakKeyDictionary()


class ForgeAudit(WebUIAudit):
    # Forge's models inherit their config from diffusers. Neo's have layers and kernels of the last two.
    libraries = ("torch", "diffusers", "einops", "comfy_kitchen")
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
        if any(getattr(layer, name, None) for layer in module.modules() for name in _RUN_TIME_PATCHES):
            raise Fallback(
                "the WebUI applies LoRAs as each layer runs, as it does with low bits or little memory"
            )
        if type(module) in BY_CLASS:
            stored_tensors(module)
            return
        low_rank = set(low_rank_layers(module).values())
        for layer in module.modules():
            check_plain_weight(layer, is_low_rank=layer in low_rank)

    def check_structure(self, module: torch.nn.Module, review: CodeReview) -> None:
        if type(module) not in BY_CLASS:
            super().check_structure(module, review)
            return
        for layer in module.modules():
            self.check_layer(layer, review)
        if module not in _twins:
            _twins[module] = _ForgeTwin(module)
        _twins[module].check(module)

    def library_places(self) -> Iterator[Path]:
        """A Control-LoRA's layers import a context manager. The function inside it is still reviewed."""
        yield from super().library_places()
        yield Path(contextlib.__file__)

    def host_places(self) -> Iterator[Path]:
        """Lists single files, since the WebUI's package also holds patches such as token merging."""
        yield from super().host_places()
        yield from (Path(code(name).__file__) for name in _MODEL_CODE)
        yield from (Path(code(each.__module__).__file__) for each in BY_CLASS)
        loaded = (sys.modules[name] for name in (FORK.vae, _NEO_8_BIT_LAYERS) if name in sys.modules)
        yield from (Path(each.__file__) for each in loaded if each.__file__)

    def tables(self, module: torch.nn.Module) -> Iterator[Table]:
        yield from super().tables(module)
        patches = (getattr(layer, name, None) for layer in module.modules() for name in _RUN_TIME_PATCHES)
        yield from {id(each): each for each in patches if isinstance(each, list | dict)}.values()


class _ForgeTwin(Twin):
    def __init__(self, module: Any) -> None:
        try:
            with torch.device("meta"):
                built = type(module)(**module.config)
        except Exception as error:
            raise Fallback(
                f"the transformer cannot be compared with its config ({one_line(error, 120)})"
            ) from None
        super().__init__(built)

    def is_setting(self, name: str, value: object) -> bool:
        return name == "eps" or super().is_setting(name, value)  # which may be None
