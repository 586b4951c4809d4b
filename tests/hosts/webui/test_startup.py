"""Launch flags, a restart and a runtime that does not load, on the stand-in WebUI."""

import functools
import sys
from types import SimpleNamespace

import onnxruntime
import pytest
import torch

from sd_engines import EngineError, ort_backend, trt_backend
from sd_engines._base.precision import Precision
from sd_engines._base.progress import Progress
from sd_engines._runtime.request import Request
from sd_engines.ort_backend._providers import Provider
from tests.hosts.webui.conftest import forget_hosts
from tests.hosts.webui.standin import Host
from tests.support import models
from tests.support.engines import SMALL, rewrite_check


def export(service):
    return service.export(Request.parse(service.store, profile=SMALL), Progress())


def picture(host, reference):
    arguments, expected = models.example(reference)
    job, (noise,) = host.sample([arguments])
    assert models.error(noise, expected) < 1e-4
    return job.extra_generation_params


@pytest.fixture
def resting(host, unet, monkeypatch):
    """While it has an item, the UNet's tensors count as being off the device."""
    resting, model = [True], host.model_data.sd_model
    live = sys.modules["sd_engines.hosts._webui.live"]
    monkeypatch.setattr(live, "with_index", lambda device: torch.device("meta") if resting else device)
    model.lowvram, model.model._forward_pre_hooks = True, {}
    vars(host.modules.lowvram).update(__name__=__name__, send_everything_to_cpu=lambda: resting.append(True))
    return resting


@pytest.mark.field_case("A WebUI that saves memory with --medvram or --lowvram still exports")
def test_under_medvram_an_export_fetches_the_unet_and_sends_it_back(resting, host, reference, service):
    host.model_data.sd_model.model._forward_pre_hooks[0] = fetch = lambda *_: resting.clear()
    engine = export(service)
    assert (engine.check.passed, resting) == (True, [True])
    fetch()
    assert picture(host, reference) == {"Engine": engine.id}


@pytest.mark.field_case("A WebUI that saves memory with --medvram or --lowvram still exports")
def test_under_lowvram_an_export_succeeds_and_says_why_it_is_unchecked(resting, host, reference, service):
    assert "--lowvram" in export(service).unchecked_reason
    assert "--lowvram" in picture(host, reference)["Engine fallback"]


@pytest.mark.field_case("The very first image after a restart runs on the engine")
def test_the_first_picture_after_a_restart_runs_on_the_engine(unet, service, tmp_path, monkeypatch):
    engine = rewrite_check(service.store, export(service), engine_seconds=1, pytorch_seconds=2)
    for setting in ("Automatic", engine.label):
        forget_hosts()
        again = Host(tmp_path, monkeypatch)
        again.opts.sd_unet = setting
        again.load(reference := models.build())
        assert (picture(again, reference), again.pytorch_calls) == ({"Engine": engine.id}, 0)


@pytest.mark.slow
@pytest.mark.field_case("A CUDA provider that does not load is reported, and the CPU never stands in")
def test_a_cuda_provider_that_does_not_load_is_told_and_the_cpus_never_runs(
    host, unet, reference, service, engine_runs, monkeypatch
):
    if "CUDAExecutionProvider" in onnxruntime.get_available_providers():
        pytest.skip("needs an ONNX Runtime without a GPU provider")
    pytest.importorskip("gradio")
    from sd_engines.ui._actions import Actions

    export(service)
    host.modules.devices.device = torch.device("cuda", 0)
    host.load(reference)
    engine_runs.clear()
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setitem(sys.modules, "sd_engines.trt_backend", None)
    cause = "could not start CUDAExecutionProvider"
    assert cause in Actions(service).overview()[0]
    assert cause in picture(host, reference)["Engine fallback"]
    with pytest.raises(EngineError, match=cause):
        export(service)
    assert not engine_runs


@pytest.mark.field_case("With --device-id 1, everything happens on that GPU")
def test_the_runtimes_are_given_the_gpu_that_the_host_chose(host, unet, adapter, monkeypatch):
    host.modules.devices.device = second = torch.device("cuda", 1)
    for name, package in (("ort", ort_backend), ("trt", trt_backend)):
        backend = functools.partial(SimpleNamespace, name=name, precisions_for=lambda _: (Precision.FP16,))
        monkeypatch.setattr(package, "open_backend", lambda on, backend=backend: backend(on=on))
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    binding = adapter.server_for(unet).binding
    assert [binding.device, *(backend.on for backend in binding.backends.values())] == [second] * 3
    assert Provider("cuda", second)._settings(False, None)["device_id"] == "1"
