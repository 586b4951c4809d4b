"""Tiling in TensorRT's graphs, and in the real builder's plans."""

import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from onnx.reference import ReferenceEvaluator
from torch.nn import functional

from sd_engines._base.precision import Precision
from sd_engines._base.progress import Progress
from sd_engines._graphs.ports import Ports
from sd_engines._models.architecture import Role
from sd_engines._models.loading import read_model
from sd_engines._runtime.export import export_for_gpu
from sd_engines._runtime.request import Request
from sd_engines.trt_backend._build_log import captured
from sd_engines.trt_backend._kernels import read_kernels
from sd_engines.trt_backend._quantised_layers import QuantisedLayers
from tests.support import models, parts
from tests.support.engines import SMALL
from tests.trt import plans

BOTH = ("tiling-x", "tiling-y")

needs_no_driver = pytest.mark.skipif(
    sys.platform == "win32" and not torch.cuda.is_available(), reason="on Windows it needs a driver"
)


def kernels_of(module, store, folder, options=BOTH, **request):
    """Builds a sound plan, and returns its kernels."""
    module.save_pretrained(folder)
    model, request = read_model(folder), replace(Request.parse(store, **request), options=options)
    with captured() as log:
        engine = export_for_gpu(model, 89, store, request, Progress())
    check = plans.assert_sound if engine.role is Role.DENOISER else plans.assert_bounded
    check(log, engine, model.architecture)
    return [kernel for text in plans.split(log) for kernel in read_kernels(text)]


@pytest.mark.slow
@needs_no_driver
@pytest.mark.parametrize("build", [lambda: models.shallow("SD 1.x"), parts.vae], ids=["UNet", "VAE decoder"])
def test_the_builder_wraps_an_image_in_the_kernel_that_computes_it(build, store, tmp_path):
    """Only the first convolution and those that change the size have no norm before them."""
    folder = tmp_path / "model"
    plain, tiled = (kernels_of(build(), store, folder, each, profile=SMALL) for each in ((), BOTH))
    assert sum("Conc" in each.name for each in tiled) > sum("Conc" in each.name for each in plain)
    assert len(tiled) <= len(plain) + 4


@pytest.mark.slow
@needs_no_driver
def test_wrapped_convolutions_stay_in_8_bits(store, tmp_path, monkeypatch):
    monkeypatch.setattr("sd_engines._runtime.quantisation.calibration._MOST_RUNS", 2)
    unet = models.shallow("SD 1.x")
    kernels = kernels_of(unet, store, tmp_path / "model", precision="int8", weights="baked", profile=SMALL)
    filters = [x for kernel in kernels for x in kernel.inputs if x.dtype == "Int8" and x.shape[2:] == (3, 3)]
    assert len(filters) == sum(x.shape[2:] == (3, 3) for x in unet.parameters()) - 2  # the first and the last


@pytest.mark.parametrize(("axes", "stride"), [("H", 1), ("W", 2), ("HW", 2)])
def test_a_quantised_convolution_pads_with_the_opposite_edge(axes, stride):
    """Small whole numbers lose nothing to rounding."""
    torch.manual_seed(0)
    weight, image = (torch.randint(-5, 5, shape).float() for shape in ((4, 4, 3, 3), (2, 4, 5, 7)))
    weights = {"c.weight": weight, "c.bias": torch.zeros(4)}
    weights |= dict.fromkeys(["c.input_scale", "c.weight_scale"], torch.ones(4))
    nn = QuantisedLayers({name: tuple(x.shape) for name, x in weights.items()}, Precision.INT8)
    nn.wrapped_axes = axes
    result = nn.conv("c", nn.input("x", *image.shape), stride)
    graph = nn.graph.finish({"y": (result, [None] * 4)}, Precision.FP16)
    feed = {port.name: x.derive(weights).to(port.dtype).numpy() for x, port in Ports(graph).weights.items()}
    (found,) = ReferenceEvaluator(graph).run(None, feed | {"x": image.half().numpy()})

    image = functional.pad(image, (1, 1, 0, 0), "circular" if "W" in axes else "constant")
    image = functional.pad(image, (0, 0, 1, 1), "circular" if "H" in axes else "constant")
    assert np.array_equal(found, functional.conv2d(image, weight, stride=stride).numpy())
