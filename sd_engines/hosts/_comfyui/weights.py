"""Reads a module's tensors in place, including those that ComfyUI keeps in 8 bits."""

from contextlib import AbstractContextManager

import torch

from ..._base.errors import Fallback
from ..._weights.quantised import Stored
from .._ldm.kitchen import UNKNOWN_FORM, as_stored, dequantising, operations_of

RUN_TIME_PATCHES = ("weight_function", "bias_function")
_OPERATIONS = ("", "disable_weight_init", "manual_cast", "fp8_ops", "MixedPrecisionOps")


def stored_tensors(module: torch.nn.Module) -> dict[str, Stored]:
    """`input_scale` is left out: it only serves ComfyUI's rounding of a layer's input to fp8."""
    tensors = (*module.named_parameters(), *module.named_buffers())
    return {name: as_stored(x) for name, x in tensors if not name.endswith(".input_scale")}


def check_layer_weights(layer: torch.nn.Module) -> None:
    """Raises `Fallback` if the layer computes with other weights than those that it holds."""
    if hasattr(layer, "_v"):
        raise Fallback(
            "ComfyUI pages the model's weights, and an engine needs them at fixed addresses; if the model "
            "fits in VRAM, start ComfyUI with --disable-dynamic-vram"
        )
    if any(getattr(layer, name, None) for name in RUN_TIME_PATCHES):
        raise Fallback("ComfyUI applies LoRAs as each layer runs, as it does with little memory")
    if (weight := layer._parameters.get("weight")) is None:
        return
    if operations_of(layer) == "ControlLoraOps":
        raise Fallback("engines do not run Control-LoRAs in ComfyUI")
    as_stored(weight)
    if getattr(layer, "pre_quant_scale", None) is not None:
        raise Fallback(UNKNOWN_FORM)
    if (operations := operations_of(layer)) not in _OPERATIONS:
        raise Fallback(f"the model's layers come from {operations}, which engines do not reproduce")


def in_floats(module: torch.nn.Module) -> AbstractContextManager[object]:
    return dequantising(module, "fp8_ops", "MixedPrecisionOps")
