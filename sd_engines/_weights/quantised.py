"""A layer's weight in 8 bits with a scale for each row, which may be rotated as in ConvRot.

ConvRot multiplies each group of input channels by a Hadamard matrix, in the weight and in the activations
alike. That leaves their product as it is, and spreads an outlier channel over its whole group.
"""

import functools
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from .._base.precision import Precision

LARGEST = {Precision.INT8: 127.0, Precision.FP8: 448.0}
DTYPES = {Precision.INT8: torch.int8, Precision.FP8: torch.float8_e4m3fn}
GROUPS = (256, 64, 16, 4, 1)
"""The sizes of ConvRot's groups, which are powers of four."""
SMALLEST_SCALE = 1e-30
_FP8_DIGITS, _FP8_LEAST_EXPONENT = 4, -5
"""The significant bits of e4m3, and the exponent that `frexp` gives its smallest normal number."""
_NOISE_PERIOD = 1_000_003


class Storage(NamedTuple):
    """The form in which a weight is quantised."""

    precision: Precision
    group: int = 1
    """The number of input channels that are rotated together. 1 means no rotation."""


@dataclass(frozen=True, eq=False)
class QuantisedWeight:
    values: torch.Tensor
    """The rounded weight, in int8 or float8_e4m3fn."""
    scale: torch.Tensor
    """One factor for the whole weight, or one for each row, in any shape."""
    group: int = 1

    @classmethod
    def of(
        cls, weight: "torch.Tensor | QuantisedWeight", storage: Storage, noise: torch.Generator | None = None
    ) -> "QuantisedWeight":
        """Quantises a weight, unless it has this storage already. With `noise`, INT8 rounds at random."""
        if storage_of(weight) == storage:
            return weight if isinstance(weight, QuantisedWeight) else cls(weight, torch.ones(()))
        x, largest = rotated(as_floats(weight).detach().float(), storage.group), LARGEST[storage.precision]
        scale = (x.abs().amax(tuple(range(1, x.ndim)), keepdim=True) / largest).clamp_(min=SMALLEST_SCALE)
        x = x / scale
        if noise is not None:
            x += _uniform_like(x, noise) - 0.5
        if storage.precision is Precision.INT8:
            x.round_()
        return cls(x.clamp_(-largest, largest).to(DTYPES[storage.precision]), scale, storage.group)

    def changed_to(self, weight: torch.Tensor, noise: torch.Generator) -> "QuantisedWeight":
        """Quantises a changed weight in this one's storage.

        It rounds at random, since rounding to the nearest would take most of a small change out again.
        """
        if self.values.dtype == torch.int8:
            return self.of(weight, Storage(Precision.INT8, self.group), noise)
        x, largest = rotated(weight.float(), self.group), LARGEST[Precision.FP8]
        # A scale changes only by a power of two, so that a value that has not changed needs no rounding.
        old = self.row_scales.to(x)[:, None].clamp(min=SMALLEST_SCALE)
        least = (x.abs().amax(1, keepdim=True) / largest).clamp_(min=SMALLEST_SCALE)
        scale = old * (least / old).log2_().ceil_().exp2_()
        x = x / scale
        steps = (x.frexp().exponent.clamp_(min=_FP8_LEAST_EXPONENT) - _FP8_DIGITS).float().exp2_()
        x = (x / steps + _uniform_like(x, noise)).floor_() * steps
        return replace(self, values=x.clamp_(-largest, largest).to(self.values.dtype), scale=scale)

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    @property
    def row_scales(self) -> torch.Tensor:
        return self.scale.detach().reshape(-1).expand(len(self.values))

    def dequantised(self) -> torch.Tensor:
        """Returns the weight in fp32, with its rotation undone."""
        scale = self.row_scales.to(self.values.device, torch.float32)
        return rotated(self.values.float() * scale.view(-1, *[1] * (self.values.ndim - 1)), self.group)

    def narrow(self, axis: int, start: int, length: int) -> "QuantisedWeight":
        """Takes some rows, without copying them."""
        assert axis == 0
        rows = slice(start, start + length)
        return replace(self, values=self.values.detach()[rows], scale=self.row_scales[rows])

    def detach(self) -> "QuantisedWeight":
        return self

    def clone(self) -> "QuantisedWeight":
        return replace(self, values=self.values.clone(), scale=self.scale.clone())

    def to(self, device: torch.device) -> "QuantisedWeight":
        return replace(self, values=self.values.to(device))

    def data_ptr(self) -> int:
        return self.values.data_ptr()


Stored = torch.Tensor | QuantisedWeight
"""A tensor as a file or a module holds it."""


def storage_of(x: Stored) -> Storage | None:
    """Returns None unless `x` is quantised. A matrix in plain fp8 counts, with a scale of one."""
    if isinstance(x, QuantisedWeight):
        return Storage(Precision.INT8 if x.values.dtype == torch.int8 else Precision.FP8, x.group)
    return Storage(Precision.FP8) if x.dtype == torch.float8_e4m3fn and x.ndim == 2 else None


def as_floats(x: Stored) -> torch.Tensor:
    return x.dequantised() if isinstance(x, QuantisedWeight) else x


def values_of(x: Stored) -> torch.Tensor:
    """Returns the tensor that takes the memory, which for a quantised weight lacks its scales."""
    return x.values if isinstance(x, QuantisedWeight) else x


def _uniform_like(x: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Draws on the CPU, so that all devices get the same noise. A large tensor repeats it, to save time."""
    noise = torch.rand(min(x.numel(), _NOISE_PERIOD), generator=generator).to(x.device)
    return noise.repeat(math.ceil(x.numel() / len(noise)))[: x.numel()].view(x.shape)


@functools.cache
def hadamard(size: int) -> torch.Tensor:
    """Returns ConvRot's matrix, which is symmetric and its own inverse. Do not write to it."""
    with torch.inference_mode(False), torch.device("cpu"):
        if size == 1:
            return torch.ones(1, 1)
        return torch.kron(hadamard(size // 4), 0.5 - torch.eye(4).flip(0))


def rotated(weight: torch.Tensor, group: int) -> torch.Tensor:
    """Rotates the input channels of an fp32 weight, or undoes that."""
    if group == 1:
        return weight
    channels_last = weight.movedim(1, -1)
    with torch.autocast(weight.device.type, enabled=False):
        product = channels_last.reshape(-1, group) @ hadamard(group).to(weight)
    return product.view(channels_last.shape).movedim(-1, 1)
