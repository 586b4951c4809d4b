"""Loads a pipeline with diffusers, from a folder or a single file, without ever reading a pickle.

diffusers fills a missing tensor with random values, so our own readers check the weights first.
"""

import codecs
import contextlib
import inspect
import json
import logging
import math
import re
import shutil
import tempfile
import warnings
from collections.abc import Container, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from safetensors.torch import save_file

from ..._base.device import require_room, torch_memory_errors
from ..._base.errors import EngineError, encodable, one_line
from ..._models.anima import TEXT_ADAPTER
from ..._models.architecture import Role
from ..._models.dit import DiT
from ..._models.family import PipelineType
from ..._models.loading.checkpoints import scheduler_overrides
from ..._models.loading.location import CONFIG
from ..._models.loading.models import families_in, read_components, read_model
from ..._models.loading.quantised_modules import quantised_layers, quantised_module
from ..._models.model import UnusableWeights
from ..._runtime.reference import library_module
from ..._weights.configs import read_config
from ..._weights.files import open_any, open_file, open_folder
from ..._weights.lazy import Weights
from ..._weights.quantised_files import require_all_joined
from .modular import AnimaPipeline, pipeline_class
from .source import SD3_T5, PipelineSource, read_index

_BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_ADVICE = ("should be kept in float32: []", "`torch_dtype` is deprecated")
_NEVER_LOADED = (".bin", ".ckpt", ".msgpack", ".onnx", ".onnx_data")


def silence_library_advice() -> None:
    """Drops the warnings that are meant for programmers. Those about a model or a prompt stay."""
    warnings.simplefilter("ignore", FutureWarning)
    logging.getLogger("transformers.utils.import_utils").setLevel(logging.ERROR)
    logging.getLogger("diffusers.models.modeling_utils").addFilter(_is_for_users)
    for name in ("modeling_utils", "configuration_utils"):
        logging.getLogger(f"transformers.{name}").addFilter(_is_for_users)
    for name in ("modular_pipelines", "guiders"):  # which log a traceback even for a cancelled job
        logging.getLogger(f"diffusers.{name}").setLevel(logging.CRITICAL)


def _is_for_users(record: logging.LogRecord) -> bool:
    return not any(words in record.getMessage() for words in _ADVICE)


def load_pipeline(source: PipelineSource, device: torch.device, dtype: torch.dtype) -> Any:
    """Loads a source that has been downloaded."""
    for library in (diffusers, transformers):
        library.utils.logging.disable_progress_bar()  # theirs would write over ours
    try:
        with torch_memory_errors():
            pipe = _from_file(source, dtype) if source.file else _from_folder(source.path, source.type, dtype)
            return pipe.to(device)
    except EngineError:
        raise
    except Exception as error:  # a damaged model can make the libraries raise anything
        if "out of meta tensor" in str(error):  # torch has no error class for a tensor that got no values
            raise EngineError(
                f"Tensors are missing from {source.path}.", remedy="Use a complete copy."
            ) from error
        remedy = "Use a complete copy, with its weights as safetensors."
        if source.file:
            remedy = (
                "A single file has no configs or tokenizers, and may lack text encoders. Give --config "
                f"the folder of the {source.type.title} pipeline that the file was trained from."
            )
        raise EngineError(f"Cannot load {source.path} ({one_line(error)}).", remedy=remedy) from error


def _from_folder(folder: Path, pipeline_type: PipelineType, dtype: torch.dtype) -> Any:
    stored, main_parts = {}, (pipeline_type.denoiser, *pipeline_type.encoders, "vae")
    for file in sorted(folder.glob(f"*/{CONFIG}")):
        if families_in(read_config(file)) or file.parent.name in main_parts:
            stored[file.parent.name] = _checked_weights(file.parent)
    with _with_utf8_configs(folder) as readable:
        pipe = _from_pretrained(folder, readable, pipeline_type, dtype, {})
    for name in main_parts:
        _require_enough_values(stored.get(name), getattr(pipe, name, None), name, folder)
    return pipe


def _checked_weights(folder: Path) -> Weights | None:
    """Opens the weights in a component's folder, and refuses those that its library would load wrongly."""
    if (weights := open_folder(folder)) is None:
        return None
    readers = families_in(config := read_config(folder / CONFIG))
    if weights.has_scales:
        is_denoiser = any(reader.role is Role.DENOISER for reader in readers)
        raise EngineError(
            f"{folder} has weights with scales, which diffusers would ignore.",
            remedy="Give the model as a single file, with this pipeline's folder after --config."
            if is_denoiser
            else "Put a copy in 16 bits or in plain fp8 in that folder.",
        )
    for reader in readers:
        with _only_unusable_weights(folder):
            reader.read(reader.among(weights), config)
    require_all_joined(weights, folder)
    return weights


