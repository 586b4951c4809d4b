"""The real onnxruntime-gpu on hollow CUDA libraries, which note each call and run no kernel.

All that the provider does on the host is real: it places the nodes, checks every shape and type, picks
kernels and allocates memory. Nothing is computed.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

_HERE = Path(__file__).parent


def build(wheels, folder):
    """Writes every CUDA library that the provider in `wheels` needs into `folder`."""
    provider = wheels / "onnxruntime" / "capi" / "libonnxruntime_providers_cuda.so"
    symbols = set(re.findall(r" (_*cu\w+)", _output("nm", "--dynamic", "--undefined-only", provider)))
    symbols |= set(
        re.findall(r"^cu(?:dnn)?[A-Z]\w+$", _output("strings", provider), re.MULTILINE)
    )  # if not linked
    stubs = (f'__attribute__((weak)) int {name}() {{ return note("{name}", ""); }}' for name in symbols)
    (folder / "rest.c").write_text("\n".join(["int note(const char *, const char *);", *stubs]))
    headers = [f"-I{each}" for each in wheels.glob("nvidia/*/include")]
    sources = (_HERE / "runtime.c", folder / "rest.c")
    _output("gcc", "-w", "-shared", "-fPIC", *headers, *sources, "-o", folder / "libhollow.so")
    linked = re.findall(r"\[(lib(?:cu|nvrtc).*)\]", _output("readelf", "--dynamic", provider))
    for name in {*linked, "libcuda.so.1", "libcudnn.so.9"}:
        (folder / name).symlink_to("libhollow.so")


def run(wheels, folder, driver="drive", **case):
    """What a driver in this package saw, in a process of its own."""
    paths = {
        "PYTHONPATH": os.pathsep.join([str(wheels), str(_HERE.parents[2])]),
        "LD_LIBRARY_PATH": str(folder),
    }
    command = (sys.executable, "-m", f"{__name__}.{driver}", folder, json.dumps(case))
    return json.loads(_output(*command, env=os.environ | paths))


def _output(*command, **options):
    return subprocess.check_output(command, text=True, **options)
