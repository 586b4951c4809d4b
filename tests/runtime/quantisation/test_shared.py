"""Shared INT8 engines, which quantise a model's weights as they are bound."""

import pytest
import torch

import sd_engines
from sd_engines._models import storages
from sd_engines._models.unet.diffusers_format import checkpoint_names
from sd_engines.ort_backend import _graph_file, _layers
from sd_engines.ort_backend._dynamic_layers import DynamicLayers
from sd_engines.ort_backend._providers import open_provider
from tests.models.families.cases import CASES, alone, results
from tests.support import models, parts, quantised
from tests.support.quantised import answer, arguments, rms

pytestmark = pytest.mark.slow

ROUGH = 0.1
"""A random model damps no error, so its 60 rounded layers add up to several percent."""


def in_steps(x, axes, follows_silu=False):
    if follows_silu:
        step = (x.amax(axes, keepdim=True) / 239).clamp(min=0.2785 / 16)
    else:
        step = x.abs().amax(axes, keepdim=True) / 127
    return (x / step).round() * step


@pytest.mark.parametrize(
    ("layer", "axes"),
    [
        ("input_blocks.1.0.in_layers.2", (1, 2, 3)),
        ("input_blocks.2.0.op", (1, 2, 3)),
        ("input_blocks.1.1.transformer_blocks.0.ff.net.0.proj", -1),
        ("input_blocks.1.1.transformer_blocks.0.ff.net.2", -1),
    ],
)
def test_each_kind_of_layer_matches_the_rounding_by_hand(layer, axes, store, monkeypatch, engine_runs):
    """One layer at a time, since a value that rounds the other way changes all later ones."""
    monkeypatch.setattr(storages, "quantisable_layers", lambda _: [layer])
    monkeypatch.setattr(storages, "_is_transformer", lambda _: False)
    module = models.build()
    given, exact = models.example(module, 2, 9, 14)
    result = sd_engines.load_unet(models.build().state_dict(), store=store.root, precision="int8")(*given)
    theirs = module.get_submodule(
        checkpoint_names(module.state_dict())[f"{layer}.weight"].removesuffix(".weight")
    )
    theirs.weight.data = in_steps(theirs.weight, tuple(range(1, theirs.weight.ndim)))
    theirs.register_forward_pre_hook(lambda _, x: in_steps(x[0], axes, "in_layers" in layer))
    expected = models.example(module, 2, 9, 14)[1]
    assert rms(result, expected) < 0.1 * rms(exact, expected)
    assert engine_runs


def test_without_vnni_a_unets_weights_become_unsigned_once_and_give_the_same_result(store, monkeypatch):
    given, exact = models.example(models.build())
    usual = sd_engines.load_unet(models.build().state_dict(), store=store.root, precision="int8")(*given)
    monkeypatch.setattr(_graph_file, "needs_unsigned_weights", lambda: True)
    result = sd_engines.load_unet(models.build().state_dict(), store=store.root, precision="int8")(*given)
    assert torch.equal(result, usual)
    assert 1e-3 < rms(result, exact) < ROUGH

    (engine,) = store.engines()
    file = _graph_file.GraphFile(engine.folder / "model.onnx", open_provider(torch.device("cpu")))
    assert {port.dtype for port in file.ports.weights.values()} == {torch.float32, torch.uint8}


@pytest.mark.parametrize("is_unsigned", [False, True])
def test_products_in_runs_of_rows_give_the_same_result(is_unsigned, tmp_path, monkeypatch, engine_runs):
    """The first size makes eight runs, and no length of a run divides the second."""
    monkeypatch.setattr(_layers, "_NARROWEST_IN_RUNS", 1)
    if is_unsigned:
        monkeypatch.setattr(_graph_file, "needs_unsigned_weights", lambda: True)
    calls = [models.example(models.shared(), 2, *size) for size in ((32, 40), (19, 23))]

    def answers(store):
        unet = sd_engines.load_unet(models.shared().state_dict(), store=store, precision="int8")
        return [unet(*given) for given, _ in calls], next(store.glob("*/model.onnx")).read_bytes()

    in_runs, graph = answers(tmp_path / "in runs")
    monkeypatch.setattr(DynamicLayers, "_multiply_in_runs", DynamicLayers._multiply)
    at_once, plain_graph = answers(tmp_path / "at once")
    assert graph != plain_graph
    for result, expected, (_, exact) in zip(in_runs, at_once, calls, strict=True):
        assert torch.equal(result, expected)
        assert 1e-3 < rms(result, exact) < ROUGH
    assert engine_runs


def test_a_transformer_in_floats_is_quantised_as_its_file_in_convrot_is(store, tmp_path, engine_runs):
    (module := quantised.transformer()).save_pretrained(tmp_path / "model")
    result = sd_engines.load_unet(tmp_path / "model", store=store.root, precision="int8")(*arguments())
    exact, (tensors, layers) = answer(module, *arguments()), quantised.quantise(module, "convrot")
    assert rms(result, exact) == pytest.approx(rms(answer(module, *arguments()), exact), rel=0.1)
    assert engine_runs

    stored = quantised.save(tmp_path / "stored", module, tensors, layers)
    assert rms(sd_engines.load_unet(stored, store=store.root)(*arguments()), result) < rms(result, exact)
    assert len(store.engines()) == 1


def test_one_engine_follows_checkpoints_and_loras(store, engine_runs):
    first, second = models.build(), models.build(seed=7)
    name = "down_blocks.0.attentions.0.transformer_blocks.0.ff.net.2"
    weight, noise = second.get_submodule(name).weight, torch.Generator().manual_seed(0)
    down, up = torch.randn(4, weight.shape[1], generator=noise), torch.randn(len(weight), 4, generator=noise)
    lora = {f"unet.{name}.lora_A.weight": down, f"unet.{name}.lora_B.weight": up}
    unet = sd_engines.load_unet(first.state_dict(), store=store.root, precision="int8")
    given, expected = models.example(first)
    earlier = unet(*given)
    assert 1e-3 < rms(earlier, expected) < ROUGH
    for strength in (0.0, 0.1, -0.1):
        unet.set_weights(second.state_dict(), loras=[(lora, strength)])
        merged = models.build(seed=7)
        merged.get_submodule(name).weight.data += strength * up @ down
        expected = models.example(merged)[1]
        result = unet(*given)
        assert rms(result, expected) < min(ROUGH, rms(earlier, expected) / 2)
        earlier = result
    (engine,) = store.engines()
    assert (engine.recipe.kind, engine.calibrated_on, bool(engine_runs)) == ("shared", None, True)
    assert engine.size_bytes < sum(x.numel() for x in first.parameters()) / 2


def test_a_row_does_not_depend_on_the_rest_of_its_batch(store):
    unet = sd_engines.load_unet(models.shared().state_dict(), store=store.root, precision="int8")
    (latent, timesteps, context, *_), _ = models.example(models.shared())
    louder = torch.cat([latent[:1], 50 * latent[1:]]), timesteps, torch.cat([context[:1], 50 * context[1:]])
    assert torch.equal(unet(latent, timesteps, context)[0], unet(*louder)[0])


def test_ltx_video(store, engine_runs):
    pipe = sd_engines.accelerate(alone(parts.ltx()), "ort", store.root, precision="int8")
    for result, exact in zip(
        results(CASES["ltx"], pipe.model), results(CASES["ltx"], parts.ltx()), strict=True
    ):
        assert 1e-4 < rms(result, exact) < 0.03
    assert engine_runs
    assert [engine.recipe.kind for engine in store.engines()] == ["shared"]
