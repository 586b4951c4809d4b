"""The errors that a user can cause. Anything else that escapes the package is a bug."""


class EngineError(Exception):
    """Base of every error that a user can cause. The message gives the cause and the remedy."""


class Cancelled(EngineError):
    def __init__(self) -> None:
        super().__init__("The job was cancelled. Nothing was changed.")


class BuildFailed(EngineError):
    """A runtime could not build an engine. Another runtime may."""


class OutOfMemory(EngineError):
    """A runtime could not get its memory. A smaller batch or a later try may succeed."""


class NotFinite(EngineError):
    """An engine returned NaN or infinity."""


class UnknownEngine(EngineError):
    """No engine in the store has the given id."""


def one_line(error: BaseException, limit: int = 300) -> str:
    """Another library's error, cut down to fit inside one of our sentences."""
    text = " ".join(str(error).split()).rstrip(".") or type(error).__name__
    return text if len(text) <= limit else text[: limit - 3] + "..."
