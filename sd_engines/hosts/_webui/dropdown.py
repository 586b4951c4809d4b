"""Our entries in the "SD Unet" setting, its X/Y/Z axis, and what its value asks of the router."""

import contextlib
import re
from pathlib import Path
from typing import Any

from modules import script_callbacks, scripts, sd_unet, shared

from ..._apps.service import SWITCHED_OFF
from ..._base.errors import EngineError, on_one_line
from ..._base.precision import Precision
from ..._base.presets import DEFAULT
from ..._models.architecture import Role
from ..._runtime.dispatch import Choice
from ..._store.engine import Engine, WeightMode
from ..._store.store import Store

AUTOMATIC = "Automatic"
ALWAYS = "Engines (always)"
_ENGINE_LABEL = re.compile(r"Engine: .* \[(\w+)\]", re.DOTALL)


class Option(sd_unet.SdUnetOption):  # type: ignore[misc]
    def __init__(self, label: str) -> None:
        self.label = on_one_line(label)


def options(store: Store) -> list[Option]:
    labels = [ALWAYS]
    with contextlib.suppress(EngineError):  # the tab reports an unreadable store
        # A job's patches decide among the engines with graph options, so there is no need to name one.
        plain = (engine for engine in store.engines() if not engine.recipe.options)
        labels += sorted(engine.label for engine in plain if engine.role is Role.DENOISER)
    return list(map(Option, labels))


def is_switched_on() -> bool:
    """False when the setting asks for PyTorch, or for another extension's UNet."""
    setting = str(shared.opts.sd_unet)
    is_ours = setting in (AUTOMATIC, ALWAYS) or _ENGINE_LABEL.fullmatch(setting) is not None
    return is_ours and sd_unet.current_unet is None


def current_choice(precision: Precision) -> Choice:
    setting = str(shared.opts.sd_unet)
    named = _ENGINE_LABEL.fullmatch(setting)
    engine_id = named[1] if named else None
    return Choice(precision, any_precision=True, only_faster=setting == AUTOMATIC, engine_id=engine_id)


def refresh(removed_id: str | None = None) -> None:
    sd_unet.list_unets()
    named = _ENGINE_LABEL.fullmatch(str(shared.opts.sd_unet))
    if named and named[1] == removed_id and not shared.cmd_opts.freeze_settings:
        shared.opts.set("sd_unet", AUTOMATIC)
        shared.opts.save(shared.config_filename)


def follow_the_store(store: Store) -> None:
    """Keeps the setting, and its dropdown in each open page, from naming an engine that is gone."""

    def mend_setting() -> None:
        if (current := _current_label(store, str(shared.opts.sd_unet))) != shared.opts.sd_unet:
            with contextlib.suppress(AssertionError):  # the WebUI's answer if settings are frozen
                shared.opts.set("sd_unet", current)

    def after_component(component: Any, **_: object) -> None:
        if (element_id := getattr(component, "elem_id", None)) == "setting_sd_unet":
            dropdowns[:] = [component]
        elif element_id == "refresh_sd_unet" and dropdowns:
            # The tab clicks this button of the WebUI's, which by itself would update only the choices.
            setting = dropdowns.pop()
            component.click(updated, setting, setting, show_progress="hidden", queue=False, api_name=False)

    def updated(shown: object) -> Any:
        import gradio as gr

        if (current := _current_label(store, str(shown))) == str(shown):
            return gr.update()
        return gr.update(value=current)

    dropdowns: list[Any] = []
    mend_setting()
    script_callbacks.on_after_component(after_component)
    if shared.opts.data_labels["sd_unet"].onchange is None:
        shared.opts.onchange("sd_unet", mend_setting, call=False)


def _current_label(store: Store, setting: str) -> str:
    """An earlier release's label becomes today's, and the label of a deleted engine "Automatic"."""
    if (named := _ENGINE_LABEL.fullmatch(setting)) is None:
        return setting
    if (entry := store.find(named[1])) is None:
        return AUTOMATIC
    return on_one_line(entry.label) if isinstance(entry, Engine) else setting


def conditions_of_use(engine: Engine, precision: Precision) -> list[str]:
    """Says what the user must do for an image to run on the engine. `precision` is the loaded UNet's."""
    if not is_switched_on():
        return [SWITCHED_OFF]
    recipe, choice, conditions = engine.recipe, current_choice(precision), []
    if engine.role is Role.DENOISER and choice.engine_id != engine.id:
        if recipe.precision.is_quantised and recipe.precision is not precision:
            conditions.append(
                f'To use it, set "Precision" to {recipe.precision} under a job\'s "Speed modes".'
            )
        elif recipe.precision is not precision:
            conditions.append(f'The WebUI computes in {precision}, so choose it under "SD Unet" to use it.')
        elif choice.engine_id:
            conditions.append('"SD Unet" names another engine, so set that to "Automatic".')
    if engine.status == "slower" and choice.only_faster:
        conditions.append(f'To use it anyway, set "SD Unet" to "{ALWAYS}".')
    if recipe.weights is WeightMode.BAKED:
        conditions.append("It runs only this checkpoint, with exactly the LoRAs that are baked in.")
    if engine.preset != DEFAULT.name:
        conditions.append(f"It serves only {recipe.profile.size_text}.")
    if engine.role is Role.CONTROLNET:
        conditions.append("It runs when a ControlNet unit is enabled.")
    return conditions


AXIS = "[Engines] SD Unet"
_COST = 0.9
"""The plot changes a costly axis least often. A checkpoint costs 1."""


def add_axis(store: Store) -> None:
    def choices() -> list[str]:
        return ["None", AUTOMATIC, *(option.label for option in options(store))]

    def setting_for(value: str) -> str:
        """An engine's id will do for its label, which has commas. So will an earlier release's label."""
        named = _ENGINE_LABEL.fullmatch(value)
        for choice in choices():
            if value == choice or choice.endswith(f"[{named[1] if named else value}]"):
                return choice
        raise ValueError(f"The axis {AXIS} has no value {value!r}. Use one of: {'; '.join(choices())}")

    def apply(job: Any, value: str, _values: list[str]) -> None:
        shared.opts.data.setdefault("sd_unet", shared.opts.sd_unet)  # or else the last cell's would stay
        job.override_settings["sd_unet"] = setting_for(value)

    def confirm(_job: Any, values: list[str]) -> None:
        for value in values:
            setting_for(value)

    for plot in (each.module for each in scripts.scripts_data if Path(each.path).name == "xyz_grid.py"):
        if all(option.label != AXIS for option in plot.axis_options):
            plot.axis_options.append(
                plot.AxisOption(AXIS, str, apply, confirm=confirm, cost=_COST, choices=choices)
            )
