"""Makes the CPU pass for a GPU with TensorRT on it."""

import pytest

from sd_engines import _binding, _machine, trt_backend
from sd_engines.trt_backend import _backend, _bindings
from tests.standins import cuda


def install(monkeypatch, edition="rtx", gpu_arch=89):
    """Returns the stand-in's counters and switches."""
    pytest.importorskip("tensorrt_rtx_bindings")
    from tests.standins.tensorrt import running

    running.reset(cuda.install(monkeypatch))
    trt = _bindings.load(f"tests.standins.tensorrt.{edition}")
    monkeypatch.setattr(
        trt_backend, "open_backend", lambda device: _backend.TrtBackend(trt, gpu_arch, device)
    )
    for module in (_machine, _binding):
        monkeypatch.setattr(module, "has_own_memory", lambda device: True)
    return running.gpu
