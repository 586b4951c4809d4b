"""Reads a module's tensors in place, including those that ComfyUI keeps in 8 bits."""

import contextlib
from contextlib import AbstractContextManager
from typing import Any

import torch

from ..._base.errors import Fallback
from ..._weights.quantised import GROUPS, QuantisedWeight, Stored
from .._server.recognised import attributes_set

RUN_TIME_PATCHES = ("weight_function", "bias_function")
# ComfyUI nests its layer classes in one class for each way of storing weights.
_OPERATIONS = ("", "disable_weight_init", "manual_cast", "fp8_ops", "MixedPrecisionOps")
_LAYOUTS = ("TensorCoreFP8Layout", "TensorCoreFP8E4M3Layout", "TensorWiseINT8Layout")
_UNKNOWN = "the model's weights are quantised in a form that engines do not read, such as GGUF or 4 bits"


def stored_tensors(module: torch.nn.Module) -> dict[str, Stored]:
    """`input_scale` is left out: it only serves ComfyUI's rounding of a layer's input to fp8."""
    tensors = (*module.named_parameters(), *module.named_buffers())
    return {name: _stored(x) for name, x in tensors if not name.endswith(".input_scale")}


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
    if _operations(layer) == "ControlLoraOps":
        raise Fallback("engines do not run Control-LoRAs in ComfyUI")
    _stored(weight)
    if getattr(layer, "pre_quant_scale", None) is not None:
        raise Fallback(_UNKNOWN)
    if (operations := _operations(layer)) not in _OPERATIONS:
        raise Fallback(f"the model's layers come from {operations}, which engines do not reproduce")


def in_floats(module: torch.nn.Module) -> AbstractContextManager[object]:
    """Keeps 8-bit layers from rounding their inputs. They dequantise a weight that has a function."""
    layers = [x for x in module.modules() if _operations(x) in ("fp8_ops", "MixedPrecisionOps")]
    return attributes_set(layers, weight_function=[torch.detach]) if layers else contextlib.nullcontext()


def _operations(layer: torch.nn.Module) -> str:
    return ("", *type(layer).__qualname__.split("."))[-2]


def _stored(x: Any) -> Stored:
    if type(x) in (torch.nn.Parameter, torch.Tensor):
        tensor: torch.Tensor = x
        return tensor
    if getattr(x, "_layout_cls", None) not in _LAYOUTS or getattr(x.params, "transposed", False):
        raise Fallback(_UNKNOWN)
    group = x.params.convrot_groupsize if getattr(x.params, "convrot", False) else 1
    if x._qdata.shape != x.shape or group not in GROUPS or x.params.scale.numel() not in (1, len(x)):
        raise Fallback(_UNKNOWN)
    return QuantisedWeight(x._qdata, x.params.scale, group)
