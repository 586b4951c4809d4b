import io
import json
import os
import re
import signal
import subprocess
import sys
import threading

import pytest
from safetensors.torch import save_file

from sd_engines._apps.cli import main
from sd_engines._apps.doctor import Finding
from sd_engines._apps.terminal import shown_progress
from sd_engines._base.errors import EngineError
from tests.support import dits, models
from tests.support.stale import export_stale

SMALL = ("--height", "64", "--width", "32,64,128")


@pytest.fixture
def run(capsys, store):
    def run(command, *arguments, status=0):
        flags = () if command == "doctor" else ("--store", store.root)
        if command == "export" and "--gpu-arch" not in arguments:
            flags += ("--device", "cpu")
        assert main([command, *map(str, (*flags, *arguments))]) == status
        out, err = capsys.readouterr()
        return err if status in (2, 130) else json.loads(out) if "--json" in arguments else out

    return run


@pytest.fixture
def checkpoint(tmp_path):
    return models.save_checkpoint(models.shared(), tmp_path / "my model.safetensors")


@pytest.mark.slow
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


@pytest.mark.slow
def test_export_says_whether_it_built_the_engine(run, checkpoint, store):
    assert run("export", checkpoint, *SMALL).startswith("Exported engine")
    assert run("export", checkpoint, *SMALL).startswith("Reused engine")
    (store.engines()[0].folder / "model.onnx").write_bytes(b"damaged")
    assert run("export", checkpoint, *SMALL).startswith("Exported engine")


def test_inspect_counts_a_fused_layer_once_and_gives_the_latents_channels(run, tmp_path):
    model = dits.wan_with_clip(num_layers=1, **dits.FULL_HEADS["wan"])
    save_file(dits.wan_file(model), tmp_path / "wan.safetensors")
    model.save_pretrained(tmp_path / "wan")
    for source in ("wan.safetensors", "wan", "wan/config.json"):
        facts = run("inspect", tmp_path / source, "--json")
        assert facts["tensors"] == facts["parts"][0]["tensors"] == len(model.state_dict())
        assert (facts["in_channels"], facts["out_channels"]) == (36, 16)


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
        (["--backend", "tpu"], "Use auto, trt or ort"),
        (["--precision", "bf16"], "Use fp32 or fp16"),
        (["--refit"], "takes TensorRT and the GPU itself"),
        (["--gpu-arch", "89", "--backend", "ort"], "Only TensorRT builds for a named GPU"),
        (["--device", "cuda:99"], "Use --device cpu"),
        (["--device", "gpu"], "Use cpu, cuda"),
    ],
)
def test_a_bad_flag_exits_with_2_and_leaves_nothing(flags, message, run, checkpoint, store):
    assert message in run("export", checkpoint, *flags, status=2)
    assert not store.root.exists()


@pytest.mark.slow
def test_a_mistake_shows_no_traceback():
    done = subprocess.run(
        [sys.executable, "-m", "sd_engines", "inspect", "nowhere"], capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.splitlines()[-1].startswith("sd-engines: Cannot read nowhere")
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--bake", "--refit"], "not allowed with"),
        (["--gpu-arch", "89", "--device", "cpu"], "not allowed with"),
        (["--gpu-arch", "8"], "not a compute capability"),
        (["--gpu-arch", "4090"], "not a compute capability"),
    ],
)
def test_flags_that_do_not_parse_exit_with_2(flags, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["export", "model.safetensors", *flags])
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(("text", "number"), [("89", 89), ("8.9", 89), ("sm_89", 89), ("12.0", 120)])
def test_a_gpu_arch_has_several_spellings(text, number, run, checkpoint, monkeypatch):
    def refuse(gpu_arch):
        raise EngineError(f"No builder for {gpu_arch!r}.")

    monkeypatch.setattr("sd_engines._runtime.export.open_builder", refuse)
    assert f"No builder for {number}." in run("export", checkpoint, "--gpu-arch", text, status=2)


