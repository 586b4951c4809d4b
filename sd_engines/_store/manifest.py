"""An engine's description on disk. Whatever a folder holds, it reads as an engine or as unreadable."""

import math
import re
import stat
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

from .._base.errors import EngineError, encodable, one_line
from .._base.profiles import CallShape
from .._models.architecture import Role
from .disk import read_json, write_json
from .engine import FORMAT, SINCE_FORMAT_2, Check, Engine, File, Loser, Recipe, Unreadable

_T = TypeVar("_T")

_NAME = "manifest.json"
_FILE_NAME = re.compile(r"\w+(?:[.-]\w+)*", re.ASCII)
"""A plain file name, which no system could take for a path."""
_LARGEST_AXIS = 2**31
_LARGEST_FILE = 2**63


def write_manifest(engine: Engine) -> None:
    write_json(engine.folder / _NAME, to_manifest(engine))


def to_manifest(engine: Engine) -> dict[str, Any]:
    return {
        "format": _oldest_format(engine),
        **engine.recipe.to_json(),
        "family": engine.family,
        "role": engine.role.value,
        "preset": engine.preset,
        "backend_version": engine.backend_version,
        "files": list(map(asdict, engine.files)),
        "check": engine.check.to_json() if engine.check else None,
        "unchecked_reason": engine.unchecked_reason,
        "baked_from": engine.baked_from,
        "calibrated_on": engine.calibrated_on,
        # Earlier releases ignore these two and lose nothing by it, so they need no new format.
        **({"automatic": True} if engine.is_automatic else {}),
        **({"losers": list(map(asdict, engine.losers))} if engine.losers else {}),
    }


def read_engine(folder: Path) -> Engine | Unreadable:
    """Reads an engine's manifest, and checks only the sizes of its other files."""
    try:
        data = read_json(folder / _NAME)
        if _field(data, "format", int) > FORMAT:
            cause = "A later release of SD Engines made it."
            return Unreadable(folder, cause, "Update SD Engines, or delete it.", is_damaged=False)
        engine = _engine(folder, data)
    except (FileNotFoundError, NotADirectoryError):
        return damaged(folder, f"{_NAME} is missing")
    except OSError as error:  # it may be whole, and of any release
        cause = f"Its manifest cannot be read ({error.strerror})."
        return Unreadable(folder, cause, "Check its permissions, or delete it.", is_damaged=False)
    except (ValueError, EngineError) as error:
        return damaged(folder, encodable(one_line(error)))
    fault = next(filter(None, (_fault(folder, file) for file in engine.files)), None)
    return damaged(folder, fault, engine) if fault else engine


def damaged(folder: Path, cause: str, was: Engine | None = None) -> Unreadable:
    return Unreadable(folder, f"It is damaged ({cause}).", "Export it again, or delete it.", was=was)


def _oldest_format(engine: Engine) -> int:
    """Returns the oldest format that can hold the engine, since releases may share a store."""
    recipe = engine.recipe
    if recipe.storage or (recipe.precision.is_quantised and not recipe.is_calibrated):
        return 6
    if recipe.options:
        return 5
    if recipe.graph_version >= 4 and engine.role is Role.DENOISER:
        return 4
    if not (engine.role.runs_every_step and recipe.profile.has_image_axes):
        return 3
    return 2 if recipe.to_json().keys() & SINCE_FORMAT_2 else 1


def _engine(folder: Path, data: Any) -> Engine:
    family = _text(data, "family")
    role_before_format_3 = Role.CONTROLNET if family.endswith("ControlNet") else Role.DENOISER
    return Engine(
        folder,
        _recipe(folder.name, data),
        family,
        _text(data, "preset"),
        _text(data, "backend_version"),
        _files(_field(data, "files", list)),
        None if data.get("check") is None else _check(data["check"]),
        _text_or_none(data, "unchecked_reason"),
        _text_or_none(data, "baked_from"),
        role=Role(_text_or_none(data, "role") or role_before_format_3),
        calibrated_on=_text_or_none(data, "calibrated_on"),
        is_automatic=data.get("automatic") is True,
        losers=tuple(
            Loser(_text(item, "id"), _text(item, "machine"), _text(item, "status"))
            for item in (_field(data, "losers", list) if "losers" in data else ())
        ),
    )


def _recipe(engine_id: str, data: Any) -> Recipe:
    """Reads the recipe. An engine's id is the recipe's hash, so comparing the two checks every field."""
    try:
        recipe = Recipe.from_json(data)
    except (KeyError, TypeError, OverflowError, RecursionError):
        raise ValueError("its manifest lacks a field, or has one of the wrong type") from None
    if recipe.id != engine_id:
        raise ValueError("its manifest belongs to another engine")
    return recipe


def _files(items: list[Any]) -> tuple[File, ...]:
    files = tuple(
        File(_field(item, "name", str), _field(item, "size_bytes", int), _field(item, "sha256", str))
        for item in items
    )
    are_valid = (_FILE_NAME.fullmatch(file.name) and 0 <= file.size_bytes < _LARGEST_FILE for file in files)
    if not files or not all(are_valid):
        raise _wrong("files")
    return files


def _check(data: Any) -> Check:
    sizes = {"frames": 0} | _field(data, "shape", dict)
    shape = CallShape(*(_field(sizes, axis, int) for axis in CallShape._fields))
    if not all(0 <= size < _LARGEST_AXIS for size in shape):
        raise _wrong("shape")
    ours, theirs = _number(data, "engine_seconds"), _number(data, "pytorch_seconds")
    if not (ours and 0 < theirs / ours < math.inf):
        raise _wrong("times")
    # Null means NaN or no limit, so a field that is merely absent must not pass for it.
    error, limit = (
        None if data.get(key, "") is None else _number(data, key) for key in ("error", "error_limit")
    )
    saved = _field(data, "seconds_saved", dict) if "seconds_saved" in data else {}
    if not all(type(each) is float and math.isfinite(each) for each in saved.values()):
        raise _wrong("seconds_saved")
    return Check(_text(data, "machine"), _text(data, "reference"), shape, error, limit, ours, theirs, saved)


def _fault(folder: Path, file: File) -> str | None:
    try:
        status = (folder / file.name).stat()
    except OSError:
        return f"{file.name} is missing"
    is_right = stat.S_ISREG(status.st_mode) and status.st_size == file.size_bytes
    return None if is_right else f"{file.name} has the wrong size"


def _field(data: object, key: str, expected: type[_T]) -> _T:
    value = data.get(key) if isinstance(data, dict) else None
    if not isinstance(value, expected) or isinstance(value, bool):
        raise _wrong(key)
    return value


def _number(data: Any, key: str) -> float:
    value = data.get(key)
    if type(value) not in (int, float) or not 0 <= value < 1e308:
        raise _wrong(key)
    return float(value)


def _text(data: Any, key: str) -> str:
    return encodable(_field(data, key, str))


def _text_or_none(data: Any, key: str) -> str | None:
    return None if data.get(key) is None else _text(data, key) or None


def _wrong(key: str) -> ValueError:
    return ValueError(f"its manifest has no valid {key}")
