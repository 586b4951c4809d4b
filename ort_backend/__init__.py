"""The ONNX Runtime back end. Private: reach it through `backend="ort"`."""

from ._backend import OrtBackend as open_backend  # noqa: F401

__all__: list[str] = []
