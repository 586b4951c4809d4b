"""Patches that graph options reproduce, as a host finds them on a module."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch

from ..._models.call import ModelCall
from .live_module import Patches

_ABSENT = object()


class Recognised(NamedTuple):
    patches: Patches | None
    """None for a patch that does nothing."""
    lifted: Callable[[], AbstractContextManager[object]]
    """Takes the patch off the module for a while, so that the audit judges all that is left."""


Recogniser = Callable[[torch.nn.Module], Recognised | None]
"""Looks for one kind of patch. It runs again only after a change to the module's layers or their code."""


@contextlib.contextmanager
def lifted(module: torch.nn.Module, recognisers: Iterable[Recogniser]) -> Iterator[Patches | None]:
    """Takes every recognised patch off the module, and yields what reproduces them all."""
    with contextlib.ExitStack() as stack:
        found = []
        for recognise in recognisers:
            if recognised := recognise(module):
                stack.enter_context(recognised.lifted())
                found.append(recognised.patches)
        yield joined(found)


def joined(parts: Iterable[Patches | None]) -> Patches | None:
    if not (patches := [each for each in parts if each]):
        return None

    def extend(call: ModelCall, architecture: Any) -> ModelCall:
        for each in patches:
            call = each.extend(call, architecture)
        return call

    def after_engine() -> None:
        for each in patches:
            each.after_engine()

    return Patches(frozenset().union(*(each.options for each in patches)), extend, after_engine)


@contextlib.contextmanager
def attributes_set(owners: Iterable[object], **values: object) -> Iterator[None]:
    """Gives each owner these attributes of its own for a while. A value of None takes one away."""
    saved = [(vars(owner), name, vars(owner).get(name, _ABSENT)) for owner in owners for name in values]
    try:
        for attributes, name, _ in saved:
            _assign(attributes, name, _ABSENT if values[name] is None else values[name])
        yield
    finally:
        for each in reversed(saved):
            _assign(*each)


def _assign(attributes: dict[str, object], name: str, value: object) -> None:
    if value is _ABSENT:
        attributes.pop(name, None)
    else:
        attributes[name] = value
