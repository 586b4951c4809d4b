"""A model, and the errors for weights that do not fit its architecture."""

import math
import os
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import torch

from .._base.errors import EngineError
from .._weights.fingerprint import Fingerprint
from .._weights.lazy import Weights
from .._weights.report import LoadReport
from .architecture import Architecture

Source = str | os.PathLike[str] | Mapping[str, torch.Tensor]

_MISFIT = "The tensors do not fit the {family} model that they outline: {report}."
_REMEDY = "Use a complete checkpoint with no added layers."


class UnusableWeights(EngineError):
    """The tensors themselves are at fault, so PyTorch would not run the model correctly either."""


class Misfit(UnusableWeights):
    """Tensors are mismatched, missing or unexpected."""

    architecture: Architecture
    report: LoadReport

    @classmethod
    def of(
        cls, architecture: Architecture, weights: Weights, cause: str = _MISFIT, remedy: str = _REMEDY
    ) -> "Misfit":
        report = LoadReport.of(weights, architecture.weight_shapes)
        error = cls(cause.format(family=architecture.family, report=report), remedy=remedy)
        error.architecture, error.report = architecture, report
        return error


@dataclass(frozen=True)
class Model:
    """An architecture with its weights."""

    architecture: Architecture
    weights: Weights
    name: str | None = None
    """The name that users see."""
    _fingerprints: dict[torch.dtype, Fingerprint] = field(default_factory=dict, init=False, compare=False)

    @classmethod
    def checked(cls, architecture: Architecture, weights: Weights) -> "Model":
        family = architecture.family
        if weights.integers:
            example = weights.origin(min(weights.integers))
            raise UnusableWeights(
                f"{len(weights.integers)} of the {family} model's tensors, such as {example}, hold integers.",
                remedy="Use a checkpoint in fp32, fp16, bf16 or fp8, or in INT8 as ComfyUI saves it.",
            )
        if weights.shapes != architecture.weight_shapes:
            raise Misfit.of(architecture, weights)
        return cls(architecture, weights)

    def outline(self) -> "Model":
        """Returns a model with the same shapes and storages, which holds none of the tensors."""
        weights = replace(Weights.from_shapes(self.weights.shapes), storages=self.weights.storages)
        return Model(self.architecture, weights)

    def has_fingerprint(self, text: str, dtype: torch.dtype) -> bool:
        """Compares the weights with a fingerprint. It is cached, so changed weights need a new `Model`."""
        if not self.weights.have_values:
            return False
        return self._fingerprints.setdefault(dtype, Fingerprint(self.weights, dtype)).matches(text)


def random_model(architecture: Architecture) -> Model:
    """Makes a model whose layers keep the scale of their inputs. A tensor is drawn each time it is read."""

    def draw(name: str) -> torch.Tensor:
        shape = architecture.weight_shapes[name]
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        if len(shape) > 1:
            centre, spread = 0.0, math.sqrt(3 / math.prod(shape[1:]))
        else:
            centre, spread = float(name.endswith("weight")), 0.1
        return torch.empty(shape).uniform_(centre - spread, centre + spread, generator=generator)

    return Model(architecture, Weights(architecture.weight_shapes, draw))
