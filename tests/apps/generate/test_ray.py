"""`generate --prompts --ray`, on a Ray that each test starts on loopback."""

import contextlib
import importlib.util
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from sd_engines._apps.generate.ray_cluster import without_dashboard
from sd_engines._apps.generate.ray_workers import actor_resources
from sd_engines._base.errors import EngineError
from sd_engines._store.store import Store
from tests.apps.generate.reference import assert_on_engines, pixels

CHECKOUT = Path(__file__).parents[3]
PROMPTS = [f"a red fox {letter}" for letter in "abcdefghijkl"]
needs_ray = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs the extra ray")


@pytest.fixture
def ray_folder(tmp_path, monkeypatch):
    """Keeps every Ray process to loopback and to temporary folders, whatever the command does."""
    (home := tmp_path / "home").mkdir()
    (home / "ray_bootstrap_config.yaml").write_text("{}")  # with this file, Ray asks no cloud where it runs
    monkeypatch.chdir(tmp_path)
    Path("list.txt").write_text("\n".join(PROMPTS))
    # The paths of Ray's sockets must be short.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        variables = {"HOME": home, "USERPROFILE": home, "RAY_TMPDIR": folder, "RAY_ADDRESS": ""}
        variables |= {"RAY_USAGE_STATS_ENABLED": 0, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": 0}
        # Other tests may fill the memory, and Ray would then end workers.
        variables |= {"RAY_memory_monitor_refresh_ms": 0, "OMP_NUM_THREADS": 1, "PYTHONPATH": CHECKOUT}
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        yield Path(folder)


@pytest.fixture
def cluster(ray_folder, monkeypatch):
    """Two nodes with one core each."""
    monkeypatch.setattr("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False)
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    try:
        with without_dashboard():
            for _ in range(2):
                cluster.add_node(num_cpus=1, include_dashboard=False)
        assert cluster.address.startswith("127.0.0.1:")
        yield cluster
    finally:
        cluster.shutdown()


@contextlib.contextmanager
def command(folder, *flags):
    usual = ("--prompts", "list.txt", "--steps", 4, "--seed", 5, "--store", "store", "--json")
    arguments = (
        "-m",
        "sd_engines",
        "generate",
        folder,
        *usual,
        "--device",
        "cpu",
        "--backend",
        "ort",
        *flags,
    )
    with subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.PIPE) as process:
        try:
            yield process
        finally:
            process.terminate()


def answer_of(process):
    out, _ = process.communicate(timeout=900)
    assert process.returncode == 0
    return json.loads(out)


def drawing_workers():
    """Those among this test's own processes. Ray shows a worker's current task in its title."""
    found = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if " ".join(process.cmdline()).startswith("ray::PipelineActor.draw"):
                found.append(process)
    return found


@pytest.mark.slow
@needs_ray
@pytest.mark.skipif(sys.platform != "linux", reason="Ray has clusters of several nodes only on Linux")
def test_every_picture_arrives_once_and_as_from_one_process_though_a_worker_is_killed(cluster, folder):
    with command(folder, "--out", "spread", "--ray", cluster.address) as process:
        while (
            len(list(Path("spread").glob("*.png"))) < len(PROMPTS) // 3 or len(busy := drawing_workers()) < 2
        ):
            assert process.poll() is None, "the list ended before two workers drew at once"
            time.sleep(0.005)
        busy[0].kill()
        spread = answer_of(process)["results"]
    engines = {engine.id for engine in Store("store").engines()}
    with command(folder, "--out", "single") as process:
        single = answer_of(process)["results"]

    assert [result["prompt"] for result in spread] == PROMPTS
    assert sorted(os.listdir("spread")) == sorted(os.listdir("single"))  # noqa: PTH208
    for ours, theirs in zip(spread, single, strict=True):
        assert_on_engines(ours)
        assert ours["parameters"] == theirs["parameters"]
        assert (pixels(ours["path"]) == pixels(theirs["path"])).all()
    assert {each for part in spread[0]["parts"].values() for each in part["engines"]} == engines
    assert len({pixels(result["path"]).tobytes() for result in spread}) == len(PROMPTS)


@pytest.mark.slow
@needs_ray
def test_without_an_address_it_starts_a_ray_with_no_dashboard_and_goes_on_with_a_list(
    ray_folder, folder, run
):
    Path("first.txt").write_text(PROMPTS[0])
    run(folder, "--prompts", "first.txt", "--steps", 4, "--seed", 5, "--out", "out", "--store", "store")
    with command(folder, "--out", "out", "--ray") as process:
        answer = answer_of(process)
    assert [result["prompt"] for result in answer["results"]] == PROMPTS[1:]
    assert_on_engines(answer["results"][-1])
    logs = {path.name for path in ray_folder.glob("ray/session_2*/logs/*")}
    assert "raylet.out" in logs
    assert "dashboard.log" not in logs


@pytest.mark.slow
@needs_ray
def test_a_workers_mistake_is_the_commands(cluster, folder, capfd):
    with command(folder, "--out", "out", "--ray", cluster.address, "--precision", "fp4") as process:
        assert process.wait(timeout=900) == 2
    assert "sd-engines: A Ray worker cannot load the model. " in (text := capfd.readouterr().err)
    assert "Traceback" not in text


@needs_ray
def test_an_address_where_nothing_listens_is_refused(ray_folder, folder, run):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        message = run(folder, "--prompts", "list.txt", "--ray", address, status=2)
    assert f"Cannot join the Ray cluster at {address}" in message


def test_mistakes_in_the_flag_are_explained(ray_folder, run, monkeypatch):
    assert "Give one with --prompts" in run("--ray", status=2)
    assert "A MODEL goes before --ray" in run("--prompts", "list.txt", "--ray", "my.safetensors", status=2)
    monkeypatch.setitem(sys.modules, "ray", None)
    assert 'pip install ".[ray]"' in run("--prompts", "list.txt", "--ray", status=2)


def test_each_gpu_gets_a_pipeline_or_else_each_machine():
    nodes = [{"memory": 1.0}, {"CPU": 8.0, "GPU": 2.0}, {"CPU": 4.0, "GPU": 1.0}, {"CPU": 16.0}]
    assert [each["num_gpus"] for each in actor_resources(nodes, None)] == [1, 1, 1]
    assert actor_resources(nodes, "cpu") == [{"num_cpus": 4}] * 3
    assert actor_resources(nodes[3:], None) == [{"num_cpus": 16}]
    for device, words in (("cuda", "Ray has no GPU"), ("cuda:1", "Ray chooses each worker's GPU")):
        with pytest.raises(EngineError, match=words):
            actor_resources(nodes[3:], device)