@pytest.mark.slow
def test_a_baked_engine_serves_only_its_own_checkpoint(run, checkpoint, tmp_path):
    assert "It serves only the weights of my model," in run("export", checkpoint, *SMALL, "--bake")
    (engine,) = run("list", "--json")
    assert (engine["kind"], engine["weights"], engine["baked_from"]) == ("baked", "baked", "my model")
    other = models.save_checkpoint(models.build(seed=1), tmp_path / "other.safetensors")
    assert [run("inspect", path, "--json")["engines"] for path in (checkpoint, other)] == [[engine["id"]], []]


def test_list_says_why_an_engine_is_stale(run, store):
    export_stale(store)
    assert "stale and never loaded: it was built for another GPU (sm_75)" in run("list")


def test_ctrl_c_leaves_nothing(run, checkpoint, store, monkeypatch):
    def interrupt(*_):
        assert list(store.root.rglob("model.onnx"))
        signal.default_int_handler(signal.SIGINT, None)  # a job in the background ignores the signal itself

    monkeypatch.setattr("sd_engines._runtime.binding.compare", interrupt)
    assert run("export", checkpoint, *SMALL, status=130).endswith("Interrupted.\n")
    assert not store.root.exists()


def test_a_log_gets_lines_by_the_clock_and_not_for_each_stage(monkeypatch):
    was_logged = threading.Event()

    class Log(io.StringIO):
        def write(self, text):
            written = super().write(text)
            if re.search(r"42% +\d+:\d\d  Building\.\.\.\n", self.getvalue()):
                was_logged.set()
            return written

    monkeypatch.setattr(sys, "stderr", log := Log())
    monkeypatch.setattr("sd_engines._apps.terminal._FIRST_LOG_SECONDS", 3600)
    with shown_progress() as progress:
        for step in range(100):
            progress.report(step / 100, f"Step {step}")
    assert log.getvalue() == ""

    monkeypatch.setattr("sd_engines._apps.terminal._FIRST_LOG_SECONDS", 0.01)
    with shown_progress() as progress:
        progress.report(0.42, "Building")
        assert was_logged.wait(60)


def test_a_terminal_gets_one_line_that_is_wiped_at_the_end(monkeypatch):
    was_drawn = threading.Event()

    class Terminal(io.StringIO):
        def isatty(self):
            return True

        def flush(self):
            if re.search(r"\[#{5}\.{7}\] +42% +\d+:\d\d  Building", self.getvalue()):
                was_drawn.set()

    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    with shown_progress() as progress:
        progress.report(0.42, "Building")
        assert was_drawn.wait(60)
    assert "\n" not in terminal.getvalue()
    assert terminal.getvalue().split("\r")[-2].isspace()


def test_the_doctor_gives_the_command_and_fails_only_for_what_is_broken(run, monkeypatch):
    findings = [Finding("GPU", "absent", "There is none.")]
    monkeypatch.setattr("sd_engines._apps.doctor.run_checks", lambda device: findings)
    assert run("doctor", "--json") == [
        {"subject": "GPU", "status": "absent", "detail": "There is none.", "command": None}
    ]
    findings.append(Finding("TensorRT", "broken", "It does not load.", "pip install it"))
    assert "For TensorRT, run:\n  pip install it" in run("doctor", status=1)


@pytest.mark.slow
def test_the_doctor_runs_when_torch_does_not_import(tmp_path):
    for package in ("torch", "onnxruntime"):
        (tmp_path / f"{package}.py").write_text("raise OSError('a library is missing')")

    def run(*arguments):
        command, environment = [sys.executable, "-m", "sd_engines", *arguments], {"PYTHONPATH": str(tmp_path)}
        return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)

    assert "Run `sd-engines doctor`" in run("list").stderr
    done = run("doctor", "--json")
    assert done.returncode == 1
    (finding,) = (each for each in json.loads(done.stdout) if each["subject"] == "torch")
    assert finding["status"] == "broken"
    assert "a library is missing" in finding["detail"]
