"""Has diffusers load a pipeline from a folder or from a single file. Neither reads a pickle."""

import contextlib
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from safetensors.torch import save_file

from .._errors import EngineError
from .._text import encodable
from .._weights.files import open_file
from .kinds import Kind

_SD3_T5 = "text_encoder_3"
_SCHEDULE_MARKS: dict[str, dict[str, object]] = {
    "v_pred": {"prediction_type": "v_prediction"},
    "ztsnr": {"rescale_betas_zero_snr": True, "timestep_spacing": "trailing"},
}
"""Empty tensors by which a fine-tune says that it left its base model's schedule."""


def from_folder(folder: str, kind: Kind, dtype: torch.dtype) -> Any:
    return getattr(diffusers, kind.pipelines[0]).from_pretrained(
        folder,
        torch_dtype=dtype,
        use_safetensors=True,
        variant=_only_variant(Path(folder, kind.denoiser)),
        low_cpu_mem_usage=diffusers.utils.is_accelerate_available(),
    )


def from_file(file: Path, config: str | None, kind: Kind, dtype: torch.dtype) -> Any:
    """`config` is a pipeline's folder or hub name. It also gives the text encoders that the file lacks."""
    names = set(open_file(file))
    lacking = [name for name, start in kind.encoders.items() if not any(x.startswith(start) for x in names)]
    given: dict[str, object] = {}
    for name in lacking:
        if name == _SD3_T5 and not (config and any(Path(config, name).glob("*.safetensors"))):
            given |= {name: None, "tokenizer_3": None}  # SD3 draws without it, and many of its files come so
        elif config is None:
            raise EngineError(
                f"{file} has no {name}. Give --config the folder or hub name of the {kind.title} pipeline "
                "that the file was trained from."
            )
        else:
            given[name] = _text_encoder(config, name, dtype)
    pipeline_class = getattr(diffusers, kind.pipelines[0])
    with as_safetensors(file) as path:
        pipe = pipeline_class.from_single_file(str(path), config=config, torch_dtype=dtype, **given)
    for mark in names & _SCHEDULE_MARKS.keys():
        pipe.scheduler = pipe.scheduler.from_config(pipe.scheduler.config, **_SCHEDULE_MARKS[mark])
    return pipe


@contextlib.contextmanager
def as_safetensors(file: Path) -> Iterator[Path]:
    """diffusers unpickles a file of any other name, and opens no name that is not UTF-8. Those are copied."""
    weights = open_file(file)
    if weights.are_mapped and file.suffix == ".safetensors" and encodable(str(file)) == str(file):
        yield file
        return
    with tempfile.TemporaryDirectory(prefix="sd-engines-", ignore_cleanup_errors=True) as folder:
        wanted = weights.only(lambda name: not name.startswith("model_ema."))
        save_file(dict(wanted), path := Path(folder, "model.safetensors"), dict(weights.metadata) or None)
        yield path


def _text_encoder(pipeline: str, name: str, dtype: torch.dtype) -> object:
    _, class_name = diffusers.DiffusionPipeline.load_config(pipeline)[name]
    variant = _only_variant(Path(pipeline, name))
    return getattr(transformers, class_name).from_pretrained(
        pipeline, subfolder=name, torch_dtype=dtype, use_safetensors=True, variant=variant
    )


def _only_variant(folder: Path) -> str | None:
    """Such as "fp16", for a download that has no other weights."""
    stems = (re.sub(r"-\d+-of-\d+", "", file.stem) for file in folder.glob("*.safetensors"))
    return min((stem.partition(".")[2] for stem in stems), default="") or None
