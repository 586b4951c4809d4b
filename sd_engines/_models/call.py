"""The tensors of one call to a model of any family."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

import torch

from .._base.errors import EngineError
from .._base.profiles import CallShape
from .._graphs.ports import Tensors

Outputs = Sequence[torch.Tensor]
Options = tuple[str, ...]
"""The names of graph options, sorted. Each set of options has a graph, and so engines, of its own."""
Change = Callable[[torch.Tensor], torch.Tensor]
RunLayer = Callable[[str, Tensors], torch.Tensor]
"""Runs the layer of that name on the inputs of its graph. The result has the first input's type."""

_Call = TypeVar("_Call", bound="ModelCall")

_SPARSE_ABOVE = 2
"""About one value in twenty of standard noise is larger."""
_LARGE_FACTOR = 8


@dataclass(frozen=True, kw_only=True)
class ModelCall(ABC):
    """The inputs of one call to a model. Every tensor has the same batch on its first axis."""

    extra: Tensors = field(default_factory=dict)
    """The inputs that graph options add, by their names in the graph."""
    options: Options = ()
    """The graph options that the call needs. An engine must have them, and a reference must apply them."""

    @property
    @abstractmethod
    def shape(self) -> CallShape: ...

    @abstractmethod
    def inputs(self) -> Tensors:
        """Returns all tensors, the `extra` ones included, under their names in the graph."""

    @abstractmethod
    def map(self: _Call, change: Change) -> _Call:
        """Returns the call with `change` applied to every tensor."""

    def with_options(self: _Call, options: Iterable[str], extra: Tensors) -> _Call:
        """Adds graph options and their inputs. A tensor with one row stands for the whole batch."""
        batch, own = len(self.lead), self.inputs().keys() - self.extra.keys()
        for name, x in extra.items():
            assert name not in own, f"{name} is one of the model's own inputs"
            if not x.ndim or len(x) not in (1, batch):
                raise EngineError(f"{name} is of shape {list(x.shape)}, and the batch has {batch} rows.")
        added = {name: x.expand(batch, *x.shape[1:]) for name, x in extra.items()}
        return replace(self, options=tuple(sorted({*self.options, *options})), extra={**self.extra, **added})

    @property
    def lead(self) -> torch.Tensor:
        """The first input. The caller gets its results in this type and on this device."""
        return next(iter(self.inputs().values()))

    @property
    def has_adapter(self) -> bool:
        return False

    def extreme_variants(self) -> list["ModelCall"]:
        """Returns similar calls whose first input is flat with a dark line, or sparse with large values.

        Noise hides the rounding errors that such inputs bring out in norms and softmaxes. A batch has room
        for both kinds in one call.
        """
        lead = self.lead
        if not lead.is_floating_point() or lead.ndim < 3:
            return []
        axis = 1 if lead.ndim == 3 else lead.ndim - 2  # of tokens, or of an image's rows
        flat = lead.narrow(axis, 0, 1) if lead.ndim == 3 else lead[..., :1, :1]
        flat = flat.expand_as(lead).clone()
        flat.select(axis, lead.shape[axis] // 2).sub_(2)
        sparse = lead * (lead.abs() > _SPARSE_ABOVE) * _LARGE_FACTOR
        leads = [flat, sparse] if len(lead) == 1 else [torch.cat([flat[:1], sparse[1:]])]
        return list(map(self._with_lead, leads))

    def _with_lead(self, new: torch.Tensor) -> "ModelCall":
        return self.map(lambda x: new if x is self.lead else x)

    def rows(self: _Call, start: int, stop: int) -> _Call:
        return self.map(lambda x: x[start:stop])

    def padded(self: _Call, batch: int) -> _Call:
        """Repeats the last row until the batch is at least `batch`."""
        missing = batch - len(self.lead)
        if missing <= 0:
            return self
        return self.map(lambda x: torch.cat([x, x[-1:].expand(missing, *x.shape[1:])]))

    def with_context_repeated(self, times: int) -> "ModelCall":
        assert times == 1
        return self


@dataclass(frozen=True)
class NamedCall(ModelCall):
    """A call to a text encoder or a VAE."""

    tensors: Tensors
    size: CallShape
    """The call's shape, except for the batch, which is read off the tensors."""

    @property
    def shape(self) -> CallShape:
        return self.size._replace(unet_batch=len(self.lead))

    def inputs(self) -> Tensors:
        return {**self.tensors, **self.extra}

    def map(self, change: Change) -> "NamedCall":
        return replace(self, tensors=mapped(self.tensors, change), extra=mapped(self.extra, change))

    def __getitem__(self, name: str) -> torch.Tensor:
        return self.tensors[name]


class Examples:
    """Draws seeded inputs that every precision can hold without rounding."""

    def __init__(self, batch: int, device: torch.device) -> None:
        self._batch = batch
        self._device = device
        self._generator = torch.Generator().manual_seed(0)

    def noise(self, *axes: int) -> torch.Tensor:
        values = torch.randn(self._batch, *axes, generator=self._generator)
        return ((values * 32).round() / 32).to(self._device)

    def timesteps(self) -> torch.Tensor:
        return (torch.linspace(800, 200, self._batch) / 4).round().mul(4).to(self._device)

    def token_ids(self, length: int, vocabulary: int) -> torch.Tensor:
        return torch.randint(vocabulary, (self._batch, length), generator=self._generator).to(self._device)

    def mask(self, length: int) -> torch.Tensor:
        """Returns an attention mask whose last quarter is padding."""
        return (torch.arange(length) < length - length // 4).float().expand(self._batch, -1).to(self._device)


def mapped(tensors: Tensors, change: Change) -> dict[str, torch.Tensor]:
    return {name: change(x) for name, x in tensors.items()}


def require(name: str, value: object, *axes: int | str) -> torch.Tensor:
    """Returns a float tensor of this shape, or raises. An axis given by name may have any size but zero."""
    if not isinstance(value, torch.Tensor):
        found = "missing" if value is None else f"a {type(value).__name__}"
    elif not value.is_floating_point():
        found = f"of type {value.dtype}"
    elif value.ndim == len(axes) and all(
        size > 0 if isinstance(axis, str) else size == axis
        for size, axis in zip(value.shape, axes, strict=True)
    ):
        return value
    else:
        found = f"of shape {list(value.shape)}"
    raise EngineError(
        f"{name} is {found}.", remedy=f"Pass a floating-point tensor of shape [{', '.join(map(str, axes))}]."
    )
