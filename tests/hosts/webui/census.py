"""Counts what the package keeps alive. Unlike resident memory, the counts are the same at every run."""

import functools
import gc
import logging
import sys
from collections import Counter, deque
from types import FunctionType, ModuleType

import onnxruntime
import pytest
import torch

_CONTAINERS = (dict, list, set, deque)
_CACHE = type(functools.cache(abs))


def census():
    gc.collect()
    everything = gc.get_objects()
    storages = [
        x.untyped_storage() for x in everything if issubclass(type(x), torch.Tensor) and not x.is_meta
    ]
    # The fake tensors that torch.compile leaves behind all have the address 0, whatever their size.
    blocks = {(x.data_ptr(), x.nbytes()) for x in storages if x.device.type != "meta"}
    counts = Counter(
        {
            "bytes of tensors": sum(size for _, size in blocks),
            "sessions": sum(type(x) is onnxruntime.InferenceSession for x in everything),
        }
    )
    for item in _held_by_the_package():
        if isinstance(item, _CONTAINERS):
            counts[f"items in each {type(item).__name__}"] += len(item)
        elif _is_ours(type(item).__module__):
            counts[type(item).__qualname__] += 1
    return counts


def _held_by_the_package():
    pending = [vars(module) for name, module in sys.modules.items() if _is_ours(name)]
    seen = {}
    while pending:
        if id(item := pending.pop()) not in seen and not _is_a_border(item):
            seen[id(item)] = item
            pending += (item.__closure__ or ()) if isinstance(item, FunctionType) else gc.get_referents(item)
    return seen.values()


def _is_a_border(item):
    """Past it lies another library's state, or a cache that has its own limit."""
    if isinstance(item, type):
        return not _is_ours(item.__module__)
    if isinstance(item, _CACHE):
        return item.cache_info().maxsize is not None
    return item is sys.modules or isinstance(item, ModuleType | logging.Logger | pytest.MonkeyPatch)


def _is_ours(module_name):
    return str(module_name).startswith("sd_engines")
