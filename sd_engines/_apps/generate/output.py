"""Encodes a generated image or video with its parameters, and saves it without overwriting any file."""

import io
import itertools
import json
import os
import re
import sys
import uuid
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, PngImagePlugin

from ..._base.errors import EngineError, encodable, one_line, require_extra
from ..._base.precision import Precision
from ..._models.architecture import Role
from ..._models.lora.files import Lora
from ..._store.disk import provisional_folder
from ...hosts._server.report import PRECISION_FIELD, Report
from .loras import prompt_tag
from .request import GenerationParams

Pixels = NDArray[np.float32]
"""An image as [height, width, 3] from 0 to 1. A video has an axis of frames before those."""

_MEDIA_SUFFIXES = (".png", ".mp4", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".webm", ".mov", ".mkv", ".avi")
_STEM_LETTERS = 48
_PNG_RECORD, _MP4_RECORD = "sd-engines", "description"
_QUALITY = "17"
"""x264's constant rate factor, at which the loss hardly shows."""


@dataclass(frozen=True)
class Output:
    params: GenerationParams
    pixels: Pixels
    model: str
    sampler: str
    loras: tuple[Lora, ...]
    reports: dict[Role, Report]
    """The report of each model that ran, starting with the denoiser."""

    @property
    def parameters(self) -> str:
        """The infotext, in the form that a WebUI writes and reads."""
        params = self.params
        engines = {name: each for report in self.reports.values() for name, each in report.engines.items()}
        fields = {
            "Steps": params.steps,
            "Sampler": self.sampler,
            "CFG scale": f"{params.guidance:g}",
            "Seed": params.seed,
            "Size": f"{params.width_px}x{params.height_px}",
            "Model": self.model,
            "Denoising strength": params.strength,
            "Frames": params.frames,
            "FPS": params.fps,
            **replace(self.denoiser, engines=engines).infotext(),
        }
        for engine in self.denoiser.engines.values():  # fp16 and bf16 round too, and --precision chooses them
            if engine.recipe.precision is not Precision.FP32:
                fields.setdefault(PRECISION_FIELD, engine.recipe.precision)
        lines = [" ".join([params.prompt, *map(prompt_tag, self.loras)])]
        if params.negative_prompt:
            lines.append(f"Negative prompt: {params.negative_prompt}")
        lines.append(", ".join(f"{name}: {_quoted(x)}" for name, x in fields.items() if x is not None))
        # A name or an argument that the system could not decode holds characters that no file can.
        return encodable("\n".join(lines))

    @property
    def denoiser(self) -> Report:
        return self.reports.get(Role.DENOISER, Report())

    def summaries(self) -> list[str]:
        """Returns a sentence for each model that says whether it ran on an engine."""
        names = (role.value.replace("-", " ").replace("vae", "VAE") for role in self.reports)
        return [f"The {name} {x.summary()}." for name, x in zip(names, self.reports.values(), strict=True)]

    def to_json(self) -> dict[str, Any]:
        return {
            "prompt": self.params.prompt,
            "seed": self.params.seed,
            "parameters": self.parameters,
            "parts": {
                role.value: {"engines": list(report.engines), "fallbacks": report.reasons}
                for role, report in self.reports.items()
            },
        }

    def encoded(self, record: str = "") -> bytes:
        """Returns the bytes of a PNG, or for a video of an MP4, from which `read_record` gets `record`."""
        levels = (255 * self.pixels).round().astype(np.uint8)
        if self.params.fps:
            return _mp4(levels, self.params.fps, self.parameters, record)
        file, texts = io.BytesIO(), PngImagePlugin.PngInfo()
        texts.add_text("parameters", self.parameters)
        if record:
            texts.add_text(_PNG_RECORD, record)
        Image.fromarray(levels).save(file, "PNG", pnginfo=texts)
        return file.getvalue()


