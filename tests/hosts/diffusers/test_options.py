"""IP-Adapter, FreeU, tiling and fused projections stay on engines, and give diffusers' own image."""

import collections

import diffusers
import pytest
import torch
from diffusers.models.attention_processor import IPAdapterAttnProcessor2_0
from peft import LoraConfig

from tests.hosts.diffusers import ip_adapters, small
from tests.hosts.diffusers.ip_adapters import embeds
from tests.hosts.diffusers.small import distance, draw, picture
from tests.support import models, parts
from tests.support.layers import LayersRun

pytestmark = pytest.mark.slow

ODD_SIZE = {"height": 72, "width": 88}


class CountedLayers(LayersRun):
    def __init__(self):
        super().__init__()
        self.runs = collections.Counter()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.nn.functional.linear:
            self.runs[id(args[1])] += 1
        return super().__torch_function__(func, types, args, kwargs)


def two_levels():
    """Its cross-attentions differ in width and in level, so that a wrong order or mask shows."""
    blocks = {
        "down_block_types": ("CrossAttnDownBlock2D",) * 2,
        "up_block_types": ("CrossAttnUpBlock2D",) * 2,
    }
    return small.sd(unet=models.build(sample_size=8, block_out_channels=(32, 64), **blocks))


def masks(count, height=72, width=88):
    return torch.rand(1, count, height // 8, width // 8, generator=torch.Generator().manual_seed(0)).round()


def denoisers(store):
    return [engine for engine in store.engines() if engine.role.value == "denoiser"]


@pytest.fixture
def check(accelerate, draw_on_engines):
    """Draws on PyTorch and then on engines, and returns the image."""

    def compare(pipe, **job):
        expected = draw(pipe, **job)
        assert distance(draw_on_engines(accelerate(pipe), **job), expected) < 0.5
        return expected

    return compare


@pytest.mark.parametrize(
    ("build", "kinds", "scale", "job"),
    [
        (small.sd, ["plain"], 0.7, {"num_images_per_prompt": 2}),
        (small.sdxl, ["Plus"], {"down": {"block_2": [0.4]}, "up": {"block_0": [0.0, 1.5]}}, {}),
        (small.sd, ["FaceID"], 1.0, {"cross_attention_kwargs": {"scale": 0.6}}),
        (two_levels, ["plain", "Plus"], [0.5, {"mid": 2.0, "up": {"block_1": [1.0, 0.3]}}], {}),
        (
            two_levels,
            ["plain", "Plus"],
            [[0.3, 1.4], 0.5],
            ODD_SIZE | {"cross_attention_kwargs": {"ip_adapter_masks": [masks(2), None]}},
        ),
    ],
    ids=["plain", "Plus by layer in SDXL", "FaceID with its LoRA", "two at once", "masks"],
)
@pytest.mark.filterwarnings("ignore:The aspect ratio of the mask")
def test_ip_adapters(build, kinds, scale, job, check):
    pipe, job = ip_adapters.load(build(), *kinds), job | embeds(*kinds, images=2)
    assert hasattr(pipe.unet, "peft_config") == ("FaceID" in kinds)
    pipe.set_ip_adapter_scale([0.0] * len(kinds))
    without = draw(pipe, **job)
    pipe.set_ip_adapter_scale(scale)
    assert distance(check(pipe, **job), without) > 2


def test_a_scale_that_a_callback_sets_builds_nothing_and_projects_nothing(accelerate, store, warned):
    def fade(pipe, step, _timestep, tensors):
        pipe.set_ip_adapter_scale([2.0, 0.5, 0.0, 0.0, 1.0][step])
        return tensors

    pipe, twin = (ip_adapters.load(small.sd(), "plain") for _ in range(2))
    job = embeds("plain") | {"num_inference_steps": 5}
    steady, expected = draw(accelerate(pipe), **job), draw(twin, **job, callback_on_step_end=fade)
    with CountedLayers() as layers:
        found = draw(pipe, **job, callback_on_step_end=fade)
    assert distance(found, expected) < 0.5 < 2 < distance(expected, steady)
    assert {layers.runs[id(pipe.unet.get_parameter(name))] for name in layers.of(pipe.unet)} == {1}
    assert (len(denoisers(store)), warned()) == (1, [])


def test_other_images_and_other_adapter_weights_reach_the_engine(accelerate, draw_on_engines):
    def change_values(pipe, step, _timestep, tensors):
        for name, x in pipe.unet.named_parameters():
            if "to_v_ip" in name and step == 0:
                x *= -30
        return tensors

    pipe, twin = (ip_adapters.load(small.sd(), "plain") for _ in range(2))
    before = draw_on_engines(accelerate(pipe), **embeds("plain"))
    for job in (embeds("plain", seed=1), embeds("plain", seed=1) | {"callback_on_step_end": change_values}):
        expected = draw(twin, **job)
        assert distance(draw(pipe, **job), expected) < 0.5 < 2 < distance(expected, before)
        before = expected


def test_the_plain_engine_returns_once_an_ip_adapter_is_unloaded(accelerate, draw_on_engines, store):
    pipe = accelerate(small.sd())
    plain = draw_on_engines(pipe)
    assert distance(draw_on_engines(ip_adapters.load(pipe, "plain"), **embeds("plain")), plain) > 2
    pipe.unload_ip_adapter()
    assert distance(draw_on_engines(pipe), plain) < 0.01
    assert sorted(engine.recipe.options for engine in denoisers(store)) == [(), ("image-prompts-1",)]


def test_a_changed_ip_adapter_processor_is_not_taken_for_diffusers_own(accelerate, warned):
    class Loud(IPAdapterAttnProcessor2_0):
        def __call__(self, attn, hidden_states, encoder_hidden_states=None, attention_mask=None):
            return 3 * super().__call__(attn, hidden_states, encoder_hidden_states)

    pipe = ip_adapters.load(small.sd(), "plain")
    usual = draw(pipe, **embeds("plain"))
    pipe.unet.up_blocks[1].attentions[1].transformer_blocks[0].attn2.processor.__class__ = Loud
    expected = draw(pipe, **embeds("plain"))
    assert distance(draw(accelerate(pipe), **embeds("plain")), expected) < 0.5 < 2 < distance(expected, usual)
    assert "Loud" in warned()[0]


@pytest.mark.parametrize("build", [small.sd, small.sdxl])
def test_freeu_with_any_factors_on_one_engine(build, accelerate, draw_on_engines, store):
    pipe, twin = accelerate(build()), build()
    before = draw(twin, **ODD_SIZE)
    for factors in ((0.9, 0.2, 1.5, 1.6), (0.1, 1.8, 2.5, 0.5)):
        pipe.enable_freeu(*factors), twin.enable_freeu(*factors)
        expected = draw(twin, **ODD_SIZE)
        assert distance(draw_on_engines(pipe, **ODD_SIZE), expected) < 0.5 < 2 < distance(expected, before)
        before = expected
    assert len(denoisers(store)) == 1


def tile(*parts):
    for layer in (layer for part in parts for layer in part.modules()):
        if isinstance(layer, torch.nn.Conv2d):
            layer.padding_mode = "circular"


def test_tiling_in_the_unet_the_controlnet_and_the_vae(check):
    pipe = small.sd(diffusers.StableDiffusionControlNetImg2ImgPipeline, controlnet=models.controlnet())
    job = {"image": picture(88, 72), "control_image": picture(88, 72, seed=1), "strength": 0.7}
    before = draw(pipe, **job)
    for part in (pipe.unet, pipe.controlnet, pipe.vae.encoder, pipe.vae.decoder):
        tile(part)
        assert distance(before, before := draw(pipe, **job)) > 2
    check(pipe, **job)


def test_all_options_at_once(check):
    pipe = ip_adapters.load(small.sd(), "FaceID")
    pipe.enable_freeu(0.9, 0.2, 1.5, 1.6)
    tile(pipe.unet)
    check(pipe, **embeds("FaceID"))


def scale_weights(model, word, factor):
    for name, x in model.named_parameters():
        if word in name:
            x.data *= factor


@pytest.mark.parametrize(
    ("build", "name", "job"),
    [(small.sd, "unet", {}), (small.sd, "vae", {}), (small.sd3, "transformer", {"max_sequence_length": 8})],
)
def test_fused_projections_count_until_they_are_unfused(build, name, job, check, draw_on_engines):
    pipe = build()
    model, plain = getattr(pipe, name), draw(pipe, **job)
    model.fuse_qkv_projections()
    scale_weights(model, "kv.", -4)  # at -8, PyTorch's own fp32 is over 1e-4 from its fp64
    assert distance(check(pipe, **job), plain) > 2
    model.unfuse_qkv_projections()
    assert distance(draw_on_engines(pipe, **job), plain) < 0.5


def test_a_lora_counts_on_a_fused_projection_and_not_on_its_parts(check):
    pipe = small.sd()
    plain = draw(pipe)
    pipe.unet.fuse_qkv_projections()
    layers = ["to_qkv", "to_k", "to_v"]
    pipe.unet.add_adapter(LoraConfig(r=2, lora_alpha=16, target_modules=layers, init_lora_weights=False))
    assert distance(check(pipe), plain) > 2


def test_fused_projections_that_skip_the_norms_of_sd35_run_on_pytorch(accelerate, warned):
    pipe, job = small.sd3(), {"max_sequence_length": 8}
    pipe.transformer = parts.sd3(qk_norm="rms_norm")
    pipe.transformer.fuse_qkv_projections()
    expected = draw(pipe, **job)
    assert distance(draw(accelerate(pipe), **job), expected) < 0.5
    assert "FusedJointAttnProcessor2_0" in warned()[0]
