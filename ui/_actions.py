"""What the tab's controls do. Each method takes their values and returns what to show."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import gradio as gr

from .._apps import doctor
from .._apps.burn import Dump
from .._apps.service import SWITCHED_OFF, Service
from .._base.errors import EngineError
from .._base.precision import Precision
from .._base.presets import CUSTOM, Preset
from .._base.profiles import Profile
from .._base.progress import Progress
from .._models.architecture import Role
from .._runtime.backends import BACKENDS, open_backends
from .._runtime.listing import verdict, what_was_tried
from .._runtime.request import Request
from .._runtime.staleness import entries_here
from .._store.engine import Engine, WeightMode
from .._store.presets import all_presets, find_preset, remove_preset, save_preset, saved_presets
from . import _html, _results, _script, _table
from ._tasks import TaskSlot, View, refusal

AXES = {"width_px": "Width", "height_px": "Height", "batch": "Batch size", "tokens": "Prompt tokens"}
"""The profile's axes in the order of the form. Each has three boxes: minimum, optimum, maximum."""

BACKEND_CHOICES = {"auto": "auto"} | {backend.title: name for name, backend in BACKENDS.items()}
MODEL_CHOICES = {"UNet": "unet", "Transformer": "unet", "ControlNet": "controlnet", "VAE decoder": "vae"}
PRECISION_CHOICES = ["auto", *(each.value for each in Precision)]
WEIGHT_CHOICES = {"auto": "auto", "as inputs": "inputs", "refit": "refit", "baked in": "baked"}

REFRESH_BUTTON, MODEL_BUTTON = "sd_engines_refresh", "sd_engines_show_model"
_SD_UNET_BUTTON = "refresh_sd_unet"
"""A WebUI's own button beside its "SD Unet" setting."""
_WATCH_SECONDS = 3

Update = Any


