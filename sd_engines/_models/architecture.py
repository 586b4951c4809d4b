"""What the core needs to know of a model of any family, apart from the values of its weights."""

import enum
import hashlib
import itertools
import json
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import torch

from .._base.errors import EngineError
from .._base.precision import Precision
from .._base.profiles import CallShape
from .._graphs.builder import Graph
from .._graphs.layers import Layers
from .._weights.lazy import Shape, Weights
from .._weights.validation import MAX_TENSORS, require_within
from .bridge import Bridge
from .call import Examples, ModelCall, Options, Outputs
from .limits import Limits

TensorShapes = Iterator[tuple[str, Shape]]
DrawInputs = Callable[[Examples, CallShape], Mapping[str, torch.Tensor]]

LAYERWISE = "layerwise"
"""The graph option of an engine that has a graph for each separable layer, and none for the whole model."""


class Role(str, enum.Enum):
    """What a model does in a pipeline."""

    DENOISER = "denoiser"
    CONTROLNET = "controlnet"
    TEXT_ENCODER = "text-encoder"
    VAE_ENCODER = "vae-encoder"
    VAE_DECODER = "vae-decoder"

    @property
    def runs_every_step(self) -> bool:
        return self in (Role.DENOISER, Role.CONTROLNET)


class Upsampling(str, enum.Enum):
    """Doubling an image can overshoot an odd-sized skip tensor by one. Hosts differ on when to crop."""

    CROP_FIRST = "crop-then-convolve"  # diffusers and Forge
    CROP_LAST = "convolve-then-crop"  # AUTOMATIC1111


class GraphSpec(NamedTuple):
    """Which of an architecture's graphs to write."""

    upsampling: Upsampling = Upsampling.CROP_FIRST
    options: Options = ()
    stage: range | None = None
    """The positions, out of `Architecture.whole`, that the graph computes. None stands for all of them.

    A stage's first input is the call's first input, and its outputs are the tensors that later stages read.
    """
    layer: str | None = None
    """The one of the `separable_layers` that the graph computes, in a layerwise engine."""


class Architecture(ABC):
    """A model's graph. Each subclass is a frozen dataclass, which also has its `limits` and its `bridge`."""

    is_launch_bound: ClassVar[bool] = False
    """Whether the model runs so many short kernels that its graph is written for replay as a CUDA graph."""
    is_convolutional: ClassVar[bool] = False
    """Whether the model is built of convolutions and group norms, which a runtime may lack in bf16."""
    overflows_fp16: ClassVar[bool] = False
    """Whether trained weights give activations beyond fp16's range, so that only a user may choose fp16."""

    @property
    @abstractmethod
    def family(self) -> str:
        """The name that users see. No code depends on it."""

    @property
    @abstractmethod
    def role(self) -> Role: ...

    @property
    @abstractmethod
    def settings(self) -> Sequence[object]:
        """The values that change the graph and do not show in the weights' shapes."""

    @property
    @abstractmethod
    def limits(self) -> Limits: ...

    @property
    @abstractmethod
    def bridge(self) -> Bridge[Any]: ...

    @abstractmethod
    def tensor_shapes(self) -> TensorShapes: ...

    @abstractmethod
    def write(self, layers: Layers, spec: GraphSpec) -> Graph:
        """Writes the forward pass."""

    @abstractmethod
    def example(self, shape: CallShape, device: torch.device) -> ModelCall:
        """Draws seeded inputs for checks and benchmarks."""

    def gpu_precision(self, offered: Collection[Precision]) -> Precision:
        """Returns the precision that "auto" stands for on a GPU whose back ends offer these."""
        if not self.overflows_fp16:
            return Precision.FP16
        return Precision.BF16 if Precision.BF16 in offered else Precision.FP32

    @property
    def options(self) -> Mapping[str, DrawInputs]:
        """The graph options that `write` knows, each with a function that draws the inputs that it adds."""
        return {}

    def example_with(self, options: Options, shape: CallShape, device: torch.device) -> ModelCall:
        """Draws an `example` for the graph that has these options."""
        self.require_options(options)
        call, draw = self.example(shape, device), Examples(shape.unet_batch, device)
        for option in options:
            call = call.with_options([option], self.options[option](draw, shape))
        return call

    def eager_module(
        self, weights: Mapping[str, torch.Tensor], upsampling: Upsampling
    ) -> torch.nn.Module | None:
        """Builds the model with its options in plain PyTorch, if the bridge's module does not apply them.

        Its `forward` takes a call, a dtype and, for a layerwise engine, a function that runs each layer.
        A module with separable layers also has `own_layers`, which gives such a function in PyTorch.
        """
        return None

    @property
    def separable_layers(self) -> Mapping[str, float]:
        """The layers that have graphs of their own under `LAYERWISE`, each with its share of their work."""
        return {}

    def require_options(self, options: Options) -> None:
        if unknown := [option for option in options if option not in self.options]:
            raise EngineError(
                f"The graph of {self.family} has no option {unknown[0]!r}.", remedy="Update SD Engines."
            )

    @property
    def blocks(self) -> Sequence[str]:
        """The names of the blocks between the first layer and the last, if the graph can be cut at them."""
        return ()

    @property
    def whole(self) -> range:
        """The positions of the first layer, each of the `blocks`, and the last layer."""
        return range(len(self.blocks) + 2)

    def outputs_before_blocks(self, weights: Weights, call: ModelCall) -> Outputs:
        """Computes in PyTorch those of a ControlNet's first residuals that depend on none of its blocks."""
        return ()

    @property
    def shares_pairs(self) -> bool:
        """Whether the graph may compute its first layers once for both rows of a guidance pair."""
        return False

    @cached_property
    def weight_shapes(self) -> dict[str, Shape]:
        shapes = dict(itertools.islice(self.tensor_shapes(), MAX_TENSORS + 1))
        require_within("The model that the config describes", len(shapes), MAX_TENSORS, "tensors")
        return shapes

    @cached_property
    def parameter_count(self) -> int:
        return sum(map(math.prod, self.weight_shapes.values()))

    @cached_property
    def key(self) -> str:
        """The hash that models share if they can share an engine. Stores hold it, so it must never change."""
        facts = [sorted(self.weight_shapes.items()), *self.settings]
        return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:16]


def affine(name: str, *weight_shape: int) -> TensorShapes:
    """Yields the names and shapes of a layer's weight and bias."""
    yield f"{name}.weight", weight_shape
    yield f"{name}.bias", weight_shape[:1]
