"""The order in which sd-webui-controlnet's Control-LoRAs see a change of LoRAs.

The WebUI merges LoRAs into a layer of the UNet when it first runs, and that is after the step's ControlNets.
So in the first call after a change, a Control-LoRA still reads the old weights. For an engine, the LoRAs are
merged before the ControlNets run, and the Control-LoRA then needs a copy of what it would have read.
"""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch

from .._webui import dropdown
from .._webui.adapter import Adapter
from .._webui.control_lora import lender_of, low_rank_layers


@contextlib.contextmanager
def reading_old_weights(adapter: Adapter, unet: torch.nn.Module) -> Iterator[None]:
    """Surrounds one call of a UNet that has the extension's `forward`."""
    lenders = _lenders_about_to_change(adapter, unet)
    try:
        for layer, lender in lenders.items():
            layer.weight_module = [_copy_of(lender)]
        yield
    finally:
        for layer, lender in lenders.items():
            layer.weight_module = [lender]


def _lenders_about_to_change(adapter: Adapter, unet: torch.nn.Module) -> dict[Any, torch.nn.Module]:
    server = adapter.servers.get(unet)
    if (server and server.is_serving) or not dropdown.is_switched_on():
        return {}
    hook = inspect.getclosurevars(unet.forward).nonlocals.get("outer")
    models = [unit.control_model for unit in getattr(hook, "control_params", None) or ()]
    control_loras = [model.control_model for model in models if getattr(model, "is_control_lora", False)]
    due = set(adapter.webui.unmerged_layers(unet)) if control_loras else set()
    layers = (layer for each in control_loras for layer in low_rank_layers(each).values())
    return {layer: lender for layer in layers if (lender := lender_of(layer)) in due}


def _copy_of(lender: Any) -> torch.nn.Module:
    """The copy is kept in RAM, as the WebUI's own backups are."""
    copy = torch.nn.Module()
    copy.register_buffer("weight", lender.weight.detach().to("cpu", copy=True))
    return copy
