"""Stores that a release wrote. Never regenerate one: add the next format beside it."""

import hashlib
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import onnx
import pytest
import torch

import sd_engines
from sd_engines._base.precision import Precision
from sd_engines._models.denoiser import DenoiserCall
from sd_engines._models.loading import read_model
from sd_engines._runtime.binding import Binding
from sd_engines._runtime.dispatch import Choice, Dispatcher
from sd_engines._runtime.reference import library_module, library_reference
from sd_engines._store.engine import FORMAT, Loser, Recipe
from sd_engines._store.presets import find_preset
from sd_engines._store.store import Store
from tests.support import models, parts, quantised, toy

STORES = Path(__file__).parents[1] / "stores"
RELEASED = ["fc06b400", "bcccc294", "b6238d7a", "ba56ff3d", "48c0d900", "66c2f0ff", "e0dddf6c", "1c4784cb"]
"""How each manifest's SHA-256 begins. A manifest has those of its other files."""


def test_every_format_has_a_store_that_is_as_it_was_released():
    manifests = [path.read_bytes() for path in sorted(STORES.glob("*/*/manifest.json"))]
    assert {json.loads(manifest)["format"] for manifest in manifests} == set(range(1, FORMAT + 1))
    assert [hashlib.sha256(manifest).hexdigest()[:8] for manifest in manifests] == RELEASED
    assert [
        entry for path in STORES.iterdir() for entry in Store(path).entries() if entry.status == "unreadable"
    ] == []


def test_an_old_engine_that_is_damaged_gives_way_to_one_of_today(tmp_path):
    store = Store(shutil.copytree(STORES / "format-1", tmp_path / "store"))
    (old,) = store.engines()
    (old.folder / "model.onnx").unlink()
    arguments, expected = models.example(models.shared())
    unet = sd_engines.load_unet(models.shared().state_dict(), store=store.root)
    assert models.error(unet(*arguments), expected) < 1e-4
    (new,) = store.entries()
    assert (new.id != old.id, new.recipe.profile) == (True, old.recipe.profile)


def test_format_1_opens_whole_and_runs(tmp_path, engine_runs):
    store = Store(shutil.copytree(STORES / "format-1", tmp_path / "store"))
    (engine,) = store.engines()
    assert find_preset(store, "Mine").profile == engine.recipe.profile

    arguments, expected = models.example(models.shared(), height=9)
    unet = sd_engines.load_unet(models.shared().state_dict(), store=store.root)
    assert models.error(unet(*arguments), expected) < 1e-4
    assert engine_runs
    assert [entry.id for entry in store.entries()] == [engine.id]


def test_format_2_still_knows_its_baked_weights(tmp_path, engine_runs):
    store = Store(shutil.copytree(STORES / "format-2", tmp_path / "store"))
    (engine,) = store.engines()
    constants = onnx.load(engine.folder / "model.onnx").graph.initializer
    weights = {
        each.name.removeprefix("weight:"): torch.tensor(onnx.numpy_helper.to_array(each))
        for each in constants
        if each.name.startswith("weight:")
    }
    call = DenoiserCall(*models.example(models.shared())[0])
    model = read_model(weights)
    module = library_module(model, call.latent.device, torch.float32)
    (expected,) = library_reference(model.architecture, module).run(call)
    unet = sd_engines.load_unet(weights, store=store.root, precision="fp16")
    assert models.error(unet(call.latent, call.timesteps, call.context), expected) < 1e-2
    assert engine_runs
    assert [entry.id for entry in store.entries()] == [engine.id]


def test_format_2_names_a_compiled_engine_as_it_always_has():
    (engine,) = Store(STORES / "format-1").engines()
    recipe = Recipe.from_json(engine.recipe.to_json() | {"backend": "trt", "target": "sm89", "refit": True})
    assert recipe.id == "163eb38420ae"


def test_format_3_runs_a_text_encoder(tmp_path, engine_runs):
    store = Store(shutil.copytree(STORES / "format-3", tmp_path / "store"))
    pipe, tokens = SimpleNamespace(text_encoder=parts.t5()), torch.arange(12)[None]
    expected = pipe.text_encoder(tokens)[0]
    (engine,) = store.engines()
    assert (
        models.error(sd_engines.accelerate(pipe, "ort", store.root).text_encoder(tokens)[0], expected) < 1e-4
    )
    assert engine_runs
    assert [entry.id for entry in store.entries()] == [engine.id]


def test_format_4_runs_in_stages(tmp_path, reused):
    store = Store(shutil.copytree(STORES / "format-4", tmp_path / "store"))
    (engine,) = store.engines()
    arguments, expected = models.example(models.shared(), height=9)
    unet = sd_engines.load_unet(models.shared().state_dict(), store=store.root, step_cache={"every": 2})
    for step in range(2):
        assert models.error(unet(*arguments, step=(step, 2)), expected) < 1e-4
    assert reused == [(0, False), (1, True)]
    assert [entry.id for entry in store.entries()] == [engine.id]


def test_format_5_runs_with_its_graph_option(tmp_path, engine_runs):
    store = Store(shutil.copytree(STORES / "format-5", tmp_path / "store"))
    (engine,) = store.engines()
    module, call = toy.build(), toy.call(film=True)
    dispatcher = Dispatcher(Binding(toy.read(module), torch.device("cpu")), store)
    served = dispatcher.run(call, Choice(Precision.FP32))
    assert models.error(served.noise, toy.answer(module, call)) < 1e-4
    assert engine_runs
    assert (served.engine.id, served.engine.recipe.options) == (engine.id, ("film",))


@pytest.mark.parametrize(
    ("field", "is_automatic", "losers"),
    [("automatic", True, {}), ("losers", False, {"adcc794b96f8": "slower", "b0dc721b6553": "error"})],
)
def test_an_optional_field_is_read_and_outlasts_a_job(field, is_automatic, losers, tmp_path, engine_runs):
    store = Store(shutil.copytree(STORES / f"format-5-{field}", tmp_path / "store"))
    module, call = toy.build(), toy.call(film=True)
    dispatcher = Dispatcher(Binding(toy.read(module), torch.device("cpu")), store)
    served = dispatcher.run(call, Choice(Precision.FP32))
    assert models.error(served.noise, toy.answer(module, call)) < 1e-4
    assert engine_runs
    (engine,) = store.engines()
    machine = "A test GPU, torch 2.1.2, trt 1.6"
    assert (engine.check.passed, engine.is_automatic) == (True, is_automatic)
    assert engine.losers == tuple(Loser(each, machine, status) for each, status in losers.items())


@pytest.mark.slow
def test_format_6_runs_a_model_that_is_stored_in_8_bits(tmp_path, engine_runs):
    store = Store(shutil.copytree(STORES / "format-6", tmp_path / "store"))
    (engine,) = store.engines()
    module, arguments = quantised.transformer(), quantised.arguments()
    tensors = quantised.quantise(module, "convrot-64", lambda name: name.endswith("1.ff.net.2"))
    unet = sd_engines.load_unet(quantised.save(tmp_path / "model", module, *tensors), store=store.root)
    expected, in_floats = (quantised.answer(each, *arguments) for each in (module, quantised.transformer()))
    assert quantised.rms(unet(*arguments), expected) < 0.1 * quantised.rms(in_floats, expected)
    assert engine_runs
    assert [entry.id for entry in store.entries()] == [engine.id]
