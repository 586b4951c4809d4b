"""After the first export, jobs have the engines that they lack built."""

import contextlib
import threading
from types import SimpleNamespace

import pytest
import torch

from sd_engines._base.errors import Cancelled, EngineError, OutOfMemory
from sd_engines._base.progress import Progress
from sd_engines._runtime.request import Request
from sd_engines.trt_backend._backend import TrtBackend
from tests.hosts.webui.standin.controlnet import units
from tests.hosts.webui.test_routes import serve
from tests.support import models, parts
from tests.support.browser import Tab, open_page
from tests.support.engines import SMALL
from tests.support.standins.outcomes import Outcomes

LARGE = {"width": 24}
"""A size that the user's own engine does not fit."""


@pytest.fixture
def outcomes(gpu, monkeypatch):
    """The stand-in computes in fp32, so the candidates are ONNX Runtime, TensorRT and its refit."""
    return Outcomes(monkeypatch)


@pytest.fixture
def click(host, unet, service):
    host.opts.sd_engines_build_automatically = True
    yield lambda **fields: service.export(Request.parse(service.store, profile=SMALL, **fields), Progress())
    service.builds.cancel()
    service.builds.wait(Progress())


@pytest.fixture
def image(host, reference, service):
    """Samples one step, and returns the engine that ran it, or else the reason for PyTorch."""

    def image(**size):
        arguments, expected = models.example(reference, **size)
        job, (noise,) = host.sample([arguments])
        assert models.error(noise, expected) < 1e-4
        fields = job.extra_generation_params
        return fields.get("Engine fallback") or service.store.get(fields["Engine"])

    return image


@pytest.fixture
def slow_build(outcomes, host, click, monkeypatch):
    """ONNX Runtime loses, and a TensorRT build lasts until `may_end` is set."""
    click()
    host.opts.sd_unet, outcomes.given = "Automatic", {"ort": 0.5}
    outcomes.built.clear()
    gate, real = SimpleNamespace(has_begun=threading.Event(), may_end=threading.Event()), TrtBackend.build

    def build(backend, model, recipe, folder, progress):
        gate.model = model
        progress.report(0.3, "Compiling")
        gate.has_begun.set()
        while not gate.may_end.wait(0.01):
            progress.report(0.3, "Compiling")
        real(backend, model, recipe, folder, progress)

    monkeypatch.setattr(TrtBackend, "build", build)
    return gate


def test_nothing_is_built_before_the_first_export_or_with_the_setting_off(click, image, host, service):
    assert "no engine has been exported" in image()
    own = click()
    host.opts.sd_engines_build_automatically = False
    assert "no engine fits" in image(**LARGE)
    assert service.store.engines() == [own]


def test_a_quick_build_runs_the_job_that_needs_it_after_its_check(click, image, host, engine_runs):
    own = click()
    engine = image(**LARGE)
    assert (engine.is_automatic, engine.check.passed, engine.check.shape.size) == (True, True, "192x64")
    assert engine.label in [option.label for option in host.options]
    engine_runs.clear()
    assert (image(**LARGE), image(), len(engine_runs)) == (engine, own, 2)


@pytest.mark.slow
def test_a_controlnet_and_the_vae_get_engines(click, host, unet, reference, service):
    host.load_decoder(vae := parts.vae(block_out_channels=(32, 32, 32, 64), norm_num_groups=32).decoder)
    click()
    model, hint, latent = models.controlnet(), torch.rand(2, 3, 64, 64), torch.randn(1, 4, 8, 8)
    arguments, expected = models.example(reference, control=models.example(model, controlnet_cond=hint)[1])
    with units(unet, (host.load_controlnet(model), hint, 1)):
        job, (noise,) = host.sample([arguments])
    with torch.no_grad():
        assert max(models.error(noise, expected), models.error(host.decoder(latent), vae(latent))) < 1e-4
    ids = {engine.role: engine.id for engine in service.store.engines() if engine.check.passed}
    assert job.extra_generation_params == {
        "Engine": f"{ids['controlnet']}, {ids['denoiser']}",
        "VAE engine": ids["vae-decoder"],
    }


@pytest.mark.slow
def test_a_long_build_goes_on_beside_images_without_the_hosts_weights(slow_build, image, service, unet):
    assert "being built in the background" in image(**LARGE)
    assert slow_build.has_begun.wait(60)
    assert "being built in the background" in image(**LARGE)
    (build,) = service.builds.builds()
    assert (build.status, build.progress.stage) == ("building", "Compiling")
    assert not slow_build.model.weights.have_values

    slow_build.may_end.set()
    service.builds.wait(Progress())
    assert service.store.get(build.recipe.id).check is None
    engine = image(**LARGE)
    assert (engine.id, engine.recipe.backend, engine.status) == (build.recipe.id, "trt", "ready")


@pytest.mark.slow
def test_a_cancelled_build_leaves_nothing_and_waits_for_the_user(slow_build, image, service, outcomes):
    image(**LARGE)
    assert slow_build.has_begun.wait(60)
    service.builds.cancel()
    service.builds.wait(Progress())
    assert len(list(service.store.root.iterdir())) == 2  # the user's engine, and the one that lost
    slow_build.may_end.set()
    assert 'was cancelled, so click "Try again"' in image(**LARGE)
    assert outcomes.built == ["ort"]

    service.builds.forget_failures()
    image(**LARGE)
    service.builds.wait(Progress())
    assert image(**LARGE).recipe.backend == "trt"


