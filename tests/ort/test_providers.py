"""A GPU job never runs on the CPU in silence. These run the real ONNX Runtime, which has no GPU here."""

from dataclasses import replace

import onnxruntime
import pytest
import torch

from sd_engines import EngineError
from sd_engines._base.errors import OutOfMemory
from sd_engines._base.precision import Precision
from sd_engines._models.registry import ARCHITECTURES
from sd_engines.ort_backend import _providers
from sd_engines.ort_backend._backend import OrtBackend
from sd_engines.ort_backend._providers import open_provider, runtime_errors
from tests.support.engines import export_small

pytestmark = [
    pytest.mark.skipif(
        {"CUDAExecutionProvider", "DmlExecutionProvider"} & set(onnxruntime.get_available_providers())
        != set(),
        reason="needs an ONNX Runtime without a GPU provider",
    ),
    pytest.mark.filterwarnings("ignore:Specified provider"),
]


@pytest.fixture(autouse=True)
def _fresh_providers():
    open_provider.cache_clear()
    yield
    open_provider.cache_clear()


def pretend_to_have(monkeypatch, name):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [name, "CPUExecutionProvider"])


def test_cuda_without_its_package_names_the_package():
    with pytest.raises(EngineError, match="onnxruntime-gpu"):
        open_provider(torch.device("cuda", 0))


def test_a_cuda_provider_that_is_listed_and_does_not_load_is_an_error(monkeypatch):
    pretend_to_have(monkeypatch, "CUDAExecutionProvider")
    with pytest.raises(EngineError, match="could not start CUDAExecutionProvider"):
        open_provider(torch.device("cuda", 0))


def test_directml_that_does_not_load_leaves_a_cpu_model_on_the_cpu(monkeypatch, caplog):
    pretend_to_have(monkeypatch, "DmlExecutionProvider")
    assert open_provider(torch.device("cpu")).kind == "cpu"
    assert "because DirectML does not work" in caplog.text


def test_a_provider_with_wrong_results_is_refused(monkeypatch):
    run = onnxruntime.InferenceSession.run
    monkeypatch.setattr(onnxruntime.InferenceSession, "run", lambda *given: [0 * run(*given)[0]])
    with pytest.raises(EngineError, match=r"wrong result .* on CPUExecutionProvider"):
        open_provider(torch.device("cpu"))


def test_a_provider_that_loads_and_leaves_its_nodes_to_the_cpu_is_refused(monkeypatch):
    pretend_to_have(monkeypatch, "CUDAExecutionProvider")
    monkeypatch.setattr(onnxruntime.InferenceSession, "get_providers", lambda _: ["CUDAExecutionProvider"])
    with pytest.raises(EngineError, match=r"could not start CUDAExecutionProvider: .*CPU EP"):
        open_provider(torch.device("cuda", 0))


@pytest.mark.parametrize(
    ("release", "capability", "message"),
    [
        ("1.23.0", (12, 0), r"no kernels for RTX 50.*1\.23\.2 or later"),
        ("1.23.0", (8, 9), "could not start"),
        ("1.23.2", (12, 0), "could not start"),
    ],
)
def test_release_1_23_0_is_not_even_started_on_rtx_50(release, capability, message, monkeypatch):
    pretend_to_have(monkeypatch, "CUDAExecutionProvider")
    monkeypatch.setattr(onnxruntime, "__version__", release)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    with pytest.raises(EngineError, match=message):
        open_provider(torch.device("cuda", 0))


@pytest.mark.parametrize(
    ("release", "capability", "has_bf16"),
    [("1.24.1", (8, 6), True), ("1.23.2", (8, 6), False), ("1.24.1", (7, 5), False)],
)
def test_bf16_takes_a_release_and_a_gpu_that_have_it_and_a_transformer(
    release, capability, has_bf16, monkeypatch
):
    pretend_to_have(monkeypatch, "CUDAExecutionProvider")
    monkeypatch.setattr(onnxruntime, "__version__", release)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(_providers, "_proven", lambda provider: provider)
    backend = OrtBackend(torch.device("cuda", 0))
    in_bf16 = {name for name, each in ARCHITECTURES.items() if Precision.BF16 in backend.precisions_for(each)}
    assert {"flux1", "wan-1.3b"} <= in_bf16 if has_bf16 else not in_bf16
    assert not in_bf16 & {"sd15", "sdxl", "vae-decoder"}


def test_a_unet_in_bf16_is_refused_for_its_family_where_the_provider_has_bf16(store, monkeypatch):
    provider = replace(open_provider(torch.device("cpu")), has_bf16=True)
    monkeypatch.setattr("sd_engines.ort_backend._backend.open_provider", lambda _: provider)
    with pytest.raises(
        EngineError, match=r"cannot compute in bf16 for \w.* on cpu\. Use fp32 or fp16 or int8"
    ):
        export_small(store, precision="bf16")


@pytest.mark.parametrize(
    ("choice", "settings"),
    [
        ("", {"performance_preference": "high_performance", "device_filter": "gpu"}),
        (" 1 ", {"device_id": "1"}),
    ],
)
def test_directml_gets_the_chosen_gpu(choice, settings, monkeypatch):
    pretend_to_have(monkeypatch, "DmlExecutionProvider")
    monkeypatch.setenv("SD_ENGINES_DIRECTML_DEVICE", choice)
    asked, real = [], onnxruntime.InferenceSession

    def open_session(graph, options, providers, **others):
        asked.extend(providers)
        session = real(graph, providers=["CPUExecutionProvider"])
        session.get_providers = lambda: [providers[0][0]]
        return session

    monkeypatch.setattr(onnxruntime, "InferenceSession", open_session)
    assert open_provider(torch.device("cpu")).kind == "directml"
    assert asked[-1] == ("DmlExecutionProvider", settings)


@pytest.mark.parametrize(("choice", "message"), [("3", "does not work on GPU 3"), ("-1", "is '-1'. Set it")])
def test_a_chosen_gpu_is_not_replaced_by_the_cpu(choice, message, monkeypatch):
    pretend_to_have(monkeypatch, "DmlExecutionProvider")
    monkeypatch.setenv("SD_ENGINES_DIRECTML_DEVICE", choice)
    with pytest.raises(EngineError, match=message):
        open_provider(torch.device("cpu"))


def test_other_devices_are_refused():
    with pytest.raises(EngineError, match=r"another device \(mps\)"):
        open_provider(torch.device("mps"))


def test_an_allocation_that_fails_is_out_of_memory():
    with pytest.raises(OutOfMemory), runtime_errors("run"):
        torch.empty(2**60, dtype=torch.uint8)
    with pytest.raises(OutOfMemory), runtime_errors("run"):
        raise RuntimeError("BFCArena::AllocateRawInternal Failed to allocate memory for requested buffer")
