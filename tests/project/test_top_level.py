"""The files that make the checkout a ComfyUI node meet its registry's rules, and harm nothing else."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]


def test_pytest_takes_the_checkout_for_no_package():
    assert __name__ == "tests.project.test_top_level"
    files = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    assert str(CHECKOUT / "__init__.py") not in files
    assert str(CHECKOUT.parent) not in sys.path


def test_the_requirements_name_no_version_and_no_runtime():
    lines = [x for x in (CHECKOUT / "requirements.txt").read_text().splitlines() if not x.startswith("#")]
    assert lines
    assert all(re.fullmatch(r"(?!onnx|torch|tensorrt)[a-z-]+", line) for line in lines)


@pytest.mark.slow
def test_nothing_that_the_registry_ships_calls_eval_or_exec():
    folders = [CHECKOUT / name for name in ("sd_engines", "scripts", "ui")] + [*CHECKOUT.glob("*_backend")]
    for file in (*CHECKOUT.glob("*.py"), *(file for folder in folders for file in folder.rglob("*.py"))):
        names = {node.id for node in ast.walk(ast.parse(file.read_bytes())) if isinstance(node, ast.Name)}
        assert not names & {"eval", "exec"}, file


def test_the_script_that_runs_before_comfyui_starts_imports_no_torch_and_leaves_the_path(tmp_path):
    code = (
        "import runpy, sys; path = list(sys.path); runpy.run_path(sys.argv[1]); assert sys.path == path; "
        "assert not {'torch', 'onnxruntime'} & set(sys.modules); print(sys.modules['sd_engines'].__file__)"
    )
    command = [sys.executable, "-I", "-c", code, CHECKOUT / "prestartup_script.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert Path(done.stdout.strip()) == CHECKOUT.resolve() / "sd_engines/__init__.py"