@pytest.mark.slow
def test_the_routes_show_cancel_and_retry_a_build(slow_build, image, host, service):
    client, route = serve(host), "/sd-engines/v1/builds"
    image(**LARGE)
    assert slow_build.has_begun.wait(60)
    (build,) = client.get(route).json()
    assert (build["status"], build["stage"], build["fraction"]) == ("building", "Compiling", 0.3)
    assert client.post(f"{route}/cancel", headers={"password": "wrong"}).status_code == 401
    client.post(f"{route}/cancel")
    service.builds.wait(Progress())
    assert [each["status"] for each in client.get(route).json()] == ["cancelled"]
    assert client.post(f"{route}/retry").json() == []


@pytest.mark.slow
def test_the_tab_shows_cancels_and_retries_a_build(slow_build, image, host):
    pytest.importorskip("gradio")
    [[(blocks, _, _)]] = host.callbacks.fire("on_ui_tabs")
    _, url, _ = blocks.launch(server_name="127.0.0.1", prevent_thread_lock=True, quiet=True)
    with contextlib.closing(blocks), open_page(url.rstrip("/")) as page:
        tab = Tab(page)
        tab.wait_for("serves", "Serves")
        assert not any(tab.part(name).is_visible() for name in ("builds", "cancel_builds", "retry_builds"))
        image(**LARGE)
        tab.wait_for("builds", "while you generate: Compiling")
        tab.part("cancel_builds").click()
        tab.wait_for("builds", "was cancelled")
        tab.part("retry_builds").click()
        tab.part("retry_builds").wait_for(state="hidden")
        slow_build.may_end.set()
        assert "being built" in image(**LARGE)
        tab.wait_for("table", "TensorRT")


@pytest.mark.slow
def test_an_export_waits_for_a_build_and_can_be_cancelled_meanwhile(slow_build, image, service):
    image(**LARGE)
    progress = Progress(lambda stage: "automatic build" in stage and progress.cancel())
    with pytest.raises(Cancelled):
        service.export(Request.parse(service.store, profile=SMALL), progress)
    assert not any(build.is_over for build in service.builds.builds())


@pytest.mark.slow
def test_an_export_waits_for_a_build_that_the_job_before_it_starts(slow_build, image, service, host):
    def on_stage(stage):
        if "current job" in stage:
            assert "being built in the background" in image(**LARGE)
        else:
            assert "automatic build" in stage
            assert not host.queue_lock.locked()
            progress.cancel()

    progress = Progress(on_stage)
    with pytest.raises(Cancelled):
        service.export(Request.parse(service.store, profile=SMALL), progress)


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["wrong", "no build", EngineError("No kernel image.")], ids=str)
def test_each_candidate_that_loses_hands_over_to_the_next(loss, slow_build, outcomes, image, service):
    outcomes.given["trt"] = loss
    slow_build.may_end.set()
    for _ in ("trt", "refit"):
        image(**LARGE)
        service.builds.wait(Progress())
    assert image(**LARGE).recipe.refit
    assert image(**LARGE).recipe.refit
    assert outcomes.built == ["ort", "trt", "refit"]


def test_failures_are_not_repeated_until_the_next_export(slow_build, outcomes, image, service, click):
    outcomes.given = dict.fromkeys(["ort", "trt", "refit"], "no build")
    slow_build.may_end.set()
    for _ in range(3):
        reason = image(**LARGE)
        service.builds.wait(Progress())
    assert "the automatic build failed (The builder broke)" in reason
    assert outcomes.built == ["ort", "trt", "refit"]
    outcomes.given = {}
    click()
    assert image(**LARGE).status == "ready"


def test_an_automatic_engine_draws_nothing_until_it_has_been_checked(outcomes, click, image, reference):
    click()

    def run_out_of_memory(_layer, inputs):
        if inputs[0].shape[-1] > 24 and not inputs[0].equal(expected_latent):
            raise OutOfMemory("Full.")

    expected_latent = models.example(reference, width=26)[0][0]
    hook = reference.register_forward_pre_hook(run_out_of_memory)
    outcomes.ran.clear()
    assert "could not be compared with PyTorch (memory ran out" in image(width=26)
    assert not outcomes.ran
    assert image(**LARGE).check.passed
    hook.remove()


@pytest.mark.slow
def test_a_step_caches_long_build_goes_to_the_background(outcomes, click, host, reference, service):
    own = click(backend="trt")
    host.opts.sd_engines_step_cache, steps = "balanced", [models.example(reference)[0]]
    fields = host.sample(steps)[0].extra_generation_params
    assert (fields["Engine"], "being built" in fields["Step cache fallback"]) == (own.id, True)
    service.builds.wait(Progress())
    fields = host.sample(steps)[0].extra_generation_params
    assert (fields["Step cache"], service.store.get(fields["Engine"]).check.passed) == ("balanced", True)


def test_the_console_names_the_back_end_at_start_up(host, capsys):
    serve(host)
    assert " has loaded, with ONNX Runtime " in capsys.readouterr().out
