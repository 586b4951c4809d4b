"""Each of ONNX Runtime's ways to convolve, on axes that wrap."""

import onnxruntime
import pytest
import torch
from torch.nn import functional

from sd_engines._base.precision import Precision
from sd_engines._graphs.ports import Ports
from sd_engines.ort_backend._cuda_layers import CudaLayers
from sd_engines.ort_backend._integer_layers import IntegerLayers
from sd_engines.ort_backend._layers import FusedLayers
from tests.ort.operators import evaluator
from tests.support import models

CHANNELS = 128
SIZES = ((6, 8), (5, 8), (6, 7), (9, 5), (1, 3), (2, 1))
KINDS = {
    "cpu": lambda shapes: FusedLayers(shapes, Precision.FP32, "cpu"),
    "int8": IntegerLayers,
    "unquantised layer in int8": IntegerLayers,
    "directml": lambda shapes: FusedLayers(shapes, Precision.FP32, "directml"),
    "cuda": lambda shapes: CudaLayers(shapes, Precision.FP32),
}

pytestmark = [pytest.mark.parametrize("axes", ["H", "W", "HW"]), pytest.mark.parametrize("kind", KINDS)]


class Convolution:
    """A graph of one layer, which `write` makes from the layers and the images "x" and "like"."""

    def __init__(self, kind, axes, write):
        torch.manual_seed(0)
        self.axes = axes
        self.weight, self.bias = whole_numbers(CHANNELS, CHANNELS, 3, 3), torch.randn(CHANNELS)
        weights = {"c.weight": self.weight, "c.bias": self.bias}
        if kind == "int8":
            weights |= dict.fromkeys(["c.input_scale", "c.weight_scale"], torch.ones(CHANNELS))
        nn = KINDS[kind]({name: tuple(x.shape) for name, x in weights.items()})
        nn.wrapped_axes = axes
        images = (nn.image_from("NCHW", nn.input(name, *[None] * 4)) for name in ("x", "like"))
        graph = nn.graph.finish({"y": (nn.image_as("NCHW", write(nn, *images)), [None] * 4)}, Precision.FP32)
        self.operators = {node.op_type for node in graph.graph.node}
        self._run = evaluator(graph) if kind == "cuda" else on_the_cpu(graph)
        ports = Ports(graph).weights.items()
        self._weights = {port.name: each.derive(weights).to(port.dtype).contiguous() for each, port in ports}

    def __call__(self, x, size):
        return self._run(self._weights | {"x": x, "like": torch.zeros(1, 1, *size)})["y"]

    def on_pytorch(self, x, stride=1):
        x = functional.pad(x, (1, 1, 0, 0), "circular" if "W" in self.axes else "constant")
        x = functional.pad(x, (0, 0, 1, 1), "circular" if "H" in self.axes else "constant")
        return functional.conv2d(x, self.weight, self.bias, stride)


def on_the_cpu(graph):
    session = onnxruntime.InferenceSession(graph.SerializeToString())
    return lambda feed: {"y": torch.from_numpy(*session.run(None, {k: x.numpy() for k, x in feed.items()}))}


def whole_numbers(*shape):
    """Small ones lose nothing to rounding."""
    return torch.randint(-9, 9, shape).float()


@pytest.mark.parametrize("stride", [1, 2])
def test_a_convolution_pads_with_the_opposite_edge(stride, kind, axes):
    layer = Convolution(kind, axes, lambda nn, x, _: nn.conv("c", x, stride))
    is_winograd = stride == 1 and kind in ("cpu", "unquantised layer in int8")
    assert ("DepthToSpace" in layer.operators) == is_winograd
    for size in SIZES:
        x = whole_numbers(2, CHANNELS, *size)
        assert models.error(layer(x, size), layer.on_pytorch(x, stride)) < 1e-5


@pytest.mark.parametrize("crops_first", [False, True])
def test_upsampling_wraps_at_the_edge_that_its_order_gives(crops_first, kind, axes):
    layer = Convolution(kind, axes, lambda nn, x, like: nn.upsample("c", x, like, crops_first))
    assert ("Resize" not in layer.operators) == (kind in ("cpu", "int8"))
    for height, width in SIZES:
        x = whole_numbers(2, CHANNELS, (height + 1) // 2, (width + 1) // 2)
        doubled = functional.interpolate(x, scale_factor=2)
        expected = layer.on_pytorch(doubled[..., :height, :width] if crops_first else doubled)
        assert models.error(layer(x, (height, width)), expected[..., :height, :width]) < 1e-5


def test_a_decoders_doubling_wraps_too(kind, axes):
    layer = Convolution(kind, axes, lambda nn, x, _: nn.double_and_conv("c", x))
    assert ("Resize" not in layer.operators) == (kind == "cpu")
    for size in SIZES:
        x = whole_numbers(2, CHANNELS, *size)
        assert (
            models.error(layer(x, size), layer.on_pytorch(functional.interpolate(x, scale_factor=2))) < 1e-5
        )
