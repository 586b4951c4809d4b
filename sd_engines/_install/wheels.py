"""Installs one wheel into a folder of its own."""

import os
import re
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from shutil import which

from .._errors import EngineError, one_line
from .record import short_hash

_STALL_LIMIT_S = 20


def folder_name(requirement: str) -> str:
    return f"{re.split('[<=>]', requirement)[0]}-{short_hash(requirement)}"


def install_wheel(requirement: str, folder: Path) -> None:
    """Install `requirement`, without its dependencies, as `folder`, which appears whole or not at all."""
    # Short names, because onnx's deepest files come close to Windows' limit of 260 characters.
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix="~") as scratch:
        target = Path(scratch, "w")
        command = [*_install_command(), "--no-deps", "--only-binary", ":all:", "--target", str(target)]
        if index_url := os.environ.get("INDEX_URL"):
            command += ["--index-url", index_url]
        result = subprocess.run([*command, requirement], capture_output=True, text=True, errors="replace")
        if result.returncode != 0:
            raise EngineError(
                f"Could not install {requirement}: {_cause(result.stderr)}. "
                "Check the network, the free disk space and, if you use a mirror, INDEX_URL."
            )
        if not folder.exists():  # another WebUI may have been quicker
            target.rename(folder)


def _install_command() -> list[str]:
    if find_spec("pip"):
        # By default pip keeps an offline user waiting through five retries. "user = true" in a pip
        # configuration would conflict with --target.
        patience = ["--retries", "1", "--timeout", str(_STALL_LIMIT_S)]
        return [sys.executable, "-m", "pip", "install", "--no-user", "--disable-pip-version-check", *patience]
    uv = which("uv", path=Path(sys.executable).parent) or which("uv")
    if uv:
        return [uv, "pip", "install", "--python", sys.executable]
    raise EngineError(f'The WebUI\'s Python has neither pip nor uv. Run: "{sys.executable}" -m ensurepip')


def _cause(log: str) -> str:
    # Offline, pip ends with "No matching distribution found", which blames the wrong thing.
    if "Retrying (" in log and "No matching distribution" in log:
        return "the package index did not answer"
    lines = log.strip().splitlines() or ["the installer failed without a message"]
    errors = [line for line in lines if line.lower().startswith("error:")]
    return one_line(Exception((errors or lines)[-1]))
