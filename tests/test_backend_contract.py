"""What every back end must do, on every device."""

import pytest
import torch

from sd_engines import EngineError
from sd_engines._binding import Binding
from sd_engines._precision import Precision
from sd_engines._unet.call import Call
from sd_engines._unet.model import read_model
from tests import models
from tests.engines import export_small

LIMITS = {Precision.FP32: 1e-4, Precision.FP16: 1e-2}


@pytest.fixture(params=["cpu", "cpu, short of memory", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if "short" in request.param:  # weights then go in as inputs, as they do on a GPU
        monkeypatch.setattr("sd_engines.ort_backend._runner._ROOM_TO_PACK", float("inf"))
    return torch.device(request.param.partition(",")[0])


@pytest.fixture(params=["ort"])
def binding(request, device):
    binding = Binding(read_model(models.shared().state_dict()), device, request.param)
    yield binding
    binding.unload()


@pytest.fixture
def runner(binding, store):
    return binding.runner(export_small(store, binding, "fp32"))


def run(runner, seed=0, **size):
    arguments, expected = models.example(models.shared(seed=seed), **size)
    return runner.run(Call(*arguments).inputs()), expected


@pytest.mark.parametrize("precision", LIMITS)
def test_results_are_right_and_outlive_later_runs(precision, binding, store):
    engine = export_small(store, binding, precision.value)
    runner = binding.runner(engine)
    results = [
        run(runner, **size) for size in ({}, {"length": 154}, {"batch": 1, "height": 13}, {"batch": 3})
    ]
    assert engine.check.passed
    for result, expected in results:
        assert (result.dtype, result.device) == (precision.dtype, binding.device)
        assert models.error(result, expected) < LIMITS[precision]


def test_inputs_of_any_layout_and_type_are_taken_and_left_alone(runner):
    (latent, timesteps, context, _), expected = models.example(models.shared())
    odd = Call(
        latent.to(memory_format=torch.channels_last).requires_grad_(),
        timesteps,
        context.double().mT.contiguous().mT,
    )
    assert models.error(runner.run(odd.inputs()), expected) < 1e-4
    assert torch.equal(odd.latent, latent)


def test_other_weights_and_back_again(runner):
    first, _ = run(runner)
    runner.bind(read_model(models.shared(seed=1).state_dict()).weights)
    assert models.error(*run(runner, seed=1)) < 1e-4
    runner.bind(read_model(models.shared().state_dict()).weights)
    assert torch.equal(run(runner)[0], first)


def test_a_parameter_that_its_host_moves_is_followed(runner, device):
    unet = models.build().to(device)
    runner.bind(read_model(dict(unet.named_parameters())).weights)
    run(runner)
    for parameter in unet.parameters():
        old, parameter.data = parameter.data, parameter.data.clone()
        old.zero_()
    assert models.error(*run(runner)) < 1e-4


def test_converted_weights_come_back_after_a_trim(runner):
    runner.bind(read_model(models.build().double().state_dict()).weights)
    before, expected = run(runner)
    runner.trim()
    assert models.error(before, expected) < 1e-4
    assert torch.equal(run(runner)[0], before)


def test_the_runtimes_own_errors_become_ours(runner):
    (latent, timesteps, context, _), _ = models.example(models.shared())
    with pytest.raises(EngineError):
        runner.run(Call(latent[:, :3], timesteps, context).inputs())
    assert models.error(*run(runner)) < 1e-4
