"""Finds the pipeline that a user names, and loads it without running code or pickles that come with it."""

import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import diffusers
import torch

from .. import _shapes
from .._errors import EngineError, one_line
from .._machine import torch_memory_errors
from .._weights.files import Config, open_safetensors, read_config
from .kinds import KINDS, TITLES, Kind
from .loading import from_file, from_folder

_INDEX = "model_index.json"
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILE_SUFFIXES = (".safetensors", ".ckpt", ".pt", ".pth", ".bin", ".gguf")
_WHOLE_COPY = "Use a complete copy, with its weights as safetensors."
_LIBRARIES = (None, "diffusers", "transformers", "stable_diffusion")
"""The last is the part of diffusers that has the safety checker."""


@dataclass(frozen=True)
class Source:
    name: str
    """For people, and for a picture's parameters."""
    kind: Kind
    pipeline: str | None
    """A folder or a hub name. Beside a `file` it gives what that lacks, and None leaves it to diffusers."""
    file: Path | None = None

    @classmethod
    def find(cls, model: str | None, config: str | None = None) -> "Source":
        """Reads no weights."""
        file = Path(os.path.expanduser(model or ""))  # noqa: PTH111 (pathlib raises on odd names)
        if os.path.isfile(file):  # noqa: PTH113
            kind, pipeline = _kind_of_file(file), config and _place(config)
            if pipeline and (other := _kind_of_pipeline(pipeline)) is not kind:
                raise EngineError(
                    f"{file} is {kind.title}, and --config {config} is {other.title}. "
                    "Give a pipeline of the file's kind."
                )
            return cls(file.stem, kind, pipeline or None, file)
        pipeline = str(_shapes.FOLDER) if model is None else _place(model)
        if config is not None:
            raise EngineError("--config goes with a model that is a single file. Leave it out.")
        name = Path(pipeline).resolve().name if Path(pipeline).is_dir() else pipeline
        return cls("shapes" if model is None else name, _kind_of_pipeline(pipeline), pipeline)

    @property
    def is_built_in(self) -> bool:
        return self.file is None and self.pipeline == str(_shapes.FOLDER)

    def downloaded(self) -> "Source":
        """With a folder in the hub's cache in place of a hub name."""
        if self.file or self.pipeline is None or Path(self.pipeline).is_dir():
            return self
        with _loading(f"{self.pipeline} from the hub", _WHOLE_COPY):
            folder = diffusers.DiffusionPipeline.download(self.pipeline, use_safetensors=True)
        return replace(self, pipeline=str(folder))

    def load(self, device: torch.device, dtype: torch.dtype) -> Any:
        """For a source that is `downloaded`."""
        if self.file:
            remedy = (
                "A single file has no configs or tokenizers, and may lack text encoders. Give --config "
                f"the folder of the {self.kind.title} pipeline that the file was trained from."
            )
            with _loading(self.file, remedy):
                return from_file(self.file, self.pipeline, self.kind, dtype).to(device)
        assert self.pipeline is not None
        with _loading(self.pipeline, _WHOLE_COPY):
            return from_folder(self.pipeline, self.kind, dtype).to(device)


def _place(text: str) -> str:
    """A mistyped path should not be sent to a hub."""
    path = os.path.expanduser(text)  # noqa: PTH111
    if os.path.isdir(path):  # noqa: PTH112
        return path
    looks_local = text.lower().endswith(_FILE_SUFFIXES) or os.path.isdir(text.partition("/")[0])  # noqa: PTH112
    if _HUB_NAME.fullmatch(text) and not looks_local:
        return text
    raise EngineError(
        f"There is no model at {text!r}. Give a .safetensors file, the folder of a diffusers pipeline, "
        "or a hub name as OWNER/NAME. A prompt goes after --prompt."
    )


def _kind_of_file(file: Path) -> Kind:
    names = list(open_safetensors(file))
    if file.suffix != ".safetensors":
        raise EngineError(f"diffusers would take {file} for a pickle. End its name in .safetensors.")
    for kind in KINDS:
        if any(kind.mark in name for name in names):
            return kind
    raise EngineError(f"{file} is no checkpoint of {TITLES}. Give one of those; a LoRA goes after --lora.")


def _kind_of_pipeline(place: str) -> Kind:
    index = _index(place)
    class_name = index.get("_class_name")
    components = (value for name, value in index.items() if isinstance(value, list) and name[:1] != "_")
    if isinstance(class_name, list) or any(value and value[0] not in _LIBRARIES for value in components):
        raise EngineError(
            f"{place} brings code of its own, which this command never runs. If you trust it, load it in "
            "Python and pass it to sd_engines.accelerate."
        )
    for kind in KINDS:
        if class_name in kind.pipelines:
            return kind
    raise EngineError(
        f"{place} is a {class_name}. Use a pipeline that draws from text with {TITLES}; "
        "for others, call sd_engines.accelerate from Python."
    )


def _index(place: str) -> Config:
    if not Path(place).is_dir():
        remedy = "It is no folder here: check the name, the connection, and your login if the model is gated."
        with _loading(f"{place} from the hub", remedy):
            return dict(diffusers.DiffusionPipeline.load_config(place))
    if not Path(place, _INDEX).exists():
        raise EngineError(f"{place} has no {_INDEX}. Give the folder of a whole diffusers pipeline.")
    return read_config(Path(place, _INDEX))


@contextlib.contextmanager
def _loading(subject: object, remedy: str) -> Iterator[None]:
    try:
        with torch_memory_errors():
            yield
    except EngineError:
        raise
    except Exception as error:  # a damaged model can make its libraries raise anything
        raise EngineError(f"Cannot load {subject} ({one_line(error)}). {remedy}") from error
