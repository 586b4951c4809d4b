"""What the adapter must know of one class of the Forge family's diffusion transformers."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, Generic, TypeVar

import torch

from ..._models.bridge import Translation
from ..._models.call import Outputs
from ..._models.denoiser import DenoiserCall
from ..._models.dit import DiT
from ..._models.model import Model
from ..._weights.lazy import Weights

_Model = TypeVar("_Model", bound=DiT)


class Translator(ABC, Generic[_Model]):
    """Stands between the calls of the host's module and those of its engine."""

    family: ClassVar[str]
    class_path: ClassVar[str]
    methods: ClassVar[tuple[str, ...]] = ("forward",)
    """The method that an engine stands in for, under each name that a release has for it."""
    first_layer: ClassVar[str]
    translate: Callable[..., Translation]
    """Takes the module and that method's arguments. Any that it does not name sends the call to PyTorch."""

    def __init__(self, model: _Model) -> None:
        self.model = model

    @classmethod
    def method_of(cls, module_class: type) -> str:
        return next((name for name in cls.methods if hasattr(module_class, name)), cls.methods[0])

    @classmethod
    @abstractmethod
    def read(cls, module: Any, weights: Weights) -> Model | None:
        """Returns None for a model of another family that the host builds from the same class."""

    @abstractmethod
    def run(self, module: Any, call: DenoiserCall, dtype: torch.dtype) -> Outputs:
        """Has the module compute one of the architecture's examples, for a self-check."""
