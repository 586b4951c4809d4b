"""Reads comfy-kitchen's quantised tensors, in which ComfyUI and Forge Neo hold their weights, in place."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

import torch

from ..._base.errors import Fallback
from ..._weights.quantised import GROUPS, QuantisedWeight, Stored
from .._server.recognised import attributes_set

UNKNOWN_FORM = "the model's weights are quantised in a form that engines do not read, such as GGUF or 4 bits"

_LAYOUTS = ("TensorCoreFP8Layout", "TensorCoreFP8E4M3Layout", "TensorWiseINT8Layout")
_DTYPES = (torch.int8, torch.float8_e4m3fn)


def as_stored(x: Any) -> Stored:
    """Returns a plain tensor as it is. Raises `Fallback` for any class but scaled fp8 and INT8."""
    if type(x) in (torch.nn.Parameter, torch.Tensor):
        tensor: torch.Tensor = x
        return tensor
    if getattr(x, "_layout_cls", None) not in _LAYOUTS:
        raise Fallback(UNKNOWN_FORM)
    values, params = x._qdata, x._params
    group = params.convrot_groupsize if getattr(params, "convrot", False) else 1
    is_reordered = getattr(params, "transposed", False) or getattr(params, "tiled", False)
    is_known = values.dtype in _DTYPES and group in GROUPS and params.scale.numel() in (1, len(x))
    if is_reordered or not is_known or values.shape != x.shape:
        raise Fallback(UNKNOWN_FORM)
    return QuantisedWeight(values, params.scale, group)


def plain_tensors(stored: Iterable[Stored]) -> list[torch.Tensor]:
    """Lists the tensors, with a quantised weight as its values and its scale."""
    tensors: list[torch.Tensor] = []
    for x in stored:
        tensors += (x.values, x.scale) if isinstance(x, QuantisedWeight) else (x,)
    return tensors


def operations_of(layer: torch.nn.Module) -> str:
    """Names the class that the layer's class is nested in. A host has one for each way of storing weights."""
    return ("", *type(layer).__qualname__.split("."))[-2]


def dequantising(module: torch.nn.Module, *operations: str) -> AbstractContextManager[object]:
    """Keeps these 8-bit layers from rounding their inputs. They dequantise a weight that has a function."""
    layers = [layer for layer in module.modules() if operations_of(layer) in operations]
    return attributes_set(layers, weight_function=[torch.detach])
