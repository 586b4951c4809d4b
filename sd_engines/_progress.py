"""How long work tells where it is, and learns that it should stop."""

import threading
from collections.abc import Callable

from ._errors import Cancelled


class Progress:
    """One thread reports; any other may read the fields or cancel."""

    def __init__(self, on_stage: Callable[[str], None] | None = None) -> None:
        self.fraction = 0.0
        self.stage = "Starting"
        self._on_stage = on_stage
        self._cancelled = threading.Event()

    def report(self, fraction: float, stage: str) -> None:
        """Also the point at which cancelled work stops, by raising `Cancelled`."""
        if self.cancelled:
            raise Cancelled
        if stage != self.stage and self._on_stage:
            self._on_stage(stage)
        self.fraction, self.stage = fraction, stage

    def cancel(self) -> None:
        self._cancelled.set()

    @property
    def cancelled(self) -> bool:
        return self._cancelled.is_set()
