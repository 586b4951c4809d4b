"""The script that gives txt2img, img2img and their API routes the controls for the speed modes."""

from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

from modules import paths, processing, scripts, shared

from ..._runtime.step_cache.schedule import OFF
from .._server.report import EXACT, MODE_FIELDS, mode_fields
from . import dropdown, step_cache
from .adapter import Adapter
from .pasting import FIELDS, pasted_values
from .speed_modes import FROM_SETTINGS, PRECISIONS, SAME, SpeedModes, lend_to_inner_jobs, modes_of, set_modes

_HEADING = "Speed modes"


class SpeedModeControls(scripts.Script):  # type: ignore[misc]
    adapter: ClassVar[Adapter]
    """The WebUI makes the script's instances itself, so `register_callbacks` sets this."""

    def title(self) -> str:
        return "SD Engines"

    def show(self, is_img2img: bool) -> object:
        return scripts.AlwaysVisible

    def ui(self, is_img2img: bool) -> list[Any]:
        import gradio as gr

        prefix = f"{'img2img' if is_img2img else 'txt2img'}_sd_engines"

        def radio(label: str, choices: list[str], info: str | None = None) -> Any:
            elem_id = f"{prefix}_{label.lower().replace(' ', '_')}"
            return gr.Radio(choices, value=choices[0], label=label, info=info, elem_id=elem_id)

        with gr.Accordion(_HEADING, open=False, elem_id=f"{prefix}_speed_modes") as accordion:
            with gr.Row():
                cache = radio(
                    "Step cache",
                    [FROM_SETTINGS, *step_cache.NAMES],
                    "Reuses the UNet's inner blocks on some steps. The image changes a little.",
                )
                precision = radio(
                    "Precision",
                    [FROM_SETTINGS, *PRECISIONS],
                    "The first int8 or fp8 image of an architecture waits for an engine's export.",
                )
            with gr.Row(visible=not is_img2img):
                hires_cache = radio("Hires step cache", [SAME, *step_cache.NAMES])
                hires_precision = radio("Hires precision", [SAME, *PRECISIONS])
            schedule = gr.Textbox(
                "",
                label="Custom schedule",
                placeholder=f"{step_cache.EXAMPLE_SCHEDULE}, or empty for the one in the settings",
                max_lines=1,
                elem_id=f"{prefix}_custom_schedule",
            )
            engine_ids = gr.Textbox("", label="Preferred engines", visible=False)
        radios = [cache, precision] if is_img2img else [cache, precision, hires_cache, hires_precision]
        for each in radios:
            each.change(
                lambda *values: gr.update(label=heading(*values)),
                radios,
                accordion,
                queue=False,
                show_progress="hidden",
            )
        controls = [cache, precision, hires_cache, hires_precision, schedule, engine_ids]
        self.infotext_fields = list(map(self._paste_field, controls, FIELDS))
        return controls

    def setup(self, p: Any, *arguments: object) -> None:
        """An API request's own `override_settings` outrank its infotext, which arrives as arguments."""
        modes = SpeedModes.parse(*arguments)
        if step_cache.SETTING in p.override_settings:
            modes = replace(modes, step_cache=FROM_SETTINGS)
        if step_cache.SCHEDULE_SETTING in p.override_settings:
            modes = replace(modes, custom_schedule="")
        set_modes(p, modes)

    def process_batch(self, p: Any, *_arguments: object, **_batch: object) -> None:
        """The WebUI writes the infotext for its restore button next, before anything has run."""
        modes = modes_of(p)
        lend_to_inner_jobs(modes)
        self._saved_fields: dict[str, str] = {}
        for name in MODE_FIELDS:
            p.extra_generation_params.pop(name, None)
        if not dropdown.is_switched_on():
            return
        passes = [modes, modes.of_pass(is_hires=True)] if getattr(p, "enable_hr", False) else [modes]
        self._saved_fields = mode_fields(*(each.lossy_modes(self.adapter.store) for each in passes))
        p.extra_generation_params.update(self._saved_fields)

    def postprocess_batch(self, p: Any, *_arguments: object, batch_number: int, **_batch: object) -> None:
        """Corrects the restore button's infotext if a mode that was chosen did not run."""
        ran = {name: value for name, value in p.extra_generation_params.items() if name in MODE_FIELDS}
        if batch_number == 0 and ran != self._saved_fields and not shared.cmd_opts.no_prompt_history:
            infotext = processing.Processed(p, []).infotext(p, 0)
            Path(paths.data_path, "params.txt").write_text(infotext, encoding="utf-8")

    def _paste_field(self, control: Any, name: str) -> Any:
        """The page reads a field by its name, after `on_infotext_pasted`. The API calls its function."""
        from modules.infotext_utils import PasteField

        field = PasteField(control, name)
        field.function = lambda infotext: pasted_values(infotext, self.adapter.store).get(name)
        return field


def heading(cache: str, precision: str, *hires: str) -> str:
    """Names the lossy modes that are chosen, which a paste may do while the accordion is closed."""
    chosen = [cache, precision, *(f"hires {each}" for each in hires if each != SAME)]
    shown = [each for each in chosen if each not in (FROM_SETTINGS, OFF, EXACT)]
    return f"{_HEADING}: {', '.join(shown)}" if shown else _HEADING
