"""Sets up `.venv` in this checkout, then runs one task in it. Needs nothing but Python 3.10 or later.

python tools/dev.py demo [ARGS]   generate images into outputs/ on an engine, and compare with PyTorch
python tools/dev.py test          run the quick tests, on every core
python tools/dev.py test ARGS     run pytest with these arguments, such as `-n auto` for all the tests
python tools/dev.py lint          ruff on all code; import-linter and mypy on the source
python tools/dev.py gpu-report    install nothing; write the doctor, GPU tests and benchmark to gpu-report.md
"""

import hashlib
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
TORCH = "torch==2.13.0"  # development uses one known release; the package accepts 2.1.2 and later


def run(*command: str | Path, cwd: Path = ROOT) -> None:
    if status := subprocess.run(command, cwd=cwd, check=False).returncode:
        sys.exit(status)


def run_module(*arguments: str | Path, cwd: Path = ROOT) -> None:
    run(PYTHON, "-m", *arguments, cwd=cwd)


def install(requirement: str) -> None:
    """Installs into `.venv`, unless that was done from the same `pyproject.toml` before."""
    recipe = (ROOT / "pyproject.toml").read_bytes() + f"{requirement} {TORCH}".encode()
    stamp = VENV / f"installed-{hashlib.sha256(recipe).hexdigest()[:12]}"
    if stamp.exists():
        return
    print(f"Installing into {VENV}...", flush=True)
    if not PYTHON.exists():
        venv.create(VENV, with_pip=True)
    run_module("pip", "install", "-qq", "--no-compile", TORCH, "--editable", requirement)
    stamp.touch()


def demo(*arguments: str) -> None:
    install(".")
    # A named back end runs whatever its self-check measured, so the comparison is always with an engine.
    on_an_engine = ("--device", "cpu", "--backend", "ort")
    run_module(
        "sd_engines", "generate", *on_an_engine, "--count", "5", "--out", "outputs", "--compare", *arguments
    )


def test(*arguments: str) -> None:
    install(".[dev]")
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # several workers' threads would wait for each other
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each Python that a test starts compiles torch again
    run_module("pytest", *(arguments or ("-n", "auto", "-m", "not slow")))


def lint() -> None:
    install(".[dev]")
    run_module("ruff", "check")
    run_module("ruff", "format", "--check")
    with tempfile.TemporaryDirectory() as folder:
        # The two checkers find `ui` and the back ends inside the package only where a wheel would put them.
        tree = Path(folder)
        for part in ("sd_engines", "ui", *(path.name for path in ROOT.glob("*_backend"))):
            shutil.copytree(ROOT / part, tree / "sd_engines" / part.removeprefix("sd_engines"))
        if sys.version_info >= (3, 11):
            linter = PYTHON.with_name("lint-imports")
            run(linter, ROOT / "pyproject.toml", "--no-cache", "--no-logo", cwd=tree)
        else:
            print("The layers are not checked, because import-linter needs Python 3.11.")
        # In the checkout, mypy would take the scripts for modules of the package that ComfyUI sees there.
        patterns = ("install.py", "prestartup_script.py", "scripts/*.py", "tools/*.py")
        scripts = [shutil.copy(file, tree) for pattern in patterns for file in ROOT.glob(pattern)]
        settings = ("--config-file", ROOT / "pyproject.toml", "--cache-dir", ROOT / ".mypy_cache")
        run_module("mypy", *settings, "sd_engines", *scripts, cwd=tree)


def gpu_report(*arguments: str) -> None:
    """Uses the Python that started it, such as a WebUI's, unless only `.venv` can have torch."""
    python = PYTHON if PYTHON.exists() and not importlib.util.find_spec("torch") else sys.executable
    sys.exit(subprocess.run([python, ROOT / "tools/gpu_report.py", *arguments], check=False).returncode)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["demo", *rest]:
            demo(*rest)
        case ["test", *rest]:
            test(*rest)
        case ["lint"]:
            lint()
        case ["gpu-report", *rest]:
            gpu_report(*rest)
        case _:
            sys.exit(__doc__)
