"""PyTorch's answer to a call, which engines are checked against."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from .._base.device import require_room
from .._base.errors import EngineError, one_line
from .._base.precision import Precision
from .._models.architecture import Architecture, Upsampling
from .._models.call import ModelCall, Outputs, RunLayer
from .._models.model import Model
from .._weights.lazy import Weights

RunAround = Callable[[ModelCall, RunLayer], Outputs]


@dataclass(frozen=True)
class Reference:
    name: str
    module: torch.nn.Module
    dtype: torch.dtype
    run: Callable[[ModelCall], Outputs]
    """Runs the module as its host does. An engine is timed against this."""
    run_widened: Callable[[ModelCall], Outputs]
    """Runs the module on fp32 inputs, with none of its host's casts. `computed_in` widens its weights."""
    run_around: RunAround | None = None
    """Computes only what lies between the separable layers, and has the given function run those."""
    own_layers: Callable[[ModelCall], RunLayer] | None = None
    """Gives such a function for a call, which runs them on PyTorch."""

    def computed_in(self, precision: Precision, call: ModelCall) -> Outputs:
        """Returns PyTorch's result in `precision`, whatever the weights' type, without copying them all."""
        with _without_tf32(), _RoundedLayers(precision.dtype):
            return self.run_widened(call)


def reference_dtype(device: torch.device, precision: Precision) -> torch.dtype:
    """Returns the type that PyTorch runs in beside an engine of `precision`. On a CPU, that is fp32."""
    return torch.float32 if device.type == "cpu" else precision.dtype


def library_module(model: Model, device: torch.device, dtype: torch.dtype) -> torch.nn.Module:
    """Builds diffusers' or transformers' module, which shares the tensors that need no conversion."""
    quantised = sum(math.prod(model.weights.shapes[name]) for name in model.weights.storages)
    require_room(device, quantised * dtype.itemsize, "dequantising the model for PyTorch")
    converted = _converted(model, device, dtype)
    try:
        return model.architecture.bridge.build_module(converted).eval().requires_grad_(False)
    except ImportError as error:
        raise EngineError(
            f"A library does not import ({one_line(error)}).", remedy="Install it again."
        ) from error


def eager_reference(
    model: Model, device: torch.device, dtype: torch.dtype, upsampling: Upsampling
) -> Reference | None:
    """Returns the architecture's own module in plain PyTorch, if it has one."""
    module: Any = model.architecture.eager_module(_converted(model, device, dtype), upsampling)
    if module is None:
        return None
    return Reference(
        "PyTorch",
        module,
        dtype,
        lambda call: module(call, dtype),
        lambda call: module(call, torch.float32),
        lambda call, run_layer: module(call, dtype, run_layer),
        lambda call: module.own_layers(call, dtype),
    )


def _converted(model: Model, device: torch.device, dtype: torch.dtype) -> Weights:
    return Weights(model.weights.shapes, lambda name: model.weights[name].to(device, dtype))


def main_dtype(module: torch.nn.Module) -> torch.dtype:
    """Returns the type of the first layer's matrix. Wan has an fp32 table before it, in any precision."""
    matrices = (x for name, x in module.named_parameters() if x.ndim > 1 and name.endswith("weight"))
    return next(matrices, next(module.parameters())).dtype


def library_reference(architecture: Architecture, module: torch.nn.Module) -> Reference:
    dtype = main_dtype(module)
    return Reference(
        "transformers" if type(module).__module__.startswith("transformers.") else "diffusers",
        module,
        dtype,
        lambda call: architecture.bridge.run_module(module, call, dtype),
        lambda call: architecture.bridge.run_module(module, call, torch.float32),
    )


class _RoundedLayers(TorchFunctionMode):
    """Runs each layer as a GPU does in `dtype`: operands and result are rounded, and sums are in fp32."""

    _LAYERS = frozenset(
        getattr(functional, name)
        for name in ("conv2d", "conv3d", "embedding", "group_norm", "layer_norm", "linear", "rms_norm")
        if hasattr(functional, name)
    )

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.Tensor.to:  # as some norms narrow their result to the type of their weight
            result = func(*args, **kwargs)
            is_narrowed = args[0].dtype == torch.float32 and result.dtype in (torch.half, torch.bfloat16)
            return self._round(args[0].to(result.device)) if is_narrowed else result
        if func not in self._LAYERS:
            return func(*args, **kwargs)
        if func is functional.group_norm:  # whose kernel for channels last is inexact on a flat image
            args = (args[0].contiguous(), *args[1:])
        result = func(*map(self._round, args), **{name: self._round(x) for name, x in kwargs.items()})
        return self._round(result)

    def _round(self, value: object) -> object:
        if isinstance(value, torch.Tensor) and value.is_floating_point():
            return value.to(self._dtype).float()
        return value


@contextlib.contextmanager
def _without_tf32() -> Iterator[None]:
    """Turns TF32 off, since its ten bits of mantissa are too few for an fp32 reference."""
    if not torch.cuda.is_available():
        yield
        return
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    before = matmul.allow_tf32, cudnn.allow_tf32
    matmul.allow_tf32 = cudnn.allow_tf32 = False
    try:
        yield
    finally:
        matmul.allow_tf32, cudnn.allow_tf32 = before
