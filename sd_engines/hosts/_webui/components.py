"""The kinds of module that engines stand in for in a WebUI, told apart by their layers."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from ..._base.errors import EngineError
from ..._models import kl_vae, sd3
from ..._models.model import Model
from ..._models.unet.reading import read_module
from ..._weights.lazy import Weights
from .._server.live_module import LiveModule
from . import taesd


class Component(NamedTuple):
    noun: str
    first_layer: str | None
    """The layer that any forward pass on PyTorch starts with. None if the weights are never parked."""
    read: Callable[[torch.nn.Module], Model]
    """Reads a model whose weights are the module's own tensors, or views of them."""
    is_denoiser: bool = False
    live: Callable[..., LiveModule] | None = None
    """Takes the arguments of `WebUIModule`, for a kind of module that one WebUI serves in its own way."""


def _tensors_of(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}


def _read_transformer(module: torch.nn.Module) -> Model:
    if model := sd3.read_checkpoint(Weights.of(_tensors_of(module))):
        return model
    raise EngineError("The transformer's layers are not those of SD3.", remedy="Select another checkpoint.")


def _read_decoder(module: torch.nn.Module) -> Model:
    if ending := next((name for name in ("give_pre_end", "tanh_out") if getattr(module, name, False)), None):
        raise EngineError(f"The VAE's config sets {ending}, which engines do not reproduce.")
    return kl_vae.read_decoder(Weights.of(_tensors_of(module)), {})


UNET = Component("UNet", "time_embed.0", read_module, is_denoiser=True)
CONTROLNET = Component("ControlNet", "time_embed.0", read_module)
TRANSFORMER = Component("transformer", "x_embedder", _read_transformer, is_denoiser=True)
DECODER = Component("VAE decoder", None, _read_decoder)
TINY_DECODER = Component("TAESD decoder", None, taesd.read)
BY_CLASS: dict[type, Component] = {}
"""The classes that one WebUI's adapter adds. Their layers' names do not tell them from similar models."""


def component_of(module: torch.nn.Module) -> Component:
    if type(module) in BY_CLASS:
        return BY_CLASS[type(module)]
    if isinstance(module, taesd.TinyDecoder):
        return TINY_DECODER
    marks = {"output_blocks": UNET, "joint_blocks": TRANSFORMER, "conv_out": DECODER}
    return next((component for layer, component in marks.items() if hasattr(module, layer)), CONTROLNET)
