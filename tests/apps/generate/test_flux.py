"""`generate` with Flux, against its diffusers pipeline."""

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from tests.hosts.diffusers import small
from tests.support.flux_files import original_tensors, with_full_heads

pytestmark = pytest.mark.slow

QUICK = ("--prompt", small.PROMPT, "--size", "80x64", "--steps", 2, "--seed", 3, "--out", "out.png")
BUILDS = {
    "flux.1": (1, lambda model: small.flux(transformer=model)),
    "kontext": (1, lambda model: small.flux(diffusers.FluxKontextPipeline, model)),
    "klein": (2, small.flux2),
}


def assert_drawn_by(pipe, **options):
    generator = torch.Generator().manual_seed(3)
    (expected,) = small.draw(pipe, width=80, height=64, num_inference_steps=2, generator=generator, **options)
    image = Image.open("out.png")
    assert small.distance(np.asarray(image), expected) < 1


@pytest.mark.parametrize("name", BUILDS)
def test_a_single_file_with_a_lora_beside_another_models_folder(name, run, tmp_path, engine_runs):
    version, build = BUILDS[name]
    build(with_full_heads(version)).save_pretrained(tmp_path / "base")
    pipe = build(model := with_full_heads(version, seed=1))
    save_file(original_tensors(model.state_dict()), "flux.safetensors")
    up, down, layer = torch.randn(384, 2), torch.randn(2, 128) / 8, "lora_unet_double_blocks_0_img_attn_qkv"
    save_file({f"{layer}.lora_up.weight": up, f"{layer}.lora_down.weight": down}, "lora.safetensors")
    for part, rows in zip("qkv", up.chunk(3), strict=True):
        getattr(model.transformer_blocks[0].attn, f"to_{part}").weight += 0.5 * rows @ down

    run("flux.safetensors", "--config", "base", "--lora", "lora.safetensors:0.5", *QUICK)
    assert_drawn_by(pipe, **{"max_area": 80 * 64} if name == "kontext" else {})
    assert any("cos" in inputs for inputs in engine_runs)
    if name != "klein":
        assert "the Flux.1 pipeline that" in run("flux.safetensors", *QUICK, "--out", "other.png", status=2)
    assert "no negative prompt" in run("base", *QUICK, "--negative-prompt", "blue", status=2)


def test_klein_takes_an_image_as_a_reference(run):
    (pipe := small.flux2()).save_pretrained("klein")
    (image := small.picture(80, 64)).save("in.png")
    run("klein", "--image", "in.png", *QUICK)
    assert_drawn_by(pipe, image=image)
    assert "strength" not in Image.open("out.png").info["parameters"]
    assert "as a reference" in run("klein", "--image", "in.png", "--strength", 0.5, *QUICK, status=2)
