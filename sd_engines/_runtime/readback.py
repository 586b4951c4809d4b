"""Runs an engine's call and verifies it, with one read from the GPU.

Each read makes the host wait until the GPU is idle. So a call is launched on the assumption that it is like
the one before, and all that could disprove that is computed on the device and read with the check for NaN.
"""

import functools
from collections.abc import Callable, Iterable

import torch

from .._base.device import read_together
from .._base.errors import NotFinite
from .._base.precision import Precision
from .._base.profiles import CallShape
from .._graphs.guidance import is_paired, with_row_indices
from .._graphs.ports import Tensors
from .._models.architecture import Role
from .._models.call import ModelCall, Outputs
from .._store.engine import Engine
from .binding import Binding
from .router import Route

Run = Callable[[Tensors], Outputs]

Watch = Callable[[], Iterable[torch.Tensor]]
"""Looks for changes to a host's module while the GPU works.

It raises `ModuleChanged` for what it can see on the host, and returns a boolean tensor for each of the rest.
"""


class ModuleChanged(Exception):
    """The host's module has changed since its last call, so the engine's result must not be used."""


class Readback:
    def __init__(self, binding: Binding) -> None:
        self._binding = binding
        self._was_paired: dict[CallShape, bool] = {}
        """Whether to launch a call of this shape as guidance pairs, for the rest of the job."""
        self._has_read_in_job = False
        self._unread_sum: torch.Tensor | None = None
        """The sum of a ControlNet's outputs since its last read. Any NaN stays in it."""
        self._has_overflowed = False

    def begin_job(self) -> None:
        self._was_paired.clear()
        self._has_read_in_job = False

    def run(self, run: Run, call: ModelCall, route: Route, watch: Watch, finds_pairs: bool) -> Outputs:
        """Returns outputs of the caller's type and device. With `finds_pairs`, `run` finds guidance pairs."""
        binding = self._binding
        decides_pairs = binding.is_on_gpu and binding.model.architecture.shares_pairs and not finds_pairs
        paired = decides_pairs and route.takes_whole(call) and self._guess_paired(call)

        def run_piece(inputs: Tensors) -> Outputs:
            return run(with_row_indices(inputs, paired) if decides_pairs else inputs)

        results = route.run_in_pieces(run_piece, call)
        outputs = [x.to(call.lead.device, call.lead.dtype) for x in results]
        total = functools.reduce(torch.add, (x.sum(dtype=torch.float32) for x in outputs))
        changes = list(watch())
        unread = total if self._unread_sum is None else self._unread_sum + total
        if self._may_leave_unread(route.engine):
            self._unread_sum = unread
            return outputs

        still_paired = is_paired(call.inputs()) if paired else torch.tensor(True)
        total, unread, still_paired, *changes = read_together(total, unread, still_paired, *changes)
        self._has_read_in_job, self._unread_sum = True, None
        self._has_overflowed |= not unread.isfinite()
        if any(changes):
            raise ModuleChanged
        if not still_paired:
            self._was_paired[call.shape] = False
            return self.run(run, call, route, watch, finds_pairs)
        if not total.isfinite():
            raise _not_finite(call, route.engine)
        return outputs

    def _guess_paired(self, call: ModelCall) -> bool:
        """Guesses that a call is paired if the job's first of its shape was, which is read from the GPU."""
        if call.shape not in self._was_paired:
            self._was_paired[call.shape] = bool(is_paired(call.inputs()))
        return self._was_paired[call.shape]

    def _may_leave_unread(self, engine: Engine) -> bool:
        """Whether a ControlNet's check for NaN can be left to the denoiser, whose output the NaN would reach.

        That is too late for PyTorch to compute the residuals again. So this is only for an engine in the
        precision of the module's own weights, where PyTorch would overflow too, and that has never done so.
        """
        binding = self._binding
        if not (binding.is_on_gpu and engine.role is Role.CONTROLNET and self._has_read_in_job):
            return False
        own_dtype = next(iter(binding.model.weights.values())).dtype
        return own_dtype == engine.recipe.precision.dtype and not self._has_overflowed


def _not_finite(call: ModelCall, engine: Engine) -> NotFinite:
    if not all(x.isfinite().all() for name, x in call.inputs().items() if name.startswith("control.")):
        return NotFinite(
            "A ControlNet gave NaN, as when fp16 overflows.",
            remedy="Generate again; if it recurs, lower the ControlNet's weight, or use bf16 or fp32.",
        )
    if engine.recipe.precision is Precision.FP16:
        return NotFinite(
            f"Engine {engine.id} gave NaN, as when fp16 overflows.", remedy="Use bf16 or fp32 for this model."
        )
    return NotFinite(
        f"Engine {engine.id} gave NaN.", remedy="Look for NaN in the inputs and in the checkpoint."
    )
