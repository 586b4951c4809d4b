"""Keeps each model's servers from job to job, and makes them let go whenever ComfyUI changes its weights."""

import functools
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from comfy.model_patcher import ModelPatcher

from ..._store.store import Store
from .._ldm.patcher import CHANGES, Test
from .._server.layer_server import LayerServer
from .._server.presets import PresetExports
from .._server.server import ModuleServer
from .._server.wrapping import wrap
from .live import ComfyLayers, ComfyModule
from .translator import Translator

_UNLOADS: dict[str, Test] = {
    "detach": lambda _self, unpatch_all=True: unpatch_all,
    "partially_unload": CHANGES["partially_unload"],
}
"""ComfyUI calls these when it wants memory back, so the engine goes too."""


class Servers:
    def __init__(self, module: torch.nn.Module, translator: type[Translator], store: Store) -> None:
        self.exports = PresetExports()
        self.live, self.live_layers = ComfyModule(module, translator), ComfyLayers(module, translator)
        self.whole = ModuleServer(self.live, store, self.exports)
        self.by_layer = LayerServer(self.live_layers, store, self.exports)
        self.all = self.whole, self.by_layer
        self.have_let_go = False


_servers: WeakKeyDictionary[torch.nn.Module, Servers] = WeakKeyDictionary()


def servers_of(module: torch.nn.Module, translator: type[Translator], store: Store) -> Servers:
    _follow_the_patcher()
    if module not in _servers:
        _servers[module] = Servers(module, translator, store)
    return _servers[module]


@functools.cache
def _follow_the_patcher() -> None:
    """Callbacks would not do: there is none for a partial unload, and a clone without the node has none."""

    def let_go(name: str, original: Callable[..., Any], patcher: Any, *args: Any, **kwargs: Any) -> Any:
        model = getattr(patcher, "model", None)
        module: Any = getattr(model, "diffusion_model", model)
        if module in _servers and (CHANGES | _UNLOADS)[name](patcher, *args, **kwargs):
            _servers[module].have_let_go = True
            for server in _servers[module].all:
                server.close() if name in _UNLOADS else server.release_weights()
        return original(patcher, *args, **kwargs)

    for name in CHANGES | _UNLOADS:
        wrap(ModelPatcher, name, functools.partial(let_go, name))
