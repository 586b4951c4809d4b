"""The number formats that an engine can compute in."""

import enum

import torch

from ._errors import EngineError


class Precision(str, enum.Enum):
    FP32 = "fp32"
    FP16 = "fp16"
    BF16 = "bf16"

    def __str__(self) -> str:
        return self.value

    @property
    def dtype(self) -> torch.dtype:
        return {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}[self.value]

    @classmethod
    def parse(cls, name: str) -> "Precision | None":
        """The named precision, or None for "auto"."""
        if name == "auto":
            return None
        try:
            return cls(name)
        except ValueError:
            raise EngineError(f"There is no precision {name!r}. Use auto, fp32, fp16 or bf16.") from None
