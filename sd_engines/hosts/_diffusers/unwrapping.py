"""Finds the model inside a wrapper, and keeps torch's compiler from tracing into an engine."""

from collections.abc import MutableMapping, Set
from typing import Any

import torch

_SET_ASIDE = "_sd_engines_set_aside"
_COMPILED_METHODS = ("forward", "encode", "decode")


def innermost(module: torch.nn.Module) -> torch.nn.Module:
    """The model inside any wrappers of torch's or PEFT's. They pass calls on to it, so they can stay."""
    if "_orig_mod" in module._modules:
        return innermost(module.get_submodule("_orig_mod"))
    if isinstance(module, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        return innermost(module.module)
    if base_of := getattr(type(module), "get_base_model", None):  # PEFT's
        return innermost(base_of(module))
    return module


def plain_layer(layer: torch.nn.Module) -> torch.nn.Module:
    """The layer inside any such wrappers, and inside a LoRA's."""
    inner = innermost(layer)
    return inner._modules.get("base_layer") or inner


def plain_name(name: str) -> str:
    """The name that a layer or a tensor has without `torch.compile`."""
    return name.replace("._orig_mod", "").removeprefix("_orig_mod.")


def set_compilation_aside(pipe: Any, hooked: Set[torch.nn.Module]) -> None:
    """Undoes `torch.compile`, since a module that must be one graph would raise an error at our hook."""
    changes: list[tuple[MutableMapping[str, Any], str, object, object]] = []

    def change(table: MutableMapping[str, Any], name: str, new: object) -> None:
        changes.append((table, name, table[name], new))
        if new is None:
            del table[name]
        else:
            table[name] = new

    def unwrap(table: MutableMapping[str, Any]) -> None:
        for name, value in list(table.items()):
            if not isinstance(value, torch.nn.Module) or hooked.isdisjoint(value.modules()):
                continue
            if (module := getattr(value, "_orig_mod", value)) is not value:
                change(table, name, module)
            attributes = vars(module)
            if attributes.get("_compiled_call_impl"):
                change(attributes, "_compiled_call_impl", None)
            for method in _COMPILED_METHODS:
                if hasattr(attributes.get(method), "_torchdynamo_orig_callable"):
                    change(attributes, method, None)
            unwrap(module._modules)

    unwrap(vars(pipe))
    if changes:
        vars(pipe).setdefault(_SET_ASIDE, []).extend(changes)


def compile_again(pipe: Any) -> None:
    """Puts back what `set_compilation_aside` removed, unless it has been replaced in the meantime."""
    for table, name, old, new in reversed(vars(pipe).pop(_SET_ASIDE, [])):
        if table.get(name) is new:
            table[name] = old
