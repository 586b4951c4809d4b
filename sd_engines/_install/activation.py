"""Makes the packages that the installer downloaded usable inside the WebUI's process."""

import ctypes
import sys
from collections.abc import Sequence
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

from .._base.errors import EngineError, one_line
from .record import PRIVATE_FOLDER, read_record


class _PrivateFinder:
    """Finds the private packages. An entry in `sys.path` would not last: hosts reset it after each script."""

    def __init__(self, folders: dict[str, str]) -> None:
        self.folders = folders

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self.folders:
            return None
        return PathFinder.find_spec(name, [str(PRIVATE_FOLDER / self.folders[name])])


@cache
def activate() -> None:
    """Makes the private packages importable, ahead of the WebUI's copies. Call it before importing them."""
    if folders := read_record().modules:
        sys.meta_path.insert(0, _PrivateFinder(folders))


def is_active() -> bool:
    return any(isinstance(finder, _PrivateFinder) for finder in sys.meta_path)


def failure() -> str | None:
    """Returns why the install failed or did not take effect, with the remedy. None means that all is well."""
    record = read_record()
    if record.failure:
        return record.failure
    if not record.fingerprint and not all(map(find_spec, ["onnx", "onnxruntime"])):
        return (
            "onnx or ONNX Runtime is missing, and the installer has left no record. Make sure that "
            f"{PRIVATE_FOLDER.parent} can be written, and start the WebUI once without --skip-install."
        )
    for name in record.modules:
        file = getattr(sys.modules.get(name), "__file__", None)
        if file and not Path(file).is_relative_to(PRIVATE_FOLDER):
            return (
                f"Another extension imported the {name} in {Path(file).parent} first, and that copy does "
                "not fit SD Engines. Rename the folder of SD Engines so that it sorts first under "
                "'extensions' or 'custom_nodes', or disable the other extension, and restart."
            )
    return None


@cache
def preload_cuda_libraries() -> None:
    """Loads the private NVIDIA libraries, so that the CUDA provider finds them by name.

    Call it after importing torch, whose cuBLAS they use, and before creating a CUDA session.
    """
    for name in read_record().libraries:
        folder = PRIVATE_FOLDER / name
        try:
            _load_libraries(folder)
        except OSError as error:
            raise EngineError(
                f"Could not load a library that ONNX Runtime needs for CUDA: {one_line(error)}.",
                remedy=f"Delete {folder} and restart the WebUI, which installs it again. In ComfyUI, run "
                "install.py first.",
            ) from error


def _load_libraries(folder: Path) -> None:
    pattern = "nvidia/*/bin/*.dll" if sys.platform == "win32" else "nvidia/*/lib/*.so.*"
    files = sorted(folder.glob(pattern))
    if not files:
        raise FileNotFoundError(f"{folder} holds no library")
    for file in files:
        # Each library finds the others in its folder. RTLD_LOCAL keeps cuDNN 8's and 9's symbols apart.
        ctypes.CDLL(str(file), mode=ctypes.RTLD_LOCAL)