def _from_file(source: PipelineSource, dtype: torch.dtype) -> Any:
    file, stored = source.path, source.components_in_file()
    model = None
    with _only_unusable_weights(file):
        model = read_model(file)
    with _only_unusable_weights(file):
        read_components(file, (Role.VAE_ENCODER, Role.VAE_DECODER))
    require_all_joined(in_file := open_any(file), file)
    overrides = scheduler_overrides(file, in_file)
    folder = source.pipeline.path if source.pipeline else None
    with _with_utf8_configs(folder) if folder else contextlib.nullcontext() as config:
        given: dict[str, object] = {}
        for name in (name for name, weights in stored.items() if not weights):
            has_weights = config and any(Path(config, name).glob("*.safetensors"))
            if name == SD3_T5 and (source.skips_t5 or not has_weights):
                given |= {name: None, "tokenizer_3": None}  # SD3 runs without T5, and many files lack it
            elif folder is None or config is None:
                raise EngineError(
                    f"{file} has no {name}.",
                    remedy=f"Give --config the folder or hub name of the {source.type.title} pipeline that "
                    "the file was trained from.",
                )
            else:
                given[name] = _load_component(folder, config, name, dtype)
        if model and quantised_layers(model):
            given[source.type.denoiser] = quantised_module(model, torch.device("cpu"), dtype)
        elif model and isinstance(model.architecture, DiT):  # diffusers reads only some of these files' forms
            in_memory = replace(model, weights=model.weights.in_memory())  # since LoRAs are merged in place
            given[source.type.denoiser] = library_module(in_memory, torch.device("cpu"), dtype)
        if folder and config and given.keys() >= {*stored, source.type.denoiser}:
            pipe = _from_pretrained(folder, config, source.type, dtype, given)
        else:
            to_read = {name for weights in stored.values() for name in weights}
            with _as_safetensors(file, dtype, to_read if source.type.denoiser in given else None) as path:
                pipe = pipeline_class(source.type.pipelines[0]).from_single_file(
                    str(path), config=config, torch_dtype=dtype, **given
                )
    for name in stored.keys() - given.keys():
        _require_enough_values(stored[name], getattr(pipe, name), name, file)
    if isinstance(pipe, AnimaPipeline):
        _load_text_adapter(pipe.components["text_conditioner"], in_file)
    if overrides:
        pipe.scheduler = pipe.scheduler.from_config(pipe.scheduler.config, **overrides)
    return pipe


def _from_pretrained(
    folder: Path, readable: str, pipeline_type: PipelineType, dtype: torch.dtype, given: Mapping[str, object]
) -> Any:
    """Loads the components that are not `given`, from the folder alone, wherever a modular index points."""
    if (kind := pipeline_class(pipeline_type.pipelines[0])) is AnimaPipeline:
        lacking = inspect.signature(kind).parameters.keys() - given.keys()
        return kind(**given, **{name: _load_component(folder, readable, name, dtype) for name in lacking})
    return kind.from_pretrained(
        readable,
        torch_dtype=dtype,
        use_safetensors=True,
        variant=None if given else _only_variant(Path(readable, pipeline_type.denoiser)),
        low_cpu_mem_usage=diffusers.utils.is_accelerate_available(),
        **given,
    )


def _load_text_adapter(module: torch.nn.Module, weights: Weights) -> None:
    """Anima's files hold this among the denoiser's tensors, and fine-tunes train it."""
    if names := {name.partition(TEXT_ADAPTER)[2]: name for name in weights if TEXT_ADAPTER in name}:
        module.load_state_dict(dict(weights.renamed(names)))


def _load_component(folder: Path, readable: str, name: str, dtype: torch.dtype) -> object:
    """Loads one part of a pipeline. `readable` is the folder as `_with_utf8_configs` gives it."""
    library, class_name = read_index(folder)[name][:2]
    kind = getattr(diffusers if library == "diffusers" else transformers, class_name)
    if not issubclass(kind, torch.nn.Module):
        return kind.from_pretrained(readable, subfolder=name)
    stored, variant = _checked_weights(folder / name), _only_variant(folder / name)
    module = kind.from_pretrained(
        readable, subfolder=name, torch_dtype=dtype, use_safetensors=True, variant=variant
    )
    _require_enough_values(stored, module, name, folder)
    return module


