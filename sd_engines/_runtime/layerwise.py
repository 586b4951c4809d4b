"""Runs a layerwise engine, which has a graph for each separable layer and leaves the rest to its caller."""

from collections.abc import Mapping

import torch

from .._base.errors import EngineError
from .._base.profiles import CallShape
from .._graphs.ports import Tensors
from .._models.call import NamedCall, Outputs, RunLayer
from .router import Route
from .stages import Stage, Stages


class LayerwiseRunner(Stages):
    def __init__(self, stages: Mapping[str, Stage]) -> None:
        super().__init__(list(stages.values()))
        self._by_layer = stages

    def run(self, inputs: Tensors) -> Outputs:
        raise EngineError("A layerwise engine runs only within the model's own forward pass.")

    def run_layer(self, layer: str, inputs: Tensors) -> torch.Tensor:
        (result,), first = self._by_layer[layer].run(inputs), next(iter(inputs.values()))
        return result.to(first.device, first.dtype)

    def along(self, route: Route) -> RunLayer:
        """Returns a `run_layer` that fits each layer's batch to the engine, since a patch may change it."""

        def run_layer(layer: str, inputs: Tensors) -> torch.Tensor:
            if route.context_repeats > 1 and "context" in inputs:
                inputs = {**inputs, "context": inputs["context"].repeat(1, route.context_repeats, 1)}
            call = NamedCall(inputs, CallShape(0, 0, 0, 0))
            return route.run_in_pieces(lambda piece: [self.run_layer(layer, piece)], call)[0]

        return run_layer
