"""An architecture with its weights."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from ._architecture import Architecture
from ._engine import Recipe
from ._errors import EngineError
from ._weights.compare import shape_faults
from ._weights.fingerprint import Fingerprint
from ._weights.lazy import Weights

Source = str | os.PathLike[str] | Mapping[str, torch.Tensor]


@dataclass(frozen=True)
class Model:
    architecture: Architecture
    weights: Weights
    name: str | None = None
    """For people."""
    _fingerprints: dict[torch.dtype, Fingerprint] = field(default_factory=dict, init=False, compare=False)

    @classmethod
    def checked(cls, architecture: Architecture, weights: Weights) -> "Model":
        family = architecture.family
        if weights.integers:
            raise EngineError(
                f"{len(weights.integers)} of the {family} model's tensors, such as {min(weights.integers)}, "
                "hold integers. Use a checkpoint in fp32, fp16, bf16 or fp8, not a quantised one."
            )
        if faults := shape_faults(weights.shapes, architecture.weight_shapes):
            raise EngineError(
                f"The tensors do not fit the {family} model that they outline: {faults}. "
                "Use a complete checkpoint with no added layers."
            )
        return cls(architecture, weights)

    def may_run(self, recipe: Recipe) -> bool:
        """False for an engine that has other weights baked in. Weights that change make a new `Model`."""
        if recipe.fingerprint is None:
            return True
        dtype = recipe.precision.dtype
        return self._fingerprints.setdefault(dtype, Fingerprint(self.weights, dtype)).matches(
            recipe.fingerprint
        )
