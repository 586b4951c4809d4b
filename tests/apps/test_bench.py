import json
import operator
import os
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import median

import pytest
import torch

from sd_engines._apps.bench import harness
from sd_engines._apps.bench.contenders import in_order, named
from sd_engines._apps.bench.run import run_benchmark
from sd_engines._apps.bench.simulated_host import SimulatedHost
from sd_engines._apps.cli import main
from sd_engines._base.errors import Cancelled
from sd_engines._base.precision import Precision
from sd_engines._base.profiles import CallShape
from sd_engines._base.progress import Progress
from sd_engines._models.loading import read_model
from sd_engines._runtime.reference import Reference
from tests.support import models
from tests.support.engines import bind

TINY = CallShape(2, 8, 8, 77)
RELEASED_KEYS = {
    *("model", "family", "machine", "precision", "size", "unet_batch", "contenders", "error"),
    *("export_seconds", "export_in_eager_steps", "store_bytes", "routing_seconds", "watching_seconds"),
    *("weight_bytes", "memory_in_weights", "memory_in_weights_at_peak", "memory_in_weights_after_unload"),
}


@pytest.fixture(autouse=True)
def _cheap_steps(monkeypatch):
    """The real compiler takes minutes, and a collection of garbage longer than a small model's step."""
    monkeypatch.setattr("sd_engines._apps.bench.compiled._COMPILER", "eager")
    monkeypatch.setattr("sd_engines._apps.bench.harness.return_freed_memory", lambda _device: None)


@pytest.fixture
def bench(capsys, tmp_path):
    checkpoint = models.save_checkpoint(models.shared(), tmp_path / "model.safetensors")

    def bench(*flags, status=0):
        assert main(["bench", str(checkpoint), "--device", "cpu", "--size", "72x64", *flags]) == status
        return capsys.readouterr()

    return bench


def quick_benchmark(binding, *names, progress=None, rounds=1):
    return run_benchmark(binding, progress or Progress(), shape=TINY, rounds=rounds, contenders=named(names))


def little_reference(*_):
    """Quick to trace. No engine matches it."""
    return Reference("sine", torch.nn.Identity(), torch.float32, *[lambda call: [call.latent.sin()]] * 2)


@pytest.mark.slow
def test_the_checksum_is_timed_over_all_the_weights_of_a_baked_engine(bench, monkeypatch):
    sizes = []
    monkeypatch.setattr(
        "sd_engines._apps.bench.engine.checksums", lambda x: sizes.append(sum(y.nbytes for y in x))
    )
    result = json.loads(bench("--contenders", "ort-baked", "--rounds", "1", "--json").out)
    assert set(sizes) == {result["weight_bytes"]}
    assert "checksum_seconds" in result


@pytest.mark.slow
def test_every_contender_runs_and_the_released_keys_describe_the_first_engine(bench, engine_runs):
    result = json.loads(bench("--batch", "3", "--rounds", "2", "--json").out)
    assert result.keys() >= RELEASED_KEYS
    contenders = eager, engine, baked, compiled = result["contenders"]
    assert [each["name"] for each in contenders] == ["eager", "ort", "ort-baked", "compile"]
    assert [(each["name"], "GPU" in each["reason"]) for each in result["skipped"]] == [("trt", True)]

    assert eager["seconds"] == engine["eager_seconds"] != baked["eager_seconds"]
    for each in contenders:
        assert len(each["seconds"]) == 2
        assert each["speedup"] == median(map(operator.truediv, each["eager_seconds"], each["seconds"]))
    by_speed = sorted(contenders, key=operator.itemgetter("speedup"), reverse=True)
    assert [each["rank"] for each in by_speed] == [1, 2, 3, 4]

    assert 0 < result["error"] == engine["error"] < 1e-4
    assert result["export_seconds"] == engine["build_seconds"]
    assert result["weight_bytes"] == 4 * models.shared().num_parameters()
    assert result["store_bytes"] < result["weight_bytes"] < baked["store_bytes"]
    assert (compiled["note"], result["goal"]) == ("Mode default, one graph.", None)
    assert {run["latent"].shape for run in engine_runs} == {(3, 4, 8, 9)}


@pytest.mark.slow
def test_a_round_of_several_steps_is_a_picture_that_follows_a_pause(bench, engine_runs, monkeypatch):
    pauses = []
    monkeypatch.setattr(
        "sd_engines._runtime.binding.Binding.pause", lambda *_: pauses.append(len(engine_runs))
    )
    result = json.loads(bench("--contenders", "ort", "--rounds", "2", "--steps", "5", "--json").out)
    assert (result["steps"], len(result["contenders"][1]["seconds"])) == (5, 2)
    assert pauses[-2:] == [len(engine_runs) - 10, len(engine_runs) - 5]


