"""Baked INT8 on the CPU, against diffusers' module with the same rounding done by hand."""

import json

import onnx
import pytest
import torch

import sd_engines
from sd_engines import EngineError
from sd_engines._apps.cli import main
from sd_engines._models.loading import read_model
from sd_engines._models.unet.diffusers_format import checkpoint_names
from sd_engines._runtime.binding import Binding
from sd_engines._runtime.quantisation import calibration, smoothquant
from sd_engines._store.store import Store
from tests.hosts.diffusers import small
from tests.models.families.cases import CASES, alone, results
from tests.support import dits, models, parts
from tests.support.engines import export_small

pytestmark = pytest.mark.slow

ROUGH = 0.1
"""A random model damps no error, so its 60 rounded layers add up to several percent."""


@pytest.fixture(autouse=True)
def _short_calibration(monkeypatch):
    monkeypatch.setattr("sd_engines._runtime.quantisation.calibration._MOST_RUNS", 2)


@pytest.fixture
def rounded(monkeypatch):
    """Each model that has been quantised."""
    made, quantised = [], smoothquant.quantised
    monkeypatch.setattr(smoothquant, "quantised", lambda *given: made.append(quantised(*given)) or made[-1])
    return made


def baked(source, root):
    """Exports a baked engine, which `load_unet` then prefers to a shared one."""
    binding = Binding(read_model(source), torch.device("cpu"), "ort")
    export_small(Store(root), binding, "int8", weights="baked", tokens=[75, 75, 300])
    return sd_engines.load_unet(source, store=root, precision="int8")


def round_by_hand(module, weights, names):
    """Only the ranges of the inputs are taken from the engine."""
    for name in (name for name in weights if name.endswith(".input_scale")):
        layer = module.get_submodule(names[name.replace("input_scale", "weight")].removesuffix(".weight"))
        scale = weights[name].view(-1, *[1] * (layer.weight.ndim - 2))
        evened = layer.weight / scale
        step = evened.abs().amax(tuple(range(1, evened.ndim)), keepdim=True) / 127
        step = (step + 2**-24).half().float()
        layer.weight.data = (evened / step).round().clamp(-127, 127) * step
        layer.register_forward_pre_hook(lambda _, given, s=scale: (given[0] * s).round().clamp(-128, 127))


def rms(a, b):
    return float((a - b).norm() / b.norm())


def operators(engine):
    files = (engine.folder / file.name for file in engine.files if file.name.endswith(".onnx"))
    return [node.op_type for file in files for node in onnx.load(file, load_external_data=False).graph.node]


@pytest.mark.parametrize("family", ["tiny", "SDXL"])
def test_a_unet_computes_the_rounded_model(family, store, tmp_path, rounded, engine_runs):
    module = models.shallow(family) if family == "SDXL" else models.build()
    module.save_pretrained(tmp_path / "unet")
    unet = baked(tmp_path / "unet", store.root)
    cases = [models.example(module, 2, *size) for size in ((16, 16), (9, 14))]
    found = [unet(*arguments) for arguments, _ in cases]
    assert engine_runs
    engine = store.engines()[0]
    assert (engine.recipe.kind, engine.calibrated_on) == (
        "baked",
        "random prompts, for want of a text encoder",
    )
    assert (engine.check.error_limit, engine.check.passed) == (0.9, True)

    weights = rounded[0].weights
    layers = [name for name in weights if name.endswith(".input_scale")]
    assert operators(engine).count("MatMulIntegerToFloat") >= len(layers) > 30
    assert not [name for name in layers if "emb" in name or name.startswith(("out.", "input_blocks.0."))]
    assert not [name for name in layers if "skip_connection" in name or ".proj_" in name]
    for result, (_, exact) in zip(found, cases, strict=True):
        assert 1e-3 < rms(result, exact) < ROUGH


def test_each_kind_of_layer_matches_the_rounding_by_hand(store, rounded, monkeypatch):
    """One layer at a time, since a value that rounds the other way changes all later ones."""
    candidates = calibration._candidates
    for layer in (
        "1.0.in_layers.2",
        "2.0.op",
        *(f"1.1.transformer_blocks.0.ff.net.{x}" for x in ("0.proj", 2)),
    ):
        name, module = f"input_blocks.{layer}", models.build()
        monkeypatch.setattr(calibration, "_candidates", lambda *x, name=name: {name: candidates(*x)[name]})
        unet = baked(models.build().state_dict(), store.root / layer)
        arguments, exact = models.example(module, 2, 9, 14)
        result = unet(*arguments)
        round_by_hand(module, rounded[-1].weights, checkpoint_names(module.state_dict()))
        expected = models.example(module, 2, 9, 14)[1]
        assert rms(result, expected) < 0.1 * rms(exact, expected)


def test_sd3(store, tmp_path):
    (module := parts.sd3("3.5")).save_pretrained(tmp_path / "transformer")
    unet = baked(tmp_path / "transformer", store.root)
    latent, context, y = torch.randn(2, 16, 8, 8), torch.randn(2, 20, parts.T5_WIDTH), torch.randn(2, 24)
    assert (
        1e-4
        < rms(unet(latent, 500, context, y), module(latent, context, y, torch.full([2], 500)).sample)
        < 0.05
    )
    assert "MatMulIntegerToFloat" in operators(*store.engines())


