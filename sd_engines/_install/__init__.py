"""Gives a WebUI the onnx and ONNX Runtime that fit it, without writing to its environment.

`installer` runs before the WebUI, in a process of its own, and leaves a record. The three functions
here act on that record inside the WebUI. Where there is no record they do nothing.
"""

from .activation import activate, failure, preload_cuda_libraries

__all__ = ["activate", "failure", "preload_cuda_libraries"]
