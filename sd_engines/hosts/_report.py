"""What ran the calls of one picture, for its infotext and for the user."""

from dataclasses import dataclass, field

from .._dispatch import Served
from .._engine import Engine
from .._errors import EngineError
from .._router import Refusal


@dataclass
class Report:
    field_names: tuple[str, str] = ("Engine", "Engine fallback")
    """In the infotext: for the engines, and for the reasons."""
    engines: dict[str, Engine] = field(default_factory=dict)
    reasons: list[str] = field(default_factory=list)

    def add(self, outcome: Served | Refusal) -> bool:
        """Whether it is news."""
        if isinstance(outcome, Served):
            is_news = outcome.engine.id not in self.engines
            self.engines[outcome.engine.id] = outcome.engine
        elif is_news := outcome.reason not in self.reasons:
            self.reasons.append(outcome.reason)
        return is_news

    def infotext(self) -> dict[str, str]:
        values = ", ".join(self.engines), "; ".join(self.reasons)
        return {name: value for name, value in zip(self.field_names, values, strict=True) if value}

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
