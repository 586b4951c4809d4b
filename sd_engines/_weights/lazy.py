"""A mapping of names to tensors whose shapes are known before any tensor is read."""

from collections.abc import Callable, Collection, Iterator, Mapping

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
