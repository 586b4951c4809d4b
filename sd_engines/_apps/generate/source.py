"""Finds the pipeline that a user names, and downloads it without the code or pickles that come with it."""

import contextlib
import logging
import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from ..._base.errors import EngineError, with_article
from ..._models.family import PipelineType
from ..._models.loading.checkpoints import refuse_other_files
from ..._models.loading.location import CONFIG, ModelLocation
from ..._models.loading.models import read_model
from ..._models.registry import PIPELINE_TITLES, PIPELINE_TYPES
from ..._weights.configs import Config, read_config
from ..._weights.files import open_any
from ..._weights.lazy import Weights
from .. import builtin_model

_log = logging.getLogger(__name__)

SD3_T5 = "text_encoder_3"

_INDEXES = ("model_index.json", "modular_model_index.json")
_SMALL_FILES = ("*/*config.json", "*tokenizer*/*")
_VAE_PREFIXES = ("first_stage_model.", "vae.")
_LIBRARIES = (None, "diffusers", "transformers", "stable_diffusion")
"""The libraries that a pipeline's components may come from. The last is diffusers' safety checker."""


@dataclass(frozen=True)
class PipelineSource:
    name: str
    """The model's name, for messages and for an image's parameters."""
    type: PipelineType
    pipeline: ModelLocation | None
    """The pipeline's folder. Beside a `file` it gives what that lacks, and None leaves that to diffusers."""
    file: Path | None = None
    skips_t5: bool = False
    """Whether an SD3 file does without the pipeline's T5, as it does for a hub name with no revision."""

    @classmethod
    def find(cls, model: str | None, config: str | None = None) -> "PipelineSource":
        """Looks up a model, or the built-in one, without reading its weights."""
        source = cls._as_labelled(model, config)
        return replace(source, type=source._type_for_its_denoiser())

    @classmethod
    def _as_labelled(cls, model: str | None, config: str | None) -> "PipelineSource":
        location = ModelLocation(builtin_model.FOLDER, "shapes") if model is None else _locate(model)
        if location.is_folder:
            if config is not None:
                raise EngineError("--config goes with a model that is a single file.", remedy="Leave it out.")
            return cls(location.name, _type_of_pipeline(location), location)
        pipeline_type = _type_of_file(location.path)
        if not config:
            return cls(location.name, pipeline_type, None, location.path)
        pipeline = _locate(config)
        if (
            other := _type_of_pipeline(pipeline)
        ).mark != pipeline_type.mark:  # Kontext shares its mark with Flux.1
            raise EngineError(
                f"{location} is {pipeline_type.title}, and --config {config} is {other.title}.",
                remedy="Give a pipeline of the file's family.",
            )
        if _is_loaded(read_index(pipeline.path).get("transformer_2")):
            raise EngineError(
                f"--config {config} has two experts, and {location} can be only one of them.",
                remedy="Give the pipeline's folder or hub name in place of the file.",
            )
        skips_t5 = pipeline.repository is not None and "@" not in config
        return cls(location.name, other, pipeline, location.path, skips_t5)

    def _type_for_its_denoiser(self) -> PipelineType:
        """Only its channels show that a denoiser was trained to inpaint, or which of Wan's a file holds."""
        usual = self.type
        if self.file and usual.channels:
            return self._type_with(self._denoisers_channels())
        if usual.mask_channels is None or (channels := self._denoisers_channels()) is None:
            return usual
        needs_mask = channels[0] == 2 * channels[1] + usual.mask_channels
        for each in (usual, *PIPELINE_TYPES):
            if (each.mark, each.needs_mask) == (usual.mark, needs_mask):
                return each
        return replace(usual, title=f"{usual.title} inpainting", pipelines=(str(usual.inpainting),) * 2)

    def _type_with(self, channels: tuple[int, int] | None) -> PipelineType:
        relatives = (each for each in PIPELINE_TYPES if each.mark == self.type.mark)
        own = next((each for each in relatives if each.channels == channels), self.type)
        if self.pipeline and own != self.type:
            raise EngineError(
                f"{self.file} is {own.title}, and --config {self.pipeline} is {self.type.title}.",
                remedy=f"Give --config a pipeline of {own.title}, whose class is {own.pipelines[0]}.",
            )
        return own

    def _denoisers_channels(self) -> tuple[int, int] | None:
        """Returns the inputs and the outputs, or None for a model whose fault its loading will report."""
        with contextlib.suppress(EngineError):
            if self.file:
                sizes = vars(read_model(self.file).architecture)
            else:
                sizes = dict(read_config(self.path / self.type.denoiser / CONFIG))
            inputs, outputs = sizes.get("in_channels"), sizes.get("out_channels") or sizes.get("in_channels")
            if isinstance(inputs, int) and isinstance(outputs, int):
                return inputs, outputs
        return None

    @property
    def path(self) -> Path:
        """The single file, or else the pipeline's folder."""
        if self.file:
            return self.file
        assert self.pipeline is not None
        return self.pipeline.path

    @property
    def is_built_in(self) -> bool:
        return self.path == builtin_model.FOLDER

    def components_in_file(self) -> dict[str, Weights]:
        """Returns the single file's tensors for each text encoder and the VAE. One that it lacks has none."""
        weights = open_any(self.path)
        prefixes = {name: (prefix,) for name, prefix in self.type.encoders.items()} | {"vae": _VAE_PREFIXES}
        return {
            name: weights.renamed({key: key for key in weights if key.startswith(starts)})
            for name, starts in prefixes.items()
        }

    def download(self) -> None:
        """Downloads what loading will read into the hub's cache. A local source needs nothing."""
        if self.pipeline is None or self.pipeline.repository is None:
            return
        if self.file:
            lacking = [name for name, weights in self.components_in_file().items() if not weights]
            names = [name for name in lacking if not (name == SD3_T5 and self.skips_t5)]
        else:
            index = read_index(self.path)
            names = [
                x.parent.name for x in self.path.glob(f"*/{CONFIG}") if _is_loaded(index.get(x.parent.name))
            ]
        self.pipeline.downloaded(names, also=_SMALL_FILES, suffixes=[".safetensors"])


