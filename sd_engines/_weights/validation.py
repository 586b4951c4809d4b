"""The checks on a model's files, for failed downloads and absurd sizes, and the errors that they give."""

import re
from pathlib import Path

from .._base.errors import EngineError

START_BYTES = 256

# How much of a file is read on trust. Each limit is far above what any real model needs.
MAX_TENSORS = 50_000
MAX_HEADER_BYTES = 64 * 2**20
MAX_CONFIG_BYTES = 8 * 2**20

_FAILURES = {
    rb"\Z": ("is empty.", "Download it again."),
    rb"\0{64}": ("starts with nothing but zeros, as an unfinished download does.", "Download it again."),
    rb"version https://git-lfs": (
        "is a Git LFS pointer, not the file itself.",
        "Run `git lfs pull` in its folder, or download it.",
    ),
    rb"(\.\./)*\.git/annex/|/annex/objects/": (
        "is a git-annex pointer.",
        "Run `git annex get` in its folder.",
    ),
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|\?xml|!--)": (
        "is a saved web page, not a model.",
        "Download it from the file's own link, logged in if the site asks.",
    ),
    rb'\s*\{\s*"error"|(Entry|Repository) not found|Access to model|Invalid (username|credentials)': (
        "holds a server's error message, not a model.",
        "Check the link and your login, and download it again.",
    ),
}


def require_downloaded(path: Path, start: bytes) -> None:
    """Refuses what a failed download leaves under a model's name. `start` is the first `START_BYTES`."""
    for pattern, (complaint, remedy) in _FAILURES.items():
        if re.match(pattern, start):
            raise EngineError(f"{path} {complaint}", remedy=remedy)


def truncated(path: Path, evidence: str) -> EngineError:
    return EngineError(f"{path} is cut short: {evidence}.", remedy="Download it again.")


def damaged(path: object, evidence: str) -> EngineError:
    return EngineError(f"{path} is damaged ({evidence}).", remedy="Download it again.")


def unreadable(path: Path, error: OSError | ValueError) -> EngineError:
    cause = getattr(error, "strerror", None) or error
    return EngineError(f"Cannot read {path}: {cause}.", remedy="Check the path and its permissions.")


def require_within(subject: object, amount: int, limit: int, unit: str) -> None:
    if amount > limit:
        raise EngineError(
            f"{subject} has over {limit:,} {unit}, which is the limit and far more than any model needs.",
            remedy="It is damaged: use another copy.",
        )
