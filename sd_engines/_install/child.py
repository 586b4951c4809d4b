"""Starts one of our modules in a child process that imports what this process imports."""

import os
import sys
from pathlib import Path

from .activation import is_active


def python_command(module: str) -> list[str]:
    """The command that runs `module`, given by its full name, as `__main__`. Append its arguments.

    `python -m` would not do: in a WebUI this package is on no path, and embedded Python ignores PYTHONPATH.
    """
    search_path = os.pathsep.join(map(str, sys.path))
    packages = "private" if is_active() else "host"
    return [sys.executable, str(Path(__file__).with_name("bootstrap.py")), search_path, packages, module]
