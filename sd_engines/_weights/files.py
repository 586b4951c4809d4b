"""Weights and configs on disk."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any

import safetensors
import torch
import yaml

from .._errors import EngineError, one_line
from .lazy import Weights

Config = Mapping[str, Any]

_FILE_PATTERNS = (
    *("{}.safetensors", "{}.safetensors.index.json"),
    *("{}.*.safetensors", "{}.safetensors*.index*.json"),
)
_SHARD = re.compile(r"-\d+-of-\d+")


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
    """One file or shards, as diffusers or transformers names them. A variant serves if there is no other."""
    for pattern in _FILE_PATTERNS:
        for stem in ("diffusion_pytorch_model", "model"):
            for file in sorted(folder.glob(pattern.format(stem))):
                if file.suffix == ".json":
                    return _open_shards(file)
                if not _SHARD.search(file.name):
                    return open_safetensors(file)
    raise EngineError(
        f"{folder} has no diffusion_pytorch_model.safetensors. Give the folder of a diffusers pipeline or of "
        "one of its models, saved as safetensors."
    )


def _open_shards(index: Path) -> Weights:
    config = read_config(index)
    places = config.get("weight_map", config)
    if not isinstance(places, dict) or not all(isinstance(file, str) for file in places.values()):
        raise EngineError(f"{index} does not name a file for each tensor. Download the model again.")
    shards = {}
    for file in dict.fromkeys(places.values()):
        if file in ("", "..") or file != PureWindowsPath(file).name:
            raise EngineError(f"{index} names the shard {file!r}, outside its folder. Use another copy.")
        if not index.with_name(file).exists():
            raise EngineError(f"The shard {index.with_name(file)} is missing. Download it again.")
        shards[file] = open_safetensors(index.with_name(file))
    if lost := next((name for name, file in places.items() if name not in shards[file]), None):
        raise EngineError(f"{index} has {lost} in {places[lost]}, which lacks it. Download the model again.")
    shapes = {name: shards[file].shapes[name] for name, file in places.items()}
    integers = {name for name, file in places.items() if name in shards[file].integers}
    return Weights(shapes, lambda name: shards[places[name]][name], integers, are_mapped=True)


def require_reproduced(subject: str, config: Config, reproduced: Mapping[str, Sequence[object]]) -> None:
    """`reproduced` has the values that a graph computes, for each option, and its default first."""
    for option, values in reproduced.items():
        value = config.get(option, values[0])
        if any(item not in values for item in (value if isinstance(value, list | tuple) else [value])):
            raise EngineError(
                f"The {subject}'s config sets {option} to {value!r}, and engines compute only "
                f"{' or '.join(map(repr, values))}. Run this model on PyTorch."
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
