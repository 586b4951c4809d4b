"""A mistake ends with status 2 and a message, and leaves no image."""

import json
import shutil
import socket
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.apps.generate.reference import QUICK, single_file
from tests.hosts.diffusers import small
from tests.hosts.diffusers.test_loras import lora
from tests.support import checkpoints, dits, models, quantised


@pytest.fixture
def refused(run):
    def refused(*arguments, **options):
        message = run(*arguments, status=2, **options)
        assert not [*Path().glob("*.png"), *Path().glob("*.mp4"), *Path().glob("new")]
        return message

    return refused


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["a red fox"], "A prompt goes after --prompt"),
        (["models/typo.safetensors"], "There is no model at"),
        (["."], "has no model_index.json"),
        (["notes.ckpt"], "neither a safetensors file nor"),
        (["other.safetensors"], "a LoRA goes after --lora"),
        (["--config", "."], "goes with a model that is a single file"),
        (["--size", "100x64"], "Use multiples of 8"),
        (["--seed", "-1"], "The seed is -1"),
        (["--guidance", "nan"], "The guidance is nan"),
        (["--frames", "9"], "makes no video"),
        (["--strength", "0.5"], "goes with --image"),
        (["--image", "notes.ckpt"], "Cannot read the image"),
        (["--lora", "typo.safetensors"], "Cannot read typo.safetensors"),
        (["--lora", "other.safetensors:much"], "Give a number"),
        (["--out", "fox.jpg"], "Use fox.png"),
        (["--out", "notes.ckpt/here"], "Cannot write to"),
        (["--store", "notes.ckpt"], "Choose a readable folder"),
        (["--precision", "fp8"], "fp32"),
        (["--backend", "cuda"], "ort"),
    ],
)
def test_a_mistake_in_the_flags_is_found_before_the_weights_load(arguments, words, refused, monkeypatch):
    monkeypatch.delattr("sd_engines._apps.generate.pipeline.load_pipeline")
    Path("notes.ckpt").write_text("no model")
    save_file({"x": torch.zeros(1)}, "other.safetensors")
    assert words in refused(*arguments)


def test_what_depends_on_the_kind_of_model(refused, folder, video_folder):
    pytest.importorskip("av")
    assert "needs a prompt" in refused(folder)
    assert "Use 9 or 17" in refused(video_folder, *QUICK, "--frames", 10)
    assert "multiples of 32" in refused(video_folder, *QUICK, "--size", 48)
    assert "Use fox.mp4" in refused(video_folder, *QUICK, "--out", "fox.png")
    models.save_checkpoint(models.shared(), "unet.safetensors")
    assert "is LTX-Video" in refused("unet.safetensors", *QUICK, "--config", video_folder)
    assert "has no text_encoder" in refused("unet.safetensors", *QUICK)


def test_a_folder_that_is_damaged_or_could_run_code(refused, folder):
    shutil.copytree(folder, "copy")
    weights = Path("copy/unet/diffusion_pytorch_model.safetensors")
    weights.write_bytes(weights.read_bytes()[:1000])
    assert "is cut short" in refused("copy", *QUICK)
    weights.unlink()
    torch.save(small.sd().unet.state_dict(), weights.with_suffix(".bin"))
    assert "as safetensors" in refused("copy", *QUICK)

    index = json.loads((file := Path("copy/model_index.json")).read_text())
    file.write_text(json.dumps(index | {"unet": ["my_unet", "MyUNet"]}))
    assert "brings code of its own" in refused("copy", *QUICK)
    file.write_text(json.dumps(index | {"_class_name": "HiDreamImagePipeline"}))
    assert "is a HiDreamImagePipeline" in refused("copy", *QUICK)


@pytest.mark.parametrize(
    ("part", "name", "words"),
    [
        ("unet", "conv_out.bias", "1 missing (conv_out.bias [4])"),
        ("vae", "decoder.conv_out.bias", "conv_out.bias [3])"),
        ("vae", "quant_conv.bias", "Tensors of the vae are missing"),
        ("text_encoder", "text_model.final_layer_norm.bias", "final_layer_norm.bias [24])"),
    ],
)
def test_a_tensor_that_is_missing_is_never_drawn_at_random(part, name, words, refused, folder):
    (file,) = shutil.copytree(folder, Path("copy")).glob(f"{part}/*.safetensors")
    tensors = load_file(folder / part / file.name)
    del tensors[name]
    save_file(tensors, file)
    assert words in refused("copy", *QUICK, "--out", "new/folder")


@pytest.mark.parametrize("start", ["model.diffusion_model.", "first_stage_model.", "cond_stage_model."])
def test_a_tensor_that_a_single_file_lacks_is_never_random(start, refused, folder):
    tensors = single_file(small.sd())
    del tensors[max(name for name in tensors if name.startswith(start) and name.endswith(".bias"))]
    save_file(tensors, "model.safetensors")
    assert "missing" in refused("model.safetensors", *QUICK, "--config", folder)


