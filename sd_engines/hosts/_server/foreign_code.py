"""Tells an extension's functions by their names, and runs them on stand-ins to learn what they compute."""

import inspect
from collections.abc import Callable, Hashable
from pathlib import Path
from types import CellType, FunctionType
from typing import Any, Generic, TypeVar

import torch

from ..._base.errors import Fallback

_Finding = TypeVar("_Finding")
_MOST_FINDINGS = 16


class Mismatch(Exception):
    """An extension's function computes something that the graph option does not."""


def name_of(function: object) -> str | None:
    """Returns "file.py:qualified.name". The folder is left out, since users rename an extension's."""
    if not inspect.isfunction(function):
        return None
    return f"{Path(function.__code__.co_filename).name}:{function.__qualname__}"


def closure_of(function: Any) -> dict[str, Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells}


def rebound(function: Any, **values: object) -> Callable[..., Any]:
    """Returns a copy of the function in which these names, of its closure or its globals, have new values."""
    closure = closure_of(function)
    cells = tuple(CellType(values.get(name, value)) for name, value in closure.items())
    new_globals = {name: value for name, value in values.items() if name not in closure}
    namespace = function.__globals__ | new_globals if new_globals else function.__globals__
    copy = FunctionType(function.__code__, namespace, None, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def frozen(value: object) -> Hashable:
    """Returns a key that follows the contents of lists, and the identity of tensors and other objects."""
    if isinstance(value, list | tuple):
        return tuple(map(frozen, value))
    return value if isinstance(value, Hashable) else id(value)


def require_close(found: torch.Tensor, expected: torch.Tensor) -> None:
    """The tolerance leaves room for masks in fp16 and for GEMMs in TF32."""
    if found.shape != expected.shape or not (found - expected).abs().max() <= 0.005 * expected.abs().max():
        raise Mismatch


class Findings(Generic[_Finding]):
    """Remembers what an extension's code was found to do in each situation, or that it must fall back."""

    def __init__(self, feature: str) -> None:
        self._reason = f"{feature} changes the UNet in a way that engines do not reproduce"
        self._found: dict[Hashable, _Finding | None] = {}

    def get(self, situation: Hashable, find: Callable[[], _Finding]) -> _Finding:
        if situation not in self._found:
            if len(self._found) == _MOST_FINDINGS:
                del self._found[next(iter(self._found))]
            try:
                with torch.autocast("cuda", enabled=False):
                    self._found[situation] = find()
            except torch.cuda.OutOfMemoryError:
                raise
            except Exception:  # Code that asks more of a stand-in than it has can fail in any way.
                self._found[situation] = None
        if (finding := self._found[situation]) is None:
            raise Fallback(self._reason)
        return finding
