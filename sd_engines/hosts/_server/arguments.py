"""Sorts the arguments of a module's `forward` into those that an engine takes, and those that rule it out."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from ..._base.errors import EngineError

_signature = functools.cache(inspect.signature)


def given_arguments(
    module: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], method: str = "forward"
) -> dict[str, Any]:
    """The call's arguments by name, with the entries of `attention_kwargs`, and without any that are None."""
    signature = _signature(getattr(type(module), method))
    # A decorator may take arguments that the signature does not show, as transformers' does `return_dict`.
    given = {name: value for name, value in kwargs.items() if name not in signature.parameters}
    try:
        bound = signature.bind(
            module, *args, **{name: kwargs[name] for name in kwargs.keys() - given}
        ).arguments
    except TypeError as error:
        raise EngineError(f"The call does not fit the model: {error}.") from error
    for name, value in list(bound.items())[1:]:
        parameter = signature.parameters[name]
        if name.endswith("attention_kwargs"):
            given |= value or {}
        elif not isinstance(value, bool) or value != parameter.default:
            given[name] = value
    return {name: value for name, value in given.items() if value is not None}


def taken_by(translate: Callable[..., object], given: Mapping[str, Any]) -> dict[str, Any]:
    parameters = _signature(getattr(translate, "__func__", translate)).parameters
    if others := [name for name, value in given.items() if name not in parameters and value is not False]:
        raise EngineError(f"The call passes {', '.join(others)}, which engines do not take.")
    needed = [name for name, each in parameters.items() if each.default is each.empty][2:]
    if missing := [name for name in needed if name not in given]:
        raise EngineError(f"The call passes no {missing[0]}.")
    return {name: value for name, value in given.items() if name in parameters}


def tensors_in(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(each)
