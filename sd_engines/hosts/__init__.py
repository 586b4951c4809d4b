"""The programs that call a model, and the server that they share. No other code imports a host."""

__all__: list[str] = []

import sys
from importlib.util import find_spec

from .._base.errors import EngineError
from .._install import activate, repair_command


def register() -> None:
    """Hooks into the WebUI that is running."""
    activate()
    if "modules_forge" in sys.modules:
        from ._forge.hooks import register
    else:
        from ._a1111.hooks import register

    register()


def register_nodes() -> dict[str, type]:
    """Hooks into the ComfyUI that is running, and returns its `NODE_CLASS_MAPPINGS`."""
    if not all(map(find_spec, ["onnx", "onnxruntime"])):
        raise EngineError(
            "SD Engines finds no onnx or no ONNX Runtime.",
            remedy=f"Run `{repair_command()}`, and restart ComfyUI.",
        )
    from ._comfyui.node import register

    return register()
