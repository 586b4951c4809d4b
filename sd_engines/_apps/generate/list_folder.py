"""Keeps a list's pictures in a folder, and finds those that an earlier run drew.

Each picture holds a record of its prompt and settings, so the folder needs no index.
"""

import contextlib
import itertools
import json
import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ..._base.errors import EngineError
from ..._store.disk import erase, move
from .list_settings import Settings
from .output import is_a_file_name, read_record, stem_for, try_writing_in, unwritable
from .prompt_list import ListItem

_log = logging.getLogger(__name__)

_LINE_DIGITS = 5
_NUMBERED = re.compile(rf"([0-9]{{{_LINE_DIGITS},}})-")


class _Picture(NamedTuple):
    path: Path
    item: ListItem
    settings: Settings


class ListFolder:
    def __init__(self, out: str, suffix: str, settings: Settings) -> None:
        """Checks now that saving will work."""
        self.path = Path(os.path.expanduser(out))
        self._suffix, self._settings = suffix, settings
        with self._writing():
            if is_a_file_name(self.path):
                raise EngineError(f"A list needs a folder, and --out is {out}.", remedy="Give a folder.")
            try_writing_in(self.path)

    def record(self, item: ListItem) -> str:
        """The text that the item's picture must hold for a later run to know it."""
        return json.dumps({"prompt": item.prompt, "variation": item.variation, "settings": self._settings})

    def resume(self, items: Sequence[ListItem]) -> dict[ListItem, Path]:
        """Returns the file of each item that has been drawn.

        A picture whose prompt has moved to another line gets that line's number. A damaged file with the name
        of a missing picture is deleted. Nothing changes if the settings are not those of the pictures.
        """
        with self._writing():
            pictures, damaged = self._scan()
            drawn = self._match(items, pictures)
            if left := len(pictures) - len(drawn):
                _log.warning(
                    "Pictures in %s that no line asks for are left as they are: %d.", self.path, left
                )
            for path in damaged & {self._name(item) for item in items if item not in drawn}:
                _log.warning("%s is damaged, so it is drawn again.", path)
                path.unlink()
            moved = [item for item, picture in drawn.items() if picture.item.line != item.line]
            paths = {item: picture.path for item, picture in drawn.items()}
            for item in moved:
                paths[item] = self._free_name(item)
                move(drawn[item].path, paths[item])
            if moved:
                _log.warning("Pictures whose lines have moved are renumbered: %d.", len(moved))
        return paths

    def save(self, item: ListItem, data: bytes) -> Path:
        """Gives the file its name only once it is whole. What a killed run left of it is written over."""
        draft = self.path / f".{item.line:0{_LINE_DIGITS}}{self._suffix}.part"
        with self._writing():
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                with draft.open("wb") as file:
                    file.write(data)
                    file.flush()
                    os.fsync(file.fileno())
                move(draft, path := self._free_name(item))
            finally:
                erase(draft)
        return path

    def _scan(self) -> tuple[list[_Picture], set[Path]]:
        """Returns the pictures that have a record, and the files that cannot be read as pictures."""
        pictures, damaged = [], set()
        for path in sorted(self.path.glob(f"[0-9]*{self._suffix}")):
            if not (numbered := _NUMBERED.match(path.name)) or not path.is_file():
                continue
            path.open("rb").close()  # a file that may not be read is not a damaged one
            if (text := read_record(path)) is None:
                damaged.add(path)
                continue
            with contextlib.suppress(ValueError):  # another program's picture
                match json.loads(text):
                    case {"prompt": str(prompt), "variation": int(variation), "settings": dict(settings)}:
                        pictures.append(
                            _Picture(path, ListItem(int(numbered[1]), prompt, variation), settings)
                        )
        return pictures, damaged

    def _match(self, items: Sequence[ListItem], pictures: Sequence[_Picture]) -> dict[ListItem, _Picture]:
        by_prompt = defaultdict(list)
        for picture in pictures:
            by_prompt[picture.item.prompt, picture.item.variation].append(picture)
        drawn = {}
        for item in items:
            if found := by_prompt.get((item.prompt, item.variation)):
                best = max(found, key=lambda each: (each.settings == self._settings, each.item == item))
                self._require_the_same_settings(best)
                drawn[item] = best
        return drawn

    def _require_the_same_settings(self, picture: _Picture) -> None:
        then, now = picture.settings, self._settings
        if flags := [flag for flag in then | now if then.get(flag) != now.get(flag)]:
            raise EngineError(
                f"{picture.path} was drawn with {_described(then, flags)}, and this run has "
                f"{_described(now, flags)}.",
                remedy="Use the same settings to go on with the list, or give --out another folder.",
            )

    def _name(self, item: ListItem, number: int = 1) -> Path:
        stem = f"{item.line:0{_LINE_DIGITS}}-{stem_for(item.prompt)}"
        number += item.variation
        return self.path / f"{stem}{f'-{number}' if number > 1 else ''}{self._suffix}"

    def _free_name(self, item: ListItem) -> Path:
        names = (self._name(item, number) for number in itertools.count(1))
        return next(name for name in names if not os.path.lexists(name))

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise unwritable(self.path, error) from error


def _described(settings: Settings, flags: Sequence[str]) -> str:
    return " and ".join(f"{flag} {settings[flag]}" if flag in settings else f"no {flag}" for flag in flags)