def warn_of_unknown_prompts(source: PipelineSource, prompts: Iterable[str | None]) -> None:
    known = [scene.prompt for scene in builtin_model.SCENES]
    if source.is_built_in and not set(prompts) <= {None, *known}:
        _log.warning('The built-in model knows only prompts like "%s". For others, name a MODEL.', known[0])


def read_index(folder: Path) -> Config:
    """Reads the list of a pipeline's components. Each entry starts with the library and the class."""
    return read_config(next(file for name in _INDEXES if (file := folder / name).exists()))


def _is_loaded(entry: object) -> bool:
    """Whether an entry of model_index.json names a component's class, and not [null, null]."""
    return isinstance(entry, list) and any(entry[:2])


def _locate(text: str) -> ModelLocation:
    location = ModelLocation.find(text)
    if not os.path.exists(location.path):
        raise EngineError(
            f"There is no model at {text!r}.",
            remedy="Give a checkpoint's file, the folder of a diffusers pipeline, or a hub name as "
            "OWNER/NAME[@REVISION]. A prompt goes after --prompt.",
        )
    return location


def _type_of_file(file: Path) -> PipelineType:
    weights = open_any(file)
    for pipeline_type in reversed(PIPELINE_TYPES):
        if any(pipeline_type.mark in name for name in weights):
            return next(each for each in PIPELINE_TYPES if each.mark == pipeline_type.mark)
    refuse_other_files(weights, str(file))
    raise EngineError(
        f"{file} is no checkpoint of {PIPELINE_TITLES}.",
        remedy="Give one of those; a LoRA goes after --lora.",
    )


def _type_of_pipeline(location: ModelLocation) -> PipelineType:
    if location.repository:
        location.repository.fetch(_INDEXES)
    if not any(os.path.exists(location.path / name) for name in _INDEXES):
        raise EngineError(
            f"{location} has no {_INDEXES[0]}.", remedy="Give the folder of a whole diffusers pipeline."
        )
    index = read_index(location.path)
    class_name = index.get("_class_name")
    components = (value for name, value in index.items() if isinstance(value, list) and name[:1] != "_")
    if isinstance(class_name, list) or any(value and value[0] not in _LIBRARIES for value in components):
        raise EngineError(
            f"{location} brings code of its own, which this command never runs.",
            remedy="If you trust it, load it in Python and pass it to sd_engines.accelerate.",
        )
    for pipeline_type in reversed(PIPELINE_TYPES):
        classes = [*pipeline_type.pipelines, *filter(None, [pipeline_type.inpainting])]
        if class_name in classes and (not pipeline_type.flag or index.get(pipeline_type.flag)):
            return pipeline_type
    raise EngineError(
        f"{location} is {with_article(str(class_name))}.",
        remedy=f"Use a text-to-image or text-to-video pipeline of {PIPELINE_TITLES}; for others, "
        "call sd_engines.accelerate from Python.",
    )
