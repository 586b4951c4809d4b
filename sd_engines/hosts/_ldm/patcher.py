"""The methods of ComfyUI's `ModelPatcher` that move or write weights. reForge and Forge Neo have them too."""

from collections.abc import Callable

Test = Callable[..., object]
"""Takes the arguments of the host's method, and says whether that call changes weights."""


def _always(*_: object, **__: object) -> bool:
    return True


CHANGES: dict[str, Test] = {
    "load": _always,
    "partially_unload": _always,
    "patch_cached_hook_weights": _always,
    "patch_hook_weight_to_device": _always,
    "patch_weight_to_device": _always,
    "unpatch_hooks": lambda self, *_, **__: self.hook_backup,
    "unpatch_model": lambda _self, device_to=None, unpatch_weights=True, *_, **__: unpatch_weights,
}
