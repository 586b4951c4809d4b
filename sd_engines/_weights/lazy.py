"""A mapping of names to tensors whose shapes are known before any tensor is read."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import torch

from .._errors import EngineError

Shape = tuple[int, ...]


class Weights(Mapping[str, torch.Tensor]):
    def __init__(
        self,
        shapes: Mapping[str, Shape],
        read: Callable[[str], torch.Tensor],
        integers: Collection[str] = (),
        are_mapped: bool = False,
    ) -> None:
        self.shapes = shapes
        self.integers = integers
        """The names of the tensors that are not floating-point."""
        self.are_mapped = are_mapped
        """Whether a tensor may be a view of a file, which shows whatever is written there later."""
        self._read = read

    @classmethod
    def of(cls, tensors: Mapping[str, object]) -> "Weights":
        """The tensors of a mapping, in place. Training leftovers such as step counts are passed over."""
        kept = {
            name: value
            for name, value in tensors.items()
            if isinstance(name, str) and isinstance(value, torch.Tensor)
        }
        if not kept:
            raise EngineError("The mapping holds no named torch tensors. Pass a model's state_dict().")
        if empty := next((name for name, tensor in kept.items() if tensor.is_meta), None):
            raise EngineError(f"{empty} is on the meta device and holds no values. Load the weights first.")
        shapes = {name: tuple(tensor.shape) for name, tensor in kept.items()}
        return cls(shapes, kept.__getitem__, {name for name in kept if not kept[name].is_floating_point()})

    def renamed(self, old_names: Mapping[str, str]) -> "Weights":
        """The tensors that `old_names` lists as values, each under its key."""
        shapes = {new: self.shapes[old] for new, old in old_names.items()}
        integers = {new for new, old in old_names.items() if old in self.integers}
        return Weights(shapes, lambda name: self._read(old_names[name]), integers, self.are_mapped)

    def only(self, is_wanted: Callable[[str], bool]) -> "Weights":
        return self.renamed({name: name for name in self if is_wanted(name)})

    def split(self, new_names: Mapping[str, Sequence[str]]) -> "Weights":
        """Each tensor under its new name, or as views of equal runs of its rows if it has several."""
        pieces = {new: (old, index) for old, names in new_names.items() for index, new in enumerate(names)}

        def shape(old: str) -> Shape:
            return (*(rows // len(new_names[old]) for rows in self.shapes[old][:1]), *self.shapes[old][1:])

        def read(name: str) -> torch.Tensor:
            old, index = pieces[name]
            count = len(new_names[old])
            return self._read(old) if count == 1 else self._read(old).detach().chunk(count)[index]

        shapes = {new: shape(old) for new, (old, _) in pieces.items()}
        integers = {new for new, (old, _) in pieces.items() if old in self.integers}
        return Weights(shapes, read, integers, self.are_mapped)

    def reshaped(self, new_shapes: Mapping[str, Shape]) -> "Weights":
        def read(name: str) -> torch.Tensor:
            x = self._read(name)
            return x.detach().reshape(new_shapes[name]) if name in new_shapes else x

        return Weights({**self.shapes, **new_shapes}, read, self.integers, self.are_mapped)

    def in_memory(self) -> "Weights":
        return (
            Weights(self.shapes, lambda name: self[name].clone(), self.integers) if self.are_mapped else self
        )

    def under(self, prefix: str) -> "Weights":
        return self.renamed({name.removeprefix(prefix): name for name in self if name.startswith(prefix)})

    def __getitem__(self, name: str) -> torch.Tensor:
        if name not in self.shapes:
            raise KeyError(name)
        return self._read(name)

    def __contains__(self, name: object) -> bool:
        return name in self.shapes

    def __iter__(self) -> Iterator[str]:
        return iter(self.shapes)

    def __len__(self) -> int:
        return len(self.shapes)
