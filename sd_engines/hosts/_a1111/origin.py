"""Tells which extension's function a patch is."""

from typing import Any


def is_function(function: Any, module: str, *names: str) -> bool:
    """Whether the module of that name defines this function, or method, under one of those names.

    It goes by the function's globals and code, since a wrapper copies neither.
    """
    is_there = getattr(function, "__globals__", {}).get("__name__") == module
    return is_there and function.__code__.co_name in names
