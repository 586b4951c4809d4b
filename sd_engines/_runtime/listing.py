"""How the tab, the command line and the HTTP routes present what is in a store."""

import contextlib
import re
from collections.abc import Sequence
from typing import Any

from .._base.errors import EngineError
from .._store.engine import ID_LENGTH, Attempt, Engine, Recipe, Unreadable, WeightMode
from .._store.manifest import to_manifest
from .._store.store import Store
from .backends import BACKENDS

COLUMNS = ("Id", "Model", "Preset", "Serves", "Runs on", "Size", "Speed-up", "Error", "Status")
_ENGINE_BY_ID = re.compile(rf"(?<=\b[Ee]ngine )[0-9a-f]{{{ID_LENGTH}}}\b")
_DEVICES = {"cpu": "CPU", "cuda": "CUDA", "directml": "DirectML"}
_WEIGHTS = {
    WeightMode.INPUTS: "weights as inputs",
    WeightMode.REFIT: "refit",
    WeightMode.BAKED: "baked weights",
}


def with_engine_names(text: str, store: Store) -> str:
    """Puts each engine's name in the place of its id, for a page that lists engines by name."""

    def name(match: re.Match[str]) -> str:
        with contextlib.suppress(EngineError):
            return f'"{store.described(match[0]).name}"'
        return match[0]

    return _ENGINE_BY_ID.sub(name, text)


def to_json(entry: Engine | Unreadable) -> dict[str, Any]:
    """Describes an engine for JSON. The keys are always the same, and what is unknown is null."""
    known: dict[str, Any] = {"id": entry.id, "path": str(entry.folder), "note": verdict(entry)}
    if isinstance(entry, Engine):
        known |= to_manifest(entry) | {"label": entry.label, "size_bytes": entry.size_bytes}
        known["weights"] = entry.recipe.weights.value
        known["attempts"] = list(map(_attempt_json, entry.attempts)) or None
    known["status"] = entry.status
    keys = (
        *("id", "path", "label", "kind", "family", "architecture", "preset", "profile", "backend"),
        *("backend_version", "device", "precision", "size_bytes", "status", "note", "check"),
        *("weights", "target", "baked_from", "role", "cut", "options", "calibrated_on", "attempts"),
    )
    return {key: known.get(key) for key in keys}


def to_row(entry: Engine | Unreadable) -> tuple[str, ...]:
    """Returns a cell for each of `COLUMNS`. A damaged engine shows what to export again, if known."""
    if isinstance(entry, Unreadable):
        known = to_row(entry.was)[: COLUMNS.index("Size")] if entry.was else (entry.id,)
        return (*known, *["-"] * (len(COLUMNS) - len(known) - 1), entry.status)
    recipe, check = entry.recipe, entry.check
    return (
        entry.id,
        entry.model_text,
        entry.preset,
        str(recipe.profile),
        runs_on(recipe),
        size_text(entry.size_bytes),
        f"{check.speedup:.2f}x" if check else "-",
        check.error_text if check else "-",
        entry.status,
    )


def runs_on(recipe: Recipe) -> str:
    backend = BACKENDS[recipe.backend].title if recipe.backend in BACKENDS else recipe.backend
    place = recipe.target or _DEVICES.get(recipe.device, recipe.device)
    return ", ".join([backend, place, str(recipe.precision), *recipe.traits])


def verdict(entry: Engine | Unreadable) -> str:
    """Returns the engine's status in a sentence or two."""
    if isinstance(entry, Unreadable):
        return entry.problem
    if entry.stale:
        return f"It is stale and never loaded: {entry.stale}. Rebuild it, or export it again."
    if (check := entry.check) is None:
        reason = f" ({entry.unchecked_reason.rstrip('.')})" if entry.unchecked_reason else ""
        return f"It has not been compared with PyTorch yet{reason}. It will be at its first use."
    if not check.passed:
        limit = "" if check.error_limit is None else f" against a limit of {check.error_limit:.1e}"
        return (
            f"It failed its self-check, with an error of {check.error_text}{limit}, and is never used. "
            "Export again, or use another precision."
        )
    measured = f"It runs at {check.speedup:.2f}x the speed of PyTorch at {check.shape.size}"
    if entry.status == "slower":
        remedy = "Delete it, and the next job will" if entry.is_automatic else "Export it again to"
        return f'{measured}, so "Automatic" passes it over. {remedy} measure again.'
    if entry.recipe.precision.is_quantised:
        rounding = f"Calibrated on {entry.calibrated_on}" if entry.calibrated_on else "In 8 bits"
        return f"{measured}. {rounding}, a call is up to {check.error:.1%} off."
    return f"{measured}, and matches it to {check.error_text}."


def what_was_tried(engine: Engine) -> str:
    """Lists an export's attempts, one on each line, if there were several. It follows the verdict."""
    return f" The export tried:\n{attempt_lines(engine.attempts)}" if len(engine.attempts) > 1 else ""


def attempt_lines(attempts: Sequence[Attempt]) -> str:
    return "\n".join(f"{number}. {attempt_text(each)}" for number, each in enumerate(attempts, 1))


def attempt_text(attempt: Attempt) -> str:
    subject, check = runtime_text(attempt.recipe), attempt.check
    if attempt.status == "error":
        return f"{subject} did not work. {attempt.problem}"
    if check is None:
        outcome = f"could not be compared with PyTorch ({(attempt.problem or '').rstrip('.')})"
    elif not check.passed:
        outcome = f"failed its self-check, with an error of {check.error_text}"
    else:
        speed = "but slower" if attempt.status == "slower" else "and faster"
        outcome = f"was right {speed}, at {check.speedup:.2f}x the speed of PyTorch"
    return f"{subject} {outcome}.{' This one was kept.' * attempt.is_kept}"


def runtime_text(recipe: Recipe) -> str:
    return f"{BACKENDS[recipe.backend].title} with {_WEIGHTS[recipe.weights]}"


def _attempt_json(attempt: Attempt) -> dict[str, Any]:
    return {
        "backend": attempt.recipe.backend,
        "weights": attempt.recipe.weights.value,
        "status": attempt.status,
        "kept": attempt.is_kept,
        "note": attempt_text(attempt),
        "check": attempt.check.to_json() if attempt.check else None,
    }


def size_text(size_bytes: float) -> str:
    if size_bytes >= 1e9:
        return f"{size_bytes / 1e9:.2f} GB"
    return f"{size_bytes / 1e6:.1f} MB" if size_bytes >= 1e5 else f"{size_bytes / 1e3:.0f} kB"
