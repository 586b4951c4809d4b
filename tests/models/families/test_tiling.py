"""Tiling in each model that has it, against diffusers' module with circular padding."""

import copy
from dataclasses import replace

import pytest
import torch
from torch.nn import functional

from sd_engines._base.precision import Precision
from sd_engines._base.progress import Progress
from sd_engines._models.denoiser import DenoiserCall
from sd_engines._models.registry import families_of
from sd_engines._runtime.binding import Binding
from sd_engines._runtime.dispatch import Choice, Dispatcher
from sd_engines._runtime.export import export
from sd_engines._runtime.request import Request
from sd_engines._weights.lazy import Weights
from tests.models.families.cases import tiny_vae
from tests.ort import standin as ort_cuda
from tests.support import models, parts
from tests.support.engines import SMALL
from tests.support.standins import gpu

pytestmark = pytest.mark.slow

X, Y, BOTH = ("tiling-x",), ("tiling-y",), ("tiling-x", "tiling-y")
MODELS = {
    "UNet": (models.build, ""),
    "ControlNet": (models.controlnet, ""),
    "encoder": (parts.vae, "encoder"),
    "decoder": (parts.vae, "decoder"),
    "tiny encoder": (tiny_vae, "encoder"),
    "tiny decoder": (tiny_vae, "decoder"),
}


def read(name):
    """Returns diffusers' module, and our model of it."""
    build, part = MODELS[name]
    component = build()
    (family,) = (each for each in families_of([type(component).__name__]) if each.part == part)
    module = component.get_submodule(part)
    return module, family.read(Weights.of(module.state_dict()), dict(component.config))


def tiled(module, options):
    module = copy.deepcopy(module)

    def pad_by_hand(_layer, arguments):
        x = functional.pad(arguments[0], (1, 1, 0, 0), "circular" if options == X else "constant")
        return functional.pad(x, (0, 0, 1, 1), "circular" if options == Y else "constant")

    for layer in module.modules():
        if isinstance(layer, torch.nn.Conv2d) and options == BOTH:
            layer.padding_mode = "circular"
        elif isinstance(layer, torch.nn.Conv2d) and layer.padding == (1, 1):
            layer.padding = (0, 0)
            layer.register_forward_pre_hook(pad_by_hand)
    return module


def example(name, module, architecture, height, width):
    """Returns a call for a latent of this size, and the module's results."""
    if name == "UNet":
        arguments, noise = models.example(module, 2, height, width)
        return DenoiserCall(*arguments), [noise]
    if name == "ControlNet":
        return models.controlnet_example(module, 2, height, width)
    size = (height, width) if architecture.is_decoder else (8 * height, 8 * width)
    sample = torch.randn(2, architecture.in_channels, *size, generator=torch.Generator().manual_seed(0))
    return architecture.checked_call(sample), [module(sample)]


def largest_error(name, options, store, backend="ort", precision="fp32"):
    module, model = read(name)
    dispatcher = Dispatcher(Binding(model, torch.device("cpu"), backend), store)
    request = replace(Request.parse(store, profile=SMALL, precision=precision), options=options)
    assert export(dispatcher.binding, store, request, Progress()).check.passed
    errors = []
    for size in ((8, 4), (5, 7)):
        call, expected = example(name, tiled(module, options), model.architecture, *size)
        _, plain = example(name, module, model.architecture, *size)
        assert models.error(plain[-1], expected[-1]) > 0.1
        served = dispatcher.run(call.with_options(options, {}), Choice(Precision(precision)))
        errors += map(models.error, served.outputs, expected)
    return max(errors)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, BOTH) for name in ("UNet", "ControlNet", "encoder", "decoder")),
        *(("UNet", X), ("decoder", Y), ("tiny encoder", Y), ("tiny decoder", X)),
    ],
    ids=lambda value: value if isinstance(value, str) else "+".join(value),
)
@pytest.mark.parametrize("place", ["ort cpu", "ort standin", "trt standin"])
def test_it_matches_circular_padding(name, options, place, store, monkeypatch):
    if place == "ort standin":
        ort_cuda.install(monkeypatch)
    elif place == "trt standin":
        gpu.install(monkeypatch)
    assert largest_error(name, options, store, place.split()[0]) < 1e-4


def test_it_works_in_int8(store, monkeypatch):
    monkeypatch.setattr("sd_engines._runtime.quantisation.calibration._MOST_RUNS", 2)
    assert largest_error("UNet", BOTH, store, precision="int8") < 0.1


@pytest.mark.parametrize("options", [X, Y, BOTH], ids="+".join)
def test_the_self_check_leaves_a_vae_that_tiles_already_as_it_is(options):
    module, model = read("decoder")
    call, (expected,) = example("decoder", module := tiled(module, options), model.architecture, 5, 7)
    (result,) = model.architecture.bridge.run_module(module, call.with_options(options, {}), torch.float32)
    assert torch.equal(result, expected)
