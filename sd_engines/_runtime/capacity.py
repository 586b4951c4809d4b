"""Refuses a model that cannot fit its device, before minutes go into an engine for it."""

import math

from .._base import device
from .._base.errors import OutOfMemory
from .._base.precision import Precision
from .._models.model import Model
from .._models.storages import storages_for
from .binding import Binding

_WORKING_BYTES = 1_000_000_000
"""The least that the runtime and a call's activations take beside the weights."""


def require_capacity(binding: Binding, precision: Precision) -> None:
    """Raises unless the weights fit the device's whole memory, since engines keep none of them elsewhere."""
    model, place = binding.model, "this GPU" if binding.is_on_gpu else "this machine"
    if not (model.weights.have_values and model.architecture.role.runs_every_step):
        return
    size, total = (
        weight_bytes(model, precision, binding.best_backend.device),
        device.total_bytes(binding.device),
    )
    if size + _WORKING_BYTES <= total:
        return
    fitting = [
        each
        for each in binding.precisions
        if weight_bytes(model, each, binding.best_backend.device) + _WORKING_BYTES <= total
    ]
    raise OutOfMemory(
        f"The {model.architecture.family} model does not fit {place}: in {precision} its weights take "
        f"{size / 1e9:.1f} GB and a call at least {_WORKING_BYTES / 1e9:.1f} GB, and {place} has "
        f"{total / 1e9:.1f} GB.",
        remedy=f"Use {' or '.join(fitting)}." if fitting else "Use a smaller model.",
    )


def weight_bytes(model: Model, precision: Precision, device_type: str) -> int:
    """Returns the least memory in which an engine of this precision holds the model."""
    in_8_bits = {f"{layer}.weight" for layer in storages_for(model, precision)}
    float_bytes = precision.floats_on(device_type).dtype.itemsize
    shapes = model.architecture.weight_shapes
    return sum(math.prod(shape) * (1 if name in in_8_bits else float_bytes) for name, shape in shapes.items())
