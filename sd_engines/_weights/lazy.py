"""A mapping of names to tensors whose shapes are known before any tensor is read."""

import itertools
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import torch

from .._base.errors import EngineError
from .._base.precision import Precision
from .quantised import QuantisedWeight, Storage, Stored, as_floats, storage_of, values_of

Shape = tuple[int, ...]

_FLOATS = {
    "float64": "fp64",
    "float32": "fp32",
    "float16": "fp16",
    "bfloat16": "bf16",
    **{f"float8_{layout}": "fp8" for layout in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz")},
}


@dataclass(frozen=True, eq=False, repr=False)
class Weights(Mapping[str, torch.Tensor]):
    """Indexing gives floats. `stored` gives a quantised weight as it is, for engines that take it so."""

    shapes: Mapping[str, Shape]
    _read: Callable[[str], Stored]
    types: Mapping[str, str] = field(default_factory=dict)
    """Each tensor's type as it is stored, such as "fp16". Computed tensors have no entry."""
    are_mapped: bool = False
    """Whether a tensor may be a view of a file, which shows whatever is written there later."""
    have_values: bool = True
    origin: Callable[[str], str] = str
    """Gives the name that a tensor has in the source, or would have if the source lacks it."""
    metadata: Mapping[str, str] = field(default_factory=dict)
    storages: Mapping[str, Storage] = field(default_factory=dict)
    """The form of each quantised weight."""
    has_scales: bool = False
    """Whether scales were joined to their weights, so that a reader who ignores them would be wrong."""

    @classmethod
    def of(cls, tensors: Mapping[str, object]) -> "Weights":
        """Wraps the tensors of a mapping in place. Training leftovers such as step counts are ignored."""
        kept = {
            name: value
            for name, value in state_dict_in(tensors).items()
            if isinstance(name, str) and isinstance(value, torch.Tensor | QuantisedWeight)
        }
        if not kept:
            raise EngineError(
                "The mapping holds no named torch tensors.", remedy="Pass a model's state_dict()."
            )
        if empty := next((name for name, tensor in kept.items() if values_of(tensor).is_meta), None):
            raise EngineError(
                f"{empty} is on the meta device and holds no values.", remedy="Load the weights first."
            )
        shapes = {name: tuple(tensor.shape) for name, tensor in kept.items()}
        types = {name: type_name(values_of(x).dtype) for name, x in kept.items()}
        storages = {name: storage for name, x in kept.items() if (storage := storage_of(x))}
        return cls(shapes, kept.__getitem__, types, storages=storages)

    @classmethod
    def gathered(cls, sources: Mapping[str, "Weights"]) -> "Weights":
        """Takes each name's tensor from its own source, as for shards."""
        return cls(
            {name: source.shapes[name] for name, source in sources.items()},
            lambda name: sources[name].stored(name),
            {name: source.types[name] for name, source in sources.items() if name in source.types},
            any(source.are_mapped for source in sources.values()),
            storages={name: each.storages[name] for name, each in sources.items() if name in each.storages},
        )

    @classmethod
    def from_shapes(cls, shapes: Mapping[str, Shape]) -> "Weights":
        def read(_name: str) -> NoReturn:
            raise EngineError("The config came with no weights.", remedy="Give a model that has them.")

        return cls(shapes, read, have_values=False)

    @property
    def integers(self) -> set[str]:
        """The names of the tensors that are neither floating-point numbers nor quantised in a known way."""
        others = {name for name, dtype in self.types.items() if dtype not in _FLOATS.values()}
        return others - self.storages.keys()

    @property
    def stored_precision(self) -> Precision | None:
        """INT8 or FP8 if any weight is quantised so, and INT8 if there are both."""
        found = {storage.precision for storage in self.storages.values()}
        return next((each for each in (Precision.INT8, Precision.FP8) if each in found), None)

    def read_by(self, read: Callable[[str], Stored]) -> "Weights":
        return replace(self, _read=read)

    def renamed(self, old_names: Mapping[str, str], prefix: str = "") -> "Weights":
        """Keeps the tensors that `old_names` lists as values, each under its key.

        An old name that is not here serves `origin` alone, as does `prefix` for names that are not listed.
        """
        present = {new: old for new, old in old_names.items() if old in self.shapes}
        return replace(
            self,
            shapes={new: self.shapes[old] for new, old in present.items()},
            _read=lambda name: self._read(present[name]),
            types={new: self.types[old] for new, old in present.items() if old in self.types},
            storages={new: self.storages[old] for new, old in present.items() if old in self.storages},
            origin=lambda name: self.origin(old_names.get(name, prefix + name)),
        )

    def under(self, prefix: str) -> "Weights":
        names = {name.removeprefix(prefix): name for name in self if name.startswith(prefix)}
        return self.renamed(names, prefix)

    def only(self, is_wanted: Callable[[str], bool]) -> "Weights":
        return self.renamed({name: name for name in self if is_wanted(name)})

    def split(
        self, new_names: Mapping[str, Sequence[str]], shares: Mapping[str, Sequence[int]] | None = None
    ) -> "Weights":
        """Renames each listed tensor. One with several new names is split by rows into views.

        Those are equal, unless `shares` has the proportions of their rows under the old name.
        """
        spans: dict[str, tuple[int, int]] = {}
        labels: dict[str, str] = {}
        old_names: dict[str, str] = {}
        for old, new in new_names.items():
            parts = (shares or {}).get(old) or [1] * len(new)
            unit, left_over = divmod(sum(self.shapes.get(old, ())[:1]), sum(parts))
            if left_over:
                continue
            old_names |= dict.fromkeys(new, old)
            for index, end in enumerate(itertools.accumulate(parts) if len(new) > 1 else ()):
                spans[new[index]] = (end - parts[index]) * unit, parts[index] * unit
                labels[new[index]] = f" (part {index + 1} of {len(new)})"
        taken = {*old_names, *old_names.values()}
        wholes = self.renamed({name: name for name in self if name not in taken} | old_names)
        spans = {name: span for name, span in spans.items() if wholes.shapes.get(name)}

        def read(name: str) -> Stored:
            whole = wholes.stored(name)
            return whole.detach().narrow(0, *spans[name]) if name in spans else whole

        shapes = {name: (rows, *wholes.shapes[name][1:]) for name, (_, rows) in spans.items()}
        return replace(
            wholes,
            shapes={**wholes.shapes, **shapes},
            _read=read,
            origin=lambda name: wholes.origin(name) + labels.get(name, ""),
        )

    def reshaped(self, new_shapes: Mapping[str, Shape]) -> "Weights":
        def read(name: str) -> Stored:
            return self[name].detach().reshape(new_shapes[name]) if name in new_shapes else self.stored(name)

        return replace(self.computed(new_shapes, read), shapes={**self.shapes, **new_shapes})

    def computed(self, names: Container[str], read: Callable[[str], Stored]) -> "Weights":
        """Does as `read_by`, for a `read` that gives these tensors as floats even if they are quantised."""
        storages = {name: each for name, each in self.storages.items() if name not in names}
        types = {
            name: each for name, each in self.types.items() if name in storages or name not in self.storages
        }
        return replace(self, _read=read, storages=storages, types=types)

    def in_memory(self, leaving: Container[str] = ()) -> "Weights":
        """Copies each tensor out of its file as it is read, except those of `leaving`."""
        if not self.are_mapped:
            return self

        def read(name: str) -> Stored:
            return self.stored(name) if name in leaving else self.stored(name).clone()

        return replace(self, _read=read, are_mapped=False)

    def stored(self, name: str) -> Stored:
        if name not in self.shapes:
            raise KeyError(name)
        return self._read(name)

    def __getitem__(self, name: str) -> torch.Tensor:
        return as_floats(self.stored(name))

    def __contains__(self, name: object) -> bool:
        return name in self.shapes

    def __iter__(self) -> Iterator[str]:
        return iter(self.shapes)

    def __len__(self) -> int:
        return len(self.shapes)


def state_dict_in(content: Mapping[str, Any]) -> Mapping[str, Any]:
    """Finds the weights in a checkpoint, where trainers nest them beside their own state."""
    inner = content.get("state_dict")
    return inner if isinstance(inner, Mapping) else content


def type_name(dtype: torch.dtype) -> str:
    name = str(dtype).removeprefix("torch.")
    return _FLOATS.get(name, name)
