"""The real builder's plans for the UNet's graph options."""

from dataclasses import replace

import pytest

from sd_engines._base.progress import Progress
from sd_engines._models.unet.reading import read_with_config
from sd_engines._runtime.export import export_for_gpu
from sd_engines._runtime.request import Request
from sd_engines._weights.lazy import Weights
from sd_engines.trt_backend._build_log import captured
from tests.support import models
from tests.trt import plans
from tests.trt.test_real_builder import pytestmark  # noqa: F401


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("SD 1.x", ("image-prompts-1",)),
        ("SD 1.x", ("freeu", "regions-3")),
        ("SDXL", ("freeu-v2", "image-prompts-2", "regions-1")),
        ("SD 1.x", ("layerwise",)),
    ],
    ids=str,
)
def test_an_options_plan_is_sound(family, options, store):
    unet = models.shallow(family)
    model = read_with_config(Weights.of(unet.state_dict()), dict(unet.config))
    with captured() as log:
        engine = export_for_gpu(model, 89, store, replace(Request.parse(store), options=options), Progress())
    plans.assert_sound(log, engine, model.architecture)
