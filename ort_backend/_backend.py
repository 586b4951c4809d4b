"""Builds and loads ONNX Runtime engines. Such an engine is its graph, and if baked a file of weights."""

from collections.abc import Hashable
from pathlib import Path

import onnxruntime
import torch

from .._backends import Runner
from .._engine import GRAPH_VERSION, Engine, Recipe, WeightMode
from .._graphs.baking import write_baked
from .._model import Model
from .._precision import Precision
from .._progress import Progress
from ._cuda_layers import CudaLayers
from ._cuda_runner import CudaRunner
from ._graph_file import NEVER_REPLAYED
from ._layers import FusedLayers
from ._providers import open_provider
from ._runner import OrtRunner

_GRAPH_FILE = "model.onnx"
_TUNED_FOR_CUDA = 2
"""The first version of the graph that is written in `CudaLayers`."""


class OrtBackend:
    name = "ort"
    target: str | None = None
    graph_version = GRAPH_VERSION
    weight_modes: tuple[WeightMode, ...] = (WeightMode.INPUTS, WeightMode.BAKED)
    precisions: tuple[Precision, ...] = (Precision.FP32, Precision.FP16)

    def __init__(self, device: torch.device) -> None:
        self._provider = open_provider(device)
        self.device = self._provider.kind
        self.version: str = onnxruntime.__version__

    def build(self, model: Model, recipe: Recipe, folder: Path, progress: Progress) -> None:
        progress.report(0.1, "Writing the graph")
        shapes, precision, device = model.architecture.weight_shapes, recipe.precision, recipe.device
        layers = CudaLayers(shapes, precision) if device == "cuda" else FusedLayers(shapes, precision, device)
        graph = model.architecture.write(layers, recipe.upsampling)
        if not model.architecture.is_launch_bound:
            graph.metadata_props.add(key=NEVER_REPLAYED)
        if recipe.weights is WeightMode.BAKED:
            write_baked(graph, model.weights, folder / _GRAPH_FILE, progress)
        else:
            (folder / _GRAPH_FILE).write_bytes(graph.SerializeToString())

    def load(self, engine: Engine) -> Runner:
        path = engine.folder / _GRAPH_FILE
        if self.device == "cuda":
            return CudaRunner(path, self._provider, engine.recipe.graph_version >= _TUNED_FOR_CUDA)
        return OrtRunner(path, self._provider)

    def runner_key(self, engine: Engine) -> Hashable:
        if engine.recipe.weights is WeightMode.BAKED:
            return engine.folder, engine.files
        # The graph is dynamic in every axis, so engines that differ only in their profile are one file.
        return engine.files
