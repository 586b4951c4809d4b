"""Real TensorRT plans for the UNets with further embeddings, and for the rarer ControlNets."""

import sys

import pytest
import torch

from sd_engines._base.progress import Progress
from sd_engines._models.loading import read_model
from sd_engines._runtime.export import export_for_gpu
from sd_engines._runtime.request import Request
from sd_engines.trt_backend._build_log import captured
from tests.models.unet import variants
from tests.trt import plans

pytestmark = pytest.mark.skipif(
    sys.platform == "win32" and not torch.cuda.is_available(), reason="on Windows it needs a driver"
)


@pytest.mark.slow
@pytest.mark.parametrize(
    "build",
    [
        lambda: variants.upscaler(time_cond_proj_dim=16, attention_head_dim=2),
        variants.union,
        variants.small_controlnet,
    ],
    ids=["guidance, class and only cross-attention", "Union", "small ControlNet"],
)
def test_the_plan_is_sound(build, store, tmp_path):
    build().save_pretrained(tmp_path / "model")
    model = read_model(tmp_path / "model")
    with captured() as log:
        engine = export_for_gpu(model, 89, store, Request.parse(store), Progress())
    plans.assert_sound(log, engine, model.architecture)
