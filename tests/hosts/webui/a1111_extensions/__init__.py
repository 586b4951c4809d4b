"""Extensions for the stand-in AUTOMATIC1111. They share names and effects with the real ones, and no code."""

import importlib.util
import sys
from pathlib import Path


def load(monkeypatch, file, name):
    """Runs one of this folder's files as the module of that name."""
    spec = importlib.util.spec_from_file_location(name, Path(__file__).with_name(file))
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, name, module)
    spec.loader.exec_module(module)
    return module
