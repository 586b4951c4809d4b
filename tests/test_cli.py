import json
import operator
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

from sd_engines._cli import main
from tests import models

SMALL = ("--height", "64", "--width", "32,64,128")


@pytest.fixture
def run(capsys, store):
    def run(command, *arguments, status=0):
        flags = () if command == "bench" else ("--store", store.root)
        if command in ("bench", "export"):
            flags += ("--device", "cpu")
        assert main([command, *map(str, (*flags, *arguments))]) == status
        out, err = capsys.readouterr()
        return err if status == 2 else json.loads(out) if "--json" in arguments else out

    return run


@pytest.fixture
def checkpoint(tmp_path):
    return models.save_checkpoint(models.shared(), tmp_path / "my model.safetensors")


def test_export_list_inspect_remove(run, checkpoint, store):
    assert "no engines" in run("list")
    engine = run("export", checkpoint, "--preset", "static-512", *SMALL, "--json")
    assert engine["profile"] == {
        "batch": [1] * 3,
        "height_px": [64] * 3,
        "width_px": [32, 64, 128],
        "tokens": [75] * 3,
    }
    assert (engine["backend"], engine["kind"], engine["check"]["passed"]) == ("ort", "shared", True)
    assert engine["path"] == str(store.root / engine["id"])

    assert run("list", "--json") == [engine]
    assert "32 to 128 px wide, 64 px high" in run("list")
    facts = run("inspect", checkpoint, "--json")
    assert (facts["family"], facts["engines"]) == ("SD 1.x", [engine["id"]])
    assert facts["parameters"] == models.shared().num_parameters()

    run("remove", engine["id"])
    assert run("list", "--json") == []
    assert "no engine" in run("remove", engine["id"], status=2)


def test_a_damaged_engine_is_listed_with_the_same_keys(run, checkpoint, store):
    engine = run("export", checkpoint, *SMALL, "--json")
    (store.root / engine["id"] / "manifest.json").write_text("[]")
    (entry,) = run("list", "--json")
    assert (entry.keys(), entry["status"]) == (engine.keys(), "unreadable")
    assert "Export it again" in run("list")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--preset", "huge"], "Choose one of: Default"),
        (["--height", "500"], "multiples of 8"),
        (["--batch", "4,2,1"], "rising order"),
        (["--backend", "tpu"], "Use auto or ort"),
        (["--precision", "bf16"], "Use fp32 or fp16"),
        (["--device", "cuda:99"], "Use --device cpu"),
        (["--device", "gpu"], "Use cpu, cuda"),
    ],
)
def test_a_bad_flag_exits_with_2_and_leaves_nothing(flags, message, run, checkpoint, store):
    assert message in run("export", checkpoint, *flags, status=2)
    assert not store.root.exists()


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("missing.safetensors", lambda path: None, "Check the path"),
        ("empty.safetensors", lambda path: path.touch(), "download it again"),
        ("page.safetensors", lambda path: path.write_text("<!DOCTYPE html><html>"), "download it again"),
        ("old.ckpt", lambda path: torch.save({}, path), "Convert it to .safetensors"),
        (
            "vae.safetensors",
            lambda path: save_file({"decoder.weight": torch.ones(1)}, path),
            "Unknown architecture",
        ),
        ("folder", lambda path: path.mkdir(), "has no diffusion_pytorch_model.safetensors"),
    ],
)
def test_a_bad_model_exits_with_2_and_leaves_nothing(name, write, message, run, tmp_path, store):
    write(tmp_path / name)
    assert message in run("export", tmp_path / name, status=2)
    assert not store.root.exists()


def test_a_mistake_shows_no_traceback():
    done = subprocess.run(
        [sys.executable, "-m", "sd_engines", "inspect", "nowhere"], capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.splitlines()[-1].startswith("sd-engines: Cannot read nowhere")
    assert "Traceback" not in done.stderr


def test_bench_races_a_real_engine(run, checkpoint, engine_runs):
    result = run("bench", checkpoint, "--size", "72x64", "--batch", "3", "--rounds", "2", "--json")
    eager, engine = result["contenders"]
    assert [len(eager["seconds"]), len(engine["seconds"])] == [2, 2]
    assert engine["speedup"] == pytest.approx(
        sum(map(operator.truediv, eager["seconds"], engine["seconds"])) / 2
    )
    assert 0 < result["error"] < 1e-4
    assert [run["latent"].shape for run in engine_runs] == [(3, 4, 8, 9)] * 4  # two for the self-check
    assert "Speed-up" in run("bench", "--layout", "small", "--size", "64", "--rounds", "1")
