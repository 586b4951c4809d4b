"""Lays the tab out, and wires its controls to `Actions`."""

import gradio as gr

from .._apps.service import Service
from .._base.presets import CUSTOM, DEFAULT
from .._runtime.build_queue import BuildQueue
from . import _html, _results, _script, _table
from ._actions import AXES, MODEL_BUTTON, REFRESH_BUTTON, Actions
from ._builds import add_builds
from ._controls import TaskButtons, dropdown, event, hidden_button, text

INTRODUCTION = (
    'Pick a preset, click "Export Engine", then generate as always. One engine serves every checkpoint '
    "of the same kind as the selected one, with any LoRA."
)
_WEIGHTS = (
    'On "auto", an export tries each back end until an engine is right and faster than PyTorch. Weights '
    '"as inputs" serve every checkpoint and LoRA. "refit" (TensorRT) copies them into the engine as it '
    'loads. "baked in" serves only the selected checkpoint with one set of LoRAs.'
)
_BENCHMARK = (
    "Times every kind of engine against PyTorch, on the selected checkpoint. It takes several minutes, "
    "other jobs wait for it, and your engines stay as they are."
)
_MODES = (
    "A step cache and INT8 are faster still, and change the image a little. This generates your prompt in "
    "each mode. It exports the two engines that it needs, which takes some minutes; they stay for you to use."
)
_BURN = (
    "Writes the selected SD 1.x checkpoint as the tree of .npy files that stable-diffusion-burn loads: about "
    "4.3 GB, in a folder beside the engines. It takes the checkpoint's own file, with no LoRA or other VAE."
)
_DOCTOR = (
    "Tries the driver, the GPU, torch and each runtime, and gives the command that fixes what is broken."
)


def build_tab(
    service: Service, introduction: str = INTRODUCTION, builds: BuildQueue | None = None
) -> gr.Blocks:
    """Builds the tab. `builds` is the queue of a host that builds missing engines by itself."""
    with gr.Blocks(analytics_enabled=False) as blocks:
        _Tab(Actions(service), blocks, introduction, builds)
    for component in blocks.blocks.values():
        # A WebUI would bring back the values of its first start from ui-config.json.
        component.do_not_save_to_config = True
    return blocks


