"""TensorRT on one GPU of this machine."""

import functools
import sys
import tempfile
from collections.abc import Hashable
from pathlib import Path

import torch

from .._base.device import processor_name
from .._base.errors import EngineError
from .._base.precision import Precision
from .._graphs.builder import GraphBuilder
from .._runtime.backends import Runner
from .._runtime.engine_graphs import joined, stems
from .._store.engine import Engine, WeightMode
from . import _probe, _process
from ._bindings import TensorRt, find
from ._builder import TrtBuilder
from ._child import BuildSpec
from ._runner import Scratch, TrtRunner

_MOST_SECONDS_TO_START = 120


class TrtBackend(TrtBuilder):
    weight_modes: tuple[WeightMode, ...] = tuple(WeightMode)

    def __init__(self, trt: TensorRt, gpu_arch: int, device: torch.device) -> None:
        super().__init__(trt, gpu_arch, device.index)
        self._device = device
        if not trt.is_rtx:  # its plans hold kernels that were timed on the GPU, for one system
            self.target = f"{self.target} {processor_name(device)} on {sys.platform}"

    def load(self, engine: Engine) -> Runner:
        scratch, paths = Scratch(), [engine.folder / f"{stem}.plan" for stem in stems(engine)]
        return joined(
            engine,
            [TrtRunner(self._trt, path, engine.recipe.weights, self._device, scratch) for path in paths],
        )

    def runner_key(self, engine: Engine) -> Hashable:
        return engine.folder, engine.files


def open_backend(device: torch.device) -> TrtBackend:
    if device.type != "cuda" or torch.version.hip:
        raise EngineError(
            f"TensorRT runs on NVIDIA GPUs, and the model is on another device ({device}).",
            remedy="Use the back end auto; to build for another machine's GPU, name it with `sd-engines "
            "export --gpu-arch`.",
        )
    major, minor = torch.cuda.get_device_capability(device)
    trt = find(gpu_arch := 10 * major + minor)
    if fault := _fault_at_start(trt.module_name, gpu_arch, device.index):
        raise EngineError(
            f"TensorRT {trt.version} does not start: {fault}.",
            remedy="Update the GPU's driver; `sd-engines doctor` and the Engines tab's doctor say more.",
        )
    return TrtBackend(trt, gpu_arch, device)


@functools.cache
def _fault_at_start(module_name: str, gpu_arch: int, gpu_index: int) -> str | None:
    """Runs a tiny plan in a child process, because with the wrong driver loading one can crash."""
    graph, shape = GraphBuilder(), [len(_probe.VALUES)]
    negated = graph.op("Neg", graph.input(_probe.INPUT, Precision.FP16, shape))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        path = Path(folder, "probe.onnx")
        path.write_bytes(graph.finish({_probe.OUTPUT: (negated, shape)}, Precision.FP16).SerializeToString())
        spec = BuildSpec(module_name, gpu_arch, str(path), plan=None)
        result = _process.run(spec, gpu_index, time_limit_seconds=_MOST_SECONDS_TO_START)
    return result.error and " ".join([result.error, *(f"({line})" for line in result.log_tail[-1:])])
