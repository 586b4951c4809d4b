"""Runs one transformer's graph once, and prints its CUDA calls as JSON."""

import ctypes
import json
import sys
from pathlib import Path

import onnxruntime
import torch

from sd_engines._base.precision import Precision
from sd_engines._graphs.ports import Port
from sd_engines._models.architecture import GraphSpec
from sd_engines._models.clip import CLIP
from sd_engines._models.registry import ARCHITECTURES
from sd_engines._models.t5 import T5
from sd_engines.ort_backend._cuda_layers import CudaLayers
from sd_engines.ort_backend._providers import Provider

_ENCODERS = {
    "clip": CLIP(49408, 77, 768, 3072, 2, 12, "quick_gelu", 1e-5, None, 2),
    "t5": T5(32128, 4096, 10240, 2, 64, 64, 32, 128, 1e-6, True),
}
_SIZES = {"batch": 2, "height": 32, "width": 32, "frames": 1, "context_length": 64, "tokens": 1024, "runs": 1}
_SIZES["sequence"] = _SIZES["tokens"] + _SIZES["context_length"]
_ANY_ADDRESS = 1 << 40


def drive(folder, layout, precision):
    library = ctypes.CDLL(str(folder / "libhollow.so"))
    ctypes.c_int.in_dll(library, "gpu_arch").value = 86
    architecture = (ARCHITECTURES | _ENCODERS)[layout]
    graph = architecture.write(CudaLayers(architecture.weight_shapes, Precision(precision)), GraphSpec())
    provider = Provider("cuda", torch.device("cuda", 0))
    options = provider.session_options()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = provider.open_session(graph.SerializeToString(), options, stream=1 << 12)

    binding = session.io_binding()
    for bind, values in ((binding.bind_input, graph.graph.input), (binding.bind_output, graph.graph.output)):
        for value in values:
            shape = Port.of(value).shape_in(_SIZES)
            bind(value.name, "cuda", 0, value.type.tensor_type.elem_type, shape, _ANY_ADDRESS)
    library.take_notes(bytes(folder / "notes"))
    session.run_with_iobinding(binding)
    library.take_notes(None)
    return (folder / "notes").read_text().splitlines()


if __name__ == "__main__":
    print(json.dumps(drive(Path(sys.argv[1]), **json.loads(sys.argv[2]))))
