"""Compares a source's tensors with those that an architecture calls for."""

from collections.abc import Mapping
from dataclasses import dataclass

from .lazy import Shape, Weights

_EXAMPLES = 3


@dataclass(frozen=True)
class LoadReport:
    """The tensors that fit and those that do not, by their actual or expected names in the source."""

    loaded: tuple[str, ...]
    mismatched: Mapping[str, tuple[Shape, Shape]]
    """The shape that was found, and the one that was expected."""
    missing: Mapping[str, Shape]
    unexpected: Mapping[str, Shape]

    @classmethod
    def of(cls, weights: Weights, expected: Mapping[str, Shape]) -> "LoadReport":
        found, origin = weights.shapes, weights.origin
        return cls(
            tuple(origin(name) for name, shape in expected.items() if found.get(name) == shape),
            {origin(name): (found[name], x) for name, x in expected.items() if found.get(name, x) != x},
            {origin(name): shape for name, shape in expected.items() if name not in found},
            {origin(name): shape for name, shape in found.items() if name not in expected},
        )

    @property
    def expected_in_source(self) -> set[str]:
        """The names of the tensors that the source should have. A fused one counts only once."""
        return {name.partition(" (part ")[0] for name in (*self.loaded, *self.mismatched, *self.missing)}

    @property
    def fault_count(self) -> int:
        return len(self.mismatched) + len(self.missing) + len(self.unexpected)

    def faults(self) -> dict[str, list[str]]:
        return {
            "mismatched": [f"{name} is {list(a)}, not {list(b)}" for name, (a, b) in self.mismatched.items()],
            "missing": [f"{name} {list(shape)}" for name, shape in self.missing.items()],
            "unexpected": [f"{name} {list(shape)}" for name, shape in self.unexpected.items()],
        }

    def __str__(self) -> str:
        summaries = (
            f"{len(items)} {category} ({', '.join(items[:_EXAMPLES])}{', ...' if items[_EXAMPLES:] else ''})"
            for category, items in self.faults().items()
            if items
        )
        return "; ".join(summaries) or f"all {len(self.loaded)} tensors fit"
