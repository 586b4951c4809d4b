"""A GPU job never runs on the CPU in silence. These run the real ONNX Runtime, which has no GPU here."""

import onnxruntime
import pytest
import torch

from sd_engines import EngineError
from sd_engines._errors import OutOfMemory
from sd_engines.ort_backend._providers import open_provider, runtime_errors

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


def test_directml_that_does_not_load_leaves_a_cpu_model_on_the_cpu(monkeypatch):
    pretend_to_have(monkeypatch, "DmlExecutionProvider")
    assert open_provider(torch.device("cpu")).kind == "cpu"


def test_other_devices_are_refused():
    with pytest.raises(EngineError, match=r"another device \(mps\)"):
        open_provider(torch.device("mps"))


def test_an_allocation_that_fails_is_out_of_memory():
    with pytest.raises(OutOfMemory), runtime_errors("run"):
        torch.empty(2**60, dtype=torch.uint8)
    with pytest.raises(OutOfMemory), runtime_errors("run"):
        raise RuntimeError("BFCArena::AllocateRawInternal Failed to allocate memory for requested buffer")
