"""Reads the weights of the Forge family's layers, and refuses the forms that engines do not reproduce."""

from contextlib import AbstractContextManager
from typing import Any

import torch

from ..._base.errors import Fallback
from ..._weights.quantised import QuantisedWeight, Stored
from .._ldm.kitchen import UNKNOWN_FORM, as_stored, dequantising, operations_of

# The layers of these classes at most cast their weights.
_PLAIN_OPERATIONS = ("", "ForgeOperations", "disable_weight_init", "manual_cast")
_MIXED_OPERATIONS = "MixedPrecisionOps"
_SCALES = ("scale_weight", "input_scale")
"""The first goes with its weight. The second only serves Neo's rounding of a layer's input to fp8."""


def check_plain_weight(layer: torch.nn.Module, is_low_rank: bool) -> None:
    """Raises `Fallback` unless a layer of a UNet or of a VAE computes with plain floats."""
    if not isinstance(weight := getattr(layer, "weight", None), torch.Tensor):
        return
    operations = "" if is_low_rank else operations_of(layer)
    if operations == "ControlLoraOps":
        raise Fallback("a Control-LoRA's layer is in a model that is no ControlNet")
    is_plain = operations in _PLAIN_OPERATIONS and type(weight) in (torch.nn.Parameter, torch.Tensor)
    if not is_plain or not weight.is_floating_point() or getattr(layer, "scale_weight", None) is not None:
        raise Fallback("the model's weights are quantised or scaled, which engines do not reproduce")


def stored_tensors(transformer: torch.nn.Module) -> dict[str, Stored]:
    """Returns a transformer's tensors in place, with scaled fp8 and INT8 as they are."""
    tensors: dict[str, Stored] = {
        name: x for name, x in transformer.named_parameters() if name.rpartition(".")[2] not in _SCALES
    }
    for path, layer in transformer.named_modules():
        if isinstance(getattr(layer, "weight", None), torch.Tensor):
            tensors[f"{path}.weight"] = _weight_of(layer)
    return tensors


def in_floats(transformer: torch.nn.Module) -> AbstractContextManager[object]:
    return dequantising(transformer, _MIXED_OPERATIONS)


def _weight_of(layer: Any) -> Stored:
    if operations_of(layer) not in (*_PLAIN_OPERATIONS, _MIXED_OPERATIONS):
        raise Fallback(UNKNOWN_FORM)
    if getattr(layer, "pre_quant_scale", None) is not None:
        raise Fallback(UNKNOWN_FORM)
    weight, scale = as_stored(layer.weight), getattr(layer, "scale_weight", None)
    if scale is None and (isinstance(weight, QuantisedWeight) or weight.is_floating_point()):
        return weight
    if scale is None or not isinstance(weight, torch.Tensor) or (weight.ndim, scale.numel()) != (2, 1):
        raise Fallback(UNKNOWN_FORM)
    if weight.dtype != torch.float8_e4m3fn:
        raise Fallback(
            "the WebUI has converted this scaled fp8 model to another type; choose float8-e4m3fn under "
            '"Diffusion in Low Bits"'
        )
    return QuantisedWeight(weight, scale)
