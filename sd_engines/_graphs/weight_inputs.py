"""The graph inputs that are weights. Such an input's name says how it is made from a model's tensors."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, cast

import torch

from .._base.precision import Precision
from .._weights.quantised import QuantisedWeight, Storage, Stored, as_floats

WEIGHT_PREFIX = "weight:"

Form = Literal[
    "",
    "channels_last",
    "interleaved",
    "first_rows",
    "last_rows",
    "columns",
    "first_columns",
    "last_columns",
    "taps",
    "row_scales",
    "bytes",
]


@dataclass(frozen=True)
class WeightInput:
    sources: tuple[str, ...]
    form: Form = ""
    groups: int = 1
    """Interleaved matrices take turns in this many groups of rows: for attention, one for each head."""
    storage: Storage | None = None
    """The form in which the graph takes the weight, if that is quantised. Any other is converted."""

    @property
    def name(self) -> str:
        derivation = f"{self.form}:{self.groups}:" if self.form or self.storage else ""
        storage = f"{self.storage.precision}:{self.storage.group}:" if self.storage else ""
        return f"{WEIGHT_PREFIX}{derivation}{storage}{'+'.join(self.sources)}"

    @classmethod
    def parse(cls, name: str) -> "WeightInput":
        *derivation, sources = name.removeprefix(WEIGHT_PREFIX).split(":")
        form, groups, *quantised = derivation or ("", "1")
        storage = Storage(Precision(quantised[0]), int(quantised[1])) if quantised else None
        return cls(tuple(sources.split("+")), cast(Form, form), int(groups), storage)

    @property
    def is_a_view(self) -> bool:
        """Whether the input can be derived without allocating memory, from a source of its own storage."""
        return self.form in ("", "channels_last", "first_rows", "last_rows", "bytes")

    def derive(self, tensors: Mapping[str, Stored]) -> torch.Tensor:
        """Computes the input from the model's tensors, on their device."""
        if self.storage is None:
            return self._arranged([as_floats(tensors[name]) for name in self.sources])
        weight = QuantisedWeight.of(tensors[self.sources[0]], self.storage)
        if self.form == "row_scales":
            return weight.row_scales
        return weight.values.view(torch.int8) if self.form == "bytes" else self._arranged([weight.values])

    def _arranged(self, sources: list[torch.Tensor]) -> torch.Tensor:
        if self.form == "interleaved":
            # A LoRA may have widened some. torch does not promote fp8, and old releases cannot join it.
            if len({x.dtype for x in sources}) > 1 or sources[0].element_size() == 1:
                sources = [x.float() for x in sources]
            return torch.cat([x.detach().unflatten(0, (self.groups, -1)) for x in sources], 1).flatten(0, 1)
        if self.form in ("first_rows", "last_rows"):
            return sources[0].detach().chunk(2)[self.form == "last_rows"]
        if self.form == "taps":  # columns for each of a filter's pixels, in reading order
            return sources[0].detach().permute(1, 2, 3, 0).flatten(1)
        if self.form in ("first_columns", "last_columns"):
            return sources[0].detach().chunk(2)[self.form == "last_columns"].T
        if self.form == "columns":  # one for each output, with a filter's channels innermost
            return sources[0].detach().movedim(1, -1).flatten(1).T
        return sources[0].detach().permute(0, 2, 3, 1) if self.form else sources[0]
