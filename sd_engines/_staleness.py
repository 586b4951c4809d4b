"""A compiled engine loads only on the GPU and the runtime release that it was built for."""

from dataclasses import replace

import torch

from ._backends import BACKENDS, Backend, open_backends
from ._engine import Engine, Unreadable
from ._errors import EngineError
from ._machine import default_device, with_index
from ._store import Store


def marked_if_stale(engine: Engine, backend: Backend) -> Engine:
    target, title = engine.recipe.target, BACKENDS[backend.name].title
    if target is None:
        return engine
    if target != backend.target:
        return replace(engine, stale=f"it was built for another GPU ({target}) than this ({backend.target})")
    if not engine.loads_on(backend.version):
        return replace(engine, stale=f"{title} {engine.backend_version} built it, not {backend.version}")
    return engine


def entries_here(store: Store, device: torch.device | None = None) -> list[Engine | Unreadable]:
    """For people: what is in the store. Without its back end here, no engine is called stale."""

    def marked(entry: Engine | Unreadable) -> Engine | Unreadable:
        if isinstance(entry, Unreadable) or entry.recipe.target is None:
            return entry
        try:
            (backend,) = open_backends(entry.recipe.backend, with_index(device or default_device()))
        except EngineError:
            return entry
        return marked_if_stale(entry, backend)

    return list(map(marked, store.entries()))
