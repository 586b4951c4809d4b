"""Describes the flags that decide what a list's pictures show, so that a later run can tell a change."""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import TypeAlias

from PIL import Image

from ..._models.lora.files import Lora
from ..._runtime.step_cache.schedule import CUSTOM, parse_schedule
from .request import GenerationRequest
from .source import PipelineSource

Settings: TypeAlias = dict[str, str]
"""The value of each flag that was given. It is written into every picture, so it holds no path."""

_SAMPLES, _SAMPLE_BYTES = 64, 1024


def settings_of(
    source: PipelineSource, loras: Iterable[Lora], request: GenerationRequest, precision: str, step_cache: str
) -> Settings:
    """Leaves out the back end, the device and the store, which change a picture only by rounding."""
    schedule = parse_schedule(step_cache)
    values = {
        "MODEL": _model(source),
        "--config": source.pipeline.name if source.file and source.pipeline else None,
        "--lora": ", ".join(map(_lora, loras)),
        "--negative-prompt": request.negative_prompt,
        "--size": request.size and "x".join(map(str, request.size)),
        "--steps": request.steps,
        "--guidance": request.guidance,
        "--seed": request.seed,
        "--image": request.image and _image(request.image),
        "--mask": request.mask and _image(request.mask),
        "--strength": request.strength,
        "--frames": request.frames,
        "--fps": request.fps,
        "--precision": None if precision == "auto" else precision,
        "--step-cache": schedule and (schedule.to_json() if schedule.name == CUSTOM else schedule.name),
    }
    return {flag: str(value) for flag, value in values.items() if value not in (None, "")}


def _model(source: PipelineSource) -> str:
    """A local model has a hash beside its name, as another may be saved under that name."""
    if source.file is None and source.pipeline and source.pipeline.repository:
        return source.name
    return f"{source.name} [{_sampled(source.path)}]"


def _image(image: Image.Image) -> str:
    return f"{image.width}x{image.height} [{_digest([image.tobytes()])}]"


def _lora(lora: Lora) -> str:
    return f"{lora.name}:{lora.strength:g} [{_sampled(Path(lora.subject))}]"


def _sampled(path: Path) -> str:
    """Hashes samples of a file, or of the weights in a folder."""
    files = sorted([*path.glob("*.safetensors"), *path.glob("*/*.safetensors")]) if path.is_dir() else [path]
    return _digest(sample for file in files for sample in _samples(file))


def _samples(file: Path) -> list[bytes]:
    """Reads evenly spaced parts of a file, since all of a checkpoint would take a minute."""
    samples = []
    try:
        with file.open("rb") as opened:
            size = file.stat().st_size
            for number in range(_SAMPLES):
                opened.seek(size * number // _SAMPLES)
                samples.append(opened.read(_SAMPLE_BYTES))
    except OSError:  # loading the model reports it
        pass
    return samples


def _digest(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(parts)).hexdigest()[:8]
