"""Builds and loads ONNX Runtime engines. Such an engine is its graph, and if baked a file of weights."""

import contextlib
from collections.abc import Hashable, Iterator
from dataclasses import replace
from pathlib import Path

import onnxruntime
import torch

from .._base.precision import Precision
from .._base.progress import Progress
from .._graphs.baking import write_baked
from .._graphs.layers import Layers
from .._models.architecture import Architecture
from .._models.model import Model
from .._runtime.backends import Runner
from .._runtime.engine_graphs import joined, stems, write_graphs
from .._store.engine import GRAPH_VERSION, Engine, Recipe, WeightMode
from ._cuda_layers import CudaLayers
from ._cuda_runner import CudaRunner
from ._directml_runner import open_stages
from ._dynamic_layers import DynamicLayers
from ._graph_file import NEVER_REPLAYED
from ._integer_layers import IntegerLayers
from ._layers import FusedLayers
from ._providers import open_provider
from ._runner import OrtRunner

_TUNED_FOR_CUDA = 2
"""The first version of the graph that is written in `CudaLayers`."""


class OrtBackend:
    name = "ort"
    target: str | None = None
    graph_version = GRAPH_VERSION
    weight_modes: tuple[WeightMode, ...] = (WeightMode.INPUTS, WeightMode.BAKED)

    def __init__(self, device: torch.device) -> None:
        self._provider = open_provider(device)
        self.device = self._provider.kind
        self.precisions: tuple[Precision, ...] = (Precision.FP32, Precision.FP16)
        if self.device == "cpu":
            self.precisions += (Precision.INT8,)
        if self._provider.has_bf16:
            self.precisions += (Precision.BF16,)
        self.version: str = onnxruntime.__version__

    def precisions_for(self, architecture: Architecture) -> tuple[Precision, ...]:
        """The kernels for channels-last convolutions and group norms take no bf16."""
        lacking = Precision.BF16 if architecture.is_convolutional else None
        return tuple(each for each in self.precisions if each is not lacking)

    def build(self, model: Model, recipe: Recipe, folder: Path, progress: Progress) -> None:
        progress.report(0.1, "Writing the graph")
        for stem, graph in write_graphs(model, recipe, lambda: _layers(model, recipe)):
            if not model.architecture.is_launch_bound:
                graph.metadata_props.add(key=NEVER_REPLAYED)
            if recipe.weights is WeightMode.BAKED:
                write_baked(graph, model.weights, folder / f"{stem}.onnx", progress)
            else:
                (folder / f"{stem}.onnx").write_bytes(graph.SerializeToString())

    def load(self, engine: Engine) -> Runner:
        paths = [engine.folder / f"{stem}.onnx" for stem in stems(engine)]
        if self.device == "cuda":
            is_tuned = engine.recipe.graph_version >= _TUNED_FOR_CUDA
            return joined(engine, [CudaRunner(path, self._provider, is_tuned) for path in paths])
        if self.device == "directml":
            return joined(engine, open_stages(paths, self._provider))
        return joined(engine, [OrtRunner(path, self._provider) for path in paths])

    @contextlib.contextmanager
    def logging_to(self, folder: Path) -> Iterator[None]:
        """Makes the engines that load inside the block log the time of each node."""
        usual, self._provider = self._provider, replace(self._provider, log_folder=folder)
        try:
            yield
        finally:
            self._provider = usual

    def runner_key(self, engine: Engine) -> Hashable:
        if engine.recipe.weights is WeightMode.BAKED:
            return engine.folder, engine.files
        # The graph is dynamic in every axis, so engines that differ only in their profile are one file.
        return engine.files


def _layers(model: Model, recipe: Recipe) -> Layers:
    shapes, precision = model.weights.shapes, recipe.precision
    if precision.is_quantised:
        return IntegerLayers(shapes) if recipe.weights is WeightMode.BAKED else DynamicLayers(shapes)
    return (
        CudaLayers(shapes, precision)
        if recipe.device == "cuda"
        else FusedLayers(shapes, precision, recipe.device)
    )
