"""The tab in a browser, on whichever Gradio is installed, around the stand-in WebUI."""

import re
import threading
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from sd_engines._apps.bench.contenders import named
from sd_engines._apps.bench.quality import Sample
from sd_engines._apps.bench.run import run_benchmark
from sd_engines._apps.burn import tree
from sd_engines._apps.doctor import Finding
from sd_engines._base.errors import BuildFailed
from sd_engines._base.precision import Precision
from sd_engines._base.presets import BUILT_IN
from sd_engines._base.profiles import CallShape
from sd_engines._base.progress import Progress
from sd_engines._models.architecture import Role
from sd_engines._runtime.request import Request
from sd_engines._store.presets import all_presets
from tests.apps.burn import reader, small
from tests.store.kinds import cut_short, largest_file
from tests.support import models
from tests.support.browser import Tab, open_page, outcome_of
from tests.support.engines import SMALL, bind
from tests.support.stale import export_stale

gr = pytest.importorskip("gradio")

TINY = CallShape(2, 8, 8, 77)


def lay_out_sd_unet(host):
    """The setting as a WebUI lays it out. Its button refreshes only the choices."""

    def choices():
        host.modules.sd_unet.list_unets()
        return ["Automatic", *(option.label for option in host.options), "None"]

    setting = gr.Dropdown(choices(), value=host.opts.sd_unet, elem_id="setting_sd_unet")
    host.callbacks.fire("on_after_component", setting)
    host.callbacks.fire("on_after_component", refresh := gr.Button(elem_id="refresh_sd_unet"))
    # Gradio 4 makes a copy of a component to update it, of which a WebUI also tells its extensions.
    host.callbacks.fire("on_after_component", gr.Dropdown(elem_id="setting_sd_unet", render=False))
    refresh.click(lambda: gr.update(choices=choices()), [], [setting])


def select(host, file):
    host.modules.sd_models.checkpoint_aliases[file.name] = SimpleNamespace(filename=str(file))
    host.opts.sd_model_checkpoint = file.name


def export(service, **fields):
    return service.export(Request.parse(service.store, profile=SMALL, **fields), Progress())


@pytest.fixture
def tab(host, unet):
    [[(blocks, title, _)]] = host.callbacks.fire("on_ui_tabs")
    with gr.Blocks(analytics_enabled=False) as demo, gr.Tabs():
        with gr.Tab("txt2img"):
            gr.Textbox()
        with gr.Tab(title):
            blocks.render()
        with gr.Tab("Settings"):
            lay_out_sd_unet(host)
    demo.queue()
    _, url, _ = demo.launch(server_name="127.0.0.1", prevent_thread_lock=True, quiet=True)
    with open_page(url.rstrip("/")) as page:
        yield Tab(page)
    demo.close()


@pytest.mark.slow
@pytest.mark.field_case("Delete takes an engine off the disk and out of every list")
def test_a_user_saves_a_preset_cancels_exports_generates_and_deletes(tab, host, adapter, reference):
    tab.open()
    tab.wait_for("table", "No engines yet")
    tab.choose("preset", "Portrait 832x1216")
    tab.wait_for("serves", "832x1216")

    tab.set_static_ranges(60)
    tab.part("export").click()
    tab.wait_for("message", "Use multiples of 8")

    for axis in ("Width", "Height"):
        tab.page.get_by_label(f"{axis}, optimum").fill("64")
    tab.page.get_by_label("Name for these ranges").fill("<i>Mine</i>")
    tab.part("save").click()
    tab.wait_for("saved", "Saved the preset")
    tab.wait_for("serves", "64x64, batch 1,")

    with host.queue_lock:
        tab.part("export").click()
        tab.wait_for("message", "Waiting for the WebUI")
        tab.page.reload()
        tab.open()
        tab.wait_for("message", "<i>Mine</i>: Waiting for the WebUI")
        tab.part("cancel_export").click()
        tab.wait_for("message", "was cancelled")
    assert adapter.store.entries() == []

    tab.choose("preset", "Mine")
    tab.wait_for("serves", "64x64")
    tab.part("export").click()
    tab.wait_for("table", "<i>Mine</i>")
    (engine,) = adapter.store.engines()
    tab.wait_for("table", f"{engine.check.speedup:.2f}x")
    tab.wait_for("message", "Exported SD 1.x, 64x64.")
    assert engine.id not in tab.page.locator("body").inner_text()

    tab.page.locator(".tab-nav button", has_text="txt2img").click()
    host.sample([models.example(reference)[0]])
    host.opts.sd_unet = "None"
    tab.open()
    tab.wait_for("status", 'The last picture ran on engine "SD 1.x, 64x64"')
    tab.wait_for("status", "Engines are switched off")

    tab.delete(engine.id)
    tab.wait_for("table", "No engines yet")
    assert adapter.store.entries() == []

    tab.unfold("Advanced")
    tab.part("forget").click()
    tab.wait_for("serves", "256 to 4096")
    assert len(all_presets(adapter.store)) == len(BUILT_IN)


