"""Named profiles: the built-in ones, and those that a user saved in a store."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from ._disk import read_json, write_json
from ._errors import EngineError, one_line
from ._profiles import Profile, Range
from ._scratch import locked
from ._store import Store

CUSTOM = "Custom"
"""Stands for ranges that have no name."""

_FORMAT = 1
_LONGEST_NAME = 60


@dataclass(frozen=True)
class Preset:
    name: str
    profile: Profile
    xl_profile: Profile | None = None
    """For SDXL and its relatives, where their larger pictures call for other sizes."""

    def profile_for(self, is_xl: bool) -> Profile:
        return self.xl_profile if is_xl and self.xl_profile else self.profile


def _wide(optimum_px: int) -> Profile:
    side = Range(256, optimum_px, 4096)
    return Profile(Range(1, 1, 16), side, side, Range(75, 75, 750))


def _static(side_px: int) -> Preset:
    side = Range.fixed(side_px)
    return Preset(f"Static {side_px}", Profile(Range.fixed(1), side, side, Range.fixed(75)))


def _everyday(height_px: Range, width_px: Range) -> Profile:
    return Profile(Range(1, 1, 4), height_px, width_px, Range(75, 75, 300))


def _oblong(width_px: int, height_px: int) -> Preset:
    name = f"{'Portrait' if height_px > width_px else 'Landscape'} {width_px}x{height_px}"
    return Preset(name, _everyday(Range.fixed(height_px), Range.fixed(width_px)))


def _hires(scale: float) -> Preset:
    """Serves both passes of a hires fix, from the usual square, portrait and landscape sizes."""
    side = Range(512, int(512 * scale), int(768 * scale))
    xl_side = Range(768, int(1024 * scale), int(1344 * scale))
    return Preset(f"Hires {scale:g}x", _everyday(side, side), _everyday(xl_side, xl_side))


DEFAULT = Preset("Default", _wide(512), _wide(1024))
BUILT_IN = (
    DEFAULT,
    *map(_static, (512, 768, 1024)),
    _oblong(512, 768),
    _oblong(768, 512),
    _oblong(832, 1216),
    _oblong(1216, 832),
    _oblong(896, 1152),
    _oblong(1152, 896),
    _hires(1.5),
    _hires(2),
)


def all_presets(store: Store) -> list[Preset]:
    return [*BUILT_IN, *_read(_file(store))]


def find_preset(store: Store, name: str) -> Preset:
    """Ignores case, and takes hyphens for spaces, so that `static-512` needs no quotes in a shell."""
    # Built-in presets first, so that they work even while the file of saved ones is damaged.
    preset = _named(name, BUILT_IN) or _named(name, all_presets(store))
    if preset is None:
        names = ", ".join(preset.name for preset in all_presets(store))
        raise EngineError(f"There is no preset {name!r}. Choose one of: {names}.")
    return preset


def save_preset(store: Store, name: str, profile: Profile) -> Preset:
    """Replaces a saved preset of the same name."""
    preset = Preset(" ".join(name.split()), profile)
    if not _key(preset.name) or len(preset.name) > _LONGEST_NAME or not preset.name.isprintable():
        raise EngineError(f"A preset needs a name of 1 to {_LONGEST_NAME} printable characters. Type one.")
    if _named(preset.name, BUILT_IN) or _key(preset.name) == _key(CUSTOM):
        raise EngineError(f"{preset.name!r} is a built-in preset. Choose another name.")
    _replace(store, preset.name, [preset])
    return preset


def remove_preset(store: Store, name: str) -> None:
    if _named(name, _read(_file(store))) is None:
        raise EngineError(f"{name!r} is not a saved preset. Choose one that you saved.")
    _replace(store, name, [])


def _replace(store: Store, name: str, new: list[Preset]) -> None:
    with store.writing(), locked(store.root / ".presets.lock"):
        kept = [preset for preset in _read(_file(store)) if _key(preset.name) != _key(name)]
        profiles = {preset.name: preset.profile.to_json() for preset in (*kept, *new)}
        write_json(_file(store), {"format": _FORMAT, "presets": profiles})


def _file(store: Store) -> Path:
    return store.root / "presets.json"


def _read(file: Path) -> list[Preset]:
    presets, place, remedy = [], "the saved presets", "Mend that file or move it away"
    try:
        match read_json(file):
            case {"format": int(version)} if version > _FORMAT:
                remedy = "Update SD Engines, or move that file away"
                raise ValueError("a later release of SD Engines wrote it")
            case {"format": int(), "presets": dict(profiles)}:
                for name, profile in profiles.items():
                    place = f"the preset {name!r}"
                    if not name.isprintable():
                        raise ValueError("its name is not printable")
                    presets.append(Preset(name, Profile.from_json(profile)))
            case _:
                raise ValueError('it needs the keys "format", a whole number, and "presets", an object')
    except (FileNotFoundError, NotADirectoryError):
        return []
    except (OSError, ValueError, RecursionError, EngineError) as error:
        raise EngineError(f"Cannot read {place} in {file}: {one_line(error)}. {remedy}.") from error
    return presets


def _named(name: str, presets: Iterable[Preset]) -> Preset | None:
    return next((preset for preset in presets if _key(preset.name) == _key(name)), None)


def _key(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", name).strip().casefold()
