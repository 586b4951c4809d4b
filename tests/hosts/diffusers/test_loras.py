"""Whatever is done to a pipeline's LoRAs shows in its next picture, as it does in a twin on PyTorch."""

import gc
import weakref

import diffusers
import pytest
import torch
from diffusers.utils import convert_state_dict_to_diffusers
from peft import LoHaConfig, LoraConfig, get_peft_model_state_dict, inject_adapter_in_model

from sd_engines.hosts._diffusers import hook
from tests.hosts.diffusers import small
from tests.hosts.diffusers.small import distance, draw
from tests.models.unet import variants
from tests.support import models
from tests.support.standins import gpu

pytestmark = pytest.mark.slow

TARGETS = {
    "unet": ["to_q", "to_v", "conv1", "proj_in"],
    "transformer": ["to_q", "to_v", "context_embedder", "proj_out"],
    "text_encoder": ["q_proj", "fc1"],
}


def lora(build, seed, components, **options):
    pipe, tensors = build(), {}
    torch.manual_seed(seed)
    for name in components:
        model = getattr(pipe, name)
        model.add_adapter(
            LoraConfig(r=4, lora_alpha=4, target_modules=TARGETS[name], init_lora_weights=False, **options)
        )
        own = get_peft_model_state_dict(model)
        own = convert_state_dict_to_diffusers(own) if name == "text_encoder" else own
        tensors |= {f"{name}.{key}": x for key, x in own.items()}
    return tensors


def changes(first, second):
    return [
        lambda pipe: pipe.load_lora_weights(dict(first), adapter_name="first"),
        lambda pipe: pipe.set_adapters(["first"], [0.4]),
        lambda pipe: pipe.load_lora_weights(dict(second), adapter_name="second"),
        lambda pipe: pipe.set_adapters(["first", "second"], [1.0, -0.7]),
        lambda pipe: pipe.disable_lora(),
        lambda pipe: pipe.enable_lora(),
        lambda pipe: pipe.delete_adapters("second"),
        lambda pipe: pipe.fuse_lora(lora_scale=2.0),
        lambda pipe: (pipe.unfuse_lora(), pipe.unload_lora_weights()),
        # Afterwards the layers are the very ones from before, and only their values tell.
        lambda pipe: (pipe.load_lora_weights(dict(second)), pipe.fuse_lora(), pipe.unload_lora_weights()),
    ]


@pytest.mark.parametrize(
    ("build", "components", "backend", "options"),
    [
        (small.sd, ("unet", "text_encoder"), "ort", {}),
        (small.sd, ("unet",), "trt", {}),
        (small.sd3, ("transformer",), "ort", {"height": 32, "width": 32, "max_sequence_length": 8}),
    ],
    ids=["SD 1.x", "on a GPU", "SD3"],
)
def test_every_change_after_accelerating_takes_effect(
    build, components, backend, options, accelerate, draw_on_engines, store, monkeypatch
):
    if backend == "trt":
        gpu.install(monkeypatch)
    pipe, twin = accelerate(build(), backend), build()
    before = draw_on_engines(pipe, **options)
    engines = store.engines()
    for change in changes(lora(build, 1, components), lora(build, 2, components)):
        change(pipe), change(twin)
        expected = draw(twin, **options)
        assert distance(expected, before) > 2
        assert distance(before := draw_on_engines(pipe, **options), expected) < 0.5
    assert store.engines() == engines


