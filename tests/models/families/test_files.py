"""SD3, LTX-Video and their companions from files: the library and the command line."""

import json

import pytest
import torch
from diffusers.loaders.single_file_utils import (
    convert_ldm_vae_checkpoint,
    convert_sd3_transformer_checkpoint_to_diffusers,
)
from safetensors.torch import save_file

import sd_engines
from sd_engines import EngineError
from sd_engines._apps.cli import main
from sd_engines._models.architecture import Role
from sd_engines._models.loading import read_components, read_model
from tests.hosts.diffusers import small
from tests.support import checkpoints, models, parts


@pytest.fixture
def run(store, capsys):
    def run(*arguments, status=0):
        flags = ["--json"] + ["--store", str(store.root)] * (arguments[0] != "bench")
        assert main([*map(str, arguments), *flags]) == status
        output = capsys.readouterr()
        return output.err if status else json.loads(output.out)

    return run


@pytest.mark.parametrize("version", ["3", "3.5"])
def test_an_sd3_checkpoint_gives_what_diffusers_makes_of_it(version, store, tmp_path, engine_runs):
    tensors = checkpoints.sd3(version)
    save_file(tensors, path := tmp_path / "sd3.safetensors")
    model = parts.sd3(version)
    model.load_state_dict(convert_sd3_transformer_checkpoint_to_diffusers(dict(tensors)))
    assert read_model(path).architecture.key == read_model(dict(tensors)).architecture.key

    unet = sd_engines.load_unet(path, store=store.root)
    for height, width, length in ((32, 32, 154), (6, 10, 20)):
        latent, times = torch.randn(2, 16, height, width), torch.tensor([900.5, 3.0])
        context, pooled = torch.randn(2, length, parts.T5_WIDTH), torch.randn(2, 24)
        engine_runs.clear()
        assert (
            models.error(unet(latent, times, context, pooled), model(latent, context, pooled, times).sample)
            < 1e-4
        )
        assert engine_runs[-1]["context"].shape[1] == length  # repeats would change joint attention
    model.save_pretrained(tmp_path / "transformer")
    assert read_model(tmp_path).architecture.key == store.engines()[0].recipe.architecture

    for size in ((7, 8), (8, 50)):
        with pytest.raises(EngineError, match="multiples of 16 pixels, up to 384"):
            unet(torch.randn(2, 16, *size), times, context, pooled)
    with pytest.raises(EngineError, match="no control"):
        unet(latent, times, context, pooled, control=[latent])


def test_an_sd3_checkpoint_that_lacks_a_tensor_names_it():
    for name, words in (
        (
            "joint_blocks.0.x_block.mlp.fc1.bias",
            "missing .model.diffusion_model.joint_blocks.0.x_block.mlp.fc1.bias",
        ),
        ("pos_embed", "pos_embed"),
    ):
        tensors = checkpoints.sd3("3")
        del tensors[f"model.diffusion_model.{name}"]
        with pytest.raises(EngineError, match=words):
            read_model(tensors)


def test_a_checkpoints_vae_reads_as_diffusers_converts_it(tmp_path):
    vae = parts.vae(block_out_channels=(32, 32, 64, 64), norm_num_groups=32)
    tensors = checkpoints.vae(vae)
    save_file(tensors, path := tmp_path / "model.safetensors")
    theirs = convert_ldm_vae_checkpoint(tensors, vae.config)
    found = read_components(path, [Role.VAE_ENCODER, Role.VAE_DECODER])
    for half, model in zip(("encoder", "decoder"), found, strict=True):
        assert set(model.weights) == set(getattr(vae, half).state_dict())
        assert all(torch.equal(x, theirs[f"{half}.{name}"]) for name, x in model.weights.items())


@pytest.mark.slow
def test_a_video_pipelines_folder_exports_four_engines_that_it_then_uses(run, store, tmp_path):
    pipe = small.ltx(version="0.9.1")
    pipe.save_pretrained(tmp_path / "ltx", max_shard_size="30KB")
    assert list((tmp_path / "ltx").glob("*/*.index.json"))
    side = ["32,64,128"]
    engines = run("export", tmp_path / "ltx", "--frames", "1,9,33", "--height", *side, "--width", *side)
    assert [(each["role"], each["check"]["passed"]) for each in engines] == [
        (role, True) for role in ("denoiser", "text-encoder", "vae-encoder", "vae-decoder")
    ]
    assert [each["profile"].get("frames") for each in engines] == [[1, 9, 33], None, [1, 9, 33], [1, 9, 33]]
    video = {"height": 96, "width": 32, "num_frames": 17}
    expected = small.draw(pipe, **video)
    assert small.distance(small.draw(sd_engines.accelerate(pipe, "ort", store.root), **video), expected) < 2
    assert {each["id"] for each in run("list")} == {each["id"] for each in engines}


@pytest.mark.slow
def test_a_picture_pipeline_exports_its_denoiser_and_the_parts_that_are_named(run, tmp_path):
    small.sd3().save_pretrained(tmp_path / "sd3", variant="fp16")
    size = ("--height", 64, "--width", 64)
    assert run("export", tmp_path / "sd3", *size)["family"] == "SD3"
    engines = run("export", tmp_path / "sd3", *size, "--parts", "text-encoder,vae-decoder", "--bake")
    assert [(each["family"], each["check"]["passed"]) for each in engines] == [
        (family, True)
        for family in ("CLIP text encoder", "OpenCLIP text encoder", "T5 text encoder", "VAE decoder")
    ]
    assert run("inspect", tmp_path / "sd3" / "text_encoder_3")["engines"] == [engines[2]["id"]]
    assert "no video" in run("export", tmp_path / "sd3", "--frames", 9, status=2)
    assert "no part 'vae'" in run("export", tmp_path / "sd3", "--parts", "vae", status=2)
    assert "holds no controlnet" in run("export", tmp_path / "sd3", "--parts", "controlnet", status=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "flags", "size"),
    [
        (parts.sd3, [], "64x64"),
        (parts.flux2, [], "64x64"),
        (parts.ltx, ["--frames", 9], "64x64 with 9 frames"),
        (parts.vae, [], "64x64"),
    ],
)
def test_bench_races_them(build, flags, size, run, tmp_path):
    build().save_pretrained(tmp_path / "model")
    result = run("bench", tmp_path / "model", "--size", 64, "--rounds", 1, "--contenders", "ort", *flags)
    assert result["size"] == size
    assert 0 < result["error"] < 1e-4
