"""Joins the weights of a quantised file with their scales, in the layouts that ComfyUI reads and writes.

A layer's format is JSON in its tensor `comfy_quant`, or in the header's `_quantization_metadata`. Older files
of scaled fp8 have no such JSON, and name their scales `scale_weight`.
"""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from .._base.errors import EngineError
from .._base.precision import Precision
from .lazy import Weights
from .quantised import GROUPS, QuantisedWeight, Storage, Stored
from .validation import damaged

_METADATA = "_quantization_metadata"
_FORMAT = "comfy_quant"
_WEIGHT_SCALES = ("weight_scale", "scale_weight")
_UNUSED = (_FORMAT, *_WEIGHT_SCALES, "input_scale", "scale_input")
"""Activations are scaled at run time, so a stored scale for them is left out too."""
_MARKER = "scaled_fp8"
_DENOISER = "model.diffusion_model."
_TEXT_ENCODERS = ("text_encoders.", "cond_stage_model.", "conditioner.")
_FP8_TYPES = {"float8_e4m3fn": torch.float8_e4m3fn, "float8_e5m2": torch.float8_e5m2}
_INT8 = "int8_tensorwise"
_MOST_JSON_BYTES = 4096
_LEAST_SCALED_PEAK = 224
"""Half of e4m3's range. A scaled layer's largest value is above it, and a trained layer's is far below."""
_EMBEDDING = re.compile(r"(^|\.)(shared|embed_tokens|token_embedding|relative_attention_bias)$")
"""T5's embeddings are trained to large values."""
_QUANTISERS_TENSOR = re.compile(rf"(.+)\.({_FORMAT}|scale_weight|weight_scale\w*)")
_USE_A_KNOWN_FORM = "Use a copy in 16 bits, in fp8 or in INT8."


class _Layer(NamedTuple):
    scale: str
    """The name of the tensor that holds its scale."""
    dtype: torch.dtype | None
    """The type of its values, if the file names one. Some files hold fp8 as unsigned bytes."""
    storage: Storage | None
    """None for a layer that engines take only after it is dequantised."""
    group: int = 1


def with_scales_joined(weights: Weights, subject: object) -> Weights:
    """Returns each quantised layer as one tensor. Raises for a damaged layer, or one of an unknown format."""
    formats = _formats(weights, subject)
    layers = {
        f"{name}.weight": _layer(weights, name, settings, subject)
        for name, settings in formats.items()
        if _is_known(settings) or not name.startswith(_TEXT_ENCODERS)
    }
    _require_no_lost_scale(weights, subject)
    if not layers:
        return weights
    unused = {f"{name.removesuffix('.weight')}.{kind}" for name in layers for kind in _UNUSED}
    kept = weights.only(lambda name: name not in unused and name.rpartition(".")[2] != _MARKER)

    def read(name: str) -> Stored:
        if (layer := layers.get(name)) is None:
            return weights.stored(name)
        values = weights[name].view(layer.dtype) if layer.dtype else weights[name]
        joined = QuantisedWeight(values, weights[layer.scale].float(), layer.group)
        return joined if layer.storage else joined.dequantised()

    storages = {name: each for name, each in kept.storages.items() if name not in layers}
    storages |= {name: layer.storage for name, layer in layers.items() if layer.storage}
    types = {name: str(layer.storage.precision) if layer.storage else "fp8" for name, layer in layers.items()}
    return replace(kept.read_by(read), storages=storages, types={**kept.types, **types}, has_scales=True)


def require_all_joined(weights: Weights, subject: object) -> None:
    """Refuses the quantised layers that `with_scales_joined` left, which a library would take for floats."""
    layers = {name.removesuffix(".weight") for name in weights.integers if name.endswith(".weight")}
    if layers := layers | _described_layers(weights):
        raise EngineError(
            f"{subject} has {min(layers)} quantised in a form which engines do not read.",
            remedy=_USE_A_KNOWN_FORM,
        )


def _described_layers(weights: Weights) -> set[str]:
    """Names the layers that have a scale or a format beside their weight."""
    return {match[1] for name in weights if (match := _QUANTISERS_TENSOR.fullmatch(name))}


def _require_no_lost_scale(weights: Weights, subject: object) -> None:
    """A sound file may have plain fp8 beside scaled fp8, so only a layer's values show that it had a scale.

    In a model with no scale at all, the smallest layer stands for the others, so that little is read.
    """
    scaled = _described_layers(weights)
    plain: dict[str, list[str]] = {}
    for name, kind in weights.types.items():
        layer = name.removesuffix(".weight")
        is_matrix = kind == "fp8" and layer != name and len(weights.shapes[name]) > 1
        if is_matrix and all(weights.shapes[name]) and layer not in scaled and not _EMBEDDING.search(layer):
            plain.setdefault(_model_of(name), []).append(name)
    with_scales = set(map(_model_of, scaled))
    for model, names in plain.items():
        smallest = min(names, key=lambda name: math.prod(weights.shapes[name]))
        for name in names if model in with_scales else [smallest]:
            if _peak(weights.stored(name)) >= _LEAST_SCALED_PEAK:
                raise damaged(subject, f"{name} holds scaled fp8, and its scale is missing")


