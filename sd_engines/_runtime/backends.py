"""What a back end must do, and how one is found."""

import errno
import importlib
import os
from collections.abc import Collection, Hashable, Mapping
from pathlib import Path
from types import ModuleType
from typing import NamedTuple, Protocol

import torch

from .._base.errors import EngineError, Unwritable, joined_error, one_line
from .._base.precision import Precision
from .._base.progress import Progress
from .._models.architecture import Architecture
from .._models.call import Outputs
from .._models.model import Model
from .._store.engine import Engine, Recipe, WeightMode
from .._weights.lazy import Weights


class Runner(Protocol):
    """An engine on a device. It raises `OutOfMemory` or `EngineError`, never its runtime's own errors."""

    def copied(self, weights: Weights) -> Collection[str]:
        """Names the weights that the runner would not read in place. Until `bind`, it has copied none."""

    def bind(self, weights: Weights) -> None:
        """Takes these weights for all later runs, in place of any earlier ones."""

    def run(self, inputs: Mapping[str, torch.Tensor]) -> Outputs:
        """Takes inputs of any float type, layout and device, and returns tensors of the caller's own."""

    def trim(self) -> None:
        """Gives back its scratch memory."""

    def unbind(self) -> None:
        """Gives back its scratch memory and its copies of weights. It can be bound again."""

    def close(self) -> None:
        """Gives all memory back."""


class Builder(Protocol):
    """A runtime that can build engines here, though perhaps not run them."""

    name: str
    version: str
    device: str
    """The kind of processor that its engines are built for: "cpu", "cuda" or "directml"."""
    target: str | None
    """The GPU that the engines are compiled for, if any. Such engines load only on this `version`."""
    graph_version: int
    precisions: tuple[Precision, ...]
    weight_modes: tuple[WeightMode, ...]

    def precisions_for(self, architecture: Architecture) -> tuple[Precision, ...]:
        """Returns those of the `precisions` in which it has kernels for all of this model's layers."""

    def build(self, model: Model, recipe: Recipe, folder: Path, progress: Progress) -> None:
        """Writes the engine's files into `folder`. Only a baked engine depends on the model's weights."""


class Backend(Builder, Protocol):
    """A runtime that is known to work on one torch device."""

    def load(self, engine: Engine) -> Runner: ...

    def runner_key(self, engine: Engine) -> Hashable:
        """Returns a key that engines share if they can use one runner, so that switching costs nothing.

        A runner that goes on using its engine's folder has that folder in its key.
        """


class Registration(NamedTuple):
    title: str
    package: str
    """The name of the package that has `open_backend(device) -> Backend`."""
    needs_gpu: bool = False
    builds_slowly: bool = False
    """Whether a build compiles kernels, which takes too long for a job to wait."""
    weak_in: tuple[Precision, ...] = ()
    """The precisions for which "auto" tries this back end last."""


BACKENDS = {
    # In fp32 it fuses no attention, so its memory grows with the square of an image's area.
    "trt": Registration(
        "TensorRT", "sd_engines.trt_backend", needs_gpu=True, builds_slowly=True, weak_in=(Precision.FP32,)
    ),
    "ort": Registration("ONNX Runtime", "sd_engines.ort_backend"),
}
"""The registry of back ends, in the order in which "auto" tries them."""


def backend_names(choice: str) -> list[str]:
    if choice == "auto":
        return list(BACKENDS)
    if not isinstance(choice, str) or choice not in BACKENDS:
        raise EngineError(f"There is no back end {choice!r}.", remedy=f"Use auto, {' or '.join(BACKENDS)}.")
    return [choice]


def open_backends(choice: str, device: torch.device) -> list[Backend]:
    """Returns the chosen back ends that work on `device`, best first, or raises if there are none."""
    backends, problems = [], []
    for name in backend_names(choice):
        try:
            backends.append(_package(name).open_backend(device))
        except EngineError as error:
            if choice == name or device.type == "cuda" or not BACKENDS[name].needs_gpu:
                problems.append(error)
    if not backends:
        raise joined_error(problems)
    return backends


def open_builder(gpu_arch: int) -> Builder:
    """Returns a builder for a GPU that this machine need not have."""
    builder: Builder = _package("trt").open_builder(gpu_arch)
    return builder


def require_disk_space(failure: str) -> None:
    """Raises `Unwritable` if a runtime failed on a full disk, which it reports only in its own text."""
    if os.strerror(errno.ENOSPC) in failure:
        raise Unwritable(
            f"A disk is full ({one_line(Exception(failure))}).",
            remedy="Make room for the engine store and the temporary folder, and try again.",
        )


def _package(name: str) -> ModuleType:
    try:
        return importlib.import_module(BACKENDS[name].package)
    except Exception as error:  # a broken native package can raise anything
        raise EngineError(
            f"{BACKENDS[name].title} does not import: {one_line(error)}.",
            remedy="Restart the WebUI so that its installer runs; elsewhere, run `sd-engines doctor`.",
        ) from error
