"""Decides which layers a shared engine takes in 8 bits, and in what form.

A transformer's quantised layers are taken as they are stored, so that they are read in place and give their
makers' result. A model that is not stored in an 8-bit engine's precision is quantised as it is bound.
"""

import fnmatch
import hashlib
import json
from collections.abc import Collection

from .._base.precision import Precision
from .._weights.quantised import GROUPS, Storage
from .architecture import Architecture
from .denoiser import Denoiser
from .model import Model

Storages = dict[str, Storage]
"""The storage of each layer, by the layer's name."""


def quantisable_layers(architecture: Architecture) -> list[str]:
    if not isinstance(architecture, Denoiser) or not architecture.blocks:
        return []
    shapes = architecture.weight_shapes
    layers = (name.removesuffix(".weight") for name in shapes if len(shapes[name]) in (2, 4))
    return [
        layer
        for layer in layers
        if f"{layer}.weight" in shapes
        and not any(fnmatch.fnmatchcase(layer, pattern) for pattern in architecture.never_quantised)
    ]


def storages_for(model: Model, precision: Precision) -> Storages:
    """Returns the layers whose weights a shared engine of this precision takes in 8 bits."""
    architecture = model.architecture
    if not model.weights.storages or not _is_transformer(architecture):
        return _usual(architecture, precision)
    stored = {
        name.removesuffix(".weight"): storage
        for name, storage in model.weights.storages.items()
        if name.endswith(".weight") and len(model.weights.shapes[name]) == 2
    }
    is_stored_so = any(storage.precision is precision for storage in stored.values())
    return stored if is_stored_so or not precision.is_quantised else _usual(architecture, precision)


def storage_key(model: Model, precision: Precision) -> str | None:
    """Names the model's `storages_for`, or returns None if they are those of a model in floats.

    Stores hold the name, so the way in which it is computed must never change.
    """
    if not model.weights.storages:
        return None
    if (storages := storages_for(model, precision)) == _usual(model.architecture, precision):
        return None
    return hashlib.sha256(json.dumps(sorted(storages.items())).encode()).hexdigest()[:16]


def native_precision(model: Model, offered: Collection[Precision]) -> Precision | None:
    """Returns INT8 if it is offered and the model's makers run it so. It is then the precision of "auto"."""
    comes_in_int8 = model.weights.stored_precision is Precision.INT8 and _is_transformer(model.architecture)
    return Precision.INT8 if comes_in_int8 and Precision.INT8 in offered else None


def _usual(architecture: Architecture, precision: Precision) -> Storages:
    """Only a transformer is rotated, as a UNet's layers are too narrow to repay that. fp8 has no need to."""
    if not precision.is_quantised:
        return {}
    groups = GROUPS if precision is Precision.INT8 and _is_transformer(architecture) else (1,)
    widths = {
        layer: architecture.weight_shapes[f"{layer}.weight"][1] for layer in quantisable_layers(architecture)
    }
    return {
        layer: Storage(precision, next(group for group in groups if width % group == 0))
        for layer, width in widths.items()
    }


def _is_transformer(architecture: Architecture) -> bool:
    """Whether the model is a denoiser whose large layers are all linear."""
    return {len(architecture.weight_shapes[f"{x}.weight"]) for x in quantisable_layers(architecture)} == {2}
