"""Finding the UNet, and its architecture, in what users have."""

import hashlib
import json
import sys

import pytest
import torch
import yaml
from diffusers.loaders.single_file_utils import convert_ldm_unet_checkpoint
from safetensors.torch import save_file

from sd_engines import EngineError
from sd_engines._reading import read_model
from sd_engines._unet.detect import detect
from sd_engines._unet.hints import Hints
from sd_engines._unet.layouts import LAYOUTS
from tests import models


# The digests are of the tensor names and shapes in Stability AI's own model classes.
@pytest.mark.parametrize(
    ("layout", "digest", "family", "heads", "key"),
    [
        ("sd15", "bd2e575566f94cce", "SD 1.x", {8}, "3be5c0a9a554a2f2"),
        ("sd21", "c0d75c1cdfb8df05", "SD 2.x", {5, 10, 20}, "3476806e0de9de96"),
        ("sdxl", "00e89275803898cb", "SDXL", {10, 20}, "9384b4205c0d6b37"),
    ],
)
def test_published_layouts_are_recognised_under_the_keys_that_stores_hold(layout, digest, family, heads, key):
    built = LAYOUTS[layout].architecture()
    assert hashlib.sha256(json.dumps(sorted(built.weight_shapes.items())).encode()).hexdigest()[:16] == digest
    found = detect(built.weight_shapes, Hints())
    assert found == built
    assert (found.family, {layer.heads for layer in found.transformers}, found.key) == (family, heads, key)


@pytest.mark.parametrize("family", ["SD 1.x", "SDXL", "SDXL refiner", "SSD-1B"])
def test_checkpoint_names_agree_with_the_converter_in_diffusers(family):
    unet = models.shared(family)
    converted = convert_ldm_unet_checkpoint(models.checkpoint_tensors(unet), dict(unet.config))
    for name, tensor in unet.state_dict().items():
        assert torch.equal(converted[name], tensor), name


def test_every_form_of_one_model_reads_the_same(tmp_path):
    unet = models.shared("SD 1.x")
    unet.save_pretrained(tmp_path / "pipeline" / "unet")
    tensors = models.checkpoint_tensors(unet)
    others = {"first_stage_model.decoder.conv_in.weight": torch.ones(1), "model_ema.decay": torch.ones(1)}
    save_file(tensors | others, tmp_path / "modèle v1.5.safetensors")
    bare = {name.removeprefix("model.diffusion_model."): tensor for name, tensor in tensors.items()}

    first, *rest = map(
        read_model,
        [
            tensors | {"global_step": 7},
            bare,
            unet.state_dict(),
            str(tmp_path / "modèle v1.5.safetensors"),
            tmp_path / "pipeline",
            tmp_path / "pipeline" / "unet",
            tmp_path / "pipeline" / "unet" / "diffusion_pytorch_model.safetensors",
        ],
    )
    for model in rest:
        assert model.architecture == first.architecture
        assert all(torch.equal(model.weights[name], tensor) for name, tensor in bare.items())


def test_a_config_beside_the_checkpoint_gives_the_head_count(tmp_path):
    path = models.save_checkpoint(models.shared("SD 2.x"), tmp_path / "narrow.safetensors")
    with pytest.raises(EngineError, match=r"attention heads.*\.yaml"):
        read_model(path)
    config = {"model": {"params": {"unet_config": {"params": {"num_head_channels": 16}}}}}
    path.with_suffix(".yaml").write_text(yaml.safe_dump(config))
    assert {layer.heads for layer in read_model(path).architecture.transformers} == {2, 4, 6}


def test_wrong_tensors_are_reported_by_kind_and_name():
    tensors = models.checkpoint_tensors(models.shared())
    tensors["model.diffusion_model.out.0.bias"] = torch.zeros(5)
    tensors["model.diffusion_model.motion.weight"] = torch.zeros(1)
    del tensors["model.diffusion_model.time_embed.2.bias"]
    with pytest.raises(EngineError) as raised:
        read_model(tensors)
    assert "1 mismatched (out.0.bias is [5], not [32])" in str(raised.value)
    assert "1 missing (time_embed.2.bias); 1 unexpected (motion.weight)" in str(raised.value)


def test_quantised_tensors_are_refused(tmp_path):
    tensors = {name: x.to(torch.int8) for name, x in models.checkpoint_tensors(models.shared()).items()}
    save_file(tensors, tmp_path / "int8.safetensors")
    for source in (tensors, tmp_path / "int8.safetensors"):
        with pytest.raises(EngineError, match="hold integers"):
            read_model(source)


def test_no_single_missing_tensor_goes_unnoticed():
    tensors = models.checkpoint_tensors(models.shared())
    for lost in list(tensors)[::3]:
        with pytest.raises(EngineError):
            read_model({name: tensor for name, tensor in tensors.items() if name != lost})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"act_fn": "mish"}, "sets act_fn to 'mish'"),
        ({"flip_sin_to_cos": False}, "sets flip_sin_to_cos"),
        ({"attention_head_dim": "eight"}, "positive numbers"),
    ],
)
def test_a_config_that_the_graph_does_not_reproduce_is_refused(change, message, tmp_path):
    models.shared().save_pretrained(tmp_path)
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(EngineError, match=message):
        read_model(tmp_path)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({}, "no named torch tensors"),
        ({"lora_unet_down.alpha": torch.ones(1)}, "Unknown architecture.*not a LoRA"),
        ({"conv_in.weight": torch.ones(1, device="meta")}, "meta device"),
        (torch.nn.Linear(1, 1), r"from a Linear.*state_dict"),
    ],
)
def test_what_is_not_a_model_is_refused(source, message):
    with pytest.raises(EngineError, match=message):
        read_model(source)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows does not let a mapped file change")
def test_a_checkpoint_overwritten_after_opening_is_not_read(tmp_path):
    path = models.save_checkpoint(models.shared(), tmp_path / "model.safetensors")
    weights = read_model(path).weights
    path.write_bytes(b"cut")
    with pytest.raises(EngineError, match="overwritten"):
        weights["out.2.weight"]
