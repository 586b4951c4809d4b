"""Opens weights from a file, from shards with an index, or from a diffusers or transformers folder.

A file's first bytes tell its format, since its suffix may be wrong.
"""

import os
import re
from pathlib import Path, PureWindowsPath

import torch

from .._base.errors import EngineError
from . import safetensors_format, torch_format
from .configs import read_config
from .lazy import Weights
from .quantised_files import with_scales_joined
from .validation import START_BYTES, require_downloaded, unreadable

_FORMATS = (safetensors_format, torch_format)
_OTHER_FORMATS = {b"GGUF": "a GGUF file, whose tensors are quantised", b"\x08": "an ONNX graph"}
STEMS = ("diffusion_pytorch_model", "model", "pytorch_model")
SUFFIXES = (".safetensors", ".bin")

_SHARD = re.compile(r"-\d+-of-\d+")


def open_file(path: Path) -> Weights:
    """Reads names and shapes alone. A tensor is read when it is asked for, even if the file has moved."""
    try:
        with path.open("rb") as file:
            opened, start = os.fstat(file.fileno()), file.read(START_BYTES)
            if (form := next((each for each in _FORMATS if each.recognises(start)), None)) is None:
                raise _unknown(path, start)
            weights: Weights = form.open_weights(path, file)
    except (OSError, ValueError) as error:
        raise unreadable(path, error) from error

    def read(name: str) -> torch.Tensor:
        if _is_rewritten(path, opened):
            raise EngineError(f"{path} has been overwritten since it was opened.", remedy="Load it again.")
        return weights[name]

    return weights.read_by(read)


def _unknown(path: Path, start: bytes) -> EngineError:
    require_downloaded(path, start)
    known = (what for mark, what in _OTHER_FORMATS.items() if start.startswith(mark))
    return EngineError(
        f"{path} is {next(known, 'neither a safetensors file nor a PyTorch checkpoint')}.",
        remedy="Use the model's .safetensors or .ckpt file.",
    )


def _is_rewritten(path: Path, opened: os.stat_result) -> bool:
    """Whether the open file was written into. Deleting or replacing it leaves the open file as it was."""
    try:
        now = path.stat()
    except OSError:
        return False
    is_unchanged = (now.st_size, now.st_mtime_ns) == (opened.st_size, opened.st_mtime_ns)
    return os.path.samestat(now, opened) and not is_unchanged


def open_folder(folder: Path) -> Weights | None:
    """Opens a folder's weights, or returns None. A variant, such as fp16, serves if there is no other."""
    for suffix in SUFFIXES:
        files = sorted(file for stem in STEMS for file in folder.glob(f"{stem}[.-]*") if suffix in file.name)
        indexes = [file for file in files if is_index(file)]
        weights = [file for file in files if file.suffix == suffix]
        if complete := indexes + [file for file in weights if not _SHARD.search(file.name)]:
            return open_any(min(complete, key=lambda file: len(file.suffixes) - 2 * is_index(file)))
        if weights:
            raise EngineError(
                f"{folder} has shards, such as {weights[0].name}, and no index of them.",
                remedy=f"Download its {suffix}.index.json too.",
            )
    return None


def is_index(path: Path) -> bool:
    return path.suffix == ".json" and ".index" in path.suffixes


def open_any(path: Path) -> Weights:
    """Opens a whole file, an index, or a shard whose index is beside it. Scales join their weights."""
    return with_scales_joined(_open_with_shards(path), path)


def _open_with_shards(path: Path) -> Weights:
    if is_index(path):
        return _open_shards(path)
    if _SHARD.search(path.name) and path.is_file():
        for index in sorted(filter(is_index, path.parent.glob("*.json"))):
            if path.name in _weight_map(index).values():
                return _open_shards(index)
    return open_file(path)


def _open_shards(index: Path) -> Weights:
    files = _weight_map(index)
    shards = {file: open_file(_shard(index, file)) for file in dict.fromkeys(files.values())}
    if missing := next((name for name, file in files.items() if name not in shards[file]), None):
        raise EngineError(
            f"{index} has {missing} in {files[missing]}, which lacks it.", remedy="Download the model again."
        )
    for file, shard in shards.items():
        if unlisted := next((name for name in shard if name not in files), None):
            raise EngineError(
                f"{file} holds {unlisted}, which {index} does not list.", remedy="Download the model again."
            )
    return Weights.gathered({name: shards[file] for name, file in files.items()})


def _weight_map(index: Path) -> dict[str, str]:
    config = read_config(index)
    config.pop("metadata", None)
    files = config.get("weight_map", config)
    if not (files and isinstance(files, dict) and all(isinstance(file, str) for file in files.values())):
        raise EngineError(
            f"{index} does not name a file for each tensor.", remedy="Download the model again."
        )
    return files


def _shard(index: Path, file: str) -> Path:
    """Finds a shard inside the index's folder. Links are followed, as a hub's cache is made of them."""
    name = PureWindowsPath(file)  # This class knows both kinds of separator.
    if name.anchor or not name.parts or any(not part.strip(". ") for part in name.parts):
        raise EngineError(
            f"{index} names the shard {file!r}, outside its folder.", remedy="Use another copy."
        )
    if not os.path.exists(path := index.parent.joinpath(*name.parts)):
        raise EngineError(f"The shard {path} is missing.", remedy="Download it again.")
    return path
