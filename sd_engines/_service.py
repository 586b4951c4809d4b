"""What the tab and the HTTP routes need from whichever program they run in."""

import logging
import threading
import time
from typing import Protocol

from ._engine import Engine
from ._errors import Cancelled, EngineError, one_line
from ._export import Request
from ._progress import Progress
from ._store import Store

_log = logging.getLogger(__name__)


class Service(Protocol):
    store: Store

    def export(self, request: Request, progress: Progress) -> Engine:
        """Exports for the selected checkpoint, once the jobs ahead in the host's queue are done."""

    def remove(self, engine_id: str) -> None: ...

    def is_xl(self) -> bool:
        """Whether the loaded checkpoint takes the presets' SDXL sizes. It loads nothing."""

    def is_switched_on(self) -> bool:
        """Whether the host's settings let engines run."""

    def problem(self) -> str | None:
        """Why no engine can run on this installation, with the remedy."""

    def last_picture(self) -> str | None:
        """A sentence on what ran the most recent picture."""


class ExportJob:
    """An export on a thread of its own, so that a page can watch it, cancel it, or go away."""

    def __init__(self, service: Service, request: Request) -> None:
        self.request = request
        self.progress = Progress()
        self.outcome: Engine | EngineError | None = None
        self._started = time.monotonic()
        self._thread = threading.Thread(target=self._run, args=(service, request), daemon=True)
        self._thread.start()

    @property
    def elapsed_seconds(self) -> float:
        return time.monotonic() - self._started

    def wait(self, seconds: float) -> bool:
        """Whether the job has ended."""
        self._thread.join(seconds)
        if self.progress.cancelled and self.progress.fraction == 0:
            # It cannot leave the host's queue, and will stop before doing anything when its turn comes.
            self.outcome = Cancelled()
        return self.outcome is not None

    def _run(self, service: Service, request: Request) -> None:
        try:
            self.outcome = service.export(request, self.progress)
        except EngineError as error:
            self.outcome = error.with_traceback(None)  # its frames would keep the model in memory
        except Exception as error:
            _log.exception("The export failed")
            self.outcome = EngineError(
                f"The export failed ({type(error).__name__}: {one_line(error)}). "
                "Please report this, with the traceback from the console."
            )
