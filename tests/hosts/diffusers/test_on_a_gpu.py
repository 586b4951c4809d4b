"""Whole pipelines on a real GPU, against the same pipelines on PyTorch in fp32."""

import diffusers
import numpy as np
import pytest
import torch
from peft import LoraConfig

from tests.hosts.diffusers import ip_adapters, small, test_dits, test_flux, test_pictures
from tests.hosts.diffusers.small import distance, draw
from tests.support import dits
from tests.support.layers import LayersRun

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

ODD_SIZE = {"height": 72, "width": 88}


def changed(change):
    def build():
        pipe = small.sd()
        change(pipe)
        return pipe

    return build


def tile(pipe):
    for layer in (*pipe.unet.modules(), *pipe.vae.modules()):
        if isinstance(layer, torch.nn.Conv2d):
            layer.padding_mode = "circular"


def add_a_lora(pipe):
    torch.manual_seed(2)
    denoiser(pipe).add_adapter(LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False))


JOBS = test_pictures.JOBS | test_dits.PIPELINES
JOBS |= {
    "SD 1.x": (small.sd, ODD_SIZE | {"num_images_per_prompt": 2}),
    "FreeU": (changed(lambda pipe: pipe.enable_freeu(0.9, 0.2, 1.5, 1.6)), ODD_SIZE),
    "tiling": (changed(tile), ODD_SIZE),
    "IP-Adapter": (changed(lambda pipe: ip_adapters.load(pipe, "plain")), ip_adapters.embeds("plain")),
}
JOBS |= {f"Flux {name}": (build, test_flux.SIZE | job) for name, (build, job) in test_flux.PIPELINES.items()}


@pytest.fixture(autouse=True)
def _exact_pytorch(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    dits.stand_in_for_ftfy()


def denoiser(pipe):
    return getattr(pipe, "unet", None) or pipe.transformer


def on_the_gpu(job, dtype=torch.float32):
    build, options = JOBS[job]
    if embeds := options.get("ip_adapter_image_embeds"):
        options = options | {"ip_adapter_image_embeds": [x.to("cuda", dtype) for x in embeds]}
    return build().to("cuda", dtype), options | {"num_inference_steps": 5}


def drawn_by_an_engine(pipe, options):
    draw(pipe, **options)
    with LayersRun() as layers:
        image = draw(pipe, **options)
    assert not [name for name in layers.of(denoiser(pipe)) if "_ip" not in name and "hid_proj" not in name]
    return image


@pytest.mark.parametrize("job", JOBS)
def test_fp32_gives_pytorchs_picture(job, accelerate, store):
    pipe, options = on_the_gpu(job)
    expected = draw(pipe, **options)
    assert distance(drawn_by_an_engine(accelerate(pipe, precision="fp32"), options), expected) < 0.5
    assert {engine.status for engine in store.engines()} <= {"ready", "slower"}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["fp16", "bf16"])
@pytest.mark.parametrize("job", JOBS)
def test_16_bits_are_about_as_exact_as_on_pytorch(job, dtype, accelerate, store):
    pipe, options = on_the_gpu(job, dtype)
    own, truth = draw(pipe, **options), draw(on_the_gpu(job)[0], **on_the_gpu(job)[1])
    ours = drawn_by_an_engine(accelerate(pipe), options)
    assert np.abs(ours - truth).mean() < 2 * np.abs(own - truth).mean()
    assert {engine.status for engine in store.engines()} <= {"ready", "slower"}


@pytest.mark.parametrize("job", ["SDXL", "Flux dev", "wan"])
def test_a_lora_needs_no_export(job, accelerate, store):
    (pipe, options), (twin, _) = on_the_gpu(job), on_the_gpu(job)
    plain, engines = drawn_by_an_engine(accelerate(pipe, precision="fp32"), options), len(store.engines())
    add_a_lora(pipe), add_a_lora(twin)
    image = drawn_by_an_engine(pipe, options)
    assert distance(image, draw(twin, **options)) < 0.5 < 1 < distance(image, plain)
    assert len(store.engines()) == engines


@pytest.mark.parametrize("job", ["SD 1.x", "SD3", "Flux dev", "anima"])
def test_the_step_cache_is_exact_until_it_reuses(job, accelerate, reused):
    pipe, options = on_the_gpu(job)
    options |= {"num_inference_steps": 8}
    expected = draw(pipe, **options)
    assert (
        distance(draw(accelerate(pipe, precision="fp32", step_cache={"every": 1}), **options), expected) < 0.5
    )
    accelerate(pipe, precision="fp32", step_cache={"every": 2, "first": 1})
    assert 0 < np.abs(draw(pipe, **options) - expected).mean() < 30
    assert any(is_reused for _, is_reused in reused)


def test_pag_runs_layer_by_layer(accelerate):
    pipe, options = small.sd(diffusers.StableDiffusionPAGPipeline).to("cuda"), ODD_SIZE | {"pag_scale": 9}
    expected = draw(pipe, **options)
    draw(accelerate(pipe, precision="fp32"), **options)
    with LayersRun() as layers:
        assert distance(draw(pipe, **options), expected) < 0.5
    assert not any("resnets" in name for name in layers.of(pipe.unet))


@pytest.mark.parametrize("job", ["SDXL ControlNet", "Flux dev"])
def test_models_that_are_offloaded_leave_the_gpu_and_return(job, accelerate):
    pipe, options = on_the_gpu(job)
    expected = draw(pipe, **options)
    pipe.enable_model_cpu_offload()
    assert distance(drawn_by_an_engine(accelerate(pipe, precision="fp32"), options), expected) < 0.5
    assert {x.device.type for x in denoiser(pipe).parameters()} == {"cpu"}


def test_bf16_for_a_transformer_leaves_its_vae_on_an_engine(accelerate, store):
    pipe, options = on_the_gpu("Flux dev", torch.bfloat16)
    drawn_by_an_engine(accelerate(pipe, precision="bf16"), options)
    precisions = {engine.family: engine.recipe.precision for engine in store.engines()}
    assert precisions["Flux.1"] == "bf16"
    assert "VAE decoder" in precisions
