"""Computes what a LoRA adds to one layer, for LoRA and LoCon, LoHa, LoKr, and each of them as a DoRA."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch

from ..._base.errors import EngineError, one_line
from ..._weights.lazy import Shape, Weights
from .files import PeftConfig

_Factors = Mapping[str, torch.Tensor]


@dataclass(frozen=True)
class Algorithm:
    factors: frozenset[str]
    product: Callable[[_Factors], torch.Tensor]
    """Returns the unscaled delta, with a row for each output channel. A missing factor is a KeyError."""
    rank_from: tuple[str, ...]
    """The factors whose first size is the rank. In a layer with none of them, alpha does not apply."""


def _matmul(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    return left.flatten(1) @ right.flatten(1)


def _tucker(left: torch.Tensor, core: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """Multiplies out a Tucker decomposition of [out, rank], [rank, rank, height, width] and [rank, in]."""
    return _matmul(left, right.flatten(1).T @ core.flatten(2))


def _low_rank(factors: _Factors) -> torch.Tensor:
    if "mid" in factors:
        return _tucker(factors["up"], factors["mid"], factors["down"])
    return _matmul(factors["up"], factors["down"])


def _lycoris_matrix(factors: _Factors, prefix: str, number: int) -> torch.Tensor:
    """Returns one of LyCORIS' two matrices, which is stored whole, as a product, or with a Tucker core."""
    name, core = f"{prefix}_w{number}", f"{prefix}_t{number}"
    if name in factors:
        return factors[name].flatten(1)
    left, right = factors[f"{name}_a"], factors[f"{name}_b"]
    return _tucker(left.transpose(0, 1), factors[core], right) if core in factors else _matmul(left, right)


def _hadamard(factors: _Factors) -> torch.Tensor:
    return _lycoris_matrix(factors, "hada", 1) * _lycoris_matrix(factors, "hada", 2)


def _kronecker(factors: _Factors) -> torch.Tensor:
    return torch.kron(*(_lycoris_matrix(factors, "lokr", number).contiguous() for number in (1, 2)))


_HALVES = ("w1_a", "w1_b", "w2_a", "w2_b")
_ALGORITHMS = (
    Algorithm(frozenset({"down", "mid", "up"}), _low_rank, ("down",)),
    Algorithm(frozenset(f"hada_{name}" for name in (*_HALVES, "t1", "t2")), _hadamard, ("hada_w1_b",)),
    Algorithm(
        frozenset(f"lokr_{name}" for name in (*_HALVES, "w1", "w2", "t2")),
        _kronecker,
        ("lokr_w1_b", "lokr_w2_b"),
    ),
)
_MAGNITUDES = frozenset({"dora_scale", "magnitude"})
"""LyCORIS' and PEFT's names for the tensor that makes a layer a DoRA."""
MATRICES = frozenset(name for algorithm in _ALGORITHMS for name in algorithm.factors)
KNOWN_FACTORS = MATRICES | _MAGNITUDES | {"alpha"}


@dataclass(frozen=True)
class LayerDelta:
    factors: Weights
    algorithm: Algorithm
    scale: float
    shape: Shape
    """The delta's output channels, and the number of inputs to each."""
    rows: slice | None = None
    """The output channels that belong to the weight, if the LoRA was trained on a fused layer."""

    @classmethod
    def read(cls, subject: str, layer: str, factors: Weights, config: PeftConfig | None) -> "LayerDelta":
        """Validates a layer's factors now, because the merge may come in the middle of a generation."""

        def damaged(fault: str) -> EngineError:
            return EngineError(f"{subject} is damaged: {layer} {fault}.", remedy="Download or save it again.")

        matrices = MATRICES.intersection(factors)
        if not (algorithm := next((x for x in _ALGORITHMS if matrices and matrices <= x.factors), None)):
            raise damaged(f"has the parts {', '.join(sorted(factors))}, which make no LoRA")
        if not all(all(shape) for shape in factors.shapes.values()):
            raise damaged("has an empty tensor")
        if matrices & factors.integers:
            raise EngineError(
                f"{subject} holds integers for {layer}.", remedy="Use a LoRA that is not quantised."
            )
        try:
            delta = algorithm.product({x: torch.empty(factors.shapes[x], device="meta") for x in factors})
            rank = next((factors.shapes[name][0] for name in algorithm.rank_from if name in factors), None)
            if rank and "alpha" in factors:
                scale = float(factors["alpha"].detach()) / rank
            else:
                scale = config.scale(layer, rank) if rank and config else 1.0
        except KeyError as error:
            raise damaged(f"lacks its part {error}") from error
        except (IndexError, RuntimeError, ValueError) as error:
            raise damaged(f"has parts that do not fit together ({one_line(error)})") from error
        if not (math.isfinite(scale) and all(x.float().isfinite().all() for x in factors.values())):
            raise damaged("holds NaN or infinity")
        return cls(factors, algorithm, scale, tuple(delta.shape))

    def fits(self, shape: Shape, latent_channels: int | None) -> bool:
        """Whether the delta fits a weight. In a model's first layer it may cover only the latent."""
        if len(shape) < 2 or self.factors.shapes.get("up_bias", shape[:1]) != shape[:1]:
            return False
        area = math.prod(shape[2:])
        widths = (shape[1], min(shape[1], latent_channels or shape[1]))
        if self.shape not in [(shape[0], width * area) for width in widths]:
            return False
        channels = (shape[0], self.shape[1] // area)
        return all(
            math.prod(self.factors.shapes[name]) == channels[self._axis(name)]
            for name in _MAGNITUDES.intersection(self.factors)
        )

    @property
    def mixes_rows(self) -> bool:
        """Whether it is a DoRA that sets the length of each column, so that no row can be merged alone."""
        return any(map(self._axis, _MAGNITUDES.intersection(self.factors)))

    def applied(self, base: torch.Tensor, strength: float) -> torch.Tensor:
        """Returns the layer's weight or bias with the delta added, in the same dtype and device."""
        factors = {name: factor.detach().to(base) for name, factor in self.factors.items()}
        rows = self.rows or slice(None)
        if self.rows:
            factors |= {x: factors[x][rows] for x in {"up", "up_bias", *_MAGNITUDES}.intersection(factors)}
        if base.ndim == 1:
            return base + factors["up_bias"] * self.scale * strength
        # The scale comes last, because sums of products of fp16 factors are all but exact in any order.
        product = self.algorithm.product(factors)[slice(None) if "up" in factors else rows]
        delta = (product * self.scale).reshape(len(base), -1, *base.shape[2:])
        covered = base[:, : delta.shape[1]]
        if name := min(_MAGNITUDES.intersection(factors), default=None):
            delta = _with_magnitudes(covered + delta, factors[name], self._axis(name)) - covered
        return torch.cat([covered + delta * strength, base[:, covered.shape[1] :]], dim=1)

    def _axis(self, magnitudes: str) -> int:
        """Returns the axis of a DoRA's magnitudes. LyCORIS shows it by their shape, and PEFT's is 0."""
        shape = self.factors.shapes[magnitudes]
        return int(magnitudes == "dora_scale" and len(shape) > 1 and shape[0] == 1)


def _with_magnitudes(weight: torch.Tensor, magnitudes: torch.Tensor, axis: int) -> torch.Tensor:
    """Applies DoRA: each slice along `axis` keeps its direction and takes a learned length."""
    others = [each for each in range(weight.ndim) if each != axis]
    lengths = weight.square().sum(others, keepdim=True).sqrt()
    return weight * (magnitudes.reshape(lengths.shape) / lengths.where(lengths > 0, 1.0))
