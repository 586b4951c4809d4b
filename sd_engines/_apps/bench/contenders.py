"""The ways of running a model that the benchmark compares with eager PyTorch, and their order."""

from collections.abc import Collection
from typing import NamedTuple

from ..._base.errors import EngineError
from ..._base.precision import Precision
from ..._runtime.backends import BACKENDS, backend_names
from ..._runtime.binding import Binding
from ..._runtime.step_cache.schedule import Schedule
from ..._store.engine import WeightMode

_WEIGHT_TITLES = {WeightMode.INPUTS: "", WeightMode.REFIT: ", refit", WeightMode.BAKED: ", weights baked in"}


class Contender(NamedTuple):
    """One way to run the model."""

    name: str
    title: str
    backend: str | None = None
    weights: WeightMode | None = None
    precision: Precision | None = None
    """The quantised precision, or None for an engine that computes in floats."""

    def with_cache(self, schedule: Schedule) -> "Contender":
        return self._replace(name=f"{self.name}+{schedule.name}", title=f"{self.title} + {schedule.name}")


def _engine(backend: str, weights: WeightMode) -> Contender:
    name = backend if weights is WeightMode.INPUTS else f"{backend}-{weights.value}"
    return Contender(name, BACKENDS[backend].title + _WEIGHT_TITLES[weights], backend, weights)


def _quantised(backend: str, precision: Precision, weights: WeightMode) -> Contender:
    name = f"{backend}-{precision}" + "-baked" * (weights is WeightMode.BAKED)
    title = f"{BACKENDS[backend].title}, {precision.value.upper()}{_WEIGHT_TITLES[weights]}"
    return Contender(name, title, backend, weights, precision)


EAGER = Contender("eager", "Eager PyTorch")
COMPILE = Contender("compile", "torch.compile")
_DEFAULTS = (*(_engine(backend, weights) for weights in WeightMode for backend in BACKENDS), COMPILE)
TRACED = Contender("traced", "Traced export")
OPENVINO = Contender("openvino", "OpenVINO")
OPENVINO_DEFAULT = Contender("openvino-default", "OpenVINO as installed")
BF16 = Contender("bf16", "PyTorch in bf16")
SD_CPP = Contender("sd-cpp", "stable-diffusion.cpp")
"""It has no way to run a single step, so only whole images are timed."""
_QUANTISED = tuple(
    _quantised(backend, precision, weights)
    for weights in (WeightMode.INPUTS, WeightMode.BAKED)
    for backend, precision in (*((each, Precision.INT8) for each in BACKENDS), ("trt", Precision.FP8))
)
_BY_NAME_ONLY = (*_QUANTISED, TRACED, OPENVINO, OPENVINO_DEFAULT, BF16, SD_CPP)
"""The contenders that run only when they are named, because most take minutes to build."""


def default_contenders(binding: Binding, backend: str = "auto") -> list[Contender]:
    """Lists the default contenders. A back end that does not work here gets one, so the result says why."""

    def weight_modes(name: str) -> Collection[WeightMode]:
        return binding.backends[name].weight_modes if name in binding.backends else [WeightMode.INPUTS]

    asked = backend_names(backend)
    return [
        each
        for each in _DEFAULTS
        if each.backend is None or (each.backend in asked and each.weights in weight_modes(each.backend))
    ]


def tab_contenders(binding: Binding, with_compile: bool) -> list[Contender]:
    """Lists the default contenders, without a back end that needs a GPU when the model is on the CPU."""

    def is_wanted(contender: Contender) -> bool:
        if contender.backend is None:
            return with_compile
        return binding.device.type != "cpu" or not BACKENDS[contender.backend].needs_gpu

    return list(filter(is_wanted, default_contenders(binding)))


def quantised_in(precision: Precision, binding: Binding) -> Contender:
    """Picks the best working back end with this precision, or else one whose result will say why not."""
    known = [each for each in _QUANTISED if each.precision is precision]
    return next((each for each in known if each.backend in binding.backends), known[0])


def in_order(contenders: Collection[Contender], precision: Precision) -> list[Contender]:
    """Sorts contenders into the order in which they run.

    The engine that a plain export gives is first, since a process has only one peak of memory.
    `torch.compile` is last, since the compiler stays in memory.
    """

    def place(contender: Contender) -> tuple[int, bool, bool, bool]:
        is_weak = contender.backend is not None and precision in BACKENDS[contender.backend].weak_in
        return (
            [*WeightMode, None].index(contender.weights),
            bool(contender.precision),
            is_weak,
            contender == COMPILE,
        )

    return sorted(contenders, key=place)


def named(names: Collection[str], backend: str = "auto") -> list[Contender]:
    """Looks contenders up by name. Eager PyTorch always runs, and is not in the list."""
    known = [each for each in (*_DEFAULTS, *_BY_NAME_ONLY) if each.backend in (None, *backend_names(backend))]
    if unknown := set(names) - {each.name for each in (EAGER, *known)}:
        scope = "" if backend == "auto" else f" with --backend {backend}"
        choices = ", ".join(each.name for each in known)
        raise EngineError(
            f"There is no contender {min(unknown)!r}{scope}.", remedy=f"Choose among: {choices}."
        )
    chosen = [each for each in known if each.name in names]
    if not any(each.backend for each in chosen):
        raise EngineError("None of the contenders is an engine.", remedy=f"Add one, such as {known[0].name}.")
    return chosen
