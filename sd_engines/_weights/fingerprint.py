"""Names a model's weights by their values, so that a baked engine serves those and no others."""

import functools
import hashlib
from concurrent.futures import ThreadPoolExecutor

import torch

from .lazy import Weights

_GLANCE_LENGTH = 8
_GLANCE_TENSORS = 16
_THREADS = 4


class Fingerprint:
    """Of the values as an engine of `dtype` holds them, whatever file or device they came from.

    Its text starts with a hash of a few tensors, which tells most other weights apart at a glance.
    Stores hold it, so the recipe must never change.
    """

    def __init__(self, weights: Weights, dtype: torch.dtype) -> None:
        self._weights = weights
        self._dtype = dtype
        self._names = sorted(weights)

    def matches(self, text: str) -> bool:
        return text.startswith(self._glance) and text == self.text

    @functools.cached_property
    def text(self) -> str:
        return self._glance + self._hash(self._names)[:24]

    @functools.cached_property
    def _glance(self) -> str:
        return self._hash(self._names[:: len(self._names) // _GLANCE_TENSORS + 1])[:_GLANCE_LENGTH]

    def _hash(self, names: list[str]) -> str:
        with ThreadPoolExecutor(_THREADS) as pool:
            return hashlib.sha256(b"".join(pool.map(self._hash_one, names))).hexdigest()

    def _hash_one(self, name: str) -> bytes:
        values = self._weights[name].detach().cpu().to(self._dtype).contiguous().flatten()
        return hashlib.sha256(values.view(torch.uint8).numpy().data).digest()
