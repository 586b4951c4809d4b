"""Gives a WebUI the onnx, ONNX Runtime and TensorRT that fit it, without writing to its environment.

`installer` runs before the WebUI, in a process of its own, and leaves a record. The functions here
act on that record inside the WebUI. Where there is no record there are no private packages to bring in.
"""

from .activation import activate, failure, preload_cuda_libraries
from .child import python_command
from .wheels import repair_command

__all__ = ["activate", "failure", "preload_cuda_libraries", "python_command", "repair_command"]
