"""Stores that a release wrote. Never regenerate one: add the next format beside it."""

import shutil
from pathlib import Path

import pytest

import sd_engines
from sd_engines._presets import find_preset
from sd_engines._store import Store
from tests import models


@pytest.mark.parametrize(
    "released", sorted(Path(__file__).with_name("stores").iterdir()), ids=lambda path: path.name
)
def test_a_released_store_opens_whole_and_runs(released, tmp_path, engine_runs):
    store = Store(shutil.copytree(released, tmp_path / "store"))
    (engine,) = store.engines()
    assert find_preset(store, "Mine").profile == engine.recipe.profile

    arguments, expected = models.example(models.shared(), height=9)
    unet = sd_engines.load_unet(models.shared().state_dict(), store=store.root)
    assert models.error(unet(*arguments), expected) < 1e-4
    assert engine_runs
    assert [entry.id for entry in store.entries()] == [engine.id]
