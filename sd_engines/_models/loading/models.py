"""Reads the models that a source holds."""

import importlib
import os
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from ..._base.errors import EngineError, one_line
from ..._weights.configs import Config, read_config
from ..._weights.files import open_any
from ..._weights.lazy import Weights
from ..._weights.quantised_files import with_scales_joined
from ..._weights.validation import MAX_TENSORS, require_within
from .. import kl_vae
from ..architecture import Architecture, Role
from ..bridge import on_meta_device
from ..denoiser import Denoiser
from ..family import Family
from ..model import Model, Source
from ..registry import families_of
from ..unet.reading import holds_a_unet
from ..unet.yaml_format import read_yaml
from .checkpoints import read_checkpoint, refuse_other_files
from .location import CONFIG, ModelLocation

_MAPPING = "The mapping"
_VAE_HALVES = {
    Role.VAE_ENCODER: ("encoder.", kl_vae.read_encoder),
    Role.VAE_DECODER: ("decoder.", kl_vae.read_decoder),
}


def read_model(
    source: Source | ModelLocation, like: Architecture | None = None, needs_values: bool = True
) -> Model:
    """Reads a pipeline's denoiser, or else the one model that the source holds.

    `like` supplies a UNet's head counts and norm settings if the source comes without a config.
    """
    if isinstance(source, Mapping):
        return read_checkpoint(with_scales_joined(Weights.of(source), _MAPPING), _MAPPING, None, like)
    location = ModelLocation.find(source)
    model = replace(_model_at(location, like), name=location.name)
    if needs_values and not model.weights.have_values:
        raise _no_weights(location)
    return model


def read_like(source: Source, architecture: Denoiser) -> Weights:
    """Returns the source's tensors for an architecture, under its names and without checking them."""
    if isinstance(source, Mapping):
        subject, weights = _MAPPING, with_scales_joined(Weights.of(source), _MAPPING)
    elif (found := (location := ModelLocation.find(source)).main_weights()) is not None:
        subject, weights = str(location), found
    else:
        raise _no_weights(location)
    own = architecture.among(weights)
    if own.shapes.keys().isdisjoint(architecture.weight_shapes):
        refuse_other_files(weights, subject)
    return own


def read_components(source: str | os.PathLike[str] | ModelLocation, roles: Collection[Role]) -> list[Model]:
    """Reads every model that has one of the roles, in their order. Some may have shapes and no values."""
    location = ModelLocation.find(source)
    found = list(
        _models_in_folder(location, roles) if location.is_folder else _models_in_file(location, roles)
    )
    if not found:
        raise EngineError(
            f"{location} holds no {' or '.join(role.value for role in roles)} that has engines.",
            remedy="Give the folder of a whole diffusers pipeline.",
        )
    found.sort(key=lambda model: list(roles).index(model.architecture.role))
    return [replace(model, name=location.name) for model in found]


def families_in(config: Config) -> list[Family]:
    names = config.get("architectures")
    return families_of(
        [str(config.get("_class_name")), *(map(str, names) if isinstance(names, list) else ())]
    )


def _model_at(location: ModelLocation, like: Architecture | None) -> Model:
    path = location.path
    if location.is_folder:
        folder = location.main_folder
        if not (folder / CONFIG).exists():
            raise EngineError(
                f"{location} has no {folder.joinpath(CONFIG).relative_to(path)}.",
                remedy="Give a checkpoint's file, or a diffusers pipeline or one of its models.",
            )
        config = read_config(folder / CONFIG)
        is_worth_fetching = location.repository is None or families_in(config)
        return _read_configured(config, location.weights_in(folder) if is_worth_fetching else None)
    if location.is_config:
        return (
            _read_configured(read_config(path), None) if path.suffix.lower() == ".json" else read_yaml(path)
        )
    weights = open_any(path)
    if path.name.startswith("diffusion_pytorch_model") and path.with_name(CONFIG).exists():
        return _read_configured(read_config(path.with_name(CONFIG)), weights)
    return read_checkpoint(weights, str(path), path, like)


def _read_configured(config: Config, weights: Weights | None) -> Model:
    """Reads the model that a config describes, which for a VAE is the decoder.

    Weights whose config names no known class may still be a UNet's.
    """
    families = families_in(config)
    if not families and (weights is None or not holds_a_unet(weights)):
        name = config.get("_class_name") or config.get("architectures")
        fault = f"is that of {name}, which has no engines" if name else "names no class of model"
        raise EngineError(
            f"The config {fault}.",
            remedy="Give a pipeline's folder, or the config.json of its UNet or transformer.",
        )
    return _read((families or families_of(["UNet2DConditionModel"]))[-1], config, weights)


def _models_in_folder(location: ModelLocation, roles: Collection[Role]) -> Iterator[Model]:
    for file in sorted([*location.path.glob(CONFIG), *location.path.glob(f"*/{CONFIG}")]):
        config = read_config(file)
        for family in families_in(config):
            if family.role in roles:
                yield _read(family, config, location.weights_in(file.parent))


def _models_in_file(location: ModelLocation, roles: Collection[Role]) -> Iterator[Model]:
    weights = Weights.from_shapes({}) if location.is_config else open_any(location.path)
    for role, (half, read) in _VAE_HALVES.items():
        for prefix in (f"first_stage_model.{half}", half) if role in roles else ():
            if f"{prefix}conv_in.weight" in weights:
                yield read(weights.under(prefix), {})
    is_a_vae = "decoder.conv_in.weight" in weights
    if location.is_config or (any(role.runs_every_step for role in roles) and not is_a_vae):
        yield from (model for model in [_model_at(location, None)] if model.architecture.role in roles)


def _read(family: Family, config: Config, weights: Weights | None) -> Model:
    weights = shapes_from_config(family.class_name, config) if weights is None else weights
    return family.read(family.among(weights), config)


def _no_weights(location: ModelLocation) -> EngineError:
    return EngineError(
        f"{location} has a config and no weights, which is enough only to export a shared engine.",
        remedy="Download its diffusion_pytorch_model.safetensors, or give a checkpoint.",
    )


def shapes_from_config(class_name: str, config: Config) -> Weights:
    """Returns the shapes that a config calls for, by building the model on the meta device."""
    for key, value in config.items():  # the library makes lists of such lengths before it makes any tensor
        for count in value if isinstance(value, list) else [value]:
            if "layers" in key and isinstance(count, int):
                require_within(f"The config's {key}", count, MAX_TENSORS, "layers")

    def build() -> torch.nn.Module:
        if "_class_name" in config or "architectures" not in config:
            module: torch.nn.Module = _library_class("diffusers", class_name).from_config(dict(config))
        else:
            model_class = _library_class("transformers", class_name)
            module = model_class(model_class.config_class.from_dict(dict(config)))
        return module

    return Weights.from_shapes(
        {name: tuple(x.shape) for name, x in on_meta_device(build).state_dict().items()}
    )


def _library_class(library: str, class_name: str) -> Any:
    try:
        return getattr(importlib.import_module(library), class_name)
    except (AttributeError, ImportError) as error:
        raise EngineError(
            f"A config with no weights needs {library}, which has no {class_name} here ({one_line(error)}).",
            remedy=f"Install a recent {library}, or give the weights too.",
        ) from error
