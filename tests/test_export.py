"""Export, its self-check, and the store that it writes to."""

import json
import os
import sys
import threading
from dataclasses import replace

import pytest

from sd_engines import EngineError
from sd_engines._binding import Binding
from sd_engines._engine import Unreadable
from sd_engines._errors import Cancelled, OutOfMemory
from sd_engines._layouts import random_model
from sd_engines._progress import Progress
from sd_engines._store import Store
from sd_engines._unet.layouts import LAYOUTS
from sd_engines.ort_backend._backend import OrtBackend
from sd_engines.ort_backend._runner import OrtRunner
from tests import models
from tests.engines import bind, export_small


def fail_with(error):
    def fail(*_):
        raise error

    return fail


def test_an_engine_is_one_folder_that_reads_back_whole(store):
    engine = export_small(store)
    assert sorted(path.name for path in store.root.rglob("*")) == sorted(
        [engine.id, "manifest.json", "model.onnx"]
    )
    assert store.entries() == [engine]
    assert (engine.check.passed, engine.check.shape, engine.check.error_limit) == (
        True,
        (2, 8, 8, 77, 0),
        1e-4,
    )


def test_a_second_checkpoint_builds_nothing(store, monkeypatch):
    first = export_small(store)
    monkeypatch.setattr(OrtBackend, "build", fail_with(AssertionError("built again")))
    second = export_small(store, bind(models.shared(seed=1)))
    assert (second.id, store.entries()) == (first.id, [second])
    assert second.check != first.check


def test_half_precision_may_err_twice_as_much_as_pytorch_does(store):
    check = export_small(store, precision="fp16").check
    assert 1e-4 < check.error <= check.error_limit < 1e-2


@pytest.mark.parametrize(("factor", "error"), [(1.001, pytest.approx(1e-3, rel=0.05)), (float("nan"), None)])
def test_a_wrong_engine_fails_its_check(factor, error, store, monkeypatch):
    run = OrtRunner.run
    monkeypatch.setattr(OrtRunner, "run", lambda self, inputs: [run(self, inputs)[0] * factor])
    export_small(store)
    (engine,) = store.engines()
    assert (engine.status, engine.check.error) == ("failed", error)


def test_no_memory_or_no_diffusers_means_unchecked_not_failed(store, monkeypatch):
    monkeypatch.setattr(OrtRunner, "run", fail_with(OutOfMemory("full")))
    engine = export_small(store)
    assert (engine.status, engine.unchecked_reason) == ("unchecked", "memory ran out at 64x64")
    monkeypatch.setitem(sys.modules, "diffusers", None)
    assert "does not import (import of diffusers" in export_small(store).unchecked_reason


def test_a_failed_graph_step_stops_the_export_and_leaves_nothing(tmp_path, monkeypatch, engine_runs):
    monkeypatch.setattr("sd_engines._unet.architecture.write_unet", fail_with(EngineError("no graph")))
    with pytest.raises(EngineError, match="no graph"):
        export_small(Store(tmp_path / "deep" / "store"))
    assert (list(tmp_path.iterdir()), engine_runs) == ([], [])


@pytest.mark.parametrize(
    "stage", ["Writing the graph", "Timing PyTorch", "Loading the engine", "Timing the engine"]
)
def test_cancelling_leaves_nothing(stage, store):
    progress = Progress(lambda reached: reached == stage and progress.cancel())
    with pytest.raises(Cancelled):
        export_small(store, progress=progress)
    assert not store.root.exists()


def test_a_profile_past_two_to_the_31_is_refused_with_a_limit_that_works(store, monkeypatch):
    binding = Binding(random_model(LAYOUTS["sd15"].architecture()), bind().device)
    with pytest.raises(EngineError, match="within 7320x7320"):
        export_small(store, binding, height_px=[64, 64, 8192], width_px=[64, 64, 8192])
    monkeypatch.setattr(Binding, "checked", lambda _self, engine, *_: engine)
    assert export_small(store, binding, height_px=[64, 64, 7320], width_px=[64, 64, 7320]) in store.engines()


@pytest.mark.parametrize(("precision", "message"), [("bf16", "Use fp32 or fp16"), ("int4", "Use auto")])
def test_a_precision_that_cannot_run_is_refused(precision, message, store):
    with pytest.raises(EngineError, match=message):
        export_small(store, precision=precision)


def test_four_exports_at_once_make_one_engine(store):
    bindings, ids = [bind() for _ in range(4)], []
    threads = [threading.Thread(target=lambda b=b: ids.append(export_small(store, b).id)) for b in bindings]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert ids == [path.name for path in store.root.iterdir()] * 4


@pytest.mark.parametrize("file", ["manifest.json", "model.onnx"])
@pytest.mark.parametrize(
    "damage",
    [os.remove, lambda path: os.truncate(path, 40), lambda path: path.write_bytes(path.read_bytes()[::-1])],
    ids=["lost", "cut", "garbled"],
)
def test_a_damaged_engine_is_listed_as_such_and_rebuilt(file, damage, store):
    engine = export_small(store)
    damage(engine.folder / file)
    (entry,) = store.entries()
    assert isinstance(entry, Unreadable)
    assert "Export it again" in entry.problem
    rebuilt = export_small(store)
    assert store.entries() == [rebuilt]


def test_an_engine_from_a_later_release_is_left_alone(store):
    manifest = export_small(store).folder / "manifest.json"
    manifest.write_text(json.dumps({"format": 99}))
    with pytest.raises(EngineError, match="later release"):
        export_small(store)
    assert json.loads(manifest.read_text()) == {"format": 99}


def test_a_store_can_move(store, tmp_path):
    engine = export_small(store)
    moved = Store(store.root.rename(tmp_path / "elsewhere"))
    assert moved.entries() == [replace(engine, folder=moved.root / engine.id)]


def test_leftovers_of_a_dead_process_go_and_those_of_a_live_one_stay(store):
    with store.scratch() as in_use:
        dead = store.root / ".scratch-dead"
        dead.mkdir()
        for folder in (dead, in_use):
            os.utime(folder, (0, 0))
        export_small(store)
        assert (dead.exists(), in_use.exists()) == (False, True)


@pytest.mark.parametrize("engine_id", ["", ".", "..", "../store", "0" * 12])
def test_remove_takes_only_an_engines_id(engine_id, store):
    engine = export_small(store)
    with pytest.raises(EngineError, match="no engine"):
        store.remove(engine_id)
    store.remove(engine.id)
    assert list(store.root.iterdir()) == []


def test_a_store_that_cannot_be_written_says_so(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(EngineError, match="Cannot write to the engine store"):
        export_small(Store(tmp_path / "file" / "store"))
