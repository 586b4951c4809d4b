"""PyTorch's answer to a UNet call, which engines are checked against."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from .._errors import EngineError, one_line
from .._precision import Precision
from .call import Call, Outputs
from .diffusers_format import checkpoint_names, config_for
from .model import Model


@dataclass(frozen=True)
class Reference:
    name: str
    dtype: torch.dtype
    run: Callable[[Call], Outputs]
    """The module as its owner runs it: the time to beat."""
    run_widened: Callable[[Call], Outputs]
    """The module on fp32 inputs, with none of its owner's casts. `computed_in` widens its weights."""

    def computed_in(self, precision: Precision, call: Call) -> Outputs:
        """What PyTorch gives in `precision`, whatever the weights are stored in, with no second copy."""
        with _without_tf32(), _RoundedLayers(precision.dtype):
            return self.run_widened(call)


def reference_dtype(device: torch.device, precision: Precision) -> torch.dtype:
    """What PyTorch runs in beside an engine of `precision`. On a CPU, that is always fp32."""
    return torch.float32 if device.type == "cpu" else precision.dtype


def diffusers_module(model: Model, device: torch.device, dtype: torch.dtype) -> torch.nn.Module:
    """diffusers' module around the model's tensors, which it shares where they need no conversion."""
    try:
        from diffusers import ControlNetModel, UNet2DConditionModel
    except (ImportError, RuntimeError) as error:
        raise EngineError(f"diffusers does not import ({one_line(error)}). Install it again.") from error

    try:
        with torch.device("meta"):
            kind = ControlNetModel if model.architecture.is_controlnet else UNet2DConditionModel
            unet: torch.nn.Module = kind(**config_for(model.architecture))
    except (IndexError, TypeError, ValueError) as error:
        raise EngineError(f"diffusers cannot build this architecture ({one_line(error)}).") from error
    if model.architecture.is_controlnet:
        unet.controlnet_cond_embedding = torch.nn.Identity()  # a call's hint is encoded already
    shapes = {name: tuple(tensor.shape) for name, tensor in unet.state_dict().items()}
    names = checkpoint_names(shapes)
    if {name: shapes[theirs] for name, theirs in names.items()} != model.architecture.weight_shapes:
        raise EngineError("diffusers cannot build this architecture.")
    tensors = {theirs: model.weights[name].to(device, dtype) for name, theirs in names.items()}
    unet.load_state_dict(tensors, assign=True)
    return unet.eval().requires_grad_(False)


def diffusers_reference(unet: torch.nn.Module) -> Reference:
    dtype = next(unet.parameters()).dtype

    def run(call: Call, dtype: torch.dtype = dtype) -> Outputs:
        arguments = call.latent.to(dtype), call.timesteps, call.context.to(dtype)
        y = None if call.y is None else call.y.to(dtype)
        if call.hint is not None:
            skips, middle = unet(*arguments, call.hint.to(dtype), class_labels=y, return_dict=False)
            return *skips, middle
        if not call.control:
            return (unet(*arguments, y).sample,)
        *skips, middle = call.control
        residuals = {"down_block_additional_residuals": skips, "mid_block_additional_residual": middle}
        return (unet(*arguments, y, **residuals).sample,)

    return Reference("diffusers", dtype, run, lambda call: run(call, torch.float32))


class _RoundedLayers(TorchFunctionMode):
    """Runs each layer as a GPU does in `dtype`: operands and result are rounded, and sums are in fp32."""

    _LAYERS = frozenset({functional.conv2d, functional.linear, functional.group_norm, functional.layer_norm})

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
        if func not in self._LAYERS:
            return func(*args, **kwargs)
        result = func(*map(self._round, args), **{name: self._round(x) for name, x in kwargs.items()})
        return self._round(result)

    def _round(self, value: object) -> object:
        return value.to(self._dtype).float() if isinstance(value, torch.Tensor) else value


@contextlib.contextmanager
def _without_tf32() -> Iterator[None]:
    """TF32 keeps ten bits of each operand, which is no fp32 to measure against."""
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
