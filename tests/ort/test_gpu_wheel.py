"""What the real CUDA provider makes of the graphs, with no GPU. docs/onnxruntime.md tells how to run this."""

import os
import re
from pathlib import Path

import pytest
from packaging.version import Version

from tests.ort import hollow

WHEELS = os.environ.get("SD_ENGINES_TEST_ORT_GPU")
pytestmark = pytest.mark.skipif(not WHEELS, reason="needs onnxruntime-gpu in SD_ENGINES_TEST_ORT_GPU")

# These queue work on our stream or stay on the host. Any other may wait, allocate or read the host's memory.
SAFE_TO_CAPTURE = {
    *("kernel", "copy", "cudaMemsetAsync", "cudaFuncSetAttribute"),
    *("cudaSetDevice", "cudaGetLastError", "cudaPeekAtLastError"),
    *(
        "cublasGetMathMode",
        "cublasSetMathMode",
        "cublasGemmEx",
        "cublasSgemm_v2",
        "cublasSgemmStridedBatched",
    ),
    *("cudnnReduceTensor", "cudnnGetReductionIndicesSize", "cudnnGetReductionWorkspaceSize"),
    *("cudnnCreateReduceTensorDescriptor", "cudnnSetReduceTensorDescriptor"),
    *("cudnnGetStream", "cudnnConvolutionForward", "cudnnBatchNormalizationForwardTraining"),
    *("cudnnBackendExecute", "cudnnBackendSetAttribute", "cudnnBackendFinalize"),
    *("cudnnCreateTensorDescriptor", "cudnnSetTensorNdDescriptor", "cudnnDestroyTensorDescriptor"),
    "cudnnBackendDestroyDescriptor",
}
SD15 = {"layout": "sd15", "precision": "fp16", "height": 65, "width": 64}
RES_BLOCK, TRANSFORMER = "input_blocks.4.0", "input_blocks.4.1"
DENOISERS = ("sd3-medium", "flux1", "flux2-klein-4b", "z-image", "anima", "wan-1.3b")
CASES = [
    {"layout": "sd15", "precision": "fp16", "height": 64, "width": 64},
    {"layout": "sd15", "precision": "fp16", "height": 96, "width": 64, "gpu_arch": 75},
    {"layout": "sd21", "precision": "fp16", "height": 97, "width": 95, "control": True},
    {"layout": "sd21", "precision": "fp32", "height": 128, "width": 128},
    {"layout": "sdxl", "precision": "fp16", "height": 128, "width": 128},
    {"layout": "sd15", "precision": "fp16", "height": 65, "width": 49, "controlnet": True},
    {"layout": "outside the limits", "precision": "fp16", "height": 33, "width": 25},
    {"layout": "small", "precision": "fp16", "height": 64, "width": 64, "baked": True},
    SD15 | {"options": ("tiling-x", "tiling-y")},
    SD15 | {"options": ("freeu-v2", "image-prompts-2", "regions-2")},
    SD15 | {"options": ("layerwise",), "layer": TRANSFORMER},
    SD15 | {"options": ("layerwise",), "layer": RES_BLOCK},
]


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hollow")
    hollow.build(Path(WHEELS), folder)
    return folder


@pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join(map(str, case.values())))
def test_the_provider_runs_every_node_in_a_way_that_can_be_captured(case, libraries):
    steps = hollow.run(Path(WHEELS), libraries, **case)
    for call in ("cudnn(BackendExecute|ConvolutionForward)", "cublas.*gemm", "kernel .*Neg"):
        assert any(re.match(call, each, re.IGNORECASE) for each in steps["probe"]), steps["probe"]
    captured = steps["capture"]["calls"]
    assert {"kernel" if call.startswith("kernel ") else call for call in captured} <= SAFE_TO_CAPTURE
    kernels = " ".join(captured)
    assert "GroupNormNHWC" in kernels
    has_attention = "flash_fwd" in kernels or "attention_kernel_batched" in kernels
    assert has_attention == (case.get("layer") != RES_BLOCK)
    assert "softmax" not in kernels.lower()  # no full matrix of scores

    scratch_bytes = steps["capture"]["held_bytes"] - steps["open"]["held_bytes"]
    print(f"ONNX Runtime {steps['version']}: {scratch_bytes / 1e6:.0f} MB of scratch memory")
    assert 0 < scratch_bytes < 1e9
    assert case.get("baked") or steps["open"]["held_bytes"] < 1e6  # no weight is copied
    assert steps["trim"]["held_bytes"] <= steps["open"]["held_bytes"]
    assert ("plan" in steps["first"]["calls"]) == (case.get("layer") != TRANSFORMER)
    assert "plan" not in steps["again"]["calls"]


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("layout", [*DENOISERS, "clip", "t5"])
def test_the_provider_runs_a_transformer(layout, precision, libraries):
    release = Version(next(Path(WHEELS).glob("onnxruntime_gpu-*.dist-info")).stem.partition("-")[2])
    if precision == "bf16" and release < Version("1.24"):
        pytest.skip("this release has no bf16")
    calls = hollow.run(Path(WHEELS), libraries, "drive_transformer", layout=layout, precision=precision)
    kernels = " ".join(calls)
    assert "cublasGemmEx" in kernels
    if layout in DENOISERS:
        assert ("flash_fwd" in kernels) == (precision == "fp16" or release >= Version("1.26"))
