"""The errors that a user can cause, and the text in them. Anything else that escapes the package is a bug."""

import importlib
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace


class EngineError(Exception):
    """The base of every error that a user can cause. Its message is the `cause`, followed by the `remedy`."""

    def __init__(self, *args: object, remedy: str = "") -> None:
        super().__init__(*args)
        self.cause = str(self)
        """Full sentences that say what is wrong."""
        self.remedy = remedy
        """Full sentences that say what the user can do. It is empty if there is no advice."""
        if remedy:
            self.args = (f"{self.cause} {remedy}",)


@dataclass(eq=False)
class Fallback(Exception):
    """PyTorch must run a call. Every part of the package says so with this, and hosts tell the user why."""

    reason: str
    """A clause that follows "because", with no capital and no full stop."""
    _: KW_ONLY
    is_temporary: bool = False
    """Whether the next job should try again even if the model has not changed, as after a lack of memory."""
    is_routine: bool = False
    """Whether the reason is too ordinary for a warning."""

    def __str__(self) -> str:
        return self.reason

    @classmethod
    def of(cls, error: Exception) -> "Fallback":
        """The fallback that an error leads to. Any error but an `EngineError` is a bug of ours."""
        if isinstance(error, Fallback):
            return replace(error)  # without its traceback, which keeps the call's tensors alive
        if not isinstance(error, EngineError):
            reason = f"SD Engines failed ({type(error).__name__}: {one_line(error, 120)})"
            return cls(reason, is_temporary=True)
        text = str(error).rstrip(".")
        starts_with_a_name = not text.partition(" ")[0][1:].islower() and not text.startswith("A ")
        reason = text if starts_with_a_name else text[0].lower() + text[1:]
        return cls(reason, is_temporary=isinstance(error, OutOfMemory | NotFinite | Unwritable))


class Patched(Fallback):
    """No engine reproduces the whole call, though one may run the layers that the patch leaves alone."""


class Cancelled(EngineError):
    def __init__(self) -> None:
        super().__init__("The job was cancelled, and its unfinished work was discarded.")


class Unwritable(EngineError):
    """The store cannot be written to, as when its disk is full."""


class BuildFailed(EngineError):
    """A runtime could not build an engine. Another runtime may."""


class OutOfMemory(EngineError):
    """A runtime could not get its memory. A smaller batch or a later try may succeed."""


class NotFinite(EngineError):
    """An engine returned NaN or infinity."""


class UnknownEngine(EngineError):
    """No engine in the store has the given id."""


def joined_error(errors: Sequence[EngineError]) -> EngineError:
    """Returns one error that has each cause followed by its own remedy."""
    *earlier, last = errors
    return EngineError(" ".join([*map(str, earlier), last.cause]), remedy=last.remedy)


def one_line(error: BaseException, limit: int = 300) -> str:
    """Shortens another library's error to fit inside one of our sentences."""
    text = " ".join(str(error).split()).rstrip(".") or type(error).__name__
    return text if len(text) <= limit else text[: limit - 3] + "..."


def with_article(class_name: str) -> str:
    """Puts "a" or "an" before a class's name. A first U is taken to be spoken as in UNet."""
    return f"{'an' if class_name.startswith(tuple('AEIO')) else 'a'} {class_name}"


def require_extra(extra: str, module: str, purpose: str) -> None:
    try:
        importlib.import_module(module)
    except Exception as error:  # a package beside the wrong release of another can raise anything
        raise EngineError(
            f"{purpose} needs the package {module}, which does not import ({one_line(error, 120)}).",
            remedy=f'Run `pip install ".[{extra}]"` in the folder of SD Engines.',
        ) from error


def encodable(text: str) -> str:
    """Replaces the lone surrogates of an invalid file name, which no page, JSON answer or PNG can hold."""
    return text.encode(errors="replace").decode()


def on_one_line(text: str) -> str:
    """Joins the lines of a text for a dropdown or an infotext's field, which a line break would end."""
    return encodable(" ".join(text.splitlines()))
