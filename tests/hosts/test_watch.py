import pytest
import torch
from torch import nn

from sd_engines.hosts._watch import LayerWatch, WeightWatch


class OtherLinear(nn.Linear):
    pass


@pytest.fixture
def model():
    return nn.Sequential(nn.Conv2d(4, 4, 3), nn.SiLU(), nn.Linear(16, 16)).requires_grad_(False)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model[1], "forward", abs),
        lambda model: setattr(model[0], "padding_mode", "circular"),
        lambda model: setattr(model[2], "__class__", OtherLinear),
        lambda model: setattr(model[2], "bias", nn.Parameter(torch.zeros(16))),
        lambda model: model.__setitem__(1, nn.ReLU()),
        lambda model: model[1].add_module("extra", nn.ReLU()),
        lambda model: model[2].register_forward_hook(print),
        lambda model: model[2].register_forward_pre_hook(print),
    ],
)
def test_any_change_to_a_layer_is_seen(change, model):
    watch = LayerWatch(model)
    assert not watch.changed()
    change(model)
    assert watch.changed()


@pytest.mark.parametrize("change", [lambda model: model[2].bias.add_(1), lambda model: model.half()])
def test_a_written_or_converted_weight_is_seen(change, model):
    watch = WeightWatch(model.parameters())
    assert not watch.changed()
    change(model)
    assert watch.changed()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.float8_e4m3fn])
def test_a_write_through_data_is_seen_by_its_values(dtype, model):
    model[2].to(dtype)
    watch = WeightWatch(model.parameters())
    assert not watch.changed_quietly()
    model[2].weight.data.copy_(torch.ones(16, 16))
    assert (watch.changed(), watch.changed_quietly()) == (False, True)