def spoiled(tensors, part, form):
    """Quantises the first linear layer with `part` in its name, in a form that diffusers would misread."""
    name = min(name for name, x in tensors.items() if part in name and x.ndim == 2)
    layer, x = name.removesuffix("weight"), tensors[name]
    in_range = x / x.abs().max()
    values = (127 * in_range).to(torch.int8) if "int8" in form else (448 * in_range).to(torch.float8_e4m3fn)
    scale = {f"{layer}weight_scale": torch.ones(())}
    others = {
        "int8": scale,
        "bare int8": {},
        "fp8": scale,
        "bare fp8": {},
        "mxfp8": scale | {f"{layer}comfy_quant": quantised.as_json({"format": "mxfp8"})},
        "fp8 in blocks": {f"{layer}weight_scale_inv": torch.ones(2, 2)},
    }
    return tensors | {name: values} | others[form]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sd3", "z_image", "wan"])
def test_a_denoiser_in_unreadable_integers_is_refused_as_by_export(name, refused):
    pytest.importorskip("av")
    (pipe := getattr(small, name)()).save_pretrained("base")
    if name == "sd3":
        tensors = checkpoints.sd3("3") | checkpoints.vae(pipe.vae)
    else:
        tensors = getattr(dits, f"{name}_file")(getattr(dits, name)(**dits.FULL_HEADS[name]))
    save_file(spoiled(tensors, ".0.", "int8"), "model.safetensors")
    assert "hold integers" in refused("model.safetensors", command="export")
    assert "hold integers" in refused("model.safetensors", *QUICK, "--config", "base")


@pytest.mark.parametrize("form", ["int8", "bare int8", "bare fp8", "mxfp8", "fp8 in blocks"])
def test_a_files_text_encoder_never_loses_its_scales(form, refused, folder):
    save_file(spoiled(single_file(small.sd()), "mlp.fc1", form), "model.safetensors")
    words = "its scale is missing" if form == "bare fp8" else "fc1 quantised in a form which"
    assert words in refused("model.safetensors", *QUICK, "--config", folder)


@pytest.mark.parametrize(
    ("form", "words"),
    [
        ("fp8", "would ignore. Put a copy in 16 bits"),
        ("bare fp8", "its scale is missing"),
        ("int8", "hold integers"),
        ("missing", "1 missing"),
    ],
)
def test_a_text_encoder_after_config_is_checked_as_in_a_folder(form, words, refused, folder):
    tensors = load_file(folder / "text_encoder/model.safetensors")
    if form == "missing":
        del tensors[min(name for name in tensors if "mlp.fc1" in name)]
    else:
        tensors = spoiled(tensors, "mlp.fc1", form)
    save_file(tensors, shutil.copytree(folder, Path("copy")) / "text_encoder/model.safetensors")
    models.save_checkpoint(small.sd().unet, "unet.safetensors")
    assert words in refused("copy", *QUICK)
    assert words in refused("unet.safetensors", *QUICK, "--config", "copy")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("form", "words"), [("int8", "quantised in a form"), ("missing", "are missing from")]
)
def test_a_text_encoder_that_has_no_engine_is_checked_too(form, words, refused):
    model = dits.z_image(**dits.FULL_HEADS["z_image"])
    (pipe := small.z_image(transformer=model)).save_pretrained("base")
    save_file(dits.z_image_file(model), "model.safetensors")
    tensors = {name: x.clone() for name, x in pipe.text_encoder.state_dict().items()}
    if form == "missing":
        del tensors[min(name for name in tensors if "up_proj" in name)]
    else:
        tensors = spoiled(tensors, "up_proj", form)
    save_file(tensors, "base/text_encoder/model.safetensors", {"format": "pt"})
    assert words in refused("base", *QUICK)
    assert words in refused("model.safetensors", *QUICK, "--config", "base")


def test_a_block_pattern_that_fits_nothing(refused, folder):
    assert "'mid' fits no block" in refused(folder, *QUICK, "--step-cache", '{"blocks": ["mid"]}')


@pytest.mark.slow
def test_a_lora_for_another_model(refused, folder):
    save_file(lora(small.sdxl, 0, ["unet"]), "xl.safetensors")
    save_file(lora(small.sd3, 0, ["transformer"]), "sd3.safetensors")
    for file in ("xl.safetensors", "sd3.safetensors"):
        assert "trained for this kind of model" in refused(folder, *QUICK, "--lora", file)


def test_a_missing_extra_is_named_with_its_command(refused, video_folder, monkeypatch):
    for module in ("av", "gradio"):
        monkeypatch.setitem(sys.modules, module, None)
    assert 'pip install ".[video]"' in refused(video_folder, *QUICK)
    assert 'pip install ".[ui]"' in refused(command="ui")


def test_a_port_that_is_in_use(refused):
    pytest.importorskip("gradio")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"Port {port} is in use" in refused("--port", port, command="ui")
