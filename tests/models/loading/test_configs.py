"""A config with no weights is enough for a shared engine."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

import sd_engines
from sd_engines import EngineError
from sd_engines._models.architecture import Role
from sd_engines._models.loading import read_components, read_model
from sd_engines._models.unet.layouts import LAYOUTS
from tests.hosts.diffusers import small
from tests.support import models

SD15 = {
    "in_channels": 4,
    "out_channels": 4,
    "model_channels": 320,
    "attention_resolutions": [4, 2, 1],
    "num_res_blocks": 2,
    "channel_mult": [1, 2, 4, 4],
    "num_heads": 8,
    "transformer_depth": 1,
    "context_dim": 768,
}
SD21 = SD15 | {
    "num_heads": -1,
    "num_head_channels": 64,
    "use_linear_in_transformer": True,
    "context_dim": 1024,
}
SDXL = SD21 | {
    "adm_in_channels": 2816,
    "attention_resolutions": [4, 2],
    "channel_mult": [1, 2, 4],
    "transformer_depth": [1, 2, 10],
    "context_dim": 2048,
}


def write_yaml(options, section="unet_config"):
    Path("model.yaml").write_text(yaml.safe_dump({"model": {"params": {section: {"params": options}}}}))
    return "model.yaml"


@pytest.mark.parametrize("source", ["unet", "unet/config.json"])
def test_a_configs_engine_serves_a_checkpoint_and_is_checked_at_first_use(source, run, store, tensors):
    models.shared().save_config("unet")
    engine = run("export", source)
    assert (engine["kind"], engine["status"]) == ("shared", "unchecked")
    assert run("inspect", source)["parts"][0]["parameters"] == models.shared().num_parameters()

    arguments, expected = models.example(models.shared())
    assert models.error(sd_engines.load_unet(tensors, store=store.root)(*arguments), expected) < 1e-4
    assert [(each["id"], each["check"]["passed"]) for each in run("list")] == [(engine["id"], True)]


def test_whatever_needs_values_refuses_a_config(run):
    models.shared().save_config("unet")
    for flags in (["--bake"], ["--bake", "--precision", "int8"]):
        assert "has a config and no weights" in run("export", "unet", *flags, status=2)
    with pytest.raises(EngineError, match="has a config and no weights"):
        sd_engines.load_unet("unet")


@pytest.mark.parametrize("build", [small.sdxl, small.sd3, small.ltx])
def test_every_part_of_a_pipeline_has_the_key_that_its_weights_give(build, run):
    build().save_pretrained("whole")
    shutil.copytree("whole", "configs", ignore=shutil.ignore_patterns("*.safetensors"))
    whole, from_configs = (
        [x.architecture.key for x in read_components(x, list(Role))] for x in ("whole", "configs")
    )
    assert from_configs == whole
    assert len(whole) >= 4


@pytest.mark.parametrize(
    ("layout", "options", "section"),
    [("sd15", SD15, "unet_config"), ("sd21", SD21, "unet_config"), ("sdxl", SDXL, "network_config")],
)
def test_a_webuis_yaml_gives_the_published_architecture(layout, options, section, run):
    usual = LAYOUTS[layout].architecture()
    assert run("inspect", write_yaml(options, section))["architecture"] == usual.key
    control = read_model(write_yaml(options, "control_stage_config"), needs_values=False)
    assert control.architecture == usual.controlnet()
    assert run("inspect", write_yaml(options | {"in_channels": 9}))["family"].endswith("inpainting")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"num_res_blocks": 3}, "sets num_res_blocks to 3"),
        ({"channel_mult": None}, "does not describe a UNet"),
        ({"transformer_depth": 10**9}, "over 50,000 tensors"),
    ],
)
def test_a_yaml_that_is_refused(change, words, run):
    assert words in run("export", write_yaml(SD15 | change), status=2)


@pytest.mark.parametrize(
    ("folder", "option"), [("text_encoder", "num_hidden_layers"), ("text_encoder_3", "num_layers")]
)
def test_a_text_encoder_with_absurdly_many_layers_is_refused(folder, option, run):
    getattr(small.sd3(), folder).save_pretrained("model")
    config = json.loads(Path("model/config.json").read_text())
    Path("model/config.json").write_text(json.dumps(config | {option: 10**9}))
    assert "over 50,000 tensors" in run("export", "model", status=2)


def test_a_config_that_is_refused(run, monkeypatch):
    monkeypatch.setattr("sd_engines._models.bridge.MAX_TENSORS", 1000)
    for text, words in (
        ('{"_class_name": "HiDreamImageTransformer2DModel"}', "which has no engines"),
        (
            '{"_class_name": "UNet2DConditionModel", "block_out_channels": [-1]}',
            "cannot build its architecture",
        ),
        ('{"_class_name": "UNet2DConditionModel", "layers_per_block": 1000}', "over 1,000 tensors"),
        ('{"_class_name": "UNet2DConditionModel", "layers_per_block": 1000000000}', "over 50,000 layers"),
    ):
        Path("config.json").write_text(text)
        assert words in run("export", "config.json", status=2)
