"""A model that does not fit the GPU, and the precision that "auto" picks there."""

import pytest
import torch

import sd_engines
from sd_engines._base.errors import OutOfMemory
from sd_engines._base.precision import Precision
from sd_engines._base.progress import Progress
from sd_engines._models.model import random_model
from sd_engines._models.registry import ARCHITECTURES
from sd_engines._runtime.binding import Binding
from sd_engines._runtime.export import candidates, export
from sd_engines._runtime.request import Request
from tests.models.families.cases import CASES, alone, results
from tests.ort import standin as ort_cuda
from tests.support.standins import gpu


@pytest.fixture
def card(monkeypatch):
    def install(gigabytes):
        gpu.install(monkeypatch)
        monkeypatch.setattr("sd_engines._base.device.total_bytes", lambda _device: gigabytes * 1e9)

    return install


def binding_of(layout, backend="trt"):
    """The weights are drawn only if something reads them."""
    return Binding(random_model(ARCHITECTURES[layout]), torch.device("cpu"), backend)


@pytest.mark.parametrize(("gigabytes", "remedy"), [(16, "Use int8 or fp8"), (8, "Use a smaller model")])
def test_an_export_is_refused_with_the_figures(gigabytes, remedy, card, store):
    card(gigabytes)
    with pytest.raises(
        OutOfMemory, match=rf"in bf16 its weights take 23\.8 GB .* has {gigabytes}\.0 GB"
    ) as error:
        export(binding_of("flux1"), store, Request(), Progress())
    assert error.value.remedy.startswith(remedy)
    assert candidates(binding_of("sd15"), Request(precision=Precision.FP16))


def test_a_pipeline_goes_on_as_it_would(card, store, caplog):
    card(1)
    case = CASES["flux2 klein"]
    expected = results(case, model := case.build())
    sd_engines.accelerate(alone(model), "trt", store.root)
    assert all(map(torch.equal, results(case, model), expected))
    (message,) = caplog.messages
    assert "the Flux.2 model does not fit this GPU" in message
    assert not store.engines()


def test_auto_never_picks_an_fp16_that_overflows(card, monkeypatch):
    card(80)
    flux, unet = binding_of("flux1"), binding_of("sd15")
    assert (flux.usual_precision, unet.usual_precision) == (Precision.BF16, Precision.FP16)
    assert [each.precision_beside(torch.float16) for each in (flux, unet)] == [Precision.BF16, Precision.FP16]
    ort_cuda.install(monkeypatch)
    flux, unet = binding_of("flux1", "ort"), binding_of("sd15", "ort")
    assert [each.precision_beside(torch.bfloat16) for each in (flux, unet)] == [
        Precision.FP32,
        Precision.FP16,
    ]
