"""Lends a pipeline's own module to an engine's self-check."""

from collections.abc import Callable
from dataclasses import replace

import torch

from ..._architecture import Architecture
from ..._call import Call, Outputs
from ..._check import Unchecked
from ..._errors import EngineError, OutOfMemory, one_line
from ..._machine import torch_memory_errors
from ..._reference import Reference, library_reference
from .._hints import taken_as_encoded
from . import loras

Run = Callable[[Call], Outputs]


class Checking:
    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module
        self.is_under_way = False
        """The module's calls are then the check's own, which no engine may serve."""

    def reference(self, architecture: Architecture, lora_scale: float) -> Reference:
        plain = library_reference(architecture, self._module)
        run, run_widened = (self._on_pytorch(each, lora_scale) for each in (plain.run, plain.run_widened))
        return replace(plain, run=run, run_widened=run_widened)

    def _on_pytorch(self, run: Run, lora_scale: float) -> Run:
        def checking(call: Call) -> Outputs:
            self.is_under_way = True
            try:
                with (
                    torch_memory_errors(),
                    taken_as_encoded(self._module),
                    loras.scaled(self._module, lora_scale),
                ):
                    return run(call)
            except OutOfMemory:
                raise
            except (EngineError, RuntimeError) as error:
                raise Unchecked(f"PyTorch could not run the model ({one_line(error, 120)})") from error
            finally:
                self.is_under_way = False

        return checking