@pytest.mark.slow
def test_patches_are_timed_on_engines_that_give_the_patched_result(bench):
    patches = json.loads(bench("--contenders", "ort", "--rounds", "1", "--patches", "--json").out)["patches"]
    assert [each["patch"] for each in patches] == ["IP-Adapter", "FreeU", "tiling", "PAG"]
    for each in patches:
        assert 0 < each["error"] < 1e-4
        assert each["share"] == each["speedups"][0] / each["plain_speedups"][0]


@pytest.mark.slow
def test_only_the_named_patches_are_timed(bench):
    flags = ("--contenders", "ort", "--rounds", "1", "--patch", "TILING", "--patch", "freeu", "--json")
    assert [each["patch"] for each in json.loads(bench(*flags).out)["patches"]] == ["FreeU", "tiling"]


def test_an_unknown_patch_is_refused_with_the_choices(bench):
    assert "Choose among: IP-Adapter, FreeU" in bench("--patch", "freeuu", status=2).err


@pytest.mark.slow
def test_a_switch_and_a_controlnet_are_timed_on_right_results(bench):
    flags = ("--contenders", "ort", "--rounds", "1", "--loras", "2", "--switches", "3", "--controlnet")
    data = json.loads(bench(*flags, "--json").out)
    switch, controlled = data["switch"], data["controlnet"]
    assert (switch["loras"], switch["switches"], switch["drift"]) == (2, 3, 0)
    assert max(switch["error"], controlled["error"]) < 1e-4 < 1e-2 < switch["change"]
    assert "With a ControlNet" in bench(*flags).out
    assert "not baked" in bench("--contenders", "ort-baked", "--controlnet", status=2).err


@pytest.mark.slow
def test_the_table_has_the_chosen_contenders(bench):
    table = bench("--rounds", "1", "--contenders", "ort,ort-refit").out
    assert "Speed-up" in table
    assert "ONNX Runtime, refit did not run. The back end ort cannot refit" in table
    assert "compile" not in table


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--contenders", "ort,jit"], "no contender 'jit'"),
        (["--contenders", "trt", "--backend", "ort"], "no contender 'trt' with --backend ort"),
        (["--contenders", "eager,compile"], "None of the contenders is an engine"),
        (["--contenders", "ort", "--precision", "bf16", "--json"], "no engine to time. The back end ort"),
        (["--size", "60"], "multiples of 8"),
    ],
)
def test_a_benchmark_without_an_engine_exits_with_2(flags, message, bench):
    out, err = bench(*flags, status=2)
    assert (out, message in err) == ("", True)


@pytest.mark.slow
def test_an_engine_that_runs_out_of_memory_leaves_the_others_the_room(monkeypatch):
    binding, loaded, run = bind(), [], harness.Harness.run

    def run_or_fail(self, contender, *others):
        loaded.append(binding.loaded_key)
        if contender.name == "ort":
            raise torch.cuda.OutOfMemoryError("CUDA out of memory")
        return run(self, contender, *others)

    monkeypatch.setattr(harness.Harness, "run", run_or_fail)
    result = quick_benchmark(binding, "ort", "ort-baked")
    assert [each.contender.name for each in result.measurements] == ["eager", "ort-baked"]
    assert "not enough memory" in result.skipped[0].reason
    assert (len(set(loaded)), binding.loaded_key) == (2, None)


@pytest.mark.slow
def test_compiling_starts_cold_and_leaves_the_process_as_it_was(monkeypatch):
    caches = []

    def compiler(graph, _inputs):
        caches.append(Path(os.environ["TORCHINDUCTOR_CACHE_DIR"]))
        assert not list(caches[-1].iterdir())
        (caches[-1] / "kernel").touch()
        os.environ["SET_BY_A_COMPILER"] = "1"
        return graph

    monkeypatch.setattr("sd_engines._apps.bench.compiled._COMPILER", compiler)
    before = dict(os.environ), dict(vars(torch.nn.Module))
    for _ in range(2):
        result = quick_benchmark(bind(reference_for=little_reference), "ort", "compile")
        assert [each.contender.name for each in result.measurements] == ["eager", "compile"]
        assert "failed its self-check" in result.skipped[0].reason
    assert [cache.exists() for cache in caches] == [False, False]
    assert (dict(os.environ), dict(vars(torch.nn.Module))) == before


