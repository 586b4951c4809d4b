"""LCM, the x4 upscaler, the rarer ControlNets and the light T2I-Adapter give diffusers' own pictures."""

import diffusers
import pytest
import torch

from tests.hosts.diffusers import small
from tests.models.unet import variants
from tests.support import models, parts
from tests.support.layers import LayersRun

pytestmark = pytest.mark.slow

TOLERANCE = 2  # Out of 255, for any pixel.
BLOCKS = ("down_blocks", "mid_block", "up_blocks", "time_embedding")


@pytest.fixture
def check(accelerate, warned, store):
    """Draws each request with and without engines. No two may give the same picture."""

    def check(pipe, *requests):
        expected = [small.draw(pipe, **request) for request in requests]
        for index, picture in enumerate(expected):
            assert all(small.distance(picture, other) > 2 * TOLERANCE for other in expected[:index])
        small.draw(accelerate(pipe), **requests[0])
        exported = len(store.engines())
        with LayersRun() as layers:
            pictures = [small.draw(pipe, **request) for request in requests]
        assert (warned(), len(store.engines())) == ([], exported)
        controlnet = getattr(pipe, "controlnet", None)
        for model in (pipe.unet, *getattr(controlnet, "nets", [controlnet] if controlnet else [])):
            assert [name for name in layers.of(model) if name.startswith(BLOCKS)] == []
        assert max(map(small.distance, pictures, expected)) < TOLERANCE

    return check


def test_an_lcm_takes_its_guidance_scale_as_an_embedding(check):
    unet = variants.lcm(sample_size=8)
    unet.time_embedding.cond_proj.weight *= 8
    pipe = small.sd(diffusers.LatentConsistencyModelPipeline, unet)
    pipe.scheduler = diffusers.LCMScheduler()
    check(pipe, {"guidance_scale": 2}, {"guidance_scale": 8})


def test_the_x4_upscaler_takes_its_noise_level_as_a_class(check):
    text = {"text_encoder": parts.clip(models.CONTEXT_WIDTH), "tokenizer": small.clip_tokenizer()}
    pipe = diffusers.StableDiffusionUpscalePipeline(
        vae=parts.vae(scaling_factor=0.08333),
        unet=variants.upscaler(),
        low_res_scheduler=diffusers.DDPMScheduler(),
        scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        **text,
    )
    check(pipe, *({"image": small.picture(8, 8), "noise_level": level} for level in (0, 1)))


def test_a_union_with_one_control_image_and_with_several(check):
    pipe = small.sdxl(diffusers.StableDiffusionXLControlNetUnionPipeline, controlnet=variants.union(tasks=8))
    one, two = ({"control_image": [small.picture(seed=seed) for seed in range(count)]} for count in (1, 2))
    check(
        pipe,
        one | {"control_mode": [0]},
        one | {"control_mode": [7]},
        one | {"control_mode": [7], "controlnet_conditioning_scale": 0.5},
        two | {"control_mode": [1, 4], "controlnet_conditioning_scale": [0.3, 0.9]},
        two
        | {
            "control_mode": [1, 4],
            "controlnet_conditioning_scale": [0.9, 0.3],
            "guess_mode": True,
            "guidance_scale": 1,
        },
    )


def test_several_unions(check):
    unions = [variants.union(), variants.union(seed=1)]
    pipe = small.sdxl(diffusers.StableDiffusionXLControlNetUnionPipeline, controlnet=unions)
    request = {"control_image": [small.picture(), small.picture(seed=1)], "control_mode": [0, 3]}
    check(pipe, *(request | {"controlnet_conditioning_scale": scales} for scales in ([1.0, 0.2], [0.2, 1.0])))


@pytest.mark.parametrize("build", [variants.small_controlnet, variants.mid_controlnet])
def test_sdxls_smaller_controlnets(build, check):
    pipe = small.sdxl(diffusers.StableDiffusionXLControlNetPipeline, controlnet=build())
    check(pipe, *({"image": small.picture(), "controlnet_conditioning_scale": x} for x in (1.0, 0.2)))


def test_the_light_t2i_adapter(check):
    torch.manual_seed(0)
    adapter = diffusers.T2IAdapter(channels=[32, 64, 96], num_res_blocks=1, adapter_type="light_adapter")
    unet = models.build("SD 1.x", layers_per_block=1, sample_size=8)
    pipe = small.sd(diffusers.StableDiffusionAdapterPipeline, unet, adapter=adapter.requires_grad_(False))
    check(pipe, *({"image": small.picture(), "adapter_conditioning_scale": x} for x in (1.0, 8.0)))


def test_a_control_lora(check):
    controlnet = models.controlnet(layers_per_block=2)
    pipe = small.sd(
        diffusers.StableDiffusionControlNetPipeline, models.build(layers_per_block=2), controlnet=controlnet
    )
    request = {"image": small.picture()}
    before = small.draw(pipe, **request)
    controlnet.load_lora_adapter(variants.control_lora(controlnet), prefix=None)
    assert small.distance(before, small.draw(pipe, **request)) > 2 * TOLERANCE
    check(pipe, request)


@pytest.mark.parametrize("rows", [1, 2])
def test_an_adapters_feature_for_the_middle_counts_only_if_it_has_that_very_shape(rows, accelerate, warned):
    pipe = small.sd()
    latent, context = torch.randn(2, 4, 8, 8), torch.randn(2, 77, models.CONTEXT_WIDTH)
    features = [torch.zeros(2, 32, 8, 8), torch.zeros(2, 32, 4, 4), 9 * torch.randn(rows, 32, 4, 4)]

    @torch.no_grad()
    def predict(count):
        return pipe.unet(latent, 500, context, down_intrablock_additional_residuals=features[:count]).sample

    without, expected = predict(2), predict(3)
    assert torch.equal(without, expected) == (rows == 1)
    accelerate(pipe)
    torch.testing.assert_close(predict(3), expected, atol=1e-3, rtol=0)
    assert warned() == []
