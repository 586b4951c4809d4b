"""Notices any change to a live model's layers or code, quickly enough to look before every call.

A host and its extensions change layers whenever they like, and tell no one. The loops here run inside the
interpreter's own `map` and `==`, since a UNet has thousands of layers.
"""

import itertools
import operator
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from .code_review import CodeReview
from .wrapping import StandIn

Table = Mapping[Any, Any] | list[Any]

_ORDERED = (torch.nn.Sequential, torch.nn.ModuleList)
_code_of = operator.attrgetter("__code__", "__defaults__", "__kwdefaults__")


class LayerWatch:
    """Sees a layer's class, attributes, children, parameters or hooks being set, added or removed.

    With a `review` it also sees any of the reviewed code being replaced. Of the root's own attributes, only
    functions and those that the reviewed code reads count, since extensions keep each step's state there.
    `helpers` are other objects whose classes must stay the same.
    """

    def __init__(
        self,
        root: torch.nn.Module,
        also: Iterable[Table] = (),
        review: CodeReview | None = None,
        helpers: Iterable[object] = (),
    ) -> None:
        self._root = weakref.ref(root)
        _, *self._layers = root.modules()
        self._objects = [*self._layers, *helpers]
        self._names = review.names if review else set()
        self._functions = list(review.functions) if review else []
        self._namespaces = list(review.bindings.values()) if review else []
        self._globals = [name for _, name in review.bindings] if review else []
        self._sequences = [x._modules for x in self._layers if isinstance(x, _ORDERED)]
        self._state = self._read_state()

        tables = [*also, *(review.tables if review else ()), root._modules, root._parameters, root._buffers]
        tables += (table for layer in self._layers for table in _tables_of(layer))
        tables = list({id(table): table for table in tables}.values())
        self._empty = [table for table in tables if not table]
        self._filled = [table for table in tables if table]
        self._copies = [list(table) if isinstance(table, list) else dict(table) for table in self._filled]

    def changed(self) -> bool:
        try:
            return any(self._empty) or self._filled != self._copies or self._read_state() != self._state
        except (RuntimeError, ValueError):  # `==` got past the identity test, to two different arrays
            return True

    def _read_state(self) -> tuple[object, ...]:
        root = self._root()
        own = (item for item in vars(root).items() if not isinstance(item[1], StandIn))
        return (
            type(root),
            {name: x for name, x in own if name in self._names or callable(x)},
            list(map(type, self._objects)),
            list(itertools.chain.from_iterable(self._sequences)),  # equal dictionaries may differ in order
            list(map(dict.get, self._namespaces, self._globals)),
            list(map(_code_of, self._functions)),
        )


def _tables_of(layer: torch.nn.Module) -> tuple[Table, ...]:
    usual = vars(layer), layer._modules, layer._parameters, layer._forward_hooks, layer._forward_pre_hooks
    return (*usual, layer._buffers) if layer._buffers else usual
