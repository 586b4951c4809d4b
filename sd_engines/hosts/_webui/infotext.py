"""Writes what ran into the job that is being sampled: its infotext, and the note under its picture."""

import weakref
from typing import Any

from ..._base.errors import Fallback, on_one_line
from ..._runtime.dispatch import Served
from ..._runtime.listing import with_engine_names
from ..._store.store import Store
from .._server.report import MODE_FIELDS, LossyModes, Outcome, Report

_NOTE_PREFIX = "SD Engines: "


class Infotext:
    """The record of one batch of one job, with its hires pass."""

    def __init__(self, job: Any, store: Store) -> None:
        self._store = store
        self.report = Report()
        self.decoder_report = Report(("VAE engine", "VAE engine fallback"))
        self._job = weakref.ref(job)
        self._iteration = job.iteration
        self._has_first_pass = not getattr(job, "is_hr_pass", False)
        self._write()  # scripts reuse a job, or copy it with the fields of its last picture

    def continues_in(self, job: Any) -> bool:
        return job.iteration == self._iteration and getattr(job, "is_hr_pass", False) and self._job() is job

    def begin_hires_pass(self, chosen_for_first_pass: LossyModes) -> None:
        """The upscale button runs no first pass, which the WebUI's infotext then describes as it is set."""
        if not self._has_first_pass:
            self.report.modes = chosen_for_first_pass
        self.report.hires_modes = self.report.hires_modes or LossyModes()
        self._write()

    def note(self, outcome: Outcome) -> None:
        if self.report.add(outcome):
            self._write()

    def note_uncached(self, reason: str) -> None:
        if self.report.uncached is None:
            self.report.uncached = reason
            self._write()

    def note_unquantised(self, reason: str) -> None:
        if self.report.unquantised is None:
            self.report.unquantised = reason
            self._write()

    def note_decoder(self, outcome: Served | Fallback) -> None:
        if self.decoder_report.add(outcome):
            self._write()

    def summary(self) -> str | None:
        """Says what ran, without the first subject and the last full stop. None if engines are off."""
        if not (self.report.engines or self.report.reasons):
            return None
        decoder = f". Its VAE {self.decoder_report.summary()}" if self.decoder_report.infotext() else ""
        return on_one_line(with_engine_names(self.report.summary() + decoder, self._store))

    def _write(self) -> None:
        if (job := self._job()) is None:
            return
        for name in (*self.report.field_names, *self.decoder_report.field_names, *MODE_FIELDS):
            job.extra_generation_params.pop(name, None)
        for report in (self.report, self.decoder_report):
            job.extra_generation_params.update(report.infotext())
        for note in [note for note in job.comments if note.startswith(_NOTE_PREFIX)]:
            del job.comments[note]
        if summary := self.summary():
            job.comment(f"{_NOTE_PREFIX}{summary}.")
