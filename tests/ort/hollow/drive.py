"""Runs one full-size graph as the runner would, and prints the CUDA calls of each step as JSON."""

import contextlib
import ctypes
import json
import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import onnxruntime
import pytest
import torch

from sd_engines import EngineError
from sd_engines._base.precision import Precision
from sd_engines._base.profiles import CallShape
from sd_engines._base.progress import Progress
from sd_engines._graphs.baking import write_baked
from sd_engines._models.architecture import GraphSpec, Upsampling
from sd_engines._models.model import random_model
from sd_engines._models.unet.layouts import LAYOUTS, Layout
from sd_engines.ort_backend import _graph_file, _providers
from sd_engines.ort_backend._cuda_layers import CudaLayers
from sd_engines.ort_backend._cuda_session import CudaSession

_OUTSIDE_THE_LIMITS = Layout((96, 1216), (1, 1), 1, context_width=24)


def _start_provider():
    """Nothing is computed here, so the start-up probe must run to its end and find a wrong result."""
    with pytest.raises(EngineError, match="wrong result"):
        _providers.open_provider(torch.device("cuda", 0))


def drive(
    folder,
    layout,
    precision,
    height,
    width,
    gpu_arch=86,
    control=False,
    baked=False,
    controlnet=False,
    options=(),
    layer=None,
):
    library = ctypes.CDLL(str(folder / "libhollow.so"))
    ctypes.c_int.in_dll(library, "gpu_arch").value = gpu_arch

    def noted(step):
        library.take_notes(bytes(folder / "notes"))
        step()
        library.take_notes(None)
        calls = Counter((folder / "notes").read_text().splitlines())
        return {"calls": calls, "held_bytes": ctypes.c_size_t.in_dll(library, "held_bytes").value}

    architecture, path = LAYOUTS.get(layout, _OUTSIDE_THE_LIMITS).architecture(), folder / "model.onnx"
    architecture = architecture.controlnet() if controlnet else architecture
    layers = CudaLayers(architecture.weight_shapes, Precision(precision))
    graph = architecture.write(layers, GraphSpec(Upsampling.CROP_LAST, tuple(options), layer=layer))
    if baked:
        write_baked(graph, random_model(architecture).weights, path, Progress())
    else:
        path.write_bytes(graph.SerializeToString())

    # torch has no GPU here, so its tensors on the CPU are declared to be on one.
    _providers.preload_cuda_libraries = lambda: None
    probe_calls = noted(_start_provider)["calls"]
    place, _graph_file._place = _graph_file._place, lambda x: ("cuda", *place(x)[1:])
    file = _graph_file.GraphFile(path, _providers.Provider("cuda", torch.device("cpu", 0)))

    def empty(ports):
        shape = architecture.limits.sizes(CallShape(2, height, width, 77)) | {"distinct": 1}
        return {port.name: torch.empty(port.shape_in(shape), dtype=port.dtype) for port in ports}

    inputs = empty(port for port in file.ports.inputs.values() if control or not port.is_optional)
    filters, tensors = empty(file.filters.values()), empty(file.ports.weights.values())
    weights = SimpleNamespace(tensors=lambda: tensors)

    steps = {}

    def capture(enqueue):
        steps["capture"] = noted(enqueue)
        return lambda: None

    stream = SimpleNamespace(
        handle=1 << 12, joined=contextlib.nullcontext, wait=lambda: None, capture=capture
    )
    session = CudaSession(file, filters, stream, is_tuned=True)
    steps["open"] = noted(lambda: None)
    steps["first"] = noted(lambda: session.run(inputs, weights))
    while "capture" not in steps:
        session.run(inputs, weights)
    steps["trim"] = noted(session.trim)
    steps["again"] = noted(lambda: session.run(inputs, weights))
    return steps | {"version": onnxruntime.__version__, "probe": probe_calls}


if __name__ == "__main__":
    print(json.dumps(drive(Path(sys.argv[1]), **json.loads(sys.argv[2]))))
