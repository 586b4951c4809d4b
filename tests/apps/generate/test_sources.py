"""A model is a folder, a single file or a hub name."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from diffusers import EulerDiscreteScheduler
from diffusers.loaders.single_file_utils import convert_sd3_transformer_checkpoint_to_diffusers
from safetensors.torch import save_file

from tests.apps.generate.reference import QUICK, assert_on_engines, by_diffusers, single_file
from tests.hosts.diffusers import small
from tests.store.kinds import contents
from tests.support import checkpoints, models
from tests.support.standins.hub import COMMITS, serve

pytestmark = pytest.mark.slow


@pytest.fixture
def fetched(run, monkeypatch):
    return serve(monkeypatch)


@pytest.mark.parametrize(
    ("file", "save"), [("tuned.safetensors", save_file), ("tuned.ckpt", checkpoints.save_as_trained)]
)
def test_a_single_file_gives_all_the_weights(file, save, run, folder):
    shutil.copytree(folder, "configs", ignore=shutil.ignore_patterns("*.safetensors"))
    pipe = small.sd(unet=models.build(seed=1, sample_size=8))
    save(single_file(pipe), file)
    (result,) = run(file, "--config", "configs", *QUICK, "--json")["results"]
    assert_on_engines(result, by_diffusers(pipe))
    assert "Model: tuned," in result["parameters"]


@pytest.mark.field_case("A v-prediction checkpoint gives the same image")
def test_a_file_that_is_marked_for_v_prediction(run, folder):
    pipe = small.sd()
    tensors = models.checkpoint_tensors(pipe.unet) | checkpoints.vae(pipe.vae)
    save_file(tensors | {"v_pred": torch.zeros(0), "ztsnr": torch.zeros(0)}, "v.safetensors")
    pipe.scheduler = EulerDiscreteScheduler(
        prediction_type="v_prediction", rescale_betas_zero_snr=True, timestep_spacing="trailing"
    )
    (result,) = run("v.safetensors", "--config", folder, *QUICK, "--json")["results"]
    assert_on_engines(result, by_diffusers(pipe))


@pytest.mark.parametrize("spelling", ["v", "v_prediction"])
def test_a_bare_unet_whose_yaml_says_that_it_predicts_v(spelling, run, folder):
    pipe = small.sd()
    models.save_checkpoint(pipe.unet, "v.safetensors")
    unet = {"params": {"num_heads": pipe.unet.config.attention_head_dim}}
    Path("v.yaml").write_text(
        json.dumps({"model": {"params": {"parameterization": spelling, "unet_config": unet}}})
    )
    pipe.scheduler = pipe.scheduler.from_config(pipe.scheduler.config, prediction_type="v_prediction")
    (result,) = run("v.safetensors", "--config", folder, *QUICK, "--json")["results"]
    assert_on_engines(result, by_diffusers(pipe))


@pytest.mark.parametrize(("encoding", "as_config"), [("utf-8-sig", False), ("utf-16", True)])
def test_configs_that_a_windows_editor_has_saved(encoding, as_config, run):
    pipe = small.sd()
    pipe.scheduler = pipe.scheduler.from_config(pipe.scheduler.config, prediction_type="v_prediction")
    pipe.save_pretrained("edited")
    for file in Path("edited").rglob("*.json"):
        file.write_text(file.read_text(encoding="utf-8"), encoding=encoding, newline="\r\n")
    before = contents(Path("edited"))
    models.save_checkpoint(pipe.unet, "bare.safetensors")
    source = ("bare.safetensors", "--config", "edited") if as_config else ("edited",)
    (result,) = run(*source, *QUICK, "--json")["results"]
    assert_on_engines(result, by_diffusers(pipe))
    assert contents(Path("edited")) == before


def test_an_sd3_file_takes_its_text_encoders_from_the_config_and_does_without_t5(run):
    pipe, tensors = small.sd3(), checkpoints.sd3("3")
    pipe.save_pretrained("base")
    shutil.rmtree("base/text_encoder_3")
    save_file(tensors | checkpoints.vae(pipe.vae), "sd3.safetensors")
    pipe.transformer.load_state_dict(convert_sd3_transformer_checkpoint_to_diffusers(tensors))
    pipe.text_encoder_3 = None
    (result,) = run("sd3.safetensors", "--config", "base", *QUICK, "--size", 64, "--json")["results"]
    assert_on_engines(result, by_diffusers(pipe, width=64, height=64))


def test_a_file_in_scaled_fp8_is_dequantised_for_diffusers(run, folder):
    pipe = small.sd(unet=models.build(seed=1, sample_size=8))
    weight = pipe.unet.time_embedding.linear_2.weight
    values = (weight.data * 64).to(torch.float8_e4m3fn)
    weight.data = values.float() / 64
    layer = "model.diffusion_model.time_embed.2"
    scaled = {f"{layer}.weight": values, f"{layer}.scale_weight": torch.tensor(1 / 64)}
    save_file(single_file(pipe) | scaled, "scaled.safetensors")
    (result,) = run("scaled.safetensors", "--config", folder, *QUICK, "--json")["results"]
    assert_on_engines(result, by_diffusers(pipe))


def test_an_sdxl_folder_that_has_only_a_variant(run):
    (pipe := small.sdxl()).save_pretrained("xl", variant="fp16")
    (result,) = run("xl", *QUICK, "--json")["results"]
    assert_on_engines(result, by_diffusers(pipe))


def test_a_hub_name_is_found_in_the_cache(folder, shared_store, tmp_path):
    """In a process of its own, since the hub's library reads its settings as it is imported."""
    cached, revision = tmp_path / "hub" / "models--someone--model", "0" * 40
    shutil.copytree(folder, cached / "snapshots" / revision)
    (cached / "refs").mkdir()
    (cached / "refs" / "v2").write_text(revision)
    script = (
        "import sys; from sd_engines._apps.cli import main\n"
        "statuses = [main([*sys.argv[1:], name]) for name in ('someone/typo', 'someone/model@v2')]\n"
        "assert statuses == [2, 0]"
    )
    flags = (*QUICK, "--store", shared_store, "--device", "cpu", "--backend", "ort", "--out", tmp_path)
    done = subprocess.run(
        [sys.executable, "-c", script, "generate", "--json", *map(str, flags)],
        cwd=Path(__file__).parents[3],
        env=os.environ | {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert "Cannot load someone/typo from the hub" in done.stderr
    (result,) = json.loads(done.stdout)["results"]
    assert_on_engines(result, by_diffusers(small.sd()))
    assert "Model: someone/model@v2," in result["parameters"]


def test_of_a_repository_only_one_copy_in_safetensors_is_fetched_and_its_index_may_have_a_bom(fetched, run):
    hub = Path("hub", COMMITS[None])
    for options in ({}, {"variant": "fp16"}, {"safe_serialization": False}):
        small.sd().save_pretrained(hub, **options)
    (hub / "unet" / "my_unet.py").touch()
    index = hub / "model_index.json"
    index.write_text(index.read_text(), encoding="utf-8-sig")
    (result,) = run("someone/model", *QUICK, "--json")["results"]
    assert_on_engines(result, by_diffusers(small.sd()))
    others = [name for name in fetched() if not name.endswith((".json", ".txt"))]
    assert others == [*2 * ["diffusion_pytorch_model.safetensors"], "model.safetensors"]


def test_a_config_on_the_hub_gives_only_the_weights_that_a_file_lacks(fetched, run):
    (pipe := small.sd()).save_pretrained(Path("hub", COMMITS[None]))
    save_file(models.checkpoint_tensors(pipe.unet) | checkpoints.vae(pipe.vae), "tuned.safetensors")
    (result,) = run("tuned.safetensors", "--config", "someone/model", *QUICK, "--json")["results"]
    assert_on_engines(result, by_diffusers(pipe))
    assert [name for name in fetched() if name.endswith(".safetensors")] == ["model.safetensors"]


@pytest.mark.parametrize("name", ["model.safetensors.index.json", "model-00001-of-00002.safetensors"])
def test_a_checkpoint_in_shards_is_found_as_export_finds_it(name, run, folder):
    tensors = single_file(pipe := small.sd())
    files = {key: f"model-0000{1 + index % 2}-of-00002.safetensors" for index, key in enumerate(tensors)}
    for file in set(files.values()):
        save_file({key: x for key, x in tensors.items() if files[key] == file}, file)
    Path("model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (result,) = run(name, "--config", folder, *QUICK, "--json")["results"]
    assert_on_engines(result, by_diffusers(pipe))