class Actions:
    def __init__(self, service: Service) -> None:
        self._service = service
        self.table = _table.EngineTable(service)
        self.exports: TaskSlot[str] = TaskSlot("export", str)
        self.benchmarks = TaskSlot("bench", _results.benchmark, keeps_result=True)
        self.comparisons = TaskSlot(
            "compare",
            _results.side_by_side,
            keeps_result=True,
            after_cancel="Any engine that it had finished stays in the table.",
        )
        self.dumps = TaskSlot("dump", _dumped, keeps_result=True)
        self.examinations = TaskSlot("examine", _html.findings, can_cancel=False)

    def watch(self) -> str:
        """Returns the markers that update each part of the page when what it shows has changed."""
        service, entries = self._service, None
        with contextlib.suppress(EngineError):  # `overview` reports it
            entries = service.store.scan()
        model = service.selected_model()
        overview = entries, model, service.is_switched_on(), service.last_picture(), self.table.state()
        return (
            _script.click_on_change(REFRESH_BUTTON, overview)
            + _script.click_on_change(MODEL_BUTTON, model)
            + _script.click_on_change(_SD_UNET_BUTTON, [entry.id for entry in entries or ()])
            + _script.click_after(_script.WATCH_BUTTON, _WATCH_SECONDS, while_shown=True)
        )

    def open_page(self) -> str:
        self.table.forget_deletions()
        return self.watch()

    def overview(self) -> tuple[str, str]:
        """Returns the status lines and the table."""
        service = self._service
        problems, entries = [service.problem(), None if service.is_switched_on() else SWITCHED_OFF], []
        try:
            entries = entries_here(service.store, service.device)
            all_presets(service.store)
        except EngineError as error:
            problems.append(str(error))
        status = "".join(_html.note(problem, "bad") for problem in problems if problem)
        if best := self._best_of(entries):
            status += _html.note(f"With its engine, {best.family} runs at {_table.gain(best)}.", "good")
        if last_picture := service.last_picture():
            status += _html.note(last_picture)
        return status, self.table.html(entries)

    def show_model(self, *chosen: str) -> list[Update]:
        """Offers only what the selected model and this machine can do.

        It takes and updates the preset, the model, the back end, the precision and the weights. Then it
        updates the sections for the speed modes and the Burn dump.
        """
        model = self._service.selected_model()
        offers = (self._preset_names(), model.components, *self._runtime_choices())
        return [
            *(
                gr.update(choices=list(choices), value=value if value in choices else choices[0])
                for choices, value in zip(offers, chosen, strict=True)
            ),
            gr.update(visible=model.makes_images),
            gr.update(visible=model.can_be_dumped),
        ]

    def pick_preset(self, name: str) -> list[Update]:
        """Returns what the preset serves, the "static" switch, and the boxes."""
        if name == CUSTOM:
            return ['<p>Serves the ranges under "Advanced".</p>', *[gr.update()] * (1 + 3 * len(AXES))]
        try:
            profile = self._preset(name).profile_for(self._service.selected_model().is_xl)
        except EngineError as error:
            return [_html.note(str(error), "bad"), *[gr.update()] * (1 + 3 * len(AXES))]
        boxes = (value for axis in AXES for value in getattr(profile, axis))
        return [_html.serves(profile), profile.is_static, *boxes]

    def pick_weights(self, weights: str) -> Update:
        """Shows the box for LoRAs only where they are baked in."""
        return gr.update(visible=self._bakes_loras(weights))

    def save_preset(self, name: str, static: bool, *boxes: float | None) -> tuple[str, Update]:
        try:
            preset = save_preset(self._service.store, name, Profile.from_json(_ranges(static, boxes)))
        except EngineError as error:
            return _html.note(str(error), "bad"), gr.update()
        chosen = gr.update(choices=self._preset_names(), value=preset.name)
        return _html.note(f'Saved the preset "{preset.name}".', "good"), chosen

    def remove_preset(self, name: str) -> tuple[str, Update]:
        try:
            remove_preset(self._service.store, str(name))
        except EngineError as error:
            return _html.note(str(error), "bad"), gr.update()
        names = self._preset_names()
        default = gr.update(choices=names, value=names[0])
        return _html.note(f'Removed the preset "{name}". Its engines stay.', "good"), default

    def export(
        self,
        preset: str,
        model: str,
        backend: str,
        precision: str,
        weights: str,
        loras: str,
        static: bool,
        *boxes: float | None,
    ) -> View:
        try:
            request = Request.parse(
                self._service.store,
                profile=_ranges(static, boxes) if preset == CUSTOM else None,
                backend=BACKEND_CHOICES.get(backend, backend),
                precision=precision,
                weights=WEIGHT_CHOICES.get(weights, weights),
                model=MODEL_CHOICES.get(model, model),
                loras=loras if self._bakes_loras(weights) else "",
            )
            if preset != CUSTOM:
                request = replace(request, preset=self._preset(preset))
        except EngineError as error:
            return refusal(str(error))
        work = partial(self._build, "Exported", partial(self._service.export, request))
        return self.exports.start("export", request, request.preset.name, work)

    def rebuild(self, engine_id: str) -> View:
        try:
            name = self._service.store.described(engine_id).name
        except EngineError as error:
            return refusal(str(error))
        work = partial(self._build, "Rebuilt", partial(self._service.rebuild, engine_id))
        return self.exports.start("rebuild", engine_id, name, work)

    def delete(self, engine_id: str) -> tuple[str, str]:
        self.table.delete(engine_id)
        return self.overview()

    def bench(self, with_compile: bool) -> View:
        work = partial(self._service.bench, with_compile=with_compile)
        return self.benchmarks.start("benchmark", with_compile, None, work)

    def compare(self, prompt: str) -> View:
        if not (prompt or "").strip():
            return refusal("Type a prompt first.")
        return self.comparisons.start("comparison", prompt, prompt, partial(self._service.compare, prompt))

    def dump(self) -> View:
        return self.dumps.start("dump", None, None, self._service.dump)

    def examine(self) -> View:
        def run_doctor(progress: Progress) -> list[doctor.Finding]:
            progress.report(0, "Trying the driver, torch and each runtime")
            return list(doctor.run_checks(str(self._service.device)))

        return self.examinations.start("doctor", None, None, run_doctor)

    def _build(self, verb: str, build: Callable[[Progress], Engine], progress: Progress) -> str:
        engine = build(progress)
        text = f"{verb} {engine.name}. "
        if engine.status == "ready":
            text += f"It runs at {_table.gain(engine)}."
        else:
            text += verdict(engine)
        if engine.status == "failed":
            return _html.note(text + what_was_tried(engine), "bad")
        conditions = self._service.conditions_of_use(engine)
        text += " " + (" ".join(conditions) or "Now generate as always.")
        is_in_use = engine.status == "ready" and not conditions
        return _html.note(text + what_was_tried(engine), "good" if is_in_use else "plain")

    def _best_of(self, entries: Sequence[_table.Entry]) -> Engine | None:
        """Returns the exact engine that gains most for the selected model's family."""
        family = self._service.selected_model().family
        ready = (
            each
            for each in entries
            if isinstance(each, Engine) and each.status == "ready" and each.role is Role.DENOISER
            if family in (None, each.family) and not each.recipe.precision.is_quantised
        )
        return max(ready, key=lambda engine: engine.proven_speedup, default=None)

    def _preset(self, name: str) -> Preset:
        offered = (each for each in self._service.selected_model().presets if each.name == name)
        return next(offered, None) or find_preset(self._service.store, str(name))

    def _preset_names(self) -> list[str]:
        presets = list(self._service.selected_model().presets)
        with contextlib.suppress(EngineError):  # `overview` reports it
            presets += saved_presets(self._service.store)
        return [*(preset.name for preset in presets), CUSTOM]

    def _runtime_choices(self) -> tuple[list[str], list[str], list[str]]:
        """Returns the choices of back end, precision and weights that work on this machine."""
        try:
            backends = open_backends("auto", self._service.device)
        except EngineError:  # `overview` reports it
            backends = []
        names = {"auto", *(backend.name for backend in backends)}
        precisions = {"auto", *(each.value for backend in backends for each in backend.precisions)}
        modes = {"auto", *(each.value for backend in backends for each in backend.weight_modes)}
        return (
            [title for title, name in BACKEND_CHOICES.items() if name in names],
            [each for each in PRECISION_CHOICES if each in precisions],
            [title for title, mode in WEIGHT_CHOICES.items() if mode in modes],
        )

    def _bakes_loras(self, weights: str) -> bool:
        is_baked = WEIGHT_CHOICES.get(weights) == WeightMode.BAKED
        return is_baked and self._service.selected_model().takes_lora_tags


def _dumped(dump: Dump) -> str:
    return _html.note(str(dump), "good")


def _ranges(static: bool, boxes: tuple[float | None, ...]) -> dict[str, object]:
    ranges: dict[str, object] = {}
    for index, (axis, title) in enumerate(AXES.items()):
        row = boxes[3 * index : 3 * index + 3]
        values = [row[1]] * 3 if static else list(row)
        if None in values:
            raise EngineError(
                f'A box for "{title}" under "Advanced" is empty.', remedy="Type a number in it."
            )
        ranges[axis] = values
    return ranges
