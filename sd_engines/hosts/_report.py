"""What ran the calls of one picture, for its infotext and for the user."""

from dataclasses import dataclass, field

from .._engine import Engine
from .._errors import EngineError

INFOTEXT_FIELDS = ("Engine", "Engine fallback")


@dataclass
class Report:
    engines: dict[str, Engine] = field(default_factory=dict)
    reasons: list[str] = field(default_factory=list)

    def infotext(self) -> dict[str, str]:
        values = ", ".join(self.engines), "; ".join(self.reasons)
        return {name: value for name, value in zip(INFOTEXT_FIELDS, values, strict=True) if value}

    def summary(self) -> str:
        """A phrase that starts with "ran"."""
        engines = " and ".join(f"engine {engine.id} ({engine.preset})" for engine in self.engines.values())
        reasons = "; ".join(self.reasons)
        if not reasons:
            return f"ran on {engines}"
        if not engines:
            return f"ran on PyTorch, because {reasons}"
        return f"ran partly on {engines} and partly on PyTorch, because {reasons}"


def as_reason(error: EngineError) -> str:
    """An error's sentences, fit to follow "because"."""
    text = str(error).rstrip(".")
    return text[0].lower() + text[1:] if text[1:2].islower() else text
