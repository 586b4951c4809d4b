"""What the node must know of one class of ComfyUI's models."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch

from ..._models.bridge import Translation
from ..._models.call import Outputs
from ..._models.model import Model
from ..._weights.lazy import Weights
from .._server.server import ModuleServer


class Translator(ABC):
    """Stands between a model's calls and its engine's. An instance lasts for one job."""

    class_path: ClassVar[str]
    noun: ClassVar[str] = "transformer"
    method: ClassVar[str] = "_forward"
    """The method that lies beneath ComfyUI's wrappers."""
    mark: ClassVar[str] = "forward"
    """An attribute that tells this family from others of the same class."""
    settings: ClassVar[Mapping[str, object]] = {}
    """What the graph takes for granted of the model's `unet_config`. None also stands for a missing key."""
    translate: Callable[..., Translation]
    """Takes the module and the arguments of `method`. Any that it does not name sends the call to PyTorch."""

    def __init__(self, server: ModuleServer) -> None:
        self.server = server

    @property
    def architecture(self) -> Any:
        return self.server.binding.model.architecture

    @classmethod
    @abstractmethod
    def read(cls, module: Any, weights: Weights) -> Model | None:
        """Returns None for a model of another family that ComfyUI builds from the same class."""

    @classmethod
    @abstractmethod
    def run(cls, module: Any, model: Any, call: Any, dtype: torch.dtype) -> Outputs:
        """Has the module compute an engine's call, for a self-check. `model` is its architecture."""
