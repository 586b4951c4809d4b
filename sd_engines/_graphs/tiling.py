"""Tiling: convolutions that wrap around an image's edges, so that the image repeats without a seam."""

import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

TILING = {"tiling-x": "W", "tiling-y": "H"}
"""The graph options, each with the axis that it wraps. They have no inputs."""


def wrapped_axes(options: Collection[str]) -> str:
    return "".join(sorted(axis for option, axis in TILING.items() if option in options))


def tiled(options: Collection[str]) -> contextlib.AbstractContextManager[object]:
    """Makes PyTorch's convolutions on this thread tile as the options say, without changing any module.

    A layer that tiles already does its own padding, and so is left as it is.
    """
    axes = wrapped_axes(options)
    return _WrappedConvolutions(axes) if axes else contextlib.nullcontext()


class _WrappedConvolutions(TorchFunctionMode):
    def __init__(self, axes: str) -> None:
        super().__init__()
        self._axes = axes

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        return (self._conv2d if func is functional.conv2d else func)(*args, **kwargs or {})

    def _conv2d(
        self,
        input: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> torch.Tensor:
        rows, columns = (padding, padding) if isinstance(padding, int) else padding
        above, beside = rows * ("H" in self._axes), columns * ("W" in self._axes)
        if above or beside:
            input = functional.pad(input, (beside, beside, above, above), "circular")
        zeros = rows - above, columns - beside
        return functional.conv2d(input, weight, bias, stride, zeros, dilation, groups)
