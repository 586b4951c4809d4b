"""The size of each of a UNet graph's dynamic axes, for a call."""

import math

from .._graphs.ports import Port
from .._profiles import CallShape

_MOST_LEVELS = 8


def shape_of(port: Port, call: CallShape) -> tuple[int, ...]:
    batch, height, width, context_length = call
    sizes = {"batch": batch, "control_batch": batch, "context_length": context_length}
    for axis, side in (("height", height), ("width", width)):
        sizes[axis] = side
        sizes |= {f"control_{axis}_{level}": math.ceil(side / 2**level) for level in range(_MOST_LEVELS)}
    return port.shape(sizes)
