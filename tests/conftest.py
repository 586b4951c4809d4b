import pytest
import torch

from sd_engines._base.progress import Progress
from sd_engines._store.store import Store


class _CheckoutIsNoPackage:
    """pytest would import the checkout's `__init__.py`, which is ComfyUI's to import."""

    @pytest.hookimpl(tryfirst=True)
    def pytest_collect_directory(self, path, parent):
        return pytest.Dir.from_parent(parent, path=path) if path == parent.config.rootpath else None


def pytest_configure(config):
    config.pluginmanager.register(_CheckoutIsNoPackage())


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(autouse=True)
def _no_real_store(tmp_path, monkeypatch):
    monkeypatch.setenv("SD_ENGINES_STORE", str(tmp_path / "default store"))


@pytest.fixture(autouse=True)
def _short_self_checks(monkeypatch):
    """Two runs a side are enough where no test looks at the times."""
    monkeypatch.setattr("sd_engines._runtime.self_check._TIMING_SECONDS", 0)


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "store")


@pytest.fixture
def shown_stages(monkeypatch):
    """Every fraction and stage that a command reports. A log itself leaves the short stages out."""
    stages = []

    class Recorded(Progress):
        def report(self, fraction, stage):
            stages.append((fraction, stage))
            super().report(fraction, stage)

    monkeypatch.setattr("sd_engines._apps.terminal.Progress", Recorded)
    return stages


@pytest.fixture
def engine_runs(monkeypatch):
    """The inputs of every run that ONNX Runtime has finished, self-checks included."""
    from sd_engines.ort_backend._runner import OrtRunner

    runs, run = [], OrtRunner.run

    def recorded(self, inputs):
        result = run(self, inputs)
        runs.append(inputs)
        return result

    monkeypatch.setattr(OrtRunner, "run", recorded)
    return runs


@pytest.fixture
def reused(monkeypatch):
    """For each call that has a step: its number, and whether the middle stage stayed idle."""
    from sd_engines._runtime.step_cache.stages import CutRunner

    calls, run_step = [], CutRunner.run_step

    def recorded(self, inputs, step):
        span, runs = self._stages[1], []
        run = span.run
        span.run = lambda given: runs.append(given) or run(given)
        try:
            return run_step(self, inputs, step)
        finally:
            del span.run
            calls.append((step.number, not runs))

    monkeypatch.setattr(CutRunner, "run_step", recorded)
    return calls
