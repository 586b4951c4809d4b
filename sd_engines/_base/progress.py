"""Progress reports and cancellation for long work."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar

from .errors import Cancelled

STARTED = 0.01
"""The fraction to report when work starts, because a task at 0 counts as still waiting."""

_enclosing: "ContextVar[Progress | None]" = ContextVar("enclosing", default=None)


class _Abort(BaseException):
    """Like Ctrl-C, it passes the handlers that turn an export's errors into a fallback to PyTorch."""


class Progress:
    """The progress of one piece of work. One thread reports; any other may read the fields or cancel."""

    def __init__(self, on_stage: Callable[[str], None] | None = None) -> None:
        self.fraction = 0.0
        self.stage = "Starting"
        self._on_stage = on_stage
        self._cancelled = threading.Event()

    def report(self, fraction: float, stage: str) -> None:
        """Records the progress. Cancelled work stops here, by raising `Cancelled`."""
        if enclosing := _enclosing.get():
            enclosing.follow(fraction, stage)
        if self.cancelled:
            raise Cancelled
        if stage != self.stage and self._on_stage:
            self._on_stage(stage)
        self.fraction, self.stage = fraction, stage

    @contextlib.contextmanager
    def enclosing(self) -> Iterator[None]:
        """Lets `cancel` also stop work in the block that has a progress of its own, as an export has."""
        token = _enclosing.set(self)
        try:
            yield
        except _Abort:
            raise Cancelled from None
        finally:
            _enclosing.reset(token)

    def follow(self, fraction: float, stage: str) -> None:
        """Gets each report that is made within `enclosing`."""
        if self.cancelled:
            raise _Abort

    def cancel(self) -> None:
        self._cancelled.set()

    @property
    def cancelled(self) -> bool:
        return self._cancelled.is_set()


class SubProgress(Progress):
    """The progress of a subtask, which maps onto a range of the whole work's progress."""

    def __init__(self, whole: Progress, start: float, end: float, title: str | None = None) -> None:
        super().__init__()
        self._whole, self._start, self._end, self._title = whole, start, end, title

    @classmethod
    def at(cls, whole: Progress, title: str) -> "SubProgress":
        """Makes the progress of a subtask that reports its stages and does not move the fraction."""
        return cls(whole, whole.fraction, whole.fraction, title)

    def report(self, fraction: float, stage: str) -> None:
        titled = f"{self._title}: {stage}" if self._title else stage
        self._whole.report(self._start + fraction * (self._end - self._start), titled)
        self.fraction, self.stage = fraction, stage

    @property
    def cancelled(self) -> bool:
        return self._whole.cancelled
