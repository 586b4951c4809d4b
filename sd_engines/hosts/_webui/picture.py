"""Writes what ran into the job that is being sampled: its infotext, and the note under its picture."""

import weakref
from typing import Any

from ..._engine import Engine
from .._report import INFOTEXT_FIELDS, Report

_NOTE_PREFIX = "SD Engines: "


class Picture:
    """One batch of one job, with its hires pass."""

    def __init__(self, job: Any) -> None:
        self.report = Report()
        self._job = weakref.ref(job)
        self._iteration = job.iteration
        self._write()  # scripts reuse a job, or copy it with the fields of its last picture

    def continues_in(self, job: Any) -> bool:
        return job.iteration == self._iteration and getattr(job, "is_hr_pass", False) and self._job() is job

    def ran_on(self, engine: Engine) -> None:
        if engine.id not in self.report.engines:
            self.report.engines[engine.id] = engine
            self._write()

    def fell_back(self, reason: str) -> None:
        if reason not in self.report.reasons:
            self.report.reasons.append(reason)
            self._write()

    def _write(self) -> None:
        if (job := self._job()) is None:
            return
        for name in INFOTEXT_FIELDS:
            job.extra_generation_params.pop(name, None)
        for note in [note for note in job.comments if note.startswith(_NOTE_PREFIX)]:
            del job.comments[note]
        if fields := self.report.infotext():
            job.extra_generation_params.update(fields)
            job.comment(f"{_NOTE_PREFIX}{self.report.summary()}.")
