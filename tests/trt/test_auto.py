"""What the back end "auto" tries and keeps. Engines really run, on the stand-ins, with times that are set."""

import json
import sys

import pytest
import torch

import sd_engines
from sd_engines._apps.cli import main
from sd_engines._base.errors import BuildFailed, Cancelled, EngineError, OutOfMemory, Unwritable
from sd_engines._base.progress import Progress
from sd_engines._runtime.quantisation.smoothquant import Quantiser
from tests.hosts.diffusers import small
from tests.store.kinds import contents
from tests.support import models
from tests.support.engines import bind, export_small, rewrite_check
from tests.support.standins.outcomes import Outcomes

pytestmark = pytest.mark.slow


@pytest.fixture
def outcomes(gpu, monkeypatch):
    return Outcomes(monkeypatch)


def export_auto(store, **options):
    return export_small(store, **{"precision": "fp16", "weights": "auto"} | options)


def assert_holds_only(store, *engines):
    assert sorted(store.root.iterdir()) == sorted(engine.folder for engine in engines)


def story(engine):
    return [each.status + "*" * each.is_kept for each in engine.attempts]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, ["ready*"]),
        ({"trt": 0.9}, ["slower", "ready*"]),
        ({"trt": "wrong", "refit": 0.9}, ["failed", "slower", "ready*"]),
        ({"trt": OutOfMemory("Full."), "refit": "no build"}, ["unchecked", "error", "ready*"]),
        ({"trt": 0.8, "refit": 0.9, "ort": 0.7}, ["slower*", "slower", "slower"]),
        ({"trt": OutOfMemory("Full."), "refit": "wrong", "ort": 0.7}, ["unchecked", "failed", "slower*"]),
        ({"trt": "wrong", "refit": "no build", "ort": "no build"}, ["failed*", "error", "error"]),
        ({"trt": "no build", "refit": "no room"}, ["error", "error", "ready*"]),
    ],
)
def test_the_best_is_kept_and_no_other(given, expected, outcomes, store):
    outcomes.given = given
    engine = export_auto(store)
    assert story(engine) == expected
    assert outcomes.built == ["trt", "refit", "ort"][: len(expected)]
    assert [each.recipe for each in engine.attempts if each.is_kept] == [engine.recipe]
    assert_holds_only(store, engine)


@pytest.mark.parametrize("call", ["deserialize_cuda_engine", "set_input_shape", "execute_async_v3"])
def test_an_error_of_tensorrt_hands_over_and_frees_its_memory(call, outcomes, gpu, store, caplog):
    gpu.refusals[call] = "no kernel image"
    binding = bind()
    engine = export_auto(store, binding=binding)
    assert (engine.recipe.backend, story(engine)) == ("ort", ["error", "error", "ready*"])
    assert "2. TensorRT with refit did not work. TensorRT could not" in caplog.text
    assert "no kernel image" in caplog.text
    assert not gpu.engines


def test_when_all_fail_every_cause_is_told_and_nothing_stays(outcomes, store):
    outcomes.given = {"trt": "no build", "refit": 0.5, "ort": EngineError("No cuDNN.")}
    with pytest.raises(BuildFailed, match=r"(?s)1\. .*builder broke.*2\. .*0\.50x.*3\. .*No cuDNN"):
        export_auto(store)
    outcomes.given = {"trt": "no build", "refit": "no room", "ort": "no room"}
    with pytest.raises(Unwritable, match="Make room"):
        export_auto(store)
    assert not store.root.exists()


@pytest.mark.parametrize(
    ("asked", "tried"),
    [
        ({"backend": "trt"}, ["trt"]),
        ({"backend": "ort"}, ["ort"]),
        ({"weights": "inputs"}, ["trt", "ort"]),
        ({"weights": "refit"}, ["refit"]),
        ({"weights": "baked"}, ["trt", "ort"]),
        ({"precision": "fp32"}, ["ort", "trt", "refit"]),
    ],
)
def test_what_the_user_names_is_honoured(asked, tried, outcomes, store):
    outcomes.given = dict.fromkeys(["trt", "refit", "ort"], 0.5)
    engine = export_auto(store, **asked)
    assert outcomes.built == tried
    assert engine.recipe.weights == asked.get("weights", "inputs")
    assert_holds_only(store, engine)


def test_without_pytorch_to_compare_with_only_one_is_built(outcomes, store, monkeypatch):
    monkeypatch.setitem(sys.modules, "diffusers", None)
    assert story(export_auto(store)) == ["unchecked*"]


def test_cancel_stops_the_chain_and_changes_nothing(outcomes, store):
    export_auto(store)
    before, outcomes.given = contents(store.root), {"trt": 0.5}
    progress = Progress(lambda stage: stage == "TensorRT with refit: Timing PyTorch" and progress.cancel())
    with pytest.raises(Cancelled):
        export_auto(store, progress=progress)
    assert (outcomes.built, contents(store.root)) == (["trt", "refit"], before)


@pytest.mark.parametrize(("now", "ort"), [(0.5, 0.9), ("wrong", 2), (EngineError("No kernel image."), 2)])
def test_an_earlier_engine_stays_and_no_longer_wins_the_routing(now, ort, outcomes, gpu, store, engine_runs):
    earlier = export_auto(store)
    outcomes.given = {"trt": now, "refit": "no build", "ort": ort}
    engine = export_auto(store)
    assert outcomes.built == ["trt", "refit", "ort"]
    assert_holds_only(store, earlier, engine)
    arguments, expected = models.example(models.shared())
    unet = sd_engines.load_unet(models.shared().state_dict(), store=store.root, precision="fp16")
    engine_runs.clear()
    assert models.error(unet(*arguments), expected) < 1e-2
    assert len(engine_runs) == 1


