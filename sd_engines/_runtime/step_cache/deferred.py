"""Lazy tensors, whose values are computed only if something reads them.

A host scales, masks and sums a ControlNet's residuals before the denoiser decides whether to read them. Such
operations on a `Deferred` tensor run on an estimate, and are recorded on a `Tape`. Any other operation first
computes the true residuals and replays the tape on them, so it never sees an estimate.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ..._graphs.ports import Tensors
from ..._models.call import Outputs

_RECORDED = frozenset(
    {"add", "radd", "iadd", "mul", "rmul", "imul", "mean", "cat", "getitem", "clone", "to"}
    | {"expand", "repeat", "flatten", "unflatten"}
)
"""The operations that hosts apply to residuals, without the underscores around their names."""
_WITHOUT_VALUES = frozenset(
    {"shape", "ndim", "dtype", "device", "is_cuda", "requires_grad"}
    | {"size", "dim", "len", "numel", "is_floating_point", "zeros_like"}
)


class _Slot(NamedTuple):
    """A tensor's place on a tape. A tape holds no `Deferred`, since that would be a reference cycle."""

    number: int


class Tape:
    """The pending computations of some deferred tensors, in the order in which the host asked for them."""

    def __init__(self) -> None:
        self._pending: deque[Callable[[list[torch.Tensor]], Outputs]] = deque()
        self._values: list[torch.Tensor] = []
        self._count = 0

    @property
    def has_been_read(self) -> bool:
        return bool(self._values)

    def defer(self, compute: Callable[[], Outputs], estimates: Outputs) -> list[torch.Tensor]:
        """Returns tensors that stand for the results of `compute`, which have the estimates' shapes."""
        self._pending.append(lambda _values: compute())
        return [self._wrapped(x) for x in estimates]

    def _record(self, func: Callable[..., Any], arguments: tuple[Any, Any]) -> torch.Tensor:
        # The host may overwrite an ordinary operand before the replay.
        kept = _mapped(arguments, lambda x: x._slot if isinstance(x, Deferred) else x.clone())
        estimate = _apply(func, arguments, estimated)
        self._pending.append(
            lambda values: [_apply(func, kept, lambda x: values[x.number] if isinstance(x, _Slot) else x)]
        )
        return self._wrapped(estimate)

    def _wrapped(self, estimate: torch.Tensor) -> torch.Tensor:
        x = estimate.as_subclass(Deferred)
        x._tape, x._slot, x._estimate = self, _Slot(self._count), estimate
        self._count += 1
        return x

    def _value(self, slot: _Slot) -> torch.Tensor:
        while self._pending:
            with torch.no_grad():
                self._values += self._pending[0](self._values)
            self._pending.popleft()  # only now, so that an error leaves the tape whole
        return self._values[slot.number]


class Deferred(torch.Tensor):
    """A tensor whose values a `Tape` computes when an operation first needs them."""

    _tape: Tape
    _slot: _Slot
    _estimate: torch.Tensor

    @classmethod
    def __torch_function__(
        cls,
        func: Any,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        arguments = args, dict(kwargs or {})
        full_name = getattr(func.__self__ if func.__name__ == "__get__" else func, "__name__", "")
        name, is_on_ours = full_name.strip("_"), bool(args) and isinstance(args[0], Deferred)
        if name in _WITHOUT_VALUES or (name == "to" and not is_on_ours):
            return _apply(func, arguments, estimated)
        is_in_place = name in ("iadd", "imul") or full_name == f"{name}_"
        writes_elsewhere = "out" in arguments[1] or (is_in_place and not is_on_ours)
        if name in _RECORDED and not writes_elsewhere and not torch.is_grad_enabled():
            operands: list[torch.Tensor] = []
            _mapped(arguments, operands.append)
            tapes = {x._tape for x in operands if isinstance(x, Deferred)}
            if len(tapes) == 1 and not (tape := tapes.pop()).has_been_read:
                return tape._record(func, arguments)
        return _apply(func, arguments, computed)


def computed(x: torch.Tensor) -> torch.Tensor:
    """Returns an ordinary tensor with the true values."""
    return x._tape._value(x._slot) if isinstance(x, Deferred) else x


def estimated(x: torch.Tensor) -> torch.Tensor:
    """Returns the true values if they are known, or else the estimate. It computes nothing."""
    return x._estimate if isinstance(x, Deferred) and not x._tape.has_been_read else computed(x)


def estimates_of(tensors: Tensors) -> Tensors:
    return {name: estimated(x) for name, x in tensors.items()}


def _apply(func: Callable[..., Any], arguments: tuple[Any, Any], change: Callable[[Any], object]) -> Any:
    args, kwargs = _mapped(arguments, change)
    return func(*args, **kwargs)


def _mapped(value: Any, change: Callable[[Any], object]) -> Any:
    """Applies `change` to every tensor and slot among a function's arguments."""
    if isinstance(value, torch.Tensor | _Slot):
        return change(value)
    if type(value) in (list, tuple):
        return type(value)(_mapped(each, change) for each in value)
    if isinstance(value, dict):
        return {name: _mapped(each, change) for name, each in value.items()}
    return value
