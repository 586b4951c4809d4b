"""The WebUIs' TAESD decoder, a plain `nn.Sequential` whose image lies between 0 and 1."""

from collections.abc import Iterator

import torch
from modules import shared
from torch import nn

from ..._base.errors import Fallback
from ..._models import tiny_vae
from ..._models.model import Model
from ..._weights.lazy import Weights
from .._server.audit import check_settings

CODE = "modules.sd_vae_taesd"

_BLOCK = ["Block", "Sequential", "Conv2d", "ReLU", "Conv2d", "ReLU", "Conv2d", "Identity", "ReLU"]
_LEVEL = [*_BLOCK * 3, "Upsample", "Conv2d"]
_LAYERS = ["Clamp", "Conv2d", "ReLU", *_LEVEL * 3, *_BLOCK, "Conv2d"]
_SETTINGS = {"stride": (1, 1), "groups": 1, "scale_factor": 2, "mode": "nearest", "size": None}


class TinyDecoder(nn.Sequential):
    """Holds the WebUI's own layers, in a class whose `forward` can be wrapped."""


def is_chosen() -> bool:
    """Whether TAESD decodes finished images, and not only previews."""
    return getattr(shared.opts, "sd_vae_decode_method", None) == "TAESD"


def read(decoder: nn.Module) -> Model:
    def tensors() -> Iterator[tuple[str, torch.Tensor]]:
        for path, tensor in decoder.named_parameters():
            index, _, rest = path.partition(".")
            yield f"layers.{int(index) - 1}.{rest}", tensor  # diffusers does not count the clamp as a layer

    return tiny_vae.read_decoder(Weights.of(dict(tensors())), {})


def check_structure(decoder: nn.Module) -> None:
    _, *layers = (layer for _, layer in decoder.named_modules(remove_duplicate=False))
    if [type(layer).__name__ for layer in layers] != _LAYERS:
        raise Fallback("its layers are not those of TAESD")
    for layer in layers:
        check_settings(layer, _SETTINGS)
