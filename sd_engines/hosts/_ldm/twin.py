"""Compares a transformer's layers with those of a twin that the host's class builds from the same config.

The weights do not show layers that have none, such as activations, or settings such as a norm's epsilon.
"""

from typing import NamedTuple

import torch

from ..._base.errors import Fallback
from .._server.audit import check_settings


class _Layer(NamedTuple):
    class_name: str
    """A host has a `Linear` for each way of storing weights, and they have only their name in common."""
    settings: dict[str, object]


class Twin:
    """The class and the settings of each layer of a newly built module."""

    def __init__(self, built: torch.nn.Module) -> None:
        self._layers = {
            path: _Layer(type(layer).__name__, self._settings_of(layer))
            for path, layer in built.named_modules(remove_duplicate=False)
        }

    def check(self, module: torch.nn.Module) -> None:
        layers = dict(module.named_modules(remove_duplicate=False))
        for path in sorted(layers.keys() | self._layers.keys()):
            layer, usual = layers.get(path), self._layers.get(path)
            if layer is None or usual is None or type(layer).__name__ != usual.class_name:
                raise Fallback(self.reason_for(path, layer))
            check_settings(layer, usual.settings)

    def reason_for(self, path: str, layer: torch.nn.Module | None) -> str:
        """Says what is wrong with a layer that is missing, added or of another class."""
        state = "is gone" if layer is None else f"is a {type(layer).__name__}"
        return f"the layer {path} {state}, which engines do not reproduce"

    def is_setting(self, name: str, value: object) -> bool:
        if isinstance(value, list | tuple):
            return all(self.is_setting(name, each) for each in value)
        return name != "training" and isinstance(value, bool | int | float | str)

    def _settings_of(self, layer: torch.nn.Module) -> dict[str, object]:
        return {name: value for name, value in vars(layer).items() if self.is_setting(name, value)}
