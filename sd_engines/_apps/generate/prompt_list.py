"""Reads the file of `generate --prompts`, which has one prompt on each line."""

import json
import re
from collections import Counter
from dataclasses import dataclass

from ..._base.errors import EngineError, one_line
from ..._models.loading.location import local_path

_LINE_END = re.compile(r"\r\n?|\n")
"""Only what an editor counts as one, so that a picture's number is the line that the editor shows."""
_LARGEST_BYTES = 2**28
_SAVE_AS_TEXT = "Save it as UTF-8 text, with one prompt on each line."


@dataclass(frozen=True)
class ListItem:
    """One image or video of a list."""

    line: int
    """The line's number, from 1. Blank lines count."""
    prompt: str
    variation: int
    """The number of earlier items that have the same prompt. It is added to the seed."""


def read_prompt_list(file: str, count: int) -> list[ListItem]:
    """Returns `count` items for each line that is not blank."""
    items = []
    earlier: Counter[str] = Counter()
    for line, text in enumerate(_LINE_END.split(_text_of(file)), 1):
        # Files that were joined have a byte order mark in the middle.
        if prompt := text.replace("\ufeff", "").strip():
            items += [ListItem(line, prompt, earlier[prompt] + number) for number in range(count)]
            earlier[prompt] += count
    if not items:
        raise EngineError(f"{file} has no prompts.", remedy="Write one on each line.")
    return items


def _text_of(file: str) -> str:
    try:
        with local_path(file).open("rb") as opened:
            data = opened.read(_LARGEST_BYTES + 1)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or one_line(error)
        raise EngineError(
            f"Cannot read {file}: {cause}.", remedy="Give --prompts a text file, or --prompt the text itself."
        ) from error
    if len(data) > _LARGEST_BYTES:
        raise EngineError(f"{file} has over {_LARGEST_BYTES >> 20} MB.", remedy="Give a shorter list.")
    try:
        text = data.decode(json.detect_encoding(data))  # UTF-8, -16 or -32, with or without a byte order mark
    except UnicodeDecodeError as error:
        line = len(_LINE_END.split(error.object[: error.start].decode(error.encoding, "replace")))
        raise EngineError(f"Line {line} of {file} is not Unicode text.", remedy=_SAVE_AS_TEXT) from None
    if "\0" in text:
        raise EngineError(f"{file} is not plain text.", remedy=_SAVE_AS_TEXT)
    return text.rstrip().removesuffix("\x1a")  # `copy a+b` on Windows ends a file with Ctrl-Z
