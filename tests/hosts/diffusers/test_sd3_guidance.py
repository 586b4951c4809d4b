"""SD3's pipelines with skip-layer guidance and with ControlNets, against themselves on PyTorch."""

import diffusers
import numpy as np
import pytest
from PIL import Image

from tests.hosts.diffusers import small
from tests.hosts.diffusers.small import distance, draw, picture
from tests.models.families.cases import sd3_controlnet
from tests.support import parts

pytestmark = pytest.mark.slow

JOB = {"height": 64, "width": 96, "max_sequence_length": 8}
CONTROL = JOB | {"control_image": picture(96)}


def pipeline(kind=diffusers.StableDiffusion3Pipeline, **others):
    return kind(**small.sd3("3.5").components | {"transformer": parts.sd3("3.5", num_layers=3)}, **others)


def options_by_family(store):
    found = (engine for engine in store.engines() if engine.role.runs_every_step)
    return sorted((engine.family, engine.recipe.options) for engine in found)


def test_one_engine_serves_a_job_with_skip_layer_guidance(accelerate, draw_on_engines, store):
    """Only the second of the three steps skips a layer, and only in its second call."""
    pipe = pipeline()
    window = JOB | {"skip_layer_guidance_start": 0.1, "skip_layer_guidance_stop": 0.5}
    jobs = [window | {"skip_guidance_layers": layers} for layers in ([1], [0, 2])]
    plain, *expected = (draw(pipe, **job) for job in (JOB, *jobs))
    assert min(distance(plain, expected[0]), distance(*expected)) > 10
    accelerate(pipe)
    for job, image in zip(jobs, expected, strict=True):
        assert distance(draw_on_engines(pipe, **job), image) < 2
    assert options_by_family(store) == [("SD3.5", ("skip-layers",))]


def controlled(controlnet):
    return pipeline(diffusers.StableDiffusion3ControlNetPipeline, controlnet=controlnet)


CONTROLLED = {
    "two, one of which stops early": (
        lambda: controlled([sd3_controlnet("3.5", seed) for seed in (1, 2)]),
        JOB | {"control_image": [picture(96), picture(96, seed=1)], "control_guidance_end": [1.0, 0.5]},
        "SD3.5 ControlNet",
    ),
    "inpainting": (
        lambda: pipeline(
            diffusers.StableDiffusion3ControlNetInpaintingPipeline,
            controlnet=sd3_controlnet(extra_conditioning_channels=1),
        ),
        CONTROL | {"control_mask": Image.fromarray(255 * np.tri(64, 96, dtype=np.uint8))},
        "SD3 ControlNet",
    ),
    "for SD3.5 Large": (
        lambda: controlled(
            sd3_controlnet(
                joint_attention_dim=None,
                use_pos_embed=False,
                pos_embed_type=None,
                pos_embed_max_size=None,
                force_zeros_for_pooled_projection=False,
            )
        ),
        CONTROL,
        "SD3.5 ControlNet",
    ),
}


@pytest.mark.parametrize("name", CONTROLLED)
def test_a_controlnet_and_its_transformer_run_on_engines(name, accelerate, draw_on_engines, store):
    build, job, family = CONTROLLED[name]
    pipe = build()
    count = len(job["control_image"]) if isinstance(job["control_image"], list) else 0
    jobs = [job | {"controlnet_conditioning_scale": [x] * count or x} for x in (0.8, 0.2)]
    expected = [draw(pipe, **each) for each in jobs]
    assert distance(*expected) > 10
    accelerate(pipe)
    for each, image in zip(jobs, expected, strict=True):
        assert distance(draw_on_engines(pipe, **each), image) < 2
    assert options_by_family(store) == sorted([("SD3.5", ("control",)), (family, ())])


@pytest.mark.parametrize("mode", [{"step_cache": {"last": 1}}, {"precision": "int8"}], ids=["cache", "int8"])
@pytest.mark.parametrize("patch", ["control", "skip-layers"])
def test_the_speed_modes_keep_the_patch(patch, mode, accelerate, warned, store):
    """The image is far nearer to PyTorch's with the patch than to that without it."""
    job = JOB | {"num_inference_steps": 8, "guidance_scale": 2}
    if patch == "control":
        pipe, job = controlled(sd3_controlnet("3.5")), job | CONTROL
        plain = draw(pipe, **job, controlnet_conditioning_scale=0.0)
    else:
        pipe = pipeline()
        plain, job = draw(pipe, **job), job | {"skip_guidance_layers": [1], "skip_layer_guidance_stop": 1.0}
    expected = draw(pipe, **job)
    found = draw(accelerate(pipe, **mode), **job)
    assert warned() == []
    assert 0.001 < np.abs(found - expected).mean() < np.abs(plain - expected).mean() / 3
    (recipe,) = (x.recipe for x in store.engines() if x.recipe.options == (patch,))
    assert recipe.cut if "step_cache" in mode else recipe.precision.is_quantised