def test_another_export_builds_no_loser_again_while_the_winner_holds(outcomes, store):
    outcomes.given = {"trt": 0.5, "refit": "wrong"}
    winner = export_auto(store)
    outcomes.built.clear()
    assert (export_auto(store).id, outcomes.built) == (winner.id, [])
    outcomes.given = {"ort": 0.5}
    assert (export_auto(store).recipe.backend, outcomes.built) == ("trt", ["trt"])


def test_another_export_tries_again_after_an_error_or_an_update(outcomes, store, monkeypatch):
    outcomes.given = {"trt": 0.5, "refit": "no build"}
    export_auto(store)
    outcomes.built.clear()
    export_auto(store)
    assert outcomes.built == ["refit"]
    monkeypatch.setattr(torch, "__version__", f"{torch.__version__}.1")
    export_auto(store)
    assert outcomes.built == ["refit", "trt", "refit"]


@pytest.mark.parametrize("loss", ["failed", "error"])
def test_load_unet_hands_over_from_a_stored_engine(loss, outcomes, store, engine_runs):
    stored = export_auto(store, backend="trt")
    if loss == "failed":
        rewrite_check(store, stored, error=0.5)
    outcomes.given = {"trt": "wrong" if loss == "failed" else EngineError("No kernel image."), "refit": 0.5}
    arguments, expected = models.example(models.shared())
    for _ in range(2):
        unet = sd_engines.load_unet(models.shared().state_dict(), store=store.root, precision="fp16")
        assert models.error(unet(*arguments), expected) < 1e-2
        assert (outcomes.built, outcomes.ran[-1]) == (["trt", "refit", "ort"], "ort")


def test_accelerate_hands_over_once_from_a_stored_engine_that_is_slower(outcomes, store):
    outcomes.given = dict.fromkeys(["trt", "refit", "ort"], 0.5)
    small.draw(sd_engines.accelerate(small.sd(), store=store.root, backend="ort"))
    assert "refit" not in outcomes.built
    for _ in range(2):
        small.draw(sd_engines.accelerate(small.sd(), store=store.root))
        assert outcomes.built.count("refit") == 1


def test_a_quantised_model_is_calibrated_once(outcomes, store, monkeypatch):
    calibrations, quantised = [], Quantiser.quantised
    monkeypatch.setattr("sd_engines._runtime.quantisation.calibration._MOST_RUNS", 2)
    monkeypatch.setattr(Quantiser, "quantised", lambda *given: calibrations.append(1) or quantised(*given))
    outcomes.given = {"trt": "no build"}
    engine = export_auto(store, precision="int8", weights="baked")
    assert (story(engine), len(calibrations)) == (["error", "ready*"], 1)
    assert engine.calibrated_on


@pytest.mark.parametrize(
    ("given", "on_tensorrt"),
    [
        ({"trt": 0.5}, True),
        ({"trt": "wrong", "refit": 0.5}, False),
        ({"trt": 0.5, "refit": 0.9, "ort": 0.7}, False),
    ],
)
def test_load_unet_runs_on_the_winner_and_builds_once(given, on_tensorrt, outcomes, gpu, store, engine_runs):
    outcomes.given = given
    arguments, expected = models.example(models.shared())
    for is_first in (True, False):
        built, runs = list(outcomes.built), (gpu.runs, len(engine_runs))
        unet = sd_engines.load_unet(models.shared().state_dict(), store=store.root, precision="fp16")
        assert models.error(unet(*arguments), expected) < 1e-2
        assert (outcomes.built != built) == is_first
    assert (gpu.runs - runs[0], len(engine_runs) - runs[1]) == (on_tensorrt, not on_tensorrt)
    assert len(store.engines()) == 1


def test_accelerate_draws_on_the_winners(outcomes, store):
    outcomes.given = {"ort": "no build", "trt": 0.5}
    pipe = sd_engines.accelerate(small.sd(), store=store.root)
    assert small.distance(small.draw(pipe), small.draw(small.sd())) < 0.5
    (unet,) = (engine for engine in store.engines() if engine.role == "denoiser")
    assert unet.recipe.refit
    assert outcomes.built.count("refit") == 1  # and none for the text encoder or the VAE
    built, outcomes.ran = list(outcomes.built), []
    small.draw(pipe)
    assert (outcomes.built, set(outcomes.ran)) == (built, {"refit"})


def test_accelerate_does_not_build_again_what_cannot_work(outcomes, store):
    outcomes.given = dict.fromkeys(["trt", "refit", "ort"], "no build")
    pipe = sd_engines.accelerate(small.sd(), store=store.root)
    small.draw(pipe)
    built = list(outcomes.built)
    with torch.no_grad():
        pipe.unet.conv_in.weight *= 2
    small.draw(pipe)
    assert outcomes.built == built


def test_the_command_tells_what_it_tried(outcomes, store, tmp_path, capsys):
    file = models.save_checkpoint(models.shared(), tmp_path / "model.safetensors")
    command = ["export", str(file), "--store", str(store.root), "--device", "cpu", "--precision", "fp16"]
    command += ["--height", "64", "--width", "64"]
    outcomes.given = {"trt": 0.5}
    assert main(command) == 0
    assert capsys.readouterr().out.splitlines()[-2:] == [
        "1. TensorRT with weights as inputs was right but slower, at 0.50x the speed of PyTorch.",
        "2. TensorRT with refit was right and faster, at 2.00x the speed of PyTorch. This one was kept.",
    ]
    assert main([*command, "--inputs", "--json"]) == 0
    attempts = json.loads(capsys.readouterr().out)["attempts"]
    assert [(each["backend"], each["weights"], each["status"], each["kept"]) for each in attempts] == [
        ("trt", "inputs", "slower", False),
        ("ort", "inputs", "ready", True),
    ]
