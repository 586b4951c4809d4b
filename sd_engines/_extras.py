"""Packages that only some commands need."""

import importlib

from ._errors import EngineError, one_line


def require_extra(extra: str, module: str, purpose: str) -> None:
    try:
        importlib.import_module(module)
    except Exception as error:  # a package beside the wrong release of another can raise anything
        raise EngineError(
            f"{purpose} needs the package {module}, which does not import ({one_line(error, 120)}). "
            f'Run `pip install ".[{extra}]"` in the folder of SD Engines.'
        ) from error
