"""`generate` with Z-Image, Anima and Wan, against their diffusers pipelines."""

import itertools
import sys

import av
import diffusers
import pytest
import torch
from safetensors.torch import save_file
from transformers import CLIPImageProcessor, CLIPVisionConfig, CLIPVisionModel

from sd_engines._apps.generate import pipeline
from tests.apps.generate.reference import QUICK, by_diffusers
from tests.hosts.diffusers import small
from tests.support import dits, parts

pytestmark = pytest.mark.slow

SIZE = {"width": 96, "height": 32}
FLAGS = (*QUICK, "--size", "96x32", "--json")
FAMILIES = {
    "z_image": (dits.z_image_file, "layers.0.attention.to_v", "diffusion_model.layers.0.attention.to_v", {}),
    "anima": (dits.anima_file, "transformer_blocks.0.attn1.to_v", "lora_unet_blocks_0_self_attn_v_proj", {}),
    "wan": (dits.wan_file, "blocks.0.attn1.to_v", "transformer.blocks.0.attn1.to_v", {"num_frames": 49}),
}
"""How to write a single file, a layer, that layer in a LoRA file, and `generate`'s own defaults."""


@pytest.fixture
def drawn(run, monkeypatch):
    """Runs the command with its denoiser on an engine, and gives the pixels before they are compressed."""
    seen, call_pipeline = [], pipeline.call_pipeline
    monkeypatch.setattr(pipeline, "call_pipeline", lambda *x: seen.append(call_pipeline(*x)) or seen[-1])
    monkeypatch.setattr(pipeline, "require_extra", lambda *_: None)
    dits.stand_in_for_ftfy()

    def drawn(*arguments):
        (result,) = run(*arguments, *FLAGS)["results"]
        assert result["parts"]["denoiser"]["engines"]
        assert not result["parts"]["denoiser"]["fallbacks"]
        return 255 * seen[-1], result

    return drawn


@pytest.mark.parametrize("name", FAMILIES)
def test_a_folder_and_a_single_file_with_a_lora(name, drawn, run):
    to_file, layer, in_lora, defaults = FAMILIES[name]
    base, pipe = (
        getattr(small, name)(transformer=getattr(dits, name)(seed, **dits.FULL_HEADS[name]))
        for seed in (0, 1)
    )
    base.save_pretrained("base")
    pixels, from_folder = drawn("base")
    assert small.distance(pixels, by_diffusers(base, **SIZE, **defaults)) < 0.1

    tensors = to_file(pipe.transformer)
    if name == "anima":
        pipe.text_conditioner.out_proj.weight.neg_()
        tensors |= {f"net.llm_adapter.{key}": x for key, x in pipe.text_conditioner.state_dict().items()}
    save_file(tensors, "tuned.safetensors")
    up, down = torch.randn(256, 2), torch.randn(2, 256) / 8
    save_file({f"{in_lora}.lora_B.weight": up, f"{in_lora}.lora_A.weight": down}, "lora.safetensors")
    pipe.transformer.get_submodule(layer).weight += 0.5 * up @ down
    pixels, from_file = drawn("tuned.safetensors", "--config", "base", "--lora", "lora.safetensors:0.5")
    assert small.distance(pixels, by_diffusers(pipe, **SIZE, **defaults)) < 0.1
    assert from_file["parts"]["denoiser"] == from_folder["parts"]["denoiser"]
    assert "--config" in run("tuned.safetensors", *QUICK, status=2)
    if name != "z_image":
        small.picture().save("in.png")
        assert "starts from no image" in run("base", "--image", "in.png", *QUICK, status=2)


def with_clip():
    sizes = {"hidden_size": dits.IMAGE_WIDTH, "intermediate_size": 8, "num_hidden_layers": 2}
    config = CLIPVisionConfig(**sizes, num_attention_heads=2, image_size=16, patch_size=8)
    return small.wan(
        diffusers.WanImageToVideoPipeline,
        dits.wan_with_clip(),
        image_encoder=parts.seeded(lambda: CLIPVisionModel(config)),
        image_processor=CLIPImageProcessor(size=16, crop_size=16),
    )


def test_wan_for_image_to_video_needs_its_image(drawn, run):
    (pipe := with_clip()).save_pretrained("wan")
    (image := small.picture(96, 32)).save("in.png")
    pixels, result = drawn("wan", "--image", "in.png", "--frames", 5)
    assert small.distance(pixels, by_diffusers(pipe, **SIZE, image=image, num_frames=5)) < 0.1
    with av.open(result["path"]) as video:
        assert (video.streams.video[0].average_rate, video.streams.video[0].frames) == (16, 5)
    assert "--image" in run("wan", *QUICK, status=2)
    assert "Use 5 or 9" in run("wan", "--image", "in.png", "--frames", 7, *QUICK, status=2)


def test_wan_5b_starts_from_text_or_from_an_image(drawn, run):
    (pipe := small.wan_5b(diffusers.WanPipeline)).save_pretrained("wan")
    (image := small.picture(96, 32)).save("in.png")
    assert small.distance(drawn("wan", "--frames", 5)[0], by_diffusers(pipe, **SIZE, num_frames=5)) < 0.1
    expected = by_diffusers(small.wan_5b(), **SIZE, image=image, num_frames=5)
    assert small.distance(drawn("wan", "--image", "in.png", "--frames", 5)[0], expected) < 0.1
    assert "multiples of 32" in run("wan", "--size", "48x32", *QUICK, status=2)


def test_a_file_of_wan_is_known_by_its_channels(drawn, run):
    sizes = {"num_layers": 1, "attention_head_dim": 128}
    pipes = {"Wan": small.wan(), "Wan for image to video": with_clip(), "Wan 2.2 5B": small.wan_5b()}
    channels = {"in_channels": 48, "out_channels": 48}
    denoisers = (dits.wan(**sizes), dits.wan_with_clip(**sizes), dits.wan(**sizes, **channels))
    for (title, pipe), denoiser in zip(pipes.items(), denoisers, strict=True):
        pipe.transformer = denoiser
        pipe.save_pretrained(title)
        save_file(dits.wan_file(denoiser), f"{title}.safetensors")
    for own, other in itertools.permutations(pipes, 2):
        message = run(f"{own}.safetensors", "--config", other, *QUICK, status=2)
        assert f"Give --config a pipeline of {own}," in message

    (image := small.picture(96, 32)).save("in.png")
    title = "Wan for image to video"
    given = (f"{title}.safetensors", "--image", "in.png", "--frames", 5)
    assert "needs a first frame" in run(given[0], *QUICK, status=2)
    assert f"name of the {title} pipeline" in run(*given, *QUICK, status=2)
    expected = by_diffusers(pipes[title], **SIZE, image=image, num_frames=5)
    assert small.distance(drawn(*given, "--config", title)[0], expected) < 0.1


def test_one_file_cannot_stand_for_two_experts(run):
    model = dits.wan(**dits.FULL_HEADS["wan"])
    small.wan(transformer=model, transformer_2=model, boundary_ratio=0.5).save_pretrained("experts")
    save_file(dits.wan_file(model), "expert.safetensors")
    assert "two experts" in run("expert.safetensors", "--config", "experts", *QUICK, status=2)


def test_a_package_that_diffusers_needs_is_named_before_anything_loads(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "torchvision", None)
    small.anima().save_pretrained("anima")
    assert 'pip install ".[anima]"' in run("anima", *QUICK, status=2)
