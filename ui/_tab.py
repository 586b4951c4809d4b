"""Lays the tab out, and wires its controls to `Actions`."""

from collections.abc import Callable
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
            self.save = gr.Button("Save as preset", min_width=100, elem_id="sd_engines_save")
            self.forget = gr.Button("Remove preset", min_width=100, elem_id="sd_engines_forget")

    def _lay_out_engines(self) -> None:
        gr.HTML("<h3>Your engines</h3>")
        self.table = gr.HTML(elem_id="sd_engines_table")
        with gr.Row():
            self.doomed = _dropdown("Engine to delete", [], None, scale=4)
            self.delete = gr.Button("Delete", elem_id="sd_engines_delete")
            self.refresh = gr.Button("Refresh", elem_id="sd_engines_refresh")

    def wire(self, actions: Actions, blocks: gr.Blocks, has_queue: bool) -> None:
        ranges = [self.static, *self.boxes]
        overview = _event(actions.overview, [], [self.status, self.table, self.doomed])
        show_preset = _event(actions.pick_preset, [self.preset], [self.serves, *ranges])

        blocks.load(**overview).then(**show_preset)
        blocks.load(**_event(lambda: gr.update(choices=actions.preset_names()), [], [self.preset]))
        blocks.load(**_event(None, [], []), **{_SCRIPT_ARGUMENT: _REFRESH_WHEN_SHOWN})
        self.refresh.click(**overview).then(**show_preset)
        self.delete.click(**_event(actions.delete, [self.doomed], [self.message])).then(**overview)

        self.preset.change(**show_preset)
        for control in ranges:
            control.input(**_event(lambda: CUSTOM, [], [self.preset]))
        ends = [box for index, box in enumerate(self.boxes) if index % 3 != 1]
        self.static.change(
            **_event(lambda on: [gr.update(visible=not on) for _ in ends], [self.static], ends)
        )
        self.save.click(**_event(actions.save_preset, [self.name, *ranges], [self.message, self.preset]))
        self.forget.click(**_event(actions.remove_preset, [self.preset], [self.message, self.preset]))

        form = [self.preset, self.backend, self.precision, *ranges]
        progress = [self.message, self.export, self.cancel]
        export = actions.export if has_queue else lambda *values: [*actions.export(*values)][-1]
        self.export.click(**_event(export, form, progress)).then(**overview)
        self.cancel.click(**_event(actions.cancel, [], []), queue=False)
        if has_queue:
            blocks.load(**_event(actions.rejoin, [], progress)).then(**overview)


def _event(function: Callable[..., object] | None, inputs: list[Any], outputs: list[Any]) -> dict[str, Any]:
    return {
        "fn": function,
        "inputs": inputs,
        "outputs": outputs,
        "show_progress": "hidden",
        "api_name": False,
    }


def _dropdown(label: str, choices: list[str], value: str | None, scale: int = 1) -> gr.Dropdown:
    element_id = f"sd_engines_{label.lower().replace(' ', '_')}"
    return gr.Dropdown(
        choices, value=value, label=label, scale=scale, min_width=120, interactive=True, elem_id=element_id
    )
