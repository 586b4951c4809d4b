"""SDXL at 1024x1024 on an 8 GB card: what the GPU holds while it samples, and while the VAE decodes."""

import re
from dataclasses import replace

import pytest
import torch

from sd_engines._base.precision import Precision
from sd_engines._graphs.device_weights import DeviceWeights
from sd_engines._graphs.ports import Ports
from sd_engines._models.architecture import GraphSpec, Upsampling
from sd_engines._models.unet.layouts import LAYOUTS
from sd_engines._runtime.binding import MOST_COPIED
from sd_engines._runtime.parking import Parking
from sd_engines._store.presets import find_preset
from sd_engines._weights.lazy import Weights
from sd_engines.ort_backend._cuda_layers import CudaLayers
from sd_engines.trt_backend import _bindings, _builder, _child
from sd_engines.trt_backend._layers import TrtLayers

GPU = torch.device("meta")
CARD_BYTES = 8 * 2**30
# Allowances, not measurements: CUDA's context with a desktop; and the VAE's fp16 weights with three of its
# largest tensors, 256 channels at 1024x1024.
OTHERS_BYTES = 1_000_000_000
VAE_BYTES = 170_000_000 + 3 * 256 * 1024 * 1024 * 2

LAYERS = {"trt": lambda *arguments: TrtLayers(*arguments, are_inputs=True), "ort": CudaLayers}


def graph_of(backend, layout):
    architecture = layout.architecture()
    layers = LAYERS[backend](architecture.weight_shapes, Precision.FP16)
    return architecture.write(layers, GraphSpec(Upsampling.CROP_LAST))


def bytes_on_the_gpu(backend, layout):
    """Of a host's weights, and of a shared engine's copies."""
    shapes = layout.architecture().weight_shapes
    host = {name: torch.empty(shape, dtype=torch.float16, device=GPU) for name, shape in shapes.items()}
    weights = DeviceWeights(
        Ports(graph_of(backend, layout)).weights,
        Weights({name: x.shape for name, x in host.items()}, host.get),
        GPU,
    )
    Parking(GPU).to_channels_last(host[name] for name in weights.copied_sources())
    return sum(x.nbytes for x in host.values()), weights.copy_bytes()


@pytest.mark.parametrize("layout", ["sd15", "sd21", "sdxl"])
def test_shared_engines_copy_little(layout):
    own, copies = bytes_on_the_gpu("trt", LAYOUTS[layout])
    assert copies < (0.121 if layout == "sdxl" else 0.06) * own  # the joined products alone
    own, copies = bytes_on_the_gpu("ort", LAYOUTS[layout])
    assert copies < MOST_COPIED * own


@pytest.mark.parametrize("backend", LAYERS)
def test_sdxl_leaves_room_for_the_vae(backend):
    """An engine gives its scratch memory back first."""
    assert sum(bytes_on_the_gpu(backend, LAYOUTS["sdxl"])) + VAE_BYTES + OTHERS_BYTES < CARD_BYTES


@pytest.mark.slow
def test_a_step_of_sdxl_fits_with_the_scratch_memory_that_the_real_builder_plans(store, tmp_path):
    api = pytest.importorskip("tensorrt_rtx_bindings")
    # The blocks of one transformer follow each other and use the same memory, so one stands for ten.
    graph = graph_of("trt", replace(LAYOUTS["sdxl"], depths=(0, 1, 1), middle_depth=1))
    (tmp_path / "model.onnx").write_bytes(graph.SerializeToString())
    ports, lines = Ports(graph), []

    class Logger(api.ILogger):
        def log(self, severity, message):
            lines.append(message)

    trt = _bindings.TensorRt(api.__name__)
    trt.logger = Logger()
    bounds = find_preset(store, "Static 1024").profile.bounds
    profile = _builder._profile(ports, LAYOUTS["sdxl"].architecture().limits.corners(bounds))
    filters = _builder.channels_last_inputs(ports)
    _child.build(
        trt,
        _child.BuildSpec("", 86, str(tmp_path / "model.onnx"), str(tmp_path / "plan"), [profile], filters),
    )

    (scratch_bytes,) = map(int, re.findall(r"Total Activation Memory: (\d+) bytes", "\n".join(lines)))
    assert 0 < scratch_bytes < VAE_BYTES
