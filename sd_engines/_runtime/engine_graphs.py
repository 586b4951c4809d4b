"""The graphs that an engine consists of: one for the whole model, its stages, or one for each layer."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path

from .._graphs.builder import Graph
from .._graphs.layers import Layers
from .._models.architecture import LAYERWISE, GraphSpec
from .._models.model import Model
from .._models.storages import storages_for
from .._store.engine import Cut, Engine, Recipe
from .backends import Runner
from .layerwise import LayerwiseRunner
from .stages import Stage
from .step_cache.stages import CutRunner

WHOLE = "model"


def write_graphs(
    model: Model, recipe: Recipe, new_layers: Callable[[], Layers]
) -> Iterator[tuple[str, Graph]]:
    """Yields each graph with the name of its files, without their suffixes."""
    architecture, spec = model.architecture, GraphSpec(recipe.upsampling, recipe.options)
    if LAYERWISE in recipe.options:
        specs = {layer: spec._replace(layer=layer) for layer in architecture.separable_layers}
    else:
        borders = zip(
            _stage_stems(recipe.cut), pairwise((0, *recipe.cut, len(architecture.whole))), strict=True
        )
        specs = {stem: spec._replace(stage=range(*span)) for stem, span in borders}
    storages = storages_for(model, recipe.precision) if recipe.takes_8_bit_weights else {}
    for stem, each in specs.items():
        layers = new_layers()
        layers.take_quantised(storages)
        yield stem, architecture.write(layers, each)


def stems(engine: Engine) -> list[str]:
    """Returns the names that `write_graphs` gave, with stages in their running order."""
    if LAYERWISE in engine.recipe.options:
        return [Path(file.name).stem for file in engine.files if file.name.endswith(".onnx")]
    return _stage_stems(engine.recipe.cut)


def joined(engine: Engine, stages: Sequence[Stage]) -> Runner:
    """Takes a runner for each of the engine's `stems`."""
    if LAYERWISE in engine.recipe.options:
        return LayerwiseRunner(dict(zip(stems(engine), stages, strict=True)))
    return stages[0] if len(stages) == 1 else CutRunner(stages)


def _stage_stems(cut: Cut) -> list[str]:
    return [f"stage-{index}" for index in range(len(cut) + 1)] if cut else [WHOLE]
