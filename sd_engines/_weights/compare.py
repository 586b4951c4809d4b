"""Holds a model's tensors against those that its architecture calls for."""

from collections.abc import Mapping

from .lazy import Shape

_EXAMPLES = 3


def shape_faults(found: Mapping[str, Shape], expected: Mapping[str, Shape]) -> str:
    """Counts and examples of each kind of fault. Empty when there is none."""
    faults = {
        "mismatched": [
            f"{name} is {list(found[name])}, not {list(shape)}"
            for name, shape in expected.items()
            if found.get(name, shape) != shape
        ],
        "missing": [name for name in expected if name not in found],
        "unexpected": [name for name in found if name not in expected],
    }
    return "; ".join(
        f"{len(items)} {kind} ({', '.join(items[:_EXAMPLES])}{', ...' if len(items) > _EXAMPLES else ''})"
        for kind, items in faults.items()
        if items
    )
