"""The classes of ComfyUI's models that have engines."""

import torch

from .transformers import SD3, Anima, Flux, Wan, ZImage
from .translator import Translator
from .unet import ControlNet, UNet

_TRANSLATORS: dict[str, type[Translator]] = {
    each.class_path: each for each in (UNet, ControlNet, SD3, Flux, ZImage, Anima, Wan)
}


def translator_for(module: torch.nn.Module) -> type[Translator] | None:
    """A subclass has none, since it is another model, as Wan's VACE and Flux's ControlNet are."""
    translator = _TRANSLATORS.get(f"{type(module).__module__}.{type(module).__name__}")
    return translator if translator and hasattr(module, translator.mark) else None
