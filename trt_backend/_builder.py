"""Builds TensorRT engines. Such an engine is a plan, and the weight-free graph that tells its inputs."""

import logging
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

import onnx

from .._base.errors import BuildFailed
from .._base.precision import FLOATS, Precision
from .._base.progress import Progress, SubProgress
from .._graphs.baking import write_baked
from .._graphs.ports import Ports, Sizes
from .._install.editions import RTX
from .._models.architecture import Architecture
from .._models.model import Model, random_model
from .._runtime.backends import require_disk_space
from .._runtime.engine_graphs import write_graphs
from .._store.engine import GRAPH_VERSION, Recipe, WeightMode
from . import _build_log, _process
from ._bindings import TensorRt, find
from ._child import BuildSpec, Shapes
from ._dynamic_layers import DynamicLayers
from ._layers import TrtLayers
from ._quantised_layers import QuantisedLayers

_log = logging.getLogger(__name__)

_MOST_WARNINGS = 8
UNUSED_INPUT = re.compile("Unused Input: |is unused or used only at compile-time")
"""The expected warnings: a stage may ignore the call's first input, and SD3 has unused weights."""
_TURING, _ADA = 75, 89
_FIRST_FRACTION, _LAST_FRACTION = 0.1, 0.8


class TrtBuilder:
    name = "trt"
    device = "cuda"
    graph_version = GRAPH_VERSION
    weight_modes: tuple[WeightMode, ...] = (WeightMode.INPUTS, WeightMode.BAKED)

    def __init__(self, trt: TensorRt, gpu_arch: int, gpu_index: int | None = None) -> None:
        self.version = trt.version
        self.target: str | None = f"sm{gpu_arch}"
        self.precisions = _precisions(trt, gpu_arch)
        self._trt = trt
        self._gpu_arch = gpu_arch
        self._gpu_index = gpu_index

    def precisions_for(self, architecture: Architecture) -> tuple[Precision, ...]:
        return self.precisions

    def build(self, model: Model, recipe: Recipe, folder: Path, progress: Progress) -> None:
        progress.report(_FIRST_FRACTION, "Writing the graph")
        graphs = dict(write_graphs(model, recipe, lambda: _layers(model, recipe, self.precisions)))
        start, nodes = _FIRST_FRACTION, sum(len(graph.graph.node) for graph in graphs.values())
        for stem, graph in graphs.items():
            end = start + len(graph.graph.node) / nodes * (_LAST_FRACTION - _FIRST_FRACTION)
            self._build_plan(graph, model, recipe, folder / f"{stem}.onnx", SubProgress(progress, start, end))
            start = end

    def _build_plan(
        self, graph: onnx.ModelProto, model: Model, recipe: Recipe, path: Path, progress: Progress
    ) -> None:
        path.write_bytes(graph.SerializeToString())
        architecture, ports = model.architecture, Ports(graph)
        with tempfile.TemporaryDirectory(dir=path.parent.parent, ignore_cleanup_errors=True) as scratch:
            self.compile(
                _graph_to_build(graph, model, recipe.weights, Path(scratch, path.name), progress),
                path.with_suffix(".plan"),
                [
                    _profile(ports, architecture.limits.corners(span))
                    for span in architecture.limits.spans(recipe.profile)
                ],
                progress,
                channels_last_inputs(ports),
                [port.name for port in ports.weights.values()] if recipe.refit else [],
            )

    def compile(
        self,
        graph: Path,
        plan: Path,
        profiles: list[Shapes],
        progress: Progress,
        channels_last: Sequence[str] = (),
        refittable: Sequence[str] = (),
    ) -> None:
        """Builds a plan from any ONNX file, and shows the builder's warnings."""
        spec = BuildSpec(
            self._trt.module_name,
            self._gpu_arch,
            str(graph),
            str(plan),
            profiles,
            list(channels_last),
            list(refittable),
            _build_log.is_wanted(),
        )
        _build_log.write(f"{_build_log.HEADING}{plan.name} ({self.version}, {self.target})")
        result = _process.run(spec, self._gpu_index, lambda fraction: progress.report(fraction, "Building"))
        if result.error:
            log = "".join(f"\n  {line}" for line in result.log_tail)
            require_disk_space(result.error + log)
            raise BuildFailed(
                f"TensorRT {self.version} could not build the engine: {result.error.rstrip('.')}.",
                remedy="Close other programs to free memory, choose a narrower preset or another precision, "
                "or use ONNX Runtime." + (log and f" Its log ends:{log}"),
            )
        _show(result.warnings)


def channels_last_inputs(ports: Ports) -> list[str]:
    return [port.name for weight, port in ports.weights.items() if weight.form == "channels_last"]


def _show(warnings: list[str]) -> None:
    distinct = [warning for warning in dict.fromkeys(warnings) if not UNUSED_INPUT.search(warning)]
    for warning in distinct[:_MOST_WARNINGS]:
        _log.warning("TensorRT's builder warns: %s", warning)
    if hidden := distinct[_MOST_WARNINGS:]:
        _log.warning("It gave %d more warnings. `sd-engines export --build-log` keeps them all.", len(hidden))


def open_builder(gpu_arch: int) -> TrtBuilder:
    """Returns a builder for a GPU that need not be here, which only TensorRT-RTX can be."""
    return TrtBuilder(find(gpu_arch, RTX), gpu_arch)


def _precisions(trt: TensorRt, gpu_arch: int) -> tuple[Precision, ...]:
    if gpu_arch > _TURING:
        return tuple(Precision) if gpu_arch >= _ADA else (*FLOATS, Precision.INT8)
    # Turing has no bf16, and there TensorRT-RTX gives zeros for fp32 products of dynamic shape.
    return (Precision.FP16,) if trt.is_rtx else (Precision.FP32, Precision.FP16, Precision.INT8)


def _layers(model: Model, recipe: Recipe, offered: tuple[Precision, ...]) -> TrtLayers:
    shapes, precision, are_inputs = (
        model.weights.shapes,
        recipe.precision,
        recipe.weights is WeightMode.INPUTS,
    )
    if precision.is_quantised:
        kind = DynamicLayers if are_inputs else QuantisedLayers
        layers: TrtLayers = kind(shapes, precision, model.architecture.gpu_precision(offered))
    else:
        layers = TrtLayers(shapes, precision, are_inputs)
    layers.has_fp8 = Precision.FP8 in offered
    return layers


def _graph_to_build(
    graph: onnx.ModelProto, model: Model, mode: WeightMode, path: Path, progress: Progress
) -> Path:
    if mode is WeightMode.INPUTS:
        path.write_bytes(graph.SerializeToString())
    else:
        # A plan to refit is built on other weights than the model's, so that its self-check proves the
        # refit. They are random, since the builder would merge or drop equal ones.
        source = model if mode is WeightMode.BAKED else random_model(model.architecture)
        write_baked(graph, source.weights, path, progress)
    return path


def _profile(ports: Ports, corners: list[Sizes]) -> Shapes:
    return {name: [port.shape_in(corner) for corner in corners] for name, port in ports.inputs.items()}
