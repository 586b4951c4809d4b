"""The bridge between an architecture and its module in diffusers or transformers."""

import itertools
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from .._base.errors import EngineError, one_line
from .._weights.validation import MAX_TENSORS, require_within
from .call import ModelCall, Outputs

_A = TypeVar("_A")
_M = TypeVar("_M", bound=torch.nn.Module)

Encode = Callable[[Callable[[torch.Tensor], torch.Tensor], torch.Tensor, torch.Tensor], torch.Tensor]
"""Takes an encoder, a control image and a tensor of the wanted type and device. It may cache the result."""


class Translation(NamedTuple):
    """A pipeline's call to its module, as an engine takes it."""

    call: ModelCall
    finish: Callable[[Outputs], object]
    """Turns the engine's outputs into what the module would have returned."""
    further_calls: Sequence[ModelCall] = ()
    """The calls for rows that cannot share a batch with `call`. Their outputs follow its own, in order."""


class Bridge(ABC, Generic[_A]):
    """Builds and runs the library's module for one architecture, and translates a pipeline's calls to it."""

    translate: Callable[..., Translation]
    """Takes the module, and by name those arguments of its `forward` that the graph reproduces."""

    def __init__(self, model: _A) -> None:
        self.model = model

    @abstractmethod
    def build_module(self, weights: Mapping[str, torch.Tensor]) -> torch.nn.Module:
        """Builds the module around these very tensors."""

    @abstractmethod
    def run_module(self, module: Any, call: Any, dtype: torch.dtype) -> Outputs:
        """Runs the module in `dtype` on one of the architecture's examples, with that call's options."""

    def with_hints_encoded(self, module: Any, arguments: dict[str, Any], encode: Encode) -> dict[str, Any]:
        """Returns a ControlNet's arguments for `translate`, after the part that PyTorch computes."""
        return arguments

    @property
    def has_own_code(self) -> bool:
        """Whether the module's class comes with the model, from outside diffusers and transformers."""
        return False


def on_meta_device(make: Callable[[], _M]) -> _M:
    """Builds a module on the meta device, so that its tensors have shapes and no values."""
    count, thread = itertools.count(), threading.get_ident()

    def limit(*_: object) -> None:
        if threading.get_ident() == thread:
            require_within("The model that the config describes", next(count), MAX_TENSORS, "tensors")

    try:
        with torch.device("meta"), torch.nn.modules.module.register_module_parameter_registration_hook(limit):
            return make()
    except EngineError:
        raise
    except Exception as error:  # a bad config can make a constructor raise anything
        raise EngineError(
            f"The model's own library cannot build its architecture ({one_line(error)}).",
            remedy="Restore its config.json, or update diffusers.",
        ) from error


def with_weights(module: _M, tensors: Mapping[str, torch.Tensor]) -> _M:
    """Gives a module on the meta device these very tensors, without copying them."""
    if {name: x.shape for name, x in tensors.items()} != {n: x.shape for n, x in module.state_dict().items()}:
        raise EngineError("The model's own library cannot build its architecture.")
    module.load_state_dict(tensors, assign=True)
    return module