def _model_of(name: str) -> str:
    """Names a checkpoint's text encoder by its prefix, and everything else by an empty string."""
    return ".".join(name.split(".")[:2]) if name.startswith(_TEXT_ENCODERS) else ""


def _peak(weight: Stored) -> float:
    """Returns the largest magnitude in plain fp8, whose bytes without their sign sort as the values do."""
    if isinstance(weight, QuantisedWeight):
        return 0
    return float((weight.detach().view(torch.uint8) & 0x7F).max().view(weight.dtype).float())


def _formats(weights: Weights, subject: object) -> dict[str, Mapping[str, Any]]:
    """Returns the settings of each quantised layer, which are empty for fp8 that has only its scale."""
    formats: dict[str, Mapping[str, Any]] = {}
    for name in weights:
        layer, _, kind = name.rpartition(".")
        if kind == _FORMAT:
            if (
                weights.types.get(name) not in ("u8", "uint8")
                or math.prod(weights.shapes[name]) > _MOST_JSON_BYTES
            ):
                raise damaged(subject, f"{name} holds no JSON")
            formats[layer] = _parsed(weights[name].cpu().numpy().tobytes(), name, subject)
        elif kind in _WEIGHT_SCALES and weights.types.get(f"{layer}.weight") == "fp8":
            formats.setdefault(layer, {})
    if _METADATA in weights.metadata:
        listed = _parsed(weights.metadata[_METADATA], _METADATA, subject).get("layers")
        if not isinstance(listed, dict) or not all(isinstance(each, dict) for each in listed.values()):
            raise damaged(subject, f"{_METADATA} lists no layers")
        for layer, settings in listed.items():
            names = (layer, _DENOISER + layer, layer.removeprefix(_DENOISER))
            formats[next((x for x in names if f"{x}.weight" in weights), layer)] = settings
    return formats


def _parsed(text: str | bytes, name: str, subject: object) -> dict[str, Any]:
    try:
        settings = json.loads(text)
    except (ValueError, RecursionError):
        settings = None
    if not isinstance(settings, dict) or not settings:
        raise damaged(subject, f"{name} holds no JSON object")
    return settings


def _is_known(settings: Mapping[str, Any]) -> bool:
    return not settings or settings.get("format") in (_INT8, *_FP8_TYPES)


def _layer(weights: Weights, name: str, settings: Mapping[str, Any], subject: object) -> _Layer:
    weight, form = f"{name}.weight", settings.get("format")
    if not _is_known(settings):
        raise EngineError(
            f"{subject} has {name} quantised as {form!r}, which engines do not read.",
            remedy=_USE_A_KNOWN_FORM,
        )
    if len(shape := weights.shapes.get(weight, ())) < 2:
        raise damaged(subject, f"the quantised layer {name} has no weight")
    if weights.types.get(weight) not in (("i8", "int8") if form == _INT8 else ("fp8", "u8", "uint8")):
        raise damaged(subject, f"{weight} is of type {weights.types.get(weight)}, and not {form}")
    scale = next((x for kind in _WEIGHT_SCALES if (x := f"{name}.{kind}") in weights), None)
    if scale is None:
        raise damaged(subject, f"{name}.weight_scale is missing")
    if (size := weights.shapes[scale]) and (math.prod(size) != size[0] or size[0] not in (1, shape[0])):
        raise EngineError(
            f"{subject} has scales of shape {list(size)} for {weight}, which is {list(shape)}.",
            remedy="Use a copy with one scale for each layer or each row. If this is one, download it again.",
        )
    if not ((factors := weights[scale].float()).isfinite().all() and (factors >= 0).all()):
        raise damaged(subject, f"{scale} is negative or not finite")
    if form == _INT8:
        group, is_in_floats = (
            _group(name, shape[1], settings, subject),
            settings.get("full_precision_matrix_mult"),
        )
        return _Layer(scale, None, None if is_in_floats else Storage(Precision.INT8, group), group)
    is_bytes = weights.types[weight] != "fp8"
    is_e4m3 = len(shape) == 2 and form == "float8_e4m3fn" if is_bytes else weight in weights.storages
    return _Layer(
        scale, _FP8_TYPES[str(form)] if is_bytes else None, Storage(Precision.FP8) if is_e4m3 else None
    )


def _group(name: str, channels: int, settings: Mapping[str, Any], subject: object) -> int:
    nested = settings.get("params")
    settings = {**(nested if isinstance(nested, dict) else {}), **settings}
    if not settings.get("convrot"):
        return 1
    group = settings.get("convrot_groupsize", GROUPS[0])
    if type(group) is not int or group not in GROUPS or channels % group:
        raise EngineError(
            f"{subject} rotates the {channels} input channels of {name} in groups of {group!r}.",
            remedy="Use a copy whose groups are 4, 16, 64 or 256 wide. If this is one, download it again.",
        )
    return group
