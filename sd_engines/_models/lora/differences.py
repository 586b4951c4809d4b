"""Reads the full differences that a LoRA file holds for tensors of no low rank, such as biases and norms."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from ..._base.errors import EngineError
from ..._weights.lazy import Shape, Weights
from .files import Lora
from .targets import Target

DIFFERENCES = {"diff": "weight", "diff_b": "bias", "w_norm": "weight", "b_norm": "bias"}
"""The kind of tensor that each of these factors is added to. No alpha applies to them."""
WANS_FIRST_LAYER = "patch_embedding"


@dataclass(frozen=True)
class Difference:
    tensors: Weights
    key: str
    rows: slice | None
    """The output channels that belong to the tensor, if the difference is that of a fused layer."""

    def applied(self, base: torch.Tensor, strength: float) -> torch.Tensor:
        values = self.tensors[self.key].detach()[self.rows or slice(None)]
        return base + values.to(base).reshape(base.shape) * strength


def read_difference(
    lora: Lora, key: str, layer: str, factor: str, target: Target
) -> Iterator[tuple[str, Difference]]:
    """Validates a difference, and yields it under the name of each tensor that it changes, if any."""
    kind = DIFFERENCES[factor]
    if is_for_other_inputs(lora, key, layer, factor, target):
        return
    if name := target.find(layer):
        whole = f"{name}.{kind}"
        parts = [(f"{part}.{kind}", rows) for part, rows in target.parts(name)]
    elif table := target.find_table(layer):
        whole = table if kind == "weight" else f"{table}.{kind}"
        parts = [(whole, None)]
    else:
        return
    found, expected = lora.tensors.shapes[key], target.shapes.get(whole)
    if expected is None or not _is_alike(found, expected):
        ours = f"has no such {kind}" if expected is None else f"has {list(expected)} there"
        raise EngineError(
            f"{lora.subject} does not fit this {target.title} model: {key} is {list(found)}, and the "
            f"model {ours}.",
            remedy="Use a LoRA that was trained for this kind of model.",
        )
    if key in lora.tensors.integers:
        raise EngineError(
            f"{lora.subject} holds integers for {key}.", remedy="Use a LoRA that is not quantised."
        )
    if not lora.tensors[key].float().isfinite().all():
        raise EngineError(
            f"{lora.subject} is damaged: {key} holds NaN or infinity.", remedy="Download or save it again."
        )
    for part, rows in parts:
        yield part, Difference(lora.tensors, key, rows)


def is_for_other_inputs(lora: Lora, key: str, layer: str, factor: str, target: Target) -> bool:
    """Whether the tensor is the difference of Wan's first layer, and has another number of input channels.

    People use LoRAs for text to video on image to video, and the reverse. ComfyUI leaves this tensor out.
    """
    if factor != "diff" or target.find(layer) != WANS_FIRST_LAYER:
        return False
    found, expected = lora.tensors.shapes[key], target.shapes[f"{WANS_FIRST_LAYER}.weight"]
    return found != expected and (found[:1], found[2:]) == (expected[:1], expected[2:])


def _is_alike(found: Shape, expected: Shape) -> bool:
    """Whether two shapes are equal, but for the kernel of a 1x1 convolution, which is a linear layer too."""
    return found == expected or (found[:2] == expected[:2] and math.prod((*found[2:], *expected[2:])) == 1)
