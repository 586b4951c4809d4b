"""Fixtures for tests against a real ComfyUI. They skip unless COMFYUI_DIR is set.

COMFYUI_DIR             ComfyUI's folder
COMFYUI_PYTHON          its Python, if that is not in its `venv` folder; `install.py` must have run with it
COMFYUI_IPADAPTER_DIR   a checkout of ComfyUI_IPAdapter_plus, or the IP-Adapter tests skip
"""

import os
from pathlib import Path

import pytest

pytest.register_assert_rewrite("tests.comfyui.server", "tests.comfyui.workflows")

from tests.comfyui.server import ComfyUI  # noqa: E402


@pytest.fixture(scope="session")
def shared_comfyui(tmp_path_factory):
    if not (folder := os.environ.get("COMFYUI_DIR")):
        pytest.skip("COMFYUI_DIR does not name a ComfyUI")
    in_venv = Path(folder, "venv", "Scripts/python.exe" if os.name == "nt" else "bin/python")
    others = map(Path, filter(None, [os.environ.get("COMFYUI_IPADAPTER_DIR")]))
    base = tmp_path_factory.mktemp("comfyui")
    with ComfyUI(folder, os.environ.get("COMFYUI_PYTHON", in_venv), base, others) as server:
        yield server


@pytest.fixture
def comfyui(shared_comfyui):
    """The one ComfyUI of the whole run. Its log is shown if the test fails."""
    logged_before = len(shared_comfyui.log)
    yield shared_comfyui
    print(log := shared_comfyui.log[logged_before:])
    assert "SD Engines failed" not in log
