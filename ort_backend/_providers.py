"""Chooses ONNX Runtime's execution provider for a torch device, and opens sessions on it alone."""

import contextlib
import functools
import logging
import os
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from packaging.version import Version

from .._base.device import out_of_memory, torch_memory_errors
from .._base.errors import EngineError, one_line
from .._base.precision import Precision
from .._graphs.builder import GraphBuilder
from .._install import preload_cuda_libraries
from .._runtime.backends import require_disk_space
from ._probe import make_probe

_log = logging.getLogger(__name__)

ADAPTER_VARIABLE = "SD_ENGINES_DIRECTML_DEVICE"
_NAMES = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider", "directml": "DmlExecutionProvider"}
_REMEDIES = {
    "cpu": "Install ONNX Runtime again.",
    "cuda": "Update the GPU's driver, and check that onnxruntime-gpu fits torch's CUDA and cuDNN versions.",
    "directml": "Update the GPU's driver.",
}
_OUT_OF_MEMORY = (
    "failed to allocate",
    "bad_alloc",
    "bad allocation",
    "out of memory",
    "alloc_failed",
    "allocation_failed",
    "allocation failed",
    "8007000e",
)
_ARENA_REGION_BYTES = 2**30
"""The size of an arena's region. Free blocks merge only within one, and untouched pages cost nothing."""
_ERRORS_ONLY = 3
_FATAL_ONLY = 4
# Left out are the TensorRT kernels that older GPUs would get, which scale the scores in fp16.
_FLASH_ATTENTION, _EFFICIENT_ATTENTION, _PLAIN_ATTENTION = 1, 2, 16
_TENSORRT_ATTENTION_SWITCHES = ("ORT_DISABLE_FUSED_ATTENTION", "ORT_DISABLE_FUSED_CROSS_ATTENTION")
_AMPERE, _BLACKWELL = (8, 0), (10, 0)
_FIRST_WITH_BF16 = "1.24"


@dataclass(frozen=True)
class Provider:
    kind: str
    device: torch.device
    """Where torch keeps the tensors that a session reads and writes. DirectML copies from the CPU."""
    log_folder: Path | None = None
    """Where each session writes the time of every node."""
    adapter: int | None = None
    """The number of DirectML's GPU. With None, Windows chooses its high-performance one."""
    has_bf16: bool = False
    """Whether it has bf16 kernels for the layers of transformers."""

    def session_options(self) -> onnxruntime.SessionOptions:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = _ERRORS_ONLY
        options.enable_mem_pattern = False  # it would keep a block for each shape
        # Fresh pages for every tensor can cost a fifth of a step. Weights stay out, so that it can shrink.
        options.enable_cpu_mem_arena = self.kind == "cpu"
        if self.kind == "cpu":
            options.enable_mem_reuse = False  # it would hold a block until its shape comes round again
            options.add_session_config_entry("session.use_env_allocators", "1")
            options.add_session_config_entry("session.use_device_allocator_for_initializers", "1")
        if self.log_folder:
            options.enable_profiling = True
            options.profile_file_prefix = str(self.log_folder / uuid.uuid4().hex)
        # torch runs between our calls, on the same cores.
        options.intra_op_num_threads = torch.get_num_threads() if self.kind == "cpu" else 1
        options.add_session_config_entry("session.force_spinning_stop", "1")
        return options

    def open_session(
        self,
        graph: bytes | str,
        options: onnxruntime.SessionOptions,
        exact_fp32: bool = False,
        stream: int | None = None,
    ) -> onnxruntime.InferenceSession:
        """Opens a session on this provider alone. `graph` is a path if it has files beside it."""
        name = _NAMES[self.kind]
        # A provider that fails to load or to run hands over to the CPU with no more than a log line.
        # Older releases know no `enable_fallback`, and none applies it to a library that does not load.
        providers = [(name, self._settings(exact_fp32, stream))]
        session = onnxruntime.InferenceSession(graph, options, providers=providers, enable_fallback=0)
        session.disable_fallback()
        if session.get_providers()[0] != name:
            raise EngineError(
                f"ONNX Runtime could not start {name}; its own message is in the console.",
                remedy=_REMEDIES[self.kind],
            )
        return session

    def _settings(self, exact_fp32: bool, stream: int | None) -> dict[str, str]:
        if self.kind == "cpu":
            return {}
        if self.kind == "directml":
            if self.adapter is None:
                return {"performance_preference": "high_performance", "device_filter": "gpu"}
            return {"device_id": str(self.adapter)}
        settings = {
            "device_id": str(self.device.index),
            "arena_extend_strategy": "kSameAsRequested",
            "cudnn_conv_algo_search": "HEURISTIC",  # the default tries every algorithm at every new size
            # Turning TF32 off also keeps fp16 convolutions off the tensor cores.
            "use_tf32": "0" if exact_fp32 else "1",
        }
        if stream is not None:
            settings["user_compute_stream"] = str(stream)
        if is_before("1.32"):  # or else it sums squares in fp16
            settings["enable_skip_layer_norm_strict_mode"] = "1"
        if not is_before("1.20"):
            settings["sdpa_kernel"] = str(_FLASH_ATTENTION | _EFFICIENT_ATTENTION | _PLAIN_ATTENTION)
        return settings


