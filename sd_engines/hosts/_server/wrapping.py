"""Two ways to get between a host and its code: for good, and for one layer within a block."""

import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

Run = Callable[[Sequence[Any], Mapping[str, Any]], object | None]
"""Takes a call's arguments, and returns its result, or None if the layer's own method must run."""


def wrap(owner: object, name: str, around: Callable[..., Any]) -> None:
    """Wraps a function for good, since to unwrap it would drop any patch that an extension laid over it."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    setattr(owner, name, wrapper)


class StandIn:
    """Replaces one layer's `forward` within a block. A patch that keeps hold of it gets the original.

    While `run` has a call, the layer is as it was, so that an audit sees nothing of this.
    """

    def __init__(self, layer: torch.nn.Module, run: Run, method: str = "forward") -> None:
        self._layer, self._run, self._method = layer, run, method
        self._own, self._thread = vars(layer).get(method), threading.get_ident()

    def __enter__(self) -> None:
        vars(self._layer)[self._method] = self

    def __exit__(self, *_: object) -> None:
        self._run = lambda *_: None
        self._step_aside()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        attributes = vars(self._layer)
        # Another thread may share the module, or a patch may have been laid over this since the pass began.
        if threading.get_ident() != self._thread or not self._step_aside():
            original = self._own or getattr(type(self._layer), self._method).__get__(self._layer)
            return original(*args, **kwargs)
        try:
            result = self._run(args, kwargs)
            return getattr(self._layer, self._method)(*args, **kwargs) if result is None else result
        finally:
            if attributes.get(self._method) is self._own:
                attributes[self._method] = self

    def _step_aside(self) -> bool:
        """Leaves the layer as it was, and returns False if another `forward` has taken this one's place."""
        attributes = vars(self._layer)
        if attributes.get(self._method) is not self:
            return False
        if self._own is None:
            del attributes[self._method]
        else:
            attributes[self._method] = self._own
        return True