class _Tab:
    """The dropdowns get their choices when a page loads, since those depend on the selected model."""

    def __init__(
        self, actions: Actions, blocks: gr.Blocks, introduction: str, builds: BuildQueue | None
    ) -> None:
        self._actions, self._blocks = actions, blocks
        text(f"{_html.STYLE}{_table.STYLE}{_results.STYLE}<p>{introduction}</p>")
        self.status = text(name="status")
        with gr.Row(equal_height=False):
            with gr.Column(min_width=280):
                self.preset = dropdown("Preset", [DEFAULT.name])
                self.serves = text(name="serves")
                self.export = TaskButtons(actions.exports, "Export Engine", is_primary=True)
                self.message = text(name="message")
            with gr.Column(min_width=280), _section("Advanced"):
                self._lay_out_runtime()
                self._lay_out_ranges()
        text("<h3>Your engines</h3>")
        if builds:
            add_builds(builds, blocks)
        self.table = text(name="table")
        with _section("Speed modes") as self.modes_section:
            self._add_modes()
        with _section("Benchmark"):
            self._add_benchmark()
        with _section("Burn dump", visible=False) as self.dump_section:
            text(f"<p>{_BURN}</p>")
            TaskButtons(actions.dumps, "Dump checkpoint").wire(blocks, actions.dump, [], text(name="dumped"))
        with _section("Doctor"):
            text(f"<p>{_DOCTOR}</p>")
            examine = TaskButtons(actions.examinations, "Run doctor")
            examine.wire(blocks, actions.examine, [], text(name="findings"))
        self._wire_form()
        self._wire_engines()

    def _lay_out_runtime(self) -> None:
        with gr.Row():
            self.model = dropdown("Model", ["UNet"])
            self.backend = dropdown("Back end", ["auto"])
        with gr.Row():
            self.precision = dropdown("Precision", ["auto"])
            self.weights = dropdown("Weights", ["auto"])
        self.loras = gr.Textbox(
            label="LoRAs to bake in",
            placeholder="As in a prompt: <lora:name:0.7>. Leave it empty for the checkpoint alone.",
            max_lines=1,
            visible=False,
            elem_id="sd_engines_loras",
        )
        text(_html.legend(_WEIGHTS))

    def _lay_out_ranges(self) -> None:
        self.static = gr.Checkbox(label="Static: one value for each", elem_id="sd_engines_static")
        self.boxes: list[gr.Number] = []
        for title in AXES.values():
            with gr.Row():
                for part in ("minimum", "optimum", "maximum"):
                    self.boxes.append(gr.Number(label=f"{title}, {part}", min_width=80, interactive=True))
        self.name = gr.Textbox(label="Name for these ranges", max_lines=1)
        with gr.Row():
            self.save = gr.Button("Save as preset", min_width=130, elem_id="sd_engines_save")
            self.remove_preset = gr.Button("Remove preset", min_width=130, elem_id="sd_engines_forget")
        self.saved = text(name="saved")

    def _add_modes(self) -> None:
        text(f"<p>{_MODES}</p>")
        prompt = gr.Textbox(label="Prompt to compare", max_lines=1, elem_id="sd_engines_trial")
        compare = TaskButtons(self._actions.comparisons, "Compare")
        compare.wire(self._blocks, self._actions.compare, [prompt], text(name="modes"))

    def _add_benchmark(self) -> None:
        text(f"<p>{_BENCHMARK}</p>")
        label = "Time torch.compile too, which can take many minutes to compile"
        with_compile = gr.Checkbox(label=label, elem_id="sd_engines_with_compile")
        bench = TaskButtons(self._actions.benchmarks, "Run benchmark")
        bench.wire(self._blocks, self._actions.bench, [with_compile], text(name="race"))

    def _wire_form(self) -> None:
        actions, ranges = self._actions, [self.static, *self.boxes]
        choices = [self.preset, self.model, self.backend, self.precision, self.weights]
        self._export_view = self.export.wire(
            self._blocks, actions.export, [*choices, self.loras, *ranges], self.message
        )
        show_preset = event(actions.pick_preset, [self.preset], [self.serves, *ranges])
        show_model = event(actions.show_model, choices, [*choices, self.modes_section, self.dump_section])
        hidden_button(MODEL_BUTTON).click(**show_model).then(**show_preset)
        self.preset.change(**show_preset)
        self.weights.change(**event(actions.pick_weights, [self.weights], [self.loras]))
        for control in ranges:
            control.input(**event(lambda: CUSTOM, [], [self.preset]))
        ends = [box for index, box in enumerate(self.boxes) if index % 3 != 1]
        self.static.change(**event(lambda on: [gr.update(visible=not on) for _ in ends], [self.static], ends))
        self.save.click(**event(actions.save_preset, [self.name, *ranges], [self.saved, self.preset]))
        self.remove_preset.click(**event(actions.remove_preset, [self.preset], [self.saved, self.preset]))

    def _wire_engines(self) -> None:
        actions, overview = self._actions, [self.status, self.table]
        markers = gr.HTML(elem_id="sd_engines_markers", elem_classes=["sd-engines-markers"])
        watch = event(actions.watch, [], [markers])
        self._blocks.load(**event(None, script=_script.SCRIPT))
        self._blocks.load(**event(actions.open_page, [], [markers]))
        hidden_button(_script.WATCH_BUTTON).click(**watch)
        hidden_button(REFRESH_BUTTON).click(**event(actions.overview, [], overview))

        chosen = [gr.Textbox(visible=False)]
        delete = event(actions.delete, chosen, overview, _script.CHOSEN_ENGINE)
        hidden_button(_table.DELETE_BUTTON).click(**delete).then(**watch)
        rebuild = event(actions.rebuild, chosen, self._export_view, _script.CHOSEN_ENGINE)
        hidden_button(_table.REBUILD_BUTTON).click(**rebuild)


def _section(title: str, visible: bool = True) -> gr.Accordion:
    element_id = f"sd_engines_{title.lower().replace(' ', '_')}"
    return gr.Accordion(title, open=False, visible=visible, elem_id=element_id)
