"""Compares a transformer's layers with those of a twin that the host's class builds from the same config.

The weights do not show layers that have none, such as activations, or settings such as a norm's epsilon.
"""

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch

from ..._base.errors import Fallback, one_line
from .._server.audit import check_settings


class _Layer(NamedTuple):
    class_name: str
    """Forge's own `Linear` is no subclass of torch's, and has only its name in common with it."""
    settings: dict[str, object]


_twins: WeakKeyDictionary[torch.nn.Module, dict[str, _Layer]] = WeakKeyDictionary()


def check_against_twin(module: torch.nn.Module) -> None:
    if module not in _twins:
        _twins[module] = _twin_of(module)
    layers, usual = dict(module.named_modules(remove_duplicate=False)), _twins[module]
    for path in sorted(layers.keys() | usual.keys()):
        if path not in layers or path not in usual or type(layers[path]).__name__ != usual[path].class_name:
            state = f"is a {type(layers[path]).__name__}" if path in layers else "is gone"
            raise Fallback(f"the layer {path} {state}, which engines do not reproduce")
        check_settings(layers[path], usual[path].settings)


def _twin_of(module: Any) -> dict[str, _Layer]:
    try:
        with torch.device("meta"):
            twin = type(module)(**module.config)
    except Exception as error:
        raise Fallback(
            f"the transformer cannot be compared with its config ({one_line(error, 120)})"
        ) from None
    return {
        path: _Layer(
            type(layer).__name__, {name: x for name, x in vars(layer).items() if _is_setting(name, x)}
        )
        for path, layer in twin.named_modules(remove_duplicate=False)
    }


def _is_setting(name: str, value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(_is_setting(name, each) for each in value)
    return name == "eps" or (name != "training" and isinstance(value, bool | int | float | str))
