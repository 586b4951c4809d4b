"""ONNX graphs that name every weight and contain none, and the layers that they are written in."""