@pytest.mark.slow
def test_a_user_rebuilds_bakes_benchmarks_and_sees_the_doctor(tab, host, adapter, monkeypatch):
    stale = export_stale(adapter.store)
    tab.open()
    tab.wait_for("table", "built for another GPU (sm_75)")
    rebuild = tab.part("table").get_by_role("button", name="Rebuild")
    with host.queue_lock:
        rebuild.click()
        tab.wait_for("message", "Waiting for the WebUI")
        tab.part("cancel_export").click()
        tab.wait_for("message", "The rebuild was cancelled")
    assert adapter.store.engines() == [stale]
    rebuild.click()
    tab.wait_for("message", "Rebuilt SD 1.x")
    rebuild.wait_for(state="hidden")
    (engine,) = adapter.store.engines()
    assert (engine.recipe.target, engine.recipe.profile) == (None, stale.recipe.profile)

    cut_short(largest_file(engine))
    rebuild.click()
    rebuild.wait_for(state="hidden")
    (healed,) = adapter.store.engines()
    assert healed.id == engine.id

    def fail(_service, request, _progress):
        raise BuildFailed(f"No {request.backend} {request.precision} {request.weights.value}:\n<a>\n<b>")

    monkeypatch.setattr("sd_engines.hosts._webui.service.WebUIService.export", fail)
    tab.unfold("Advanced")
    assert tab.choices("back_end") == ["auto", "ONNX Runtime"]
    for name, choice in (("back_end", "ONNX Runtime"), ("precision", "fp16"), ("weights", "baked in")):
        tab.choose(name, choice)
    tab.part("export").click()
    tab.wait_for("message", "No ort fp16 baked")
    assert tab.part("message").locator("samp").inner_text() == "<a>\n<b>"

    monkeypatch.setattr("sd_engines._apps.bench.run._usual_shape", lambda _architecture: TINY)
    tab.unfold("Benchmark")
    with host.queue_lock:
        tab.part("bench").click()
        tab.wait_for("race", "Waiting for the WebUI")
        tab.part("cancel_bench").click()
        tab.wait_for("race", "The benchmark was cancelled")
    tab.part("bench").click()
    tab.wait_for("race", "Lowest to highest")
    rows = tab.part("race").locator('td[data-label="Runs on"]').all_inner_texts()
    assert sorted(rows) == ["Eager PyTorch", "ONNX Runtime", "ONNX Runtime, weights baked in"]
    assert "torch.compile" not in tab.part("race").inner_text()
    assert adapter.store.engines() == [healed]

    def examine(device):
        return [Finding("TensorRT", "broken", f"<b>Not on {device}</b>", 'pip install "it<2"')]

    monkeypatch.setattr("sd_engines._apps.doctor.run_checks", examine)
    tab.unfold("Doctor")
    tab.part("examine").click()
    tab.wait_for("findings", '<b>Not on cpu</b>pip install "it<2"')


@pytest.mark.slow
def test_a_user_cancels_a_dump_and_makes_one(tab, host, tmp_path, monkeypatch):
    def nothing_to_select():
        raise FileNotFoundError

    tab.open()
    tab.unfold("Burn dump")
    host.modules.sd_models.select_checkpoint = nothing_to_select
    tab.part("dump").click()
    tab.wait_for("dumped", "The WebUI has no checkpoint")

    def read_when_let(*arguments, read=tree.read):
        may_read.wait()
        return read(*arguments)

    file, may_read = small.save_checkpoint(tmp_path / "R&amp;D v1.5.safetensors"), threading.Event()
    host.modules.sd_models.select_checkpoint = lambda: SimpleNamespace(filename=str(file))
    monkeypatch.setattr(tree, "read", read_when_let)
    tab.part("dump").click()
    tab.wait_for("dumped", "Writing CLIP")
    tab.part("cancel_dump").click()
    tab.wait_for("dumped", "Cancelling")
    may_read.set()
    tab.wait_for("dumped", "The dump was cancelled")
    place = tmp_path / "models" / "Engines-burn"
    assert not place.exists()

    tab.part("dump").click()
    tab.wait_for("dumped", f"Dumped R&amp;D v1.5 to {place / 'R-amp-D-v1-5-'}")
    (folder,) = place.iterdir()
    assert len(reader.schedule(reader.Folder(folder))) == 1000
    tab.part("dump").click()
    tab.wait_for("dumped", f"{folder} is not empty")


