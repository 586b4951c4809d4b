"""The integer kernels, on whole numbers that lose nothing to rounding."""

import pytest
import torch
from torch.nn import functional

from sd_engines import EngineError
from sd_engines._base.precision import Precision
from sd_engines._base.progress import Progress
from sd_engines._graphs.baking import write_baked
from sd_engines._weights.lazy import Weights
from sd_engines.ort_backend._integer_layers import IntegerLayers
from sd_engines.ort_backend._providers import open_provider
from sd_engines.ort_backend._runner import OrtRunner
from tests.support import models


@pytest.mark.parametrize("saturates", [False, True])
@pytest.mark.parametrize(("channels", "stride"), [(32, 1), (32, 2), (320, 1)])
def test_a_convolution_keeps_its_scale_and_bias_at_the_ends_of_the_range(
    channels, stride, saturates, tmp_path, monkeypatch
):
    """320 channels go in runs of rows. Where this processor does saturate, it is never told otherwise."""
    if saturates:
        monkeypatch.setattr("sd_engines.ort_backend._graph_file.needs_unsigned_weights", lambda: True)
    torch.manual_seed(0)
    weight, scale = torch.randint(-127, 128, (channels, 160, 3, 3)).float(), torch.rand(channels) / 1e5
    tensors = {"c.weight": weight, "c.weight_scale": scale, "c.bias": torch.randn(channels)}
    tensors["c.input_scale"] = torch.ones(160)
    weights = Weights.of(tensors | {f"again{name[1:]}": x for name, x in tensors.items()})
    nn = IntegerLayers(weights.shapes)
    image = nn.image_from("NCHW", nn.input("x", "batch", 160, "height", "width"))
    axes = ("batch", channels, f"height_{stride - 1}", f"width_{stride - 1}")
    outputs = {name: (nn.image_as("NCHW", nn.conv(name, image, stride)), axes) for name in ("c", "again")}
    write_baked(nn.graph.finish(outputs, Precision.FP32), weights, tmp_path / "model.onnx", Progress())
    runner = OrtRunner(tmp_path / "model.onnx", open_provider(torch.device("cpu")))
    runner.bind(weights)
    for size in ((2, 160, 32, 16), (1, 160, 5, 7)):
        x = torch.randint(-127, 128, size).float()
        expected = functional.conv2d(
            x, weight * scale.view(-1, 1, 1, 1), tensors["c.bias"], stride, padding=1
        )
        assert all(models.error(y, expected) < 1e-5 for y in runner.run({"x": x}))


def test_kernels_that_multiply_wrongly_are_refused(monkeypatch):
    from sd_engines.ort_backend import _integer_kernels

    assert _integer_kernels._multiplies_exactly(is_unsigned=True)
    monkeypatch.setattr(_integer_kernels, "_multiplies_exactly", lambda _: False)
    with pytest.raises(EngineError, match="multiplies integers wrongly"):
        _integer_kernels.needs_unsigned_weights.__wrapped__()
