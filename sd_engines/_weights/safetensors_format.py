"""Checks the header of a safetensors file, and reads its tensors with the safetensors library."""

import json
import os
from pathlib import Path
from typing import BinaryIO

import safetensors

from .._base.errors import EngineError, one_line
from .._base.precision import Precision
from .lazy import Weights
from .quantised import Storage
from .validation import MAX_HEADER_BYTES, MAX_TENSORS, damaged, require_within, truncated

_LENGTH_BYTES = 8
_TYPE_NAMES = {
    "F64": "fp64",
    "F32": "fp32",
    "F16": "fp16",
    "BF16": "bf16",
    "F8_E4M3": "fp8",
    "F8_E5M2": "fp8",
}


def recognises(start: bytes) -> bool:
    """Whether a file starts as safetensors does. No text has zeros where the length's highest bytes are."""
    return start[_LENGTH_BYTES - 2 :].startswith(b"\0\0") and start[_LENGTH_BYTES:].lstrip().startswith(b"{")


def open_weights(path: Path, file: BinaryIO) -> Weights:
    file.seek(0)
    header_bytes = int.from_bytes(file.read(_LENGTH_BYTES), "little")
    require_within(path, header_bytes, MAX_HEADER_BYTES, "bytes of header")
    try:
        opened = safetensors.safe_open(_plain_name(path, file), framework="pt")
    except safetensors.SafetensorError as error:
        raise _diagnosis(path, file, header_bytes, error) from error
    except (MemoryError, OSError, RuntimeError) as error:  # OSError is for Windows' paging file
        raise EngineError(
            f"Cannot map {path} into memory ({one_line(error)}).",
            remedy="Close other programs, or add swap space.",
        ) from error
    names = opened.keys()
    require_within(path, len(names), MAX_TENSORS, "tensors")
    headers = {name: opened.get_slice(name) for name in names}
    return Weights(
        {name: tuple(header.get_shape()) for name, header in headers.items()},
        opened.get_tensor,
        {name: _TYPE_NAMES.get(code := each.get_dtype(), code.lower()) for name, each in headers.items()},
        are_mapped=True,
        metadata=opened.metadata() or {},
        storages={
            name: Storage(Precision.FP8)
            for name, each in headers.items()
            if each.get_dtype() == "F8_E4M3" and len(each.get_shape()) == 2
        },
    )


def _plain_name(path: Path, file: BinaryIO) -> str:
    """Gives a name that torch can map. It takes only UTF-8, and Linux allows any bytes."""
    try:
        return str(path).encode().decode()
    except UnicodeEncodeError:
        return f"/dev/fd/{file.fileno()}"


def _diagnosis(path: Path, file: BinaryIO, header_bytes: int, error: Exception) -> EngineError:
    size, whole = os.fstat(file.fileno()).st_size, _LENGTH_BYTES + header_bytes
    if size < whole:
        return truncated(path, f"it ends after {size:,} bytes, within its header")
    try:
        file.seek(_LENGTH_BYTES)
        entries = json.loads(file.read(header_bytes))
        whole += max(int(each["data_offsets"][1]) for name, each in entries.items() if name != "__metadata__")
    except (ArithmeticError, LookupError, RecursionError, TypeError, ValueError):
        pass
    if size < whole:
        return truncated(path, f"it has {size:,} of its {whole:,} bytes")
    return damaged(path, one_line(error))
