"""The TensorRT back end. Private: reach it through `backend="trt"`."""

from .._errors import EngineError


def open_backend(device: object) -> None:
    raise EngineError("TensorRT needs an NVIDIA GPU.")
