"""Builds and loads ONNX Runtime engines. Such an engine is just its graph."""

from collections.abc import Hashable
from pathlib import Path

import onnxruntime
import torch

from .._backends import Runner
from .._engine import Engine, Recipe
from .._precision import Precision
from .._progress import Progress
from .._unet.architecture import Architecture
from .._unet.graph import write_unet
from ._layers import FusedLayers
from ._providers import open_provider
from ._runner import OrtRunner

_GRAPH_FILE = "model.onnx"


class OrtBackend:
    name = "ort"
    graph_version = 1
    precisions: tuple[Precision, ...] = (Precision.FP32, Precision.FP16)

    def __init__(self, device: torch.device) -> None:
        self._provider = open_provider(device)
        self.device = self._provider.kind
        self.version: str = onnxruntime.__version__

    def build(self, architecture: Architecture, recipe: Recipe, folder: Path, progress: Progress) -> None:
        progress.report(0.1, "Writing the graph")
        layers = FusedLayers(architecture.weight_shapes, recipe.precision, recipe.device)
        graph = write_unet(architecture, layers, recipe.upsampling)
        (folder / _GRAPH_FILE).write_bytes(graph.SerializeToString())

    def load(self, engine: Engine) -> Runner:
        return OrtRunner((engine.folder / _GRAPH_FILE).read_bytes(), self._provider)

    def runner_key(self, engine: Engine) -> Hashable:
        # The graph is dynamic in every axis, so engines that differ only in their profile are one file.
        return engine.files
