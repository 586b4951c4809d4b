"""Lays the tab out, and wires its controls to `Actions`."""

from typing import Any

import gradio as gr

from .._presets import CUSTOM, DEFAULT
from .._service import Service
from . import _html
from ._actions import AXES, BACKEND_CHOICES, Actions

_INTRODUCTION = (
    'Pick a preset, click "Export Engine", then generate as always. One engine serves every checkpoint '
    "of the same kind as the selected one. Whatever it cannot do runs on PyTorch, as before."
)
_QUIET: dict[str, Any] = {"show_progress": "hidden", "api_name": False}
_SCRIPT_ARGUMENT = "_js" if gr.__version__.startswith("3.") else "js"

# Gradio tells a tab nothing when it is opened, which is when the last picture is news.
_REFRESH_WHEN_SHOWN = """() => {
    const button = (window.gradioApp?.() ?? document).querySelector("#sd_engines_refresh");
    const tab = button?.closest(".tabitem");
    if (!tab) return [];
    let wasShown = tab.style.display !== "none";
    new MutationObserver(() => {
        const isShown = tab.style.display !== "none";
        if (isShown && !wasShown) button.click();
        wasShown = isShown;
    }).observe(tab, {attributeFilter: ["style"]});
    return [];
}"""


def build_tab(service: Service, has_queue: bool = True) -> gr.Blocks:
    """Without Gradio's queue there is no progress to show, and an export answers when it is done."""
    actions = Actions(service)
    with gr.Blocks(analytics_enabled=False) as blocks:
        tab = _Tab(actions.preset_names())
        tab.wire(actions, blocks, has_queue)
    for component in blocks.blocks.values():
        # A WebUI would bring back the values of its first start from ui-config.json.
        component.do_not_save_to_config = True
    return blocks


class _Tab:
    def __init__(self, preset_names: list[str]) -> None:
        gr.HTML(f"{_html.STYLE}<p>{_INTRODUCTION}</p>")
        self.status = gr.HTML(elem_id="sd_engines_status")
        with gr.Row(equal_height=False):
            with gr.Column():
                self._lay_out_export(preset_names)
            with gr.Column(), gr.Accordion("Advanced", open=False, elem_id="sd_engines_advanced"):
                self._lay_out_ranges()
        self._lay_out_engines()

    def _lay_out_export(self, preset_names: list[str]) -> None:
        with gr.Row():
            self.preset = _dropdown("Preset", preset_names, DEFAULT.name, scale=2)
            self.backend = _dropdown("Back end", list(BACKEND_CHOICES), "auto")
            self.precision = _dropdown("Precision", ["auto", "fp16", "fp32"], "auto")
        self.serves = gr.HTML(elem_id="sd_engines_serves")
        with gr.Row():
            self.export = gr.Button("Export Engine", variant="primary", scale=3, elem_id="sd_engines_export")
            self.cancel = gr.Button("Cancel", interactive=False, elem_id="sd_engines_cancel")
        self.message = gr.HTML(elem_id="sd_engines_message")

    def _lay_out_ranges(self) -> None:
        self.static = gr.Checkbox(label="Static: one value for each", elem_id="sd_engines_static")
        self.boxes: list[gr.Number] = []
        for title in AXES.values():
            with gr.Row():
                for part in ("minimum", "optimum", "maximum"):
                    self.boxes.append(gr.Number(label=f"{title}, {part}", min_width=100, interactive=True))
        with gr.Row():
            self.name = gr.Textbox(label="Name for these ranges", max_lines=1, scale=2)
            self.save = gr.Button("Save as preset", elem_id="sd_engines_save")

    def _lay_out_engines(self) -> None:
        gr.HTML("<h3>Your engines</h3>")
        self.table = gr.HTML(elem_id="sd_engines_table")
        with gr.Row():
            self.doomed = _dropdown("Engine to delete", [], None, scale=4)
            self.delete = gr.Button("Delete", elem_id="sd_engines_delete")
            self.refresh = gr.Button("Refresh", elem_id="sd_engines_refresh")
        self.deleted = gr.HTML(elem_id="sd_engines_deleted")

    def wire(self, actions: Actions, blocks: gr.Blocks, has_queue: bool) -> None:
        ranges = [self.static, *self.boxes]
        overview: dict[str, Any] = {
            "fn": actions.overview,
            "outputs": [self.status, self.table, self.doomed],
            **_QUIET,
        }
        show_preset: dict[str, Any] = {
            "fn": actions.pick_preset,
            "inputs": self.preset,
            "outputs": [self.serves, *ranges],
            **_QUIET,
        }

        blocks.load(**overview).then(**show_preset)
        blocks.load(lambda: gr.update(choices=actions.preset_names()), None, self.preset, **_QUIET)
        blocks.load(None, **{_SCRIPT_ARGUMENT: _REFRESH_WHEN_SHOWN}, **_QUIET)
        self.refresh.click(**overview).then(**show_preset)

        self.preset.change(**show_preset)
        for control in ranges:
            control.input(lambda: CUSTOM, None, self.preset, **_QUIET)
        ends = [box for index, box in enumerate(self.boxes) if index % 3 != 1]
        self.static.change(lambda on: [gr.update(visible=not on) for _ in ends], self.static, ends, **_QUIET)
        self.save.click(actions.save_preset, [self.name, *ranges], [self.message, self.preset], **_QUIET)

        form = [self.preset, self.backend, self.precision, *ranges]
        export = actions.export if has_queue else lambda *values: [*actions.export(*values)][-1]
        self.export.click(export, form, [self.message, self.export, self.cancel], **_QUIET).then(**overview)
        self.cancel.click(actions.cancel, queue=False, **_QUIET)
        self.delete.click(actions.delete, self.doomed, self.deleted, **_QUIET).then(**overview)


def _dropdown(label: str, choices: list[str], value: str | None, scale: int = 1) -> gr.Dropdown:
    element_id = f"sd_engines_{label.lower().replace(' ', '_')}"
    return gr.Dropdown(
        choices, value=value, label=label, scale=scale, min_width=120, interactive=True, elem_id=element_id
    )
