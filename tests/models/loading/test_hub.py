"""Hub names, against a folder that stands in for the hub."""

import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants

from sd_engines import EngineError
from sd_engines._models.loading import read_model
from tests.hosts.diffusers import small
from tests.support import models
from tests.support.standins.hub import COMMITS, serve


@pytest.fixture
def fetched(run, monkeypatch):
    return serve(monkeypatch)


def test_a_revision_is_heeded_and_only_one_copy_of_the_denoiser_is_fetched(fetched, run):
    for seed, commit in enumerate(COMMITS.values()):
        for options in ({}, {"variant": "fp16"}, {"safe_serialization": False}):
            small.sd(unet=models.shared(seed=seed)).save_pretrained(Path("hub", commit), **options)
    parts = {part["name"]: part for part in run("inspect", "someone/model")["parts"]}
    assert fetched() == ["diffusion_pytorch_model.safetensors"]
    assert parts["vae"]["parameters"] == small.sd().vae.num_parameters()
    for seed, name in enumerate(("someone/model", "someone/model@refs/pr/2")):
        assert torch.equal(read_model(name).weights["out.2.bias"], models.shared(seed=seed).conv_out.bias)


@pytest.mark.parametrize("options", [{}, {"variant": "fp16"}, {"safe_serialization": False}])
def test_shards_are_fetched_with_their_index(options, fetched):
    models.shared().save_pretrained(Path("hub", COMMITS[None]), max_shard_size="200KB", **options)
    assert torch.equal(read_model("someone/model").weights["out.2.bias"], models.shared().conv_out.bias)


def test_a_variants_index_may_have_the_name_that_diffusers_once_gave_it(fetched):
    models.shared().save_pretrained(hub := Path("hub", COMMITS[None]), max_shard_size="200KB", variant="fp16")
    (index,) = hub.glob("*.index.fp16.json")
    index.rename(hub / index.name.replace(".index.fp16", ".fp16.index"))
    assert torch.equal(read_model("someone/model").weights["out.2.bias"], models.shared().conv_out.bias)


def test_offline_the_copy_in_the_cache_serves(fetched, monkeypatch):
    models.shared(seed=1).save_pretrained(Path("hub", COMMITS[None]))
    for place in ("hub", "cache"):
        models.shared().save_pretrained(Path(place, COMMITS[None]), variant="fp16")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert torch.equal(read_model("someone/model").weights["out.2.bias"], models.shared().conv_out.bias)


def test_a_repository_of_single_files_says_so(fetched, run):
    (hub := Path("hub", COMMITS[None])).mkdir(parents=True)
    models.save_checkpoint(models.shared(), hub / "v1-5.safetensors")
    assert "someone/model on the hub has no config.json" in run("export", "someone/model", status=2)


def test_a_wrong_name_says_so_and_a_path_never_reaches_the_hub(fetched, run):
    assert "Cannot load someone/model@v9 from the hub" in run("export", "someone/model@v9", status=2)
    Path("models").mkdir()
    for path in ("models/typo", "elsewhere/typo.ckpt", "a/b/c", "a/b@../c"):
        assert "Check the path" in run("export", path, status=2)


def test_a_model_that_has_no_engines_is_named_and_not_fetched(fetched):
    small.sd().vae.save_pretrained(folder := Path("hub", COMMITS[None]))
    (folder / "config.json").write_text('{"_class_name": "HiDreamImageTransformer2DModel"}')
    for source in ("someone/model", folder):
        with pytest.raises(EngineError, match="HiDreamImageTransformer2DModel, which has no engines"):
            read_model(source)
    assert fetched() == []


def test_a_download_that_broke_off_is_taken_up(fetched):
    models.shared().save_pretrained(Path("hub", COMMITS[None]), max_shard_size="200KB", variant="fp16")
    cache = shutil.copytree(Path("hub", COMMITS[None]), Path("cache", COMMITS[None]))
    max(cache.glob("*.safetensors")).unlink()
    assert torch.equal(read_model("someone/model").weights["out.2.bias"], models.shared().conv_out.bias)
