"""`sd-engines ui` in a browser."""

import io
import socket
import time

import pytest

from sd_engines._apps.cli import main
from sd_engines._apps.generate.pipeline import AcceleratedPipeline, PipelineOptions
from sd_engines._apps.generate.request import GenerationRequest
from sd_engines._apps.generate.service import PipelineService
from sd_engines._apps.service import BackgroundTask
from sd_engines._base.errors import Cancelled
from sd_engines._base.precision import Precision
from sd_engines._base.progress import Progress
from sd_engines._runtime.request import Request
from tests.apps.generate.reference import by_diffusers, pixels
from tests.hosts.diffusers import small
from tests.support.browser import Tab, open_page

pytest.importorskip("gradio")


@pytest.mark.slow
def test_a_user_generates_downloads_exports_and_deletes(folder, store, engine_runs, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def visit():
        with open_page(f"http://127.0.0.1:{port}", blocked := []) as page:
            generate(tab := Tab(page))
            manage_engines(tab)
            compare_modes(tab)
            assert not page.locator("link[href^='https:'], script[src^='https:']").count()
        assert blocked == []
        raise KeyboardInterrupt

    def generate(tab):
        tab.part("prompt").locator("textarea").fill(small.PROMPT)
        for name, value in (("steps", 2), ("seed", 5), ("width", 60)):
            tab.part(name).locator("input").fill(str(value))
        tab.part("generate").click()
        tab.wait_for("job", "Use multiples of 8")
        tab.part("width").locator("input").fill("0")
        tab.part("generate").click()
        tab.wait_for("job", "cannot generate 0x")

        tab.part("width").locator("input").fill("96")
        tab.part("generate").click()
        tab.wait_for("result", "The denoiser ran on engine")
        tab.wait_for("result", "with an export")
        assert any("timesteps" in inputs for inputs in engine_runs)
        assert tab.part("result").locator("img").evaluate("image => image.naturalWidth") == 96
        with tab.page.expect_download() as download:
            tab.part("result").get_by_text("Download").click()
        picture = pixels(io.BytesIO(download.value.path().read_bytes()))
        assert small.distance(picture, by_diffusers(small.sd(), width=96, height=64)) < 1

        engine_runs.clear()
        tab.choose("job_back_end", "PyTorch")
        tab.part("generate").click()
        tab.wait_for("result", "It ran on PyTorch")
        assert not engine_runs
        tab.choose("job_step_cache", "fast")
        tab.part("generate").click()
        tab.wait_for("job", "PyTorch runs with no step cache")
        assert tab.part("result").locator("img").count() == 2
        tab.choose("job_back_end", "ONNX Runtime")
        tab.part("steps").locator("input").fill("18")
        tab.part("generate").click()
        tab.wait_for("result", "Step cache: fast")

    def manage_engines(tab):
        tab.open()
        tab.wait_for("status", "The last picture had the seed 5")
        on_demand = {engine.id for engine in store.engines()}
        tab.set_static_ranges(64)
        tab.choose("weights", "baked in")
        tab.part("export").click()
        tab.wait_for("message", "Exported")
        (baked,) = (engine for engine in store.engines() if engine.id not in on_demand)
        assert (baked.baked_from, baked.check.passed) == ("my model", True)

        tab.wait_for("message", "To use it, set the size to 64x64")
        assert tab.choices("model") == ["UNet", "VAE decoder"]

        tab.delete(baked.id)
        tab.wait_for("table", "Deleted SD 1.x with my model baked in")
        assert {engine.id for engine in store.engines()} == on_demand

    def compare_modes(tab):
        tab.unfold("Speed modes")
        tab.part("compare").click()
        tab.wait_for("modes", "Type a prompt")
        tab.part("trial").locator("input, textarea").fill(small.PROMPT)
        tab.part("compare").click()
        tab.wait_for("modes", "More dB is nearer")
        assert tab.part("modes").locator("img").count() == 7

    monkeypatch.setattr("sd_engines._runtime.quantisation.calibration._MOST_RUNS", 2)
    monkeypatch.setattr("sd_engines._apps.cli.ui._wait_for_ctrl_c", visit)
    flags = ("--port", port, "--store", store.root, "--device", "cpu", "--backend", "ort")
    assert main(["ui", *map(str, (folder, *flags))]) == 130
    socket.create_server(("127.0.0.1", port)).close()  # it has let go of the port


def test_ctrl_c_waits_for_a_job_to_stop(run, monkeypatch):
    jobs = []

    def work(progress):
        while True:
            progress.report(0.5, "Denoising")
            time.sleep(0.2)

    def interrupt():
        jobs.append(BackgroundTask("picture", None, work))
        raise KeyboardInterrupt

    monkeypatch.setattr("sd_engines._apps.cli.ui._wait_for_ctrl_c", interrupt)
    assert "Interrupted" in run(command="ui", status=130)
    assert isinstance(jobs[0].outcome, Cancelled)


def service_for(model, store):
    options = PipelineOptions.parse(model, None, None, "ort", "auto", "off", "cpu", str(store.root))
    return PipelineService(AcceleratedPipeline(options))


@pytest.mark.slow
def test_cancel_stops_an_automatic_export_and_the_next_job_makes_it(folder, store):
    service, request = service_for(str(folder), store), GenerationRequest(small.PROMPT, steps=1)
    progress = Progress(lambda stage: "Exporting UNet" in stage and progress.cancel())
    with pytest.raises(Cancelled):
        service.generate(request, service.mode_choices.initial, progress)
    assert {engine.role.value for engine in store.engines()} == {"text-encoder"}
    output = service.generate(request, service.mode_choices.initial, Progress())
    assert output.denoiser.engines
    assert not output.denoiser.reasons


@pytest.mark.slow
def test_the_built_in_model_is_offered_what_it_can_use(store):
    service = service_for(None, store)
    model, modes = service.selected_model(), service.mode_choices.initial
    assert (model.components, model.can_be_dumped) == (("UNet", "VAE decoder"), False)
    (preset,) = model.presets

    def engines_of_a_job(modes):
        return list(service.generate(GenerationRequest(steps=1), modes, Progress()).denoiser.engines)

    plain, half = (service.export(Request(preset, precision=x), Progress()) for x in (None, Precision.FP16))
    assert service.conditions_of_use(plain) == []
    assert engines_of_a_job(modes) == [plain.id]
    assert service.conditions_of_use(half) == ['To use it, set "Precision" to "fp16" on the Generate screen.']
    assert engines_of_a_job(modes._replace(precision="fp16")) == [half.id]
