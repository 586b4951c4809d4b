"""Finds the self-checks and the compiled plans in a store that do not hold on this machine."""

from dataclasses import replace

import torch

from .._base.device import default_device, with_index
from .._base.errors import EngineError
from .._store.engine import Engine, Unreadable
from .._store.store import Store
from .backends import BACKENDS, Backend, open_backends
from .self_check import machine


def as_seen_on(engine: Engine, backend: Backend, device: torch.device) -> Engine:
    """Returns the engine without another machine's check, and marked as stale if it cannot load here."""
    if engine.check and engine.check.machine != machine(backend, device):
        engine = replace(engine, check=None)
    return _marked_if_stale(engine, backend)


def _marked_if_stale(engine: Engine, backend: Backend) -> Engine:
    target, title = engine.recipe.target, BACKENDS[backend.name].title
    if target and target != backend.target:
        return replace(engine, stale=f"it was built for another GPU ({target}) than this ({backend.target})")
    if not engine.loads_on(backend.version):
        return replace(engine, stale=f"{title} {engine.backend_version} built it, not {backend.version}")
    return engine


def entries_here(store: Store, device: torch.device | None = None) -> list[Engine | Unreadable]:
    """Lists the store for display. An engine whose back end or device is not here is left as stored."""

    def seen_here(entry: Engine | Unreadable) -> Engine | Unreadable:
        if isinstance(entry, Unreadable):
            return entry
        try:
            here = with_index(device or default_device())
            (backend,) = open_backends(entry.recipe.backend, here)
        except EngineError:
            return entry
        if entry.recipe.device != backend.device:
            return entry
        engine = as_seen_on(entry, backend, here)
        if entry.check and not engine.check:
            return replace(engine, unchecked_reason=f"its last check holds only for {entry.check.machine}")
        return engine

    return list(map(seen_here, store.entries()))