@pytest.mark.parametrize("use_dora", [False, True])
def test_one_loaded_before_follows_each_calls_scale(use_dora, accelerate, draw_on_engines):
    pipe, scales = small.sd(), (0.5, 1.0, 0.25)
    pipe.load_lora_weights(lora(small.sd, 1, ["unet"], use_dora=use_dora))
    expected = [draw(pipe, cross_attention_kwargs={"scale": scale}) for scale in scales]
    assert distance(*expected[:2]) > 2
    accelerate(pipe)
    for scale, picture in zip(scales, expected, strict=True):
        assert distance(draw_on_engines(pipe, cross_attention_kwargs={"scale": scale}), picture) < 0.5


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_gpu_keeps_the_merged_filters_of_the_current_scale_alone(mode, accelerate, monkeypatch, warned):
    gpu.install(monkeypatch)
    pipe, (latent, timesteps, context, _) = small.sd(), models.example(models.shared())[0]
    pipe.load_lora_weights(lora(small.sd, 1, ["unet"]))
    accelerate(pipe, "trt", precision="fp16")  # in fp16, TensorRT takes its filters channels-last
    filters = []
    for scale in (1.0, 0.5):
        with mode():
            pipe.unet(latent, timesteps, context, cross_attention_kwargs={"scale": scale})
        weights = hook.model_in(pipe.unet)._server.binding.model.weights
        filters.append(weakref.ref(weights["input_blocks.1.0.in_layers.2.weight"]))
    gc.collect()
    assert warned() == []
    assert filters[0]() is None
    assert not filters[1]().is_contiguous()


def test_a_change_between_two_steps_on_a_gpu_is_in_the_next(accelerate, monkeypatch, warned):
    gpu.install(monkeypatch)
    tensors = lora(small.sd, 1, ["unet"])

    def after_the_first_step(pipe, step, _timestep, values):
        if step == 0:
            pipe.load_lora_weights(dict(tensors))
        return values

    def gentle():
        """Its later steps move the picture as much as its first."""
        pipe = small.sd()
        pipe.scheduler = type(pipe.scheduler)(beta_end=0.001)
        return pipe

    expected = draw(gentle(), callback_on_step_end=after_the_first_step)
    assert distance(expected, draw(gentle())) > 2
    ours = draw(accelerate(gentle(), "trt"), callback_on_step_end=after_the_first_step)
    assert distance(ours, expected) < 0.5
    assert warned() == []


def test_another_kind_of_adapter_runs_on_pytorch(accelerate, warned):
    pipe = small.sd()
    inject_adapter_in_model(LoHaConfig(target_modules=["to_q"], init_weights=False), pipe.unet)
    expected = draw(pipe)
    assert distance(draw(accelerate(pipe)), expected) < 0.5
    assert len(warned()) == 1


def test_a_calls_scale_reaches_a_lora_in_a_controlnets_hint_encoder(accelerate, warned):
    controlnet = models.controlnet()
    pipe = small.sd(diffusers.StableDiffusionControlNetPipeline, controlnet=controlnet)
    layers = ["controlnet_cond_embedding.conv_out"]
    controlnet.add_adapter(LoraConfig(r=2, lora_alpha=200, target_modules=layers, init_lora_weights=False))
    inputs = torch.randn(1, 4, 8, 8), 500, torch.randn(1, 77, models.CONTEXT_WIDTH), torch.rand(1, 3, 64, 64)

    @torch.no_grad()
    def residual(scale):
        return controlnet(*inputs, cross_attention_kwargs={"scale": scale}).down_block_res_samples[0]

    expected = {scale: residual(scale) for scale in (1.0, 0.2)}
    assert (expected[1.0] - expected[0.2]).abs().max() > 0.01
    accelerate(pipe)
    for scale, each in expected.items():
        torch.testing.assert_close(residual(scale), each, atol=1e-3, rtol=0)
    assert warned() == []


def test_a_union_ignores_a_calls_scale_as_it_does_on_pytorch(accelerate, warned):
    def halve(_union, args, kwargs):
        return args, kwargs | {"cross_attention_kwargs": {"scale": 0.5}}

    pipe = small.sdxl(diffusers.StableDiffusionXLControlNetUnionPipeline, controlnet=variants.union())
    job = {"control_image": [small.picture()], "control_mode": [0]}
    plain = draw(pipe, **job)
    config = LoraConfig(r=2, lora_alpha=32, target_modules=["conv2"], init_lora_weights=False)
    inject_adapter_in_model(config, pipe.controlnet).register_forward_pre_hook(halve, with_kwargs=True)
    expected = draw(pipe, **job)
    assert distance(draw(accelerate(pipe), **job), expected) < 0.5 < 2 < distance(expected, plain)
    assert warned() == []
