"""A plan in the GPU's memory. Its caller makes the right device current, and keeps to one stream."""

import contextlib
import mmap
from collections import deque
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from .._base.device import out_of_memory, torch_memory_errors
from .._base.errors import EngineError, one_line
from .._graphs.ports import Tensors
from .._runtime.backends import require_disk_space
from .._runtime.engine_graphs import WHOLE
from .._store.disk import write_whole
from .._weights.lazy import Shape
from ._bindings import TensorRt

CACHE_FILE = "runtime.cache"

_LARGEST_CACHE_BYTES = 100_000_000  # beyond this, NVIDIA advises starting a new one
_OUT_OF_MEMORY = ("out of memory", "outofmemory", "out_of_memory", "could not be allocated", "bad_alloc")
_TYPE_NAMES = {torch.float32: "FLOAT", torch.float16: "HALF", torch.bfloat16: "BF16"}


@contextlib.contextmanager
def runtime_errors(trt: TensorRt, doing: str) -> Iterator[None]:
    """Turns TensorRT's failures into our errors, with the reason that it gives only in its log."""
    log: deque[str] = deque(maxlen=3)
    trt.on_log = log.append
    try:
        with torch_memory_errors():
            yield
    except EngineError:
        raise
    except Exception as error:
        cause = one_line(Exception(" ".join(log)) if log and isinstance(error, _Refused) else error, 600)
        if any(sign in cause.lower() for sign in _OUT_OF_MEMORY):
            raise out_of_memory(f"TensorRT could not {doing}") from error
        require_disk_space(cause)
        raise EngineError(
            f"TensorRT could not {doing}: {cause}.",
            remedy="Update the GPU's driver, or delete the engine and export it again.",
        ) from error


class _Refused(Exception):
    pass


def _require(result: Any, call: str) -> Any:
    if result is None or result is False:
        raise _Refused(f"{call} failed")
    return result


class Plan:
    def __init__(self, trt: TensorRt, path: Path, stream_handle: int) -> None:
        self._trt = trt
        self._stream_handle = stream_handle
        self._cache_path = path.with_name(CACHE_FILE) if path.stem == WHOLE else path.with_suffix(".cache")
        runtime = trt.api.Runtime(trt.logger)
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            engine = _require(runtime.deserialize_cuda_engine(data), "deserialize_cuda_engine")
        self._saved_bytes = 0
        self._settings = trt.api.ExecutionContextAllocationStrategy.USER_MANAGED
        self._cache: Any = None
        if trt.is_rtx:
            self._settings = self._with_runtime_cache(engine)
        self._engine, self._runtime = engine, runtime

    def close(self) -> None:
        """Frees the plan's objects in order, even if a traceback still holds it. Close its contexts first."""
        del self._settings, self._cache, self._engine, self._runtime

    def new_context(self, shapes: Mapping[str, Shape]) -> "Context":
        context = _require(self._engine.create_execution_context(self._settings), "create_execution_context")
        if index := self._profile_for(*next(iter(shapes.items()))):
            _require(context.set_optimization_profile_async(index, self._stream_handle), "the profile")
        for name, shape in shapes.items():
            _require(context.set_input_shape(name, shape), f"the shape {list(shape)} for {name}")
        scratch_bytes = int(context.update_device_memory_size_for_shapes())
        # It answers 0 on an error, which is a true answer only for a plan that never needs scratch memory.
        _require(scratch_bytes > 0 or not self._engine.device_memory_size_v2, "sizing the scratch memory")
        return Context(context, self, self._stream_handle, self._trt.is_rtx, scratch_bytes)

    def refit(self, weights: Tensors) -> None:
        """Refits the plan from weights in the CPU's memory. No run may be under way."""
        api = self._trt.api
        refitter = api.Refitter(self._engine, self._trt.logger)
        for name, x in weights.items():
            values = api.Weights(getattr(api.DataType, _TYPE_NAMES[x.dtype]), x.data_ptr(), x.numel())
            _require(refitter.set_named_weights(name, values, api.TensorLocation.HOST), f"refitting {name}")
        _require(refitter.refit_cuda_engine(), "refit_cuda_engine")
        if hasattr(refitter, "release_refit_resources"):
            refitter.release_refit_resources()

    def save_cache(self) -> None:
        """Saves the kernels that TensorRT-RTX has compiled on this machine for each new shape."""
        kernels = self._cache and self._cache.serialize()
        if kernels is not None and kernels.nbytes != self._saved_bytes:
            self._saved_bytes = kernels.nbytes
            with contextlib.suppress(OSError):  # a read-only store only makes the next start slower
                write_whole(self._cache_path, memoryview(kernels))

    def _with_runtime_cache(self, engine: Any) -> Any:
        settings = _require(engine.create_runtime_config(), "create_runtime_config")
        settings.set_execution_context_allocation_strategy(self._settings)
        # Lazily, slow stand-in kernels would run first, and a CUDA graph would keep them for good.
        strategies = self._trt.api.DynamicShapesKernelSpecializationStrategy
        settings.dynamic_shapes_kernel_specialization_strategy = strategies.EAGER
        self._cache = _require(settings.create_runtime_cache(), "create_runtime_cache")
        with contextlib.suppress(OSError):
            size_bytes = self._cache_path.stat().st_size
            is_plausible = 0 < size_bytes < _LARGEST_CACHE_BYTES
            # It turns down one that is damaged, or from another GPU or driver.
            if is_plausible and self._cache.deserialize(self._cache_path.read_bytes()):
                self._saved_bytes = size_bytes
        _require(settings.set_runtime_cache(self._cache), "set_runtime_cache")
        return settings

    def _profile_for(self, name: str, shape: Shape) -> int:
        """Picks the optimisation profile by the first input, which has the batch and the size."""
        for index in range(self._engine.num_optimization_profiles):
            *_, largest = self._engine.get_tensor_profile_shape(name, index)
            if all(size <= most for size, most in zip(shape, largest, strict=True)):
                return index
        raise _Refused(f"no profile holds a {name} of {list(shape)}")


class Context:
    """An execution context for one fixed shape, since a change of shape would spoil its CUDA graph."""

    def __init__(
        self, context: Any, plan: Plan, stream_handle: int, is_rtx: bool, scratch_bytes: int
    ) -> None:
        self._context, self._plan = context, plan  # attributes are released in this order
        self._stream_handle = stream_handle
        self._is_rtx = is_rtx
        self.scratch_bytes = scratch_bytes

    def close(self) -> None:
        del self._context

    def point_at(self, tensors: Tensors, scratch: torch.Tensor) -> None:
        for name, x in tensors.items():
            _require(self._context.set_tensor_address(name, x.data_ptr()), f"the address of {name}")
        self._context.set_device_memory(scratch.data_ptr(), scratch.numel())

    def enqueue(self) -> None:
        _require(self._context.execute_async_v3(self._stream_handle), "execute_async_v3")

    def is_capturable(self) -> bool:
        return not self._is_rtx or bool(self._context.is_stream_capturable(self._stream_handle))
