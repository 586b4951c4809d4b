"""What the tab's controls do. Each method takes their values and returns what to show."""

import threading
from collections.abc import Iterator
from typing import Any

import gradio as gr

from .._backends import BACKENDS
from .._engine import Engine
from .._errors import Cancelled, EngineError
from .._export import Request
from .._listing import verdict
from .._presets import BUILT_IN, CUSTOM, DEFAULT, all_presets, find_preset, remove_preset, save_preset
from .._profiles import Profile
from .._service import ExportJob, Service
from . import _html

AXES = {"width_px": "Width", "height_px": "Height", "batch": "Batch size", "tokens": "Prompt tokens"}
"""The profile's axes in the order of the form. Each has three boxes: minimum, optimum, maximum."""

BACKEND_CHOICES = {"auto": "auto"} | {backend.title: name for name, backend in BACKENDS.items()}

Update = Any
_POLL_SECONDS = 0.3
_SWITCHED_OFF = 'Engines are switched off. Set "SD Unet" to "Automatic" under Settings, Stable Diffusion.'


class Actions:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._job: ExportJob | None = None
        self._starting = threading.Lock()

    def preset_names(self) -> list[str]:
        try:
            presets = all_presets(self._service.store)
        except EngineError:  # `overview` reports it
            presets = list(BUILT_IN)
        return [*(preset.name for preset in presets), CUSTOM]

    def overview(self) -> tuple[str, str, Update]:
        """The status lines, the table of engines, and the choice of engine to delete."""
        service = self._service
        problems, entries = [service.problem(), None if service.is_switched_on() else _SWITCHED_OFF], []
        try:
            entries = service.store.entries()
            all_presets(service.store)
        except EngineError as error:
            problems.append(str(error))
        status = "".join(_html.note(problem, "bad") for problem in problems if problem)
        status += _html.note(service.last_picture() or "No picture has been generated yet.")
        labels = [
            entry.label if isinstance(entry, Engine) else f"Unreadable [{entry.id}]" for entry in entries
        ]
        return status, _html.table(entries), gr.update(choices=labels, value=None)

    def pick_preset(self, name: str) -> list[Update]:
        """What it serves, the "static" switch, and the boxes."""
        if name == CUSTOM:
            return ['<p>Serves the ranges under "Advanced".</p>', *[gr.update()] * (1 + 3 * len(AXES))]
        try:
            profile = find_preset(self._service.store, str(name)).profile_for(self._service.is_xl())
        except EngineError as error:
            return [_html.note(str(error), "bad"), *[gr.update()] * (1 + 3 * len(AXES))]
        boxes = (value for axis in AXES for value in getattr(profile, axis))
        return [_html.serves(profile), profile.is_static, *boxes]

    def save_preset(self, name: str, static: bool, *boxes: float | None) -> tuple[str, Update]:
        try:
            preset = save_preset(self._service.store, name, Profile.from_json(_ranges(static, boxes)))
        except EngineError as error:
            return _html.note(str(error), "bad"), gr.update()
        chosen = gr.update(choices=self.preset_names(), value=preset.name)
        return _html.note(f'Saved the preset "{preset.name}".', "good"), chosen

    def remove_preset(self, name: str) -> tuple[str, Update]:
        try:
            remove_preset(self._service.store, str(name))
        except EngineError as error:
            return _html.note(str(error), "bad"), gr.update()
        default = gr.update(choices=self.preset_names(), value=DEFAULT.name)
        return _html.note(f'Removed the preset "{name}". Its engines stay.', "good"), default

    def export(
        self, preset: str, backend: str, precision: str, static: bool, *boxes: float | None
    ) -> Iterator[tuple[str, Update, Update]]:
        """The message, and the Export and Cancel buttons."""
        try:
            name, profile = (None, _ranges(static, boxes)) if preset == CUSTOM else (str(preset), None)
            backend = BACKEND_CHOICES.get(backend, backend)
            job = self._start(Request.parse(self._service.store, name, profile, backend, precision))
        except EngineError as error:
            yield _html.note(str(error), "bad"), *_buttons(busy=False)
        else:
            yield from self._follow(job)

    def rejoin(self) -> Iterator[tuple[str, Update, Update]]:
        """Shows a page that has just loaded the export that is under way."""
        if (job := self._job) is not None and not job.wait(0):
            yield from self._follow(job)
        else:
            yield "", *_buttons(busy=False)

    def cancel(self) -> None:
        if self._job is not None:
            self._job.progress.cancel()

    def delete(self, label: str | None) -> str:
        if not label:
            return _html.note("Choose the engine to delete first.", "bad")
        engine_id = label.rpartition("[")[2].rstrip("]")
        try:
            self._service.remove(engine_id)
        except EngineError as error:
            return _html.note(str(error), "bad")
        return _html.note(f"Deleted engine {engine_id}.", "good")

    def _start(self, request: Request) -> ExportJob:
        with self._starting:
            if self._job is None or self._job.wait(0):
                self._job = ExportJob(self._service, request)
            elif self._job.request != request:
                name = self._job.request.preset.name
                raise EngineError(f'"{name}" is being exported. Reload the page to watch or cancel it.')
            return self._job

    def _follow(self, job: ExportJob) -> Iterator[tuple[str, Update, Update]]:
        while not job.wait(_POLL_SECONDS):
            yield _html.progress(job), *_buttons(busy=True)
        yield self._ending(job), *_buttons(busy=False)

    def _ending(self, job: ExportJob) -> str:
        outcome = job.outcome
        if not isinstance(outcome, Engine):
            return _html.note(str(outcome), "plain" if isinstance(outcome, Cancelled) else "bad")
        text = f"Exported {outcome.preset} for {outcome.family}. {verdict(outcome)}"
        if not self._service.is_switched_on():
            return _html.note(f"{text} {_SWITCHED_OFF}")
        if outcome.status == "ready":
            return _html.note(f"{text} Now generate as always.", "good")
        return _html.note(text, "bad" if outcome.status == "failed" else "plain")


def _buttons(busy: bool) -> tuple[Update, Update]:
    return gr.update(interactive=not busy), gr.update(interactive=busy)


def _ranges(static: bool, boxes: tuple[float | None, ...]) -> dict[str, object]:
    ranges: dict[str, object] = {}
    for index, (axis, title) in enumerate(AXES.items()):
        row = boxes[3 * index : 3 * index + 3]
        values = [row[1]] * 3 if static else list(row)
        if None in values:
            raise EngineError(f'A box for "{title}" under "Advanced" is empty. Type a number in it.')
        ranges[axis] = values
    return ranges