@pytest.mark.slow
def test_a_double_click_exports_once_and_sd_unet_follows_the_store(tab, host, adapter, service, monkeypatch):
    exports, real = [], type(service).export
    monkeypatch.setattr(type(service), "export", lambda *given: exports.append(given) or real(*given))
    tab.open()
    assert not any(tab.part(name).is_visible() for name in ("model", "back_end", "precision", "weights"))
    tab.set_static_ranges(64)
    with host.queue_lock:
        tab.part("export").evaluate("button => { button.click(); button.click(); }")
        tab.wait_for("message", re.compile(r"Waiting for the WebUI.* [2-9] s"))
    tab.wait_for("table", "SD 1.x, 64x64")
    assert len(exports) == 1
    assert not tab.page.locator(".toast-body.error").count()

    (engine,) = adapter.store.engines()
    setting = tab.page.locator("#setting_sd_unet")
    tab.page.locator(".tab-nav button", has_text="Settings").click()
    setting.locator("input").click()
    setting.locator("li", has_text=engine.label).click()
    tab.open()
    tab.delete(engine.id)
    tab.page.wait_for_function('document.querySelector("#setting_sd_unet input").value === "Automatic"')

    host.opts.set("sd_unet", engine.label)  # as another page would, which has not heard of the deletion
    assert host.opts.sd_unet == "Automatic"


@pytest.mark.slow
def test_a_page_asks_for_progress_only_after_it_has_drawn_the_last(tab, host):
    tab.open()
    with host.queue_lock:
        tab.part("export").click()
        tab.wait_for("message", "Waiting for the WebUI")
        held = []
        tab.page.route("**/run/predict*", lambda route: held.append(route))
        tab.page.wait_for_timeout(4000)
        shown = (note := tab.part("message").locator(".sd-engines-note")).inner_text()
        tab.page.wait_for_timeout(3000)
        assert note.inner_text() == shown  # nothing is pushed
        events = [route.request.post_data_json["fn_index"] for route in held]
        assert 0 < len(events) == len(set(events))  # no part of the page asks twice
        tab.page.unroute("**/run/predict*")
        tab.part("cancel_export").click()
        tab.wait_for("message", "was cancelled")


@pytest.mark.slow
def test_the_tab_follows_the_selected_checkpoint_before_it_is_loaded(tab, host, tmp_path):
    tab.open()
    select(host, small.save_checkpoint(tmp_path / "sd1.safetensors"))
    tab.choose("preset", "Hires 2x")
    tab.wait_for("serves", "512 to 1536")
    tab.part("burn_dump").wait_for()
    models.save_checkpoint(models.build("SDXL"), tmp_path / "xl.safetensors")
    select(host, tmp_path / "xl.safetensors")
    tab.wait_for("serves", "768 to 2688")
    tab.part("burn_dump").wait_for(state="hidden")


@pytest.mark.slow
def test_delete_asks_and_answers_in_its_row_on_a_phone(tab, adapter, service):
    shared, baked = export(service), export(service, weights="baked")
    tab.page.set_viewport_size({"width": 390, "height": 800})
    tab.open()
    assert tab.delete(shared.id, agree=False) == "Delete SD 1.x, 32 to 128 px (ONNX Runtime, CPU, fp32)?"
    assert tab.row(shared.id).locator("td").first.bounding_box()["width"] > 250
    assert tab.part("table").locator("table").bounding_box()["width"] < 390
    with adapter.lock:  # as during a benchmark
        tab.delete(baked.id)
        tab.row(baked.id).get_by_text("when the current job ends").wait_for()
    tab.wait_for("table", f"Deleted {baked.name}.")
    assert adapter.store.engines() == [shared]


