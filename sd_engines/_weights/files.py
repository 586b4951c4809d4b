"""Weights and configs on disk."""

import json
import os
from pathlib import Path
from typing import Any

import safetensors
import torch
import yaml

from .._errors import EngineError, one_line
from .lazy import Weights


def open_safetensors(path: Path) -> Weights:
    """Reads the header alone. Each tensor is mapped into memory when it is asked for."""
    try:
        with path.open("rb"):  # safetensors reports every failure to open as "not found"
            opened = path.stat()
            file = safetensors.safe_open(str(path), framework="pt")
        names = file.keys()
        slices = {name: file.get_slice(name) for name in names}
    except OSError as error:
        cause = error.strerror or one_line(error)
        raise EngineError(f"Cannot read {path}: {cause}. Check the path and its permissions.") from error
    except safetensors.SafetensorError as error:
        if path.suffix.lower() in {".ckpt", ".pt", ".pth", ".bin"}:
            remedy = "Convert it to .safetensors, or load it in the WebUI and export on the Engines tab."
        else:
            remedy = "It may be cut short or another kind of file: download it again."
        raise EngineError(f"{path} is not a safetensors file ({one_line(error)}). {remedy}") from error

    def read(name: str) -> torch.Tensor:
        if _is_rewritten(path, opened):
            raise EngineError(f"{path} has been overwritten since it was opened. Load it again.")
        tensor: torch.Tensor = file.get_tensor(name)
        return tensor

    shapes = {name: tuple(header.get_shape()) for name, header in slices.items()}
    integers = {name for name, header in slices.items() if not header.get_dtype().startswith(("F", "BF"))}
    return Weights(shapes, read, integers, are_mapped=True)


def _is_rewritten(path: Path, opened: os.stat_result) -> bool:
    """A mapping outlives the file's being deleted or replaced, and shows whatever is written into it."""
    try:
        now = path.stat()
    except OSError:
        return False
    is_unchanged = (now.st_size, now.st_mtime_ns) == (opened.st_size, opened.st_mtime_ns)
    return os.path.samestat(now, opened) and not is_unchanged


def open_diffusers_folder(folder: Path) -> Weights:
    stem = "diffusion_pytorch_model"
    files = [folder / f"{stem}.safetensors", *sorted(folder.glob(f"{stem}.*.safetensors"))]
    for file in files:
        if file.exists():
            return open_safetensors(file)
    raise EngineError(
        f"{folder} has no {stem}.safetensors. Give the folder of a diffusers pipeline or of its UNet, "
        "saved as one safetensors file."
    )


def read_config(path: Path) -> dict[str, Any]:
    """A JSON or YAML file that holds a mapping."""
    try:
        data = path.read_bytes()
        config = json.loads(data) if path.suffix == ".json" else yaml.safe_load(data)
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise EngineError(f"Cannot read the config {path}: {one_line(error)}. Restore that file.") from error
    if not isinstance(config, dict):
        raise EngineError(f"{path} is not a model's config. Restore that file.")
    return config
