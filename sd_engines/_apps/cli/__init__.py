"""Runs the `sd-engines` command and sets its exit status. torch is imported after the arguments parse."""

import importlib
import io
import os
import sys
import warnings
from collections.abc import Callable, Sequence

from ..._base.errors import EngineError, one_line
from ..._install import activate
from .arguments import make_parser

_USER_ERROR = 2
_INTERRUPTED = 130
_BROKEN_PIPE = 141
_MODULES = {"list": "engines", "remove": "engines"}
"""The module of each command that is not in a module of its own name."""


def main(argv: Sequence[str] | None = None) -> int:
    arguments = vars(make_parser().parse_args(argv))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name may lie outside the terminal's encoding
    # This is the libraries' advice to programmers, and some give it as they are imported.
    warnings.simplefilter("ignore", FutureWarning)
    try:
        status = _command(arguments.pop("command"))(**arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # as after `head`. Python would flush, and fail, once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _BROKEN_PIPE
    except EngineError as error:
        print(f"sd-engines: {error}", file=sys.stderr)
        return _USER_ERROR
    except KeyboardInterrupt:
        print("sd-engines: Interrupted.", file=sys.stderr)
        return _INTERRUPTED
    return status


def _command(name: str) -> Callable[..., int]:
    if name != "doctor":  # which reports on this step
        activate()  # under a WebUI's Python, the runtimes are the extension's own
    try:
        module = importlib.import_module(f".{_MODULES.get(name, name)}", __package__)
    except (ImportError, OSError) as error:
        raise EngineError(
            f"A package does not import: {one_line(error)}.", remedy="Run `sd-engines doctor`."
        ) from error
    command: Callable[..., int] = getattr(module, f"{name}_command")
    return command