def test_a_compiler_that_fails_is_listed_and_never_timed_as_eager(monkeypatch):
    def compiler(_graph, _inputs):
        raise RuntimeError("No working C++ compiler found")

    monkeypatch.setattr("sd_engines._apps.bench.compiled._COMPILER", compiler)
    with torch._dynamo.config.patch(suppress_errors=True):
        result = quick_benchmark(bind(reference_for=little_reference), "ort-refit", "compile")
    assert "No working C++ compiler found" in result.skipped[1].reason
    assert [each.contender.name for each in result.measurements] == ["eager"]


@pytest.mark.slow
def test_pytorch_never_runs_on_parked_weights_and_no_timed_step_binds(monkeypatch):
    host = SimulatedHost(read_model(models.shared().state_dict()), torch.device("cpu"), "ort", None)
    binding, log, timed = host.binding, [], harness.timed
    eager = binding.reference_for()

    def is_parked():
        return binding._parking.holds(binding.model.weights["out.2.weight"])

    def run_eagerly(call):
        assert not is_parked()
        return eager.run(call)

    def logged(work, device):
        was_parked, result = is_parked(), timed(work, device)
        log.append((was_parked, is_parked()))
        return result

    binding.reference_for = lambda *_: replace(eager, run=run_eagerly)
    for module in ("_runtime.binding", "_apps.bench.harness"):
        monkeypatch.setattr(f"sd_engines.{module}.has_own_memory", lambda _device: True)
    monkeypatch.setattr(harness, "timed", logged)
    _, baked = quick_benchmark(binding, "ort-baked", rounds=4).measurements
    pytorch, engine = (False, False), (True, True)
    assert log == [pytorch, pytorch, engine, engine, pytorch, engine, pytorch, engine]
    assert (len(baked.seconds), is_parked()) == (4, False)


@pytest.mark.parametrize(("precision", "first"), [(Precision.FP16, "trt"), (Precision.FP32, "ort")])
def test_the_first_engine_is_the_one_that_a_plain_export_gives(precision, first):
    names = [each.name for each in in_order(named(["compile", "ort-baked", "ort", "trt"]), precision)]
    assert (names[0], names[2:]) == (first, ["ort-baked", "compile"])


@pytest.mark.slow
def test_cancelling_stops_the_benchmark_and_leaves_nothing(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    binding, progress = bind(), Progress(lambda stage: stage.endswith(": Timing") and progress.cancel())
    with pytest.raises(Cancelled):
        quick_benchmark(binding, "ort", progress=progress)
    assert (binding.loaded_key, list(tmp_path.iterdir())) == (None, [])


@pytest.mark.slow
def test_traced_exports_int8_caches_and_the_profile_join_the_benchmark(bench, reused, monkeypatch):
    monkeypatch.setattr("sd_engines._runtime.quantisation.calibration._MOST_RUNS", 2)
    monkeypatch.setitem(sys.modules, "openvino", None)
    flags = (
        "--contenders",
        "ort,traced,openvino",
        "--precision",
        "int8",
        "--step-cache",
        "fast",
        "--profile",
    )
    result = json.loads(bench(*flags, "--tokens", "150", "--rounds", "1", "--json").out)
    errors = {each["name"]: each["error"] for each in result["contenders"]}
    assert list(errors) == ["eager", "ort", "ort-int8", "traced", "ort+fast", "ort-int8+fast"]
    assert max(errors["ort"], errors["traced"]) < 1e-4 < errors["ort-int8"]
    assert "pip install openvino" in result["skipped"][0]["reason"]
    assert (result["context_length"], sum(was_reused for _, was_reused in reused)) == (154, 2 * 11)
    # The pair's shared start is all that so narrow a model saves.
    assert all(0.8 < each["operations"] / each["eager_operations"] < 1 for each in result["profiles"])


@pytest.mark.slow
@pytest.mark.parametrize("has_bf16", [True, False])
def test_pytorch_in_bf16_runs_only_where_the_processor_has_it(has_bf16, bench, monkeypatch):
    monkeypatch.setattr("sd_engines._apps.bench.bf16.has_bf16", lambda _device: has_bf16)
    result = json.loads(bench("--contenders", "ort,bf16", "--rounds", "1", "--json").out)
    errors = {each["name"]: each["error"] for each in result["contenders"]}
    if has_bf16:
        assert errors["ort"] < 1e-4 < errors["bf16"] < 0.1
    else:
        assert list(errors) == ["eager", "ort"]
        assert "has no bf16" in result["skipped"][0]["reason"]