@pytest.mark.parametrize("layer", ["0.attn1.to_v", "1.attn2.to_out.0", "1.ff.net.2"])
def test_ltx_video_matches_the_rounding_by_hand(layer, store, tmp_path, rounded, monkeypatch, engine_runs):
    name, module, candidates = f"transformer_blocks.{layer}", parts.ltx(), calibration._candidates
    monkeypatch.setattr(calibration, "_candidates", lambda *x: {name: candidates(*x)[name]})
    exact = results(CASES["ltx"], module)
    parts.ltx().save_pretrained(tmp_path / "transformer")
    binding = Binding(read_model(tmp_path / "transformer"), torch.device("cpu"), "ort")
    export_small(store, binding, "int8", weights="baked", height_px=[32, 64, 256], width_px=[32, 64, 256])
    pipe = sd_engines.accelerate(alone(parts.ltx()), "ort", store.root, precision="int8")
    found = results(CASES["ltx"], pipe.model)
    assert engine_runs
    assert operators(*store.engines()).count("MatMulIntegerToFloat") == 1
    round_by_hand(module, rounded[0].weights, {name: name for name in module.state_dict()})
    for result, expected, unrounded in zip(found, results(CASES["ltx"], module), exact, strict=True):
        assert rms(result, expected) < 0.1 * rms(unrounded, expected)


def test_ltx_video_is_calibrated_with_no_pipeline_and_no_job(store, tmp_path):
    parts.ltx().save_pretrained(tmp_path / "transformer")
    binding = Binding(read_model(tmp_path / "transformer"), torch.device("cpu"), "ort")
    engine = export_small(store, binding, "int8", weights="baked")
    assert operators(engine).count("MatMulIntegerToFloat") == 2 * 8  # all but the prompt's keys and values
    assert 1e-4 < engine.check.error < 0.05


def test_a_layer_that_would_lose_too_much_keeps_floats(store, rounded):
    """One channel of its input is loud and unused, and drowns the others."""
    module = models.build()
    block = module.down_blocks[0].attentions[0].transformer_blocks[0]
    block.norm3.bias[0], block.ff.net[0].proj.weight[:, 0] = 1e5, 0
    arguments, expected = models.example(module)
    assert (
        rms(
            baked(module.state_dict(), store.root)(*arguments),
            expected,
        )
        < ROUGH
    )
    name = "input_blocks.1.1.transformer_blocks.0.ff.net.{}.input_scale"
    assert name.format("0.proj") not in rounded[0].weights
    assert name.format("2") in rounded[0].weights


def test_auto_never_picks_it(store):
    export_small(store, precision="int8")
    arguments, expected = models.example(models.shared())
    assert (
        models.error(
            sd_engines.load_unet(models.shared().state_dict(), store=store.root)(*arguments), expected
        )
        < 1e-4
    )
    assert len(store.engines()) == 2


@pytest.mark.parametrize("kind", ["sd", "sdxl", "sd3", "ltx"])
def test_a_pipeline_quantises_only_its_denoiser(kind, store, caplog):
    pipe, options = getattr(small, kind)(), {"height": 64, "width": 64}
    options |= {"num_frames": 9, "max_sequence_length": 8} if kind == "ltx" else {}
    expected = small.draw(pipe, **options)
    sd_engines.accelerate(pipe, "ort", store.root, precision="int8")
    first = small.draw(pipe, **options)
    assert "SD Engines runs" not in caplog.text
    assert small.distance(first, small.draw(pipe, **options)) < 0.01
    assert 0.01 < abs(first - expected).mean() < ROUGH * expected.std()
    (quantised,) = (engine for engine in store.engines() if engine.recipe.precision.is_quantised)
    assert (quantised.role.value, quantised.recipe.kind) == ("denoiser", "shared")


def test_the_command_uses_a_pipelines_text_encoder_or_says_that_it_has_none(store, tmp_path, capsys, caplog):
    small.sd().save_pretrained(tmp_path / "pipeline")
    flags = ["--precision", "int8", "--bake", "--height", "64", "--width", "64", "--device", "cpu", "--json"]
    sources = []
    for index, model in enumerate([tmp_path / "pipeline", tmp_path / "pipeline" / "unet"]):
        assert main(["export", str(model), "--store", str(store.root / str(index)), *flags]) == 0
        sources.append(json.loads(capsys.readouterr().out)["calibrated_on"])
    assert sources == ["built-in prompts", "random prompts, for want of a text encoder"]
    assert caplog.text.count("No text encoder loads") == 1


def test_what_cannot_be_quantised_is_refused(store):
    with pytest.raises(EngineError, match="cannot compute in fp8 on cpu"):
        export_small(store, precision="fp8")
    with pytest.raises(EngineError, match="inputs or baked in"):
        export_small(store, precision="int8", weights="refit")
    broken = models.build()
    broken.conv_in.bias[0] = float("nan")
    with pytest.raises(EngineError, match="cannot be calibrated"):
        baked(broken.state_dict(), store.root)(*models.example(broken)[0])
    assert store.entries() == []


@pytest.mark.parametrize("build", [small.sdxl, small.sd3, small.flux, small.flux2, small.ltx, small.wan])
def test_each_family_is_baked_from_its_pipelines_prompts(build, store, tmp_path):
    dits.stand_in_for_ftfy()
    build().save_pretrained(tmp_path / "pipeline")
    flags = ["--precision", "int8", "--bake", "--height", "64", "--width", "64", "--device", "cpu", "--json"]
    assert main(["export", str(tmp_path / "pipeline"), "--store", str(store.root), *flags]) == 0
    assert [x.calibrated_on for x in store.engines() if x.recipe.is_calibrated] == ["built-in prompts"]
