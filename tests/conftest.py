import pytest
import torch

from sd_engines._store import Store


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(autouse=True)
def _no_real_store(tmp_path, monkeypatch):
    monkeypatch.setenv("SD_ENGINES_STORE", str(tmp_path / "default store"))


@pytest.fixture(autouse=True)
def _short_self_checks(monkeypatch):
    """Two runs a side are enough where no test looks at the times."""
    monkeypatch.setattr("sd_engines._check._TIMING_SECONDS", 0)


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "store")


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