@functools.cache
def open_provider(device: torch.device) -> Provider:
    """Returns a provider that has run the probe correctly, since being listed as available proves nothing."""
    listed = onnxruntime.get_available_providers()
    if device.type == "cpu":
        if _NAMES["directml"] in listed and (provider := _open_directml(device)):
            return provider
        return _proven(_with_shared_arena(Provider("cpu", device)))
    if device.type != "cuda" or torch.version.hip:
        raise EngineError(
            f"The model is on another device ({device}) than a CPU or an NVIDIA GPU, where engines run.",
            remedy="Run it on PyTorch.",
        )
    if _NAMES["cuda"] not in listed:
        raise EngineError(
            f"The model is on {device}, and the installed ONNX Runtime has no CUDA provider.",
            remedy="Restart the WebUI so that its installer runs; elsewhere, replace onnxruntime with "
            "onnxruntime-gpu.",
        )
    _require_kernels_for(device)
    preload_cuda_libraries()
    if is_before("1.20"):  # these releases choose attention kernels only by the environment
        for switch in _TENSORRT_ATTENTION_SWITCHES:
            os.environ.setdefault(switch, "1")
    provider = _proven(Provider("cuda", device))
    has_bf16 = not is_before(_FIRST_WITH_BF16) and torch.cuda.get_device_capability(device) >= _AMPERE
    return replace(provider, has_bf16=has_bf16)


@contextlib.contextmanager
def runtime_errors(doing: str, remedy: str = "Update ONNX Runtime and export again.") -> Iterator[None]:
    """Turns ONNX Runtime's exceptions into ours. They share no base class, and differ only in their text."""
    try:
        with torch_memory_errors():
            yield
    except EngineError:
        raise
    except Exception as error:
        if any(sign in str(error).lower() for sign in _OUT_OF_MEMORY):
            raise out_of_memory(f"ONNX Runtime could not {doing}") from error
        require_disk_space(str(error))
        raise EngineError(f"ONNX Runtime could not {doing}: {one_line(error)}.", remedy=remedy) from error


def open_probe(provider: Provider) -> onnxruntime.InferenceSession:
    """Opens a session on a minimal graph."""
    graph = GraphBuilder()
    probe = graph.finish({"y": (graph.op("Neg", graph.input("x", Precision.FP32, [1])), [1])}, Precision.FP32)
    return provider.open_session(probe.SerializeToString(), provider.session_options())


def _open_directml(device: torch.device) -> Provider | None:
    """Opens DirectML, or returns None to use the CPU. A GPU that the user chose is never replaced."""
    choice = os.environ.get(ADAPTER_VARIABLE, "").strip().lower() or "auto"
    remedy = "Set it to auto, to cpu, or to a GPU's number, as the Task Manager shows it under Performance."
    if choice == "cpu":
        return None
    if choice != "auto" and not choice.isdecimal():
        raise EngineError(f"{ADAPTER_VARIABLE} is {choice!r}.", remedy=remedy)
    try:
        return _proven(Provider("directml", device, adapter=None if choice == "auto" else int(choice)))
    except EngineError as error:
        if choice != "auto":
            raise EngineError(
                f"DirectML does not work on GPU {choice}, which {ADAPTER_VARIABLE} names.",
                remedy=f"{remedy} {error}",
            ) from error
        _log.warning("SD Engines runs on the CPU, because DirectML does not work here. %s", error)
        return None


def _require_kernels_for(device: torch.device) -> None:
    """Raises for a GPU without kernels. Release 1.23.0's PTX is for Hopper alone, and fits no later GPU."""
    if onnxruntime.__version__ == "1.23.0" and torch.cuda.get_device_capability(device) >= _BLACKWELL:
        raise EngineError(
            "ONNX Runtime 1.23.0 has no kernels for RTX 50 or any other Blackwell GPU.",
            remedy="Update onnxruntime-gpu to 1.23.2 or later: restart the WebUI so that its installer "
            "runs; elsewhere, run `sd-engines doctor` for the command.",
        )


def _with_shared_arena(provider: Provider) -> Provider:
    """Makes a session use the scratch arena that all of ours share, since they run in turn."""
    arena, default = onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, onnxruntime.OrtMemType.DEFAULT
    growth = onnxruntime.OrtArenaCfg({"initial_growth_chunk_size_bytes": _ARENA_REGION_BYTES})
    with contextlib.suppress(RuntimeError):  # another library has registered one, which serves as well
        onnxruntime.create_and_register_allocator(onnxruntime.OrtMemoryInfo("Cpu", arena, 0, default), growth)
    # An arena never gives back its first region, and grows by that size only once it has been shrunk.
    with runtime_errors("start"):
        open_probe(provider).run(None, {"x": np.zeros(1, np.float32)}, _shrinking("cpu:0"))
    return provider


def is_before(release: str) -> bool:
    return Version(onnxruntime.__version__) < Version(release)


def _proven(provider: Provider) -> Provider:
    name, remedy, probe = _NAMES[provider.kind], _REMEDIES[provider.kind], make_probe()
    options = provider.session_options()
    with runtime_errors(f"start {name}", remedy):
        if provider.kind != "cpu":
            open_probe(provider)  # a provider that does not load gets a clearer error here than below
            # Otherwise a node that the provider has no kernel for runs on the CPU, and proves nothing.
            options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        (result,) = provider.open_session(probe.graph, options, exact_fp32=True).run(None, probe.inputs)
    if not probe.accepts(result):
        raise EngineError(
            f"ONNX Runtime gave a wrong result for a test convolution and matrix product on {name}.",
            remedy=remedy,
        )
    return provider


def shrink_arena(session: onnxruntime.InferenceSession, io: onnxruntime.IOBinding, place: str) -> None:
    """Shrinks an arena, which happens only as a run ends, by a run that stops before its first kernel."""
    options = _shrinking(place)
    options.terminate, options.log_severity_level = True, _FATAL_ONLY
    with contextlib.suppress(RuntimeError):
        session.run_with_iobinding(io, options)


def _shrinking(place: str) -> onnxruntime.RunOptions:
    options = onnxruntime.RunOptions()
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", place)
    return options
