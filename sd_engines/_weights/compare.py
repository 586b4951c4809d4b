"""Holds a model's tensors against those that its architecture calls for."""

from collections.abc import Mapping

from .._errors import EngineError
from .lazy import Shape

_EXAMPLES = 3


def require_shapes(found: Mapping[str, Shape], expected: Mapping[str, Shape], subject: str) -> None:
    faults = {
        "mismatched": [
            f"{name} is {list(found[name])}, not {list(shape)}"
            for name, shape in expected.items()
            if found.get(name, shape) != shape
        ],
        "missing": [name for name in expected if name not in found],
        "unexpected": [name for name in found if name not in expected],
    }
    report = "; ".join(
        f"{len(items)} {kind} ({', '.join(items[:_EXAMPLES])}{', ...' if len(items) > _EXAMPLES else ''})"
        for kind, items in faults.items()
        if items
    )
    if report:
        raise EngineError(
            f"The tensors do not fit {subject}: {report}. Use a complete checkpoint with no added layers."
        )
