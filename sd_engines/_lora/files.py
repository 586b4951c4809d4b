"""Opens a LoRA: a safetensors file, an adapter's folder, or a mapping of names to tensors."""

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import safetensors

from .._errors import EngineError
from .._model import Source
from .._weights.files import open_safetensors, read_config
from .._weights.lazy import Weights
from .peft_config import PeftConfig

_log = logging.getLogger(__name__)

_PEFT_WEIGHTS = "adapter_model.safetensors"
_PEFT_CONFIG = "adapter_config.json"
_IN_A_FOLDER = (_PEFT_WEIGHTS, f"unet/{_PEFT_WEIGHTS}", "pytorch_lora_weights.safetensors")


@dataclass(frozen=True)
class LoraFile:
    name: str
    """Short, for the merged model's name."""
    subject: str
    """How a message about it starts."""
    tensors: Weights
    metadata: Mapping[str, str] = field(default_factory=dict)
    config: PeftConfig | None = None


def open_lora(source: Source, number: int) -> LoraFile:
    """`number` is its place among the model's LoRAs, which names one that has no file."""
    if isinstance(source, Mapping):
        return LoraFile(f"LoRA {number}", f"The mapping given as LoRA {number}", Weights.of(source))
    if not isinstance(source, str | os.PathLike):
        raise EngineError(
            f"Cannot read a LoRA from a {type(source).__name__}. Pass the path of a .safetensors file, "
            "a PEFT adapter's folder, or a mapping of names to tensors."
        )
    given = Path(source).expanduser()
    if given.suffix.lower() in {".ckpt", ".pt", ".pth", ".bin"} and given.is_file():
        raise EngineError(f"{given} is a pickle, which can run code. Convert the LoRA to .safetensors.")
    path = _file_in(given) if given.is_dir() else given
    tensors = open_safetensors(path)
    metadata = safetensors.safe_open(str(path), framework="pt").metadata() or {}
    config = PeftConfig.in_metadata(metadata, str(path))
    if config is None and path.name == _PEFT_WEIGHTS:
        if (beside := path.with_name(_PEFT_CONFIG)).exists() or given.is_dir():
            config = PeftConfig.parse(read_config(beside), str(beside))
        else:
            _log.warning("%s has no %s beside it, so its alpha is taken to be its rank.", path, _PEFT_CONFIG)
    name = given.absolute().name if given.is_dir() else given.stem
    return LoraFile(name, str(given), tensors, metadata, config)


def _file_in(folder: Path) -> Path:
    for name in _IN_A_FOLDER:
        if (folder / name).exists():
            return folder / name
    raise EngineError(
        f"{folder} has no {_PEFT_WEIGHTS}. Give a LoRA's .safetensors file, or the folder of a PEFT adapter "
        "that was saved as safetensors."
    )
