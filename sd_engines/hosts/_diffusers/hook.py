"""Puts a `Part` in the place of its module's `forward`, and takes it out again.

CPU offloading keeps the true `forward` in `_old_forward`, and moves it back and forth at every job. Ours
has to run inside that, once the weights have arrived, so it may be found in either place.
"""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch

from .part import Part

_PLACES = ("_old_forward", "forward")


class _Forward:
    def __init__(self, part: Part, original: Callable[..., Any]) -> None:
        functools.update_wrapper(self, original, updated=())
        self.part, self.original = part, original
        self.is_removed = False

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.is_removed:  # someone wrapped it, and still calls it
            return self.original(*args, **kwargs)
        return self.part.forward(self.original, args, kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the module, or a pickle, runs on PyTorch."""
        return functools.partial, (type(self.part.module).forward, self.part.module)


def install(part: Part) -> None:
    attributes = vars(part.module)
    place = _PLACES[0] if "_hf_hook" in attributes else _PLACES[1]
    attributes[place] = _Forward(part, getattr(part.module, place))


def remove(part: Part) -> None:
    part.release()
    attributes = vars(part.module)
    for place in _PLACES:
        if forward := _ours_in(attributes.get(place)):
            forward.is_removed = True
            if attributes[place] is forward:
                attributes[place] = forward.original
    if attributes.get("forward") == types.MethodType(type(part.module).forward, part.module):
        del attributes["forward"]


def part_in(module: torch.nn.Module) -> Part | None:
    forwards = (_ours_in(vars(module).get(place)) for place in _PLACES)
    return next((forward.part for forward in forwards if forward), None)


def _ours_in(function: object) -> _Forward | None:
    while function is not None and not (isinstance(function, _Forward) and not function.is_removed):
        function = getattr(function, "__wrapped__", None)
    return function
