"""Builds another library's module without drawing or allocating its weights."""

from collections.abc import Callable, Mapping
from typing import TypeVar

import torch

from ._errors import EngineError, one_line

_M = TypeVar("_M", bound=torch.nn.Module)


def blank(make: Callable[[], _M]) -> _M:
    """Its tensors have shapes and no values."""
    try:
        with torch.device("meta"):
            return make()
    except (IndexError, KeyError, TypeError, ValueError, ZeroDivisionError) as error:
        raise EngineError(
            f"The model's own library cannot build its architecture ({one_line(error)}). "
            "Restore its config.json, or update diffusers."
        ) from error


def filled(module: _M, tensors: Mapping[str, torch.Tensor]) -> _M:
    """A blank module that now holds these very tensors."""
    if {name: x.shape for name, x in tensors.items()} != {n: x.shape for n, x in module.state_dict().items()}:
        raise EngineError("The model's own library cannot build its architecture.")
    module.load_state_dict(tensors, assign=True)
    return module
