"""Stands in for pip: records its arguments and unpacks a dummy, or fails for the wheel that it is told."""

import json
import os
import re
import sys
from pathlib import Path

RUNTIME = "__version__ = '1.23.2'\nget_available_providers = lambda: {}"
BINDINGS = "import tensorrt{}_libs\n__version__ = {!r}"
CONTENTS = {
    "onnx": ("onnx/__init__.py", "__version__ = '1.16.1'"),
    "onnxruntime": ("onnxruntime/__init__.py", RUNTIME.format(["CPUExecutionProvider"])),
    "onnxruntime-gpu": ("onnxruntime/__init__.py", RUNTIME.format(["CUDAExecutionProvider"])),
    "nvidia-cudnn-cu12": ("nvidia/cudnn/lib/libcudnn.so.9", "not a library"),
    "tensorrt-rtx-cu12-libs": ("tensorrt_rtx_libs/__init__.py", ""),
    "tensorrt-rtx-cu12-bindings": ("tensorrt_rtx_bindings/__init__.py", BINDINGS.format("_rtx", "1.7.1")),
    "tensorrt-cu12-libs": ("tensorrt_libs/__init__.py", ""),
    "tensorrt-cu12-bindings": ("tensorrt_bindings/__init__.py", BINDINGS.format("", "10.16.1")),
}

with Path(os.environ["FAKE_PIP_LOG"]).open("a") as log:
    print(json.dumps(sys.argv[1:]), file=log)

wheel = re.split("[<=>]", sys.argv[-1])[0]
name, source = CONTENTS[wheel]
file = Path(sys.argv[sys.argv.index("--target") + 1], name)
file.parent.mkdir(parents=True)
file.write_text("raise ImportError('DLL load failed')" if wheel == os.environ.get("BROKEN") else source)
if os.environ.get("UNREACHABLE") in (wheel, "all"):
    sys.exit(f"WARNING: Retrying (Retry(total=0))\nERROR: No matching distribution found for {wheel}")
