"""What a back end must do, and how one is found."""

import importlib
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import NamedTuple, Protocol

import torch

from ._engine import Engine, Recipe
from ._errors import EngineError, one_line
from ._precision import Precision
from ._progress import Progress
from ._unet.architecture import Architecture
from ._weights.lazy import Weights


class Runner(Protocol):
    """An engine on a device. It raises `OutOfMemory` or `EngineError`, never its runtime's own errors."""

    def bind(self, weights: Weights) -> None:
        """Takes these weights for all later runs, in place of any earlier ones."""

    def run(self, inputs: Mapping[str, torch.Tensor]) -> torch.Tensor:
        """Takes inputs of any float type, layout and device, and returns a tensor of the caller's own."""

    def trim(self) -> None:
        """Gives back what the next run can quickly make again: scratch memory and converted weights."""

    def close(self) -> None:
        """Gives all memory back."""


class Backend(Protocol):
    """A runtime that is known to work on one torch device."""

    name: str
    version: str
    device: str
    """The kind of processor that its engines are built for: "cpu", "cuda" or "directml"."""
    graph_version: int
    precisions: tuple[Precision, ...]

    def build(self, architecture: Architecture, recipe: Recipe, folder: Path, progress: Progress) -> None:
        """Writes the engine's files into `folder`."""

    def load(self, engine: Engine) -> Runner: ...

    def runner_key(self, engine: Engine) -> Hashable:
        """Engines with equal keys can use one runner, so that changing between them costs nothing."""


class Registration(NamedTuple):
    title: str
    package: str
    """Has `open_backend(device) -> Backend`."""
    remedy: str


BACKENDS = {
    "ort": Registration("ONNX Runtime", "sd_engines.ort_backend", "pip install onnx onnxruntime"),
}
"""In the order in which "auto" tries them."""


def backend_names(choice: str) -> list[str]:
    if choice == "auto":
        return list(BACKENDS)
    if choice not in BACKENDS:
        raise EngineError(
            f"There is no back end {choice!r} in this release. Use auto or {', '.join(BACKENDS)}."
        )
    return [choice]


def open_backends(choice: str, device: torch.device) -> list[Backend]:
    """The chosen back ends that work on `device`, best first. Never empty."""
    backends, problems = [], []
    for name in backend_names(choice):
        try:
            backends.append(_open(BACKENDS[name], device))
        except EngineError as error:
            problems.append(str(error))
    if not backends:
        raise EngineError(" ".join(problems))
    return backends


def _open(registration: Registration, device: torch.device) -> Backend:
    try:
        package = importlib.import_module(registration.package)
    except Exception as error:  # a broken native package can raise anything
        raise EngineError(
            f"{registration.title} does not import: {one_line(error)}. "
            f"Restart the WebUI so that its installer runs; elsewhere, run `{registration.remedy}`."
        ) from error
    backend: Backend = package.open_backend(device)
    return backend