@contextlib.contextmanager
def _only_unusable_weights(path: Path) -> Iterator[None]:
    """Drops the error of a model that merely has no graph, since that can still run on PyTorch."""
    try:
        yield
    except UnusableWeights as error:
        raise EngineError(f"Cannot load {path}. {error.cause}", remedy=error.remedy) from error
    except EngineError:
        pass


def _require_enough_values(stored: Weights | None, module: Any, name: str, path: Path) -> None:
    """Checks the layers that none of our graphs has. It counts values, because diffusers renames tensors."""
    if stored is None or module is None:
        return
    sizes = (math.prod(shape) for key, shape in stored.shapes.items() if not key.endswith("position_ids"))
    if sum(sizes) < sum(parameter.numel() for parameter in module.parameters()):
        raise EngineError(f"Tensors of the {name} are missing from {path}.", remedy="Use a complete copy.")


def _only_variant(folder: Path) -> str | None:
    """Returns the variant, such as "fp16", of a folder that has no other weights."""
    stems = (re.sub(r"-\d+-of-\d+", "", file.stem) for file in folder.glob("*.safetensors"))
    return min((stem.partition(".")[2] for stem in stems), default="") or None


@contextlib.contextmanager
def _as_safetensors(file: Path, dtype: torch.dtype, to_read: Container[str] | None) -> Iterator[Path]:
    """Yields the file, or a temporary copy where diffusers would unpickle it or could not read it.

    diffusers unpickles a file with any other suffix, reads no shards, and opens no name that is not UTF-8.
    It would also ignore a quantised layer's scales, so the copy has that layer dequantised. If it will read
    only the tensors in `to_read`, other quantised ones keep just what it recognises a model by: their names
    and their number of columns.
    """
    weights = open_any(file)
    is_plain = weights.are_mapped and file.suffix == ".safetensors" and len(open_file(file)) == len(weights)
    if is_plain and encodable(str(file)) == str(file):
        yield file
        return
    with tempfile.TemporaryDirectory(prefix="sd-engines-", ignore_cleanup_errors=True) as folder:
        wanted = weights.only(lambda name: not name.startswith("model_ema."))
        quantised = {
            name for name, kind in wanted.types.items() if wanted.has_scales and kind in ("fp8", "int8")
        }
        unread = {name for name in quantised if to_read is not None and name not in to_read}
        size_bytes = sum(math.prod(wanted.shapes[name]) for name in quantised - unread) * dtype.itemsize
        require_room(torch.device("cpu"), size_bytes, "dequantising the file for diffusers")
        tensors = {name: torch.empty(0, *wanted.shapes[name][1:]) for name in unread}
        for name in wanted.keys() - unread:
            tensors[name] = wanted[name].to(dtype) if name in quantised else wanted[name]
        save_file(tensors, path := Path(folder, "model.safetensors"), dict(weights.metadata) or None)
        yield path


@contextlib.contextmanager
def _with_utf8_configs(folder: Path) -> Iterator[str]:
    """Yields the folder, or a temporary mirror of it if a config has a byte order mark.

    Notepad and PowerShell write such files, and diffusers and transformers read only plain UTF-8.
    """
    files = [file for file in (*folder.glob("*.json"), *folder.glob("*/*")) if file.is_file()]
    if not (marked := {file for file in files if file.suffix == ".json" and _has_byte_order_mark(file)}):
        yield str(folder)
        return
    with tempfile.TemporaryDirectory(prefix="sd-engines-", ignore_cleanup_errors=True) as mirror:
        for file in files:
            target = Path(mirror, file.relative_to(folder))
            target.parent.mkdir(exist_ok=True)
            if file in marked:
                target.write_text(json.dumps(json.loads(file.read_bytes())), encoding="utf-8")
            elif file.suffix not in _NEVER_LOADED:
                _link(file.resolve(), target)
        yield mirror


def _has_byte_order_mark(file: Path) -> bool:
    with file.open("rb") as opened:
        return opened.read(len(codecs.BOM_UTF8)).startswith(_BYTE_ORDER_MARKS)


def _link(file: Path, target: Path) -> None:
    """Links or copies a file. Windows allows few users a symbolic link, and no hard link across drives."""
    for link in (target.symlink_to, target.hardlink_to):
        with contextlib.suppress(OSError):
            link(file)
            return
    shutil.copyfile(file, target)
