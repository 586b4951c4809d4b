import platform

import pytest

pytestmark = pytest.mark.skipif(
    platform.machine().lower() not in ("x86_64", "amd64") or platform.system() == "Darwin",
    reason="TensorRT for CUDA 12 has no wheel for this machine",
)

CUDA = {"SD_ENGINES_RUNTIME": "cuda"}
ORT = ["onnx", "onnxruntime-gpu", "nvidia-cudnn-cu12"]
RTX = ["tensorrt-rtx-cu12-libs", "tensorrt-rtx-cu12-bindings"]


def version(webui, module):
    return webui.run_script(f"activate(); import {module}; print({module}.__version__)")


def test_rtx_comes_with_cuda_and_hides_a_copy_that_does_not_fit(webui):
    webui.add("tensorrt_rtx", "__version__ = '1.0.0'")
    before = webui.files()
    assert webui.launch(**CUDA) == ORT + RTX
    assert webui.files() == before
    assert version(webui, "tensorrt_rtx") == "1.7.1"
    assert webui.launch(**CUDA) == []


@pytest.mark.parametrize("module", ["tensorrt_rtx", "tensorrt_rtx_bindings"])
def test_the_hosts_own_rtx_serves_until_it_breaks(webui, module):
    webui.add(module, "__version__ = '1.8.0'")
    assert webui.launch(**CUDA) == ORT
    webui.add(module, "raise OSError")
    assert webui.launch(**CUDA) == RTX


@pytest.mark.parametrize(
    ("fault", "cause", "survivor", "lost"),
    [
        ({"UNREACHABLE": "onnxruntime-gpu"}, "install onnxruntime-gpu", "tensorrt_rtx", "onnxruntime"),
        ({"BROKEN": "tensorrt-rtx-cu12-libs"}, "--repair tensorrt", "onnxruntime", "tensorrt_rtx"),
    ],
)
def test_one_runtimes_failure_does_not_cost_the_other(webui, fault, cause, survivor, lost):
    webui.launch(**CUDA, **fault)
    assert cause in webui.failure()
    code = f"activate(); import importlib.util, {survivor}; print(importlib.util.find_spec({lost!r}))"
    assert webui.run_script(code) == "None"


def test_classic_is_an_opt_in_and_only_its_stub_may_run_a_build_step(webui):
    assert webui.launch(SD_ENGINES_TENSORRT="Classic")[2:] == ["tensorrt-cu12-libs", "tensorrt-cu12-bindings"]
    assert ["--only-binary" in call for call in webui.pip_calls] == [True, True, False, True]
    assert version(webui, "tensorrt") == "10.16.1"
