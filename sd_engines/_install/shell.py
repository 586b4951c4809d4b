"""Commands for the user to paste into a terminal."""

import re
import shlex
import sys
from collections.abc import Iterable

from .record import EXTENSION_FOLDER


def quoted(arguments: Iterable[str]) -> str:
    if sys.platform != "win32":
        return shlex.join(arguments)
    # For the Command Prompt. `list2cmdline` leaves a requirement's < and > bare, where they redirect.
    return " ".join(word if re.fullmatch(r"[\w.:\\/=-]+", word) else f'"{word}"' for word in arguments)


def repair_command(*parts: str) -> str:
    return quoted([sys.executable, str(EXTENSION_FOLDER / "install.py"), "--repair", *parts])