def read_record(path: Path) -> str | None:
    """Returns the record in a PNG or MP4, which is empty if it has none. None means a damaged file."""
    if path.suffix == ".mp4":
        require_extra("video", "av", "Reading MP4")
        import av

        try:
            with av.open(path) as container:  # the index comes last, so a file that is cut short has none
                return str(container.metadata.get(_MP4_RECORD, "")) if container.duration else None
        except av.FFmpegError:
            return None
    try:
        with Image.open(path) as image:
            record = str(image.info.get(_PNG_RECORD, ""))
            image.verify()
    except Exception:  # each of Pillow's decoders fails in its own way
        return None
    return record


def stem_for(prompt: str) -> str:
    """The prompt's first words, in the letters that a file's name can hold on this system."""
    encoding = sys.getfilesystemencoding()
    prompt = prompt.encode(encoding, "ignore").decode(encoding)
    return "-".join(re.findall(r"\w+", prompt.lower()))[:_STEM_LETTERS].rstrip("-") or "untitled"


def is_a_file_name(out: Path) -> bool:
    return out.suffix.lower() in _MEDIA_SUFFIXES and not out.is_dir()


def _quoted(value: object) -> str:
    text = str(value)
    return json.dumps(text, ensure_ascii=False) if set(text) & set(',:\n"') else text


def _mp4(frames: NDArray[np.uint8], fps: int, comment: str, record: str) -> bytes:
    import av

    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as container:
        container.metadata["comment"] = comment
        if record:
            container.metadata[_MP4_RECORD] = record
        stream = container.add_stream("h264", rate=fps, options={"crf": _QUALITY})
        stream.height, stream.width = frames.shape[1:3]
        stream.pix_fmt = "yuv420p"  # the only one that every player takes
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode(None))
    return file.getvalue()


class OutputWriter:
    def __init__(self, out: str, suffix: str, count: int) -> None:
        """Checks now that saving will work. `out` is a file if it has a media suffix, or else a folder."""
        path = Path(os.path.expanduser(out))
        self._folder, self._suffix = path, suffix
        self._stems: list[str] = []
        try:
            if is_a_file_name(path):
                self._name_files(path, count)
            try_writing_in(self._folder)
        except OSError as error:
            raise unwritable(path, error) from error

    def save(self, output: Output, index: int) -> Path:
        return self.write(output.encoded(), f"{stem_for(output.params.prompt)}-{output.params.seed}", index)

    def write(self, data: bytes, stem: str, index: int = 0) -> Path:
        """Writes a new file, named `stem` unless --out gave a name. A name that is taken gets a number."""
        stem = self._stems[index] if self._stems else stem
        numbers = itertools.count(2)
        path = self._folder / f"{stem}{self._suffix}"
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            while not _created(path, data):
                path = self._folder / f"{stem}-{next(numbers)}{self._suffix}"
        except OSError as error:
            raise unwritable(path, error) from error
        return path

    def _name_files(self, path: Path, count: int) -> None:
        if path.suffix.lower() != self._suffix:
            raise EngineError(
                f"This model's results are {self._suffix} files, and --out is {path}.",
                remedy=f"Use {path.with_suffix(self._suffix)}, or a folder.",
            )
        self._folder, self._suffix = path.parent, path.suffix
        self._stems = [path.stem] if count == 1 else [f"{path.stem}-{n + 1}" for n in range(count)]
        for file in map(path.with_stem, self._stems):
            if file.exists():
                raise EngineError(
                    f"{file} exists.", remedy="Delete it, or give --out another name or a folder."
                )


def try_writing_in(folder: Path) -> None:
    with provisional_folder(folder):
        # Where Windows denies access, `tempfile` tries two billion names before it says so.
        probe = folder / f".{uuid.uuid4().hex[:8]}.tmp"
        probe.touch(exist_ok=False)
        probe.unlink()


def _created(path: Path, data: bytes) -> bool:
    try:
        file = path.open("xb")
    except FileExistsError:
        return False
    try:
        with file:
            file.write(data)
    except BaseException:
        path.unlink()
        raise
    return True


def unwritable(path: Path, error: OSError) -> EngineError:
    return EngineError(
        f"Cannot write to {path}: {error.strerror or one_line(error)}.", remedy="Give another --out."
    )
