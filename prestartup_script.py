"""ComfyUI runs this before any custom node loads. A process holds one ONNX Runtime, and the first import
decides which, so the one that `install.py` chose must be in place by then.
"""

import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

# The package is imported by its file, because this folder on the path would bring its `ui` and `tests`.
if "sd_engines" not in sys.modules:
    _spec = spec_from_file_location("sd_engines", Path(__file__).resolve().parent / "sd_engines/__init__.py")
    assert _spec is not None
    assert _spec.loader is not None
    sys.modules[_spec.name] = module_from_spec(_spec)
    _spec.loader.exec_module(sys.modules[_spec.name])

from sd_engines._install import activate

activate()