def test_the_gain_is_told_in_the_unit_of_a_progress_bar(service, unet):
    from sd_engines.ui._actions import Actions
    from sd_engines.ui._table import speeds

    engine = export(service)
    for seconds, gain in (
        (0.125, "8.00 it/s at 64x64, where PyTorch has 3.20 it/s (2.50x)"),
        (4, "4.00 s/it at 64x64, where PyTorch has 10.0 s/it (2.50x)"),
    ):
        check = replace(engine.check, engine_seconds=seconds, pytorch_seconds=2.5 * seconds)
        service.store.update(replace(engine, check=check))
        assert f"With its engine, SD 1.x runs at {gain}." in Actions(service).overview()[0]
    assert check.shape.unet_batch == 2
    assert speeds(replace(engine, check=check, role=Role.VAE_DECODER)) == ("2.00 s an image", "5.00 s")


def test_only_an_engine_that_the_next_image_uses_needs_no_further_step(host, service, unet):
    from sd_engines.ui._actions import Actions

    actions, plain = Actions(service), replace(export(service), preset="Default")

    def message(engine):
        actions.exports.start("export", engine, None, partial(actions._build, "Exported", lambda _: engine))
        return outcome_of(actions.exports)

    def variant(**changes):
        return replace(plain, recipe=replace(plain.recipe, **changes))

    assert "Now generate as always" in message(plain)
    slower = replace(plain, check=replace(plain.check, engine_seconds=2 * plain.check.pytorch_seconds))
    for host.opts.sd_unet, engine, step in (
        ("Automatic", variant(precision=Precision.FP16), "choose it under"),
        ("Automatic", variant(precision=Precision.INT8, fingerprint="0"), "Speed modes"),
        ("Automatic", slower, "Engines (always)"),
        ("Automatic", replace(plain, preset="Mine"), "serves only 32 to 128 px"),
        (variant(refit=True).label, plain, "names another engine"),
        ("None", plain, "switched off"),
    ):
        assert step in (shown := message(engine))
        assert "as always" not in shown


@pytest.mark.slow
def test_a_label_of_the_last_release_still_chooses_its_engine(host, service, unet, reference):
    engine = export(service)
    host.opts.sd_unet = f"Engine: SD 1.x, Custom, ort fp32 [{engine.id}]"
    assert host.sample([models.example(reference)[0]])[0].extra_generation_params == {"Engine": engine.id}
    host.reload_ui()
    assert host.opts.sd_unet == f"Engine: SD 1.x, 32 to 128 px (Custom, ORT fp32) [{engine.id}]"


def test_the_speed_modes_bake_nothing_and_try_int8_first(service, unet, monkeypatch):
    drawn = []

    def generate(_adapter, request, mode, *_):
        drawn.append((mode.precision, request.loras))
        return Sample(np.zeros((8, 8, 3), np.float32), 1.0)

    monkeypatch.setattr(type(service), "export", lambda _self, request, _progress: request)
    monkeypatch.setattr("sd_engines.hosts._webui.service.generate", generate)
    service.compare("a fox <lora:x:0.8>", Progress())
    assert drawn[0] == (Precision.INT8, "")
    assert set(drawn) == {drawn[0], (None, "")}


@pytest.mark.slow
def test_the_chart_draws_speed_ups_and_the_goal_to_one_scale():
    from sd_engines.ui._results import benchmark

    result = run_benchmark(bind(), Progress(), shape=TINY, rounds=1, contenders=named(["ort", "ort-refit"]))
    (eager, engine), (skipped,) = result.measurements, result.skipped
    on_a_gpu = replace(
        result,
        hardware=replace(result.hardware, device="cuda", processor="<GPU>"),
        precision=Precision.FP16,
        measurements=[eager, replace(engine, seconds=[1.0], eager_seconds=[4.0])],
        skipped=[replace(skipped, reason="<why>")],
    )
    html = benchmark(on_a_gpu)
    assert re.findall(r'bar (\w+)" style="width: (.*?)%', html) == [("engine", "100.0"), ("torch", "25.0")]
    assert 'style="left: 60.0%">Goal: 2.4x' in html
    assert "meets it, at 4.00x" in html
    assert re.findall("&lt;(.*?)&gt;", html) == ["GPU", "why"]
    assert "Goal" not in benchmark(replace(on_a_gpu, precision=Precision.FP32))
