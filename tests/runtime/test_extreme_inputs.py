"""Flat, sparse and large inputs, which bring out the rounding errors that seeded noise hides."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import sd_engines
from sd_engines._apps import builtin_model
from sd_engines._apps.cli import main
from sd_engines._base.device import with_index
from sd_engines._base.precision import Precision
from sd_engines._graphs.layers import Layers
from sd_engines._graphs.ports import Ports
from sd_engines.ort_backend._cuda_layers import CudaLayers
from sd_engines.ort_backend._integer_layers import IntegerLayers
from sd_engines.ort_backend._layers import FusedLayers
from sd_engines.ort_backend._providers import open_provider
from sd_engines.ort_backend._runner import OrtRunner
from tests.hosts.diffusers import small
from tests.support import models
from tests.support.engines import export_small
from tests.support.layers import LayersRun

CHANNELS, GROUPS, HEADS, EPS = 64, 32, 2, 1e-6
SHAPES = {"norm.weight": (CHANNELS,), "norm.bias": (CHANNELS,)}
LIMITS = {Precision.FP32: 2e-5, Precision.FP16: 2e-3}
LAYERS = {
    "cpu fp32": lambda: FusedLayers(SHAPES, Precision.FP32, "cpu"),
    "cpu fp16": lambda: FusedLayers(SHAPES, Precision.FP16, "cpu"),
    "cpu int8": lambda: IntegerLayers(SHAPES),
    "cuda fp32": lambda: CudaLayers(SHAPES, Precision.FP32),
    "cuda fp16": lambda: CudaLayers(SHAPES, Precision.FP16),
}


@pytest.fixture(params=[pytest.param(x, marks=[pytest.mark.gpu] * x.startswith("cuda")) for x in LAYERS])
def nn(request):
    return LAYERS[request.param]()


def extreme(kind, *shape):
    """Channels come last. A flat input has one dark line."""
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    if kind == "flat":
        flat = noise.flatten()[:CHANNELS].expand(shape).clone()
        flat[:, shape[1] // 2] -= 1
        return flat
    return noise * (noise.abs() > 3) if kind == "sparse" else 1000 * noise + 3000


def error(nn, result, expected, x):
    """`expected` takes the input, the scale and the shift in fp64."""
    graph = nn.graph.finish({"y": (result, [None] * x.ndim)}, nn.precision)
    provider = open_provider(with_index(torch.device("cuda" if isinstance(nn, CudaLayers) else "cpu")))
    x = x.to(nn.precision.dtype)
    weights = dict(zip(SHAPES, torch.linspace(0.5, 1.5, 2 * CHANNELS).to(x.dtype).chunk(2), strict=True))
    feeds = {port.name: each.derive(weights).to(port.dtype) for each, port in Ports(graph).weights.items()}
    session = provider.open_session(graph.SerializeToString(), provider.session_options(), exact_fp32=True)
    (y,) = session.run(None, {name: each.numpy() for name, each in (feeds | {"x": x}).items()})
    return models.error(torch.from_numpy(y), expected(*(each.double() for each in (x, *weights.values()))))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["flat", "sparse", "large"])
def test_group_norm(kind, nn):
    image = nn.image_from("NHWC", nn.input("x", "batch", "height", "width", CHANNELS))
    result = nn.image_as("NHWC", nn.group_norm("norm", image, GROUPS, EPS))

    def expected(x, scale, shift):
        return functional.group_norm(x.movedim(3, 1), GROUPS, scale, shift, EPS).movedim(1, 3)

    assert error(nn, result, expected, extreme(kind, 1, 512, 512, CHANNELS)) < LIMITS[nn.precision]


@pytest.mark.parametrize("kind", ["flat", "sparse", "large"])
def test_layer_norm(kind, nn):
    def expected(x, scale, shift):
        return functional.layer_norm(x, [CHANNELS], scale, shift, 1e-5)

    result = nn.layer_norm("norm", nn.input("x", "batch", "length", CHANNELS))
    assert error(nn, result, expected, extreme(kind, 1, 256, CHANNELS)) < LIMITS[nn.precision]


@pytest.mark.parametrize("kind", ["flat", "sparse", "large"])
def test_rms_norm(kind, nn):
    def expected(x, scale, _shift):
        return x * (x.square().mean(-1, keepdim=True) + EPS).rsqrt() * scale

    operands = map(nn.widen, (nn.input("x", "batch", "length", CHANNELS), nn.weight("norm.weight")))
    result = nn.narrow(nn.rms_norm(*operands, EPS))
    assert error(nn, result, expected, extreme(kind, 1, 256, CHANNELS)) < LIMITS[nn.precision]


@pytest.mark.parametrize("kind", ["flat", "sparse", "large"])
def test_attention(kind, nn):
    """The large input's scores are far beyond the range of fp16."""

    def expected(x, *_):
        heads = x.unflatten(2, (HEADS, -1)).transpose(1, 2)
        return functional.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2).flatten(2)

    x = nn.input("x", "batch", "length", CHANNELS)
    result = nn.attention(x, x, x, HEADS, CHANNELS // HEADS)
    assert error(nn, result, expected, extreme(kind, 1, 4096, CHANNELS)) < LIMITS[nn.precision]


def group_norm_of_version_4(self, name, image, groups, eps):
    graph = self.graph
    ones, zeros = graph.floats([1.0] * groups), graph.floats([0.0] * groups)
    normal = graph.op("InstanceNormalization", self.reshape(image, 0, groups, -1), ones, zeros, epsilon=eps)
    scale, shift = (self.reshape(parameter, -1, 1, 1) for parameter in self.parameters(name))
    return self.add(graph.op("Mul", self.reshape_like(normal, image), scale), shift)


@pytest.mark.slow
@pytest.mark.parametrize("is_stored_earlier", [False, True], ids=["new", "stored by an earlier release"])
def test_a_dark_line_on_white_comes_back_from_the_vae(is_stored_earlier, store, monkeypatch):
    if is_stored_earlier:
        monkeypatch.setattr(Layers, "group_norm", group_norm_of_version_4)
    pipe, image = small.sd(), torch.ones(1, 3, 256, 256)
    image[:, :, 128] = -1

    @torch.no_grad()
    def there_and_back():
        return 127.5 * pipe.vae.decode(pipe.vae.encode(image).latent_dist.mode()).sample.numpy()

    expected = there_and_back()
    sd_engines.accelerate(pipe, "ort", store.root)
    there_and_back()
    with LayersRun() as layers:
        assert np.abs(there_and_back() - expected).max() < 0.1
    assert layers.of(pipe.vae) == {"quant_conv.weight", "post_quant_conv.weight"}


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize(
    "is_hit",
    [lambda row: bool((row[:, 0] == row[:, 1]).all()) and row.all(), lambda row: row.abs().max() > 10],
    ids=["flat", "sparse and large"],
)
def test_the_self_check_finds_an_engine_that_is_right_only_on_noise(is_hit, batch, store, monkeypatch):
    run = OrtRunner.run
    monkeypatch.setattr(
        OrtRunner, "run", lambda self, x: [y + 0.01 * any(map(is_hit, x["latent"])) for y in run(self, x)]
    )
    monkeypatch.setattr("sd_engines._base.profiles._CALLS_PER_IMAGE", batch)
    engine = export_small(store, backend="ort")
    assert (engine.check.shape.unet_batch, engine.status) == (batch, "failed")


@pytest.mark.slow
def test_pytorchs_own_error_on_a_flat_image_does_not_fail_an_engine(store):
    flags = ["--parts", "vae-decoder", "--backend", "ort", "--device", "cpu", "--store", str(store.root)]
    assert main(["export", str(builtin_model.FOLDER), *flags]) == 0
    assert store.engines()[0].check.passed
