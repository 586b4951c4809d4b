"""Reads models from a checkpoint, a diffusers folder or a mapping, whatever their family."""

import os
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from ._architecture import Architecture
from ._engine import Role
from ._errors import EngineError
from ._families import Family, families_of, kl_vae, sd3
from ._model import Model, Source
from ._unet.reading import hints_beside, read_unet
from ._weights.files import Config, open_diffusers_folder, open_safetensors, read_config
from ._weights.lazy import Weights

_DENOISERS = ("unet", "transformer")
_HALVES = {
    Role.VAE_ENCODER: ("encoder.", kl_vae.read_encoder),
    Role.VAE_DECODER: ("decoder.", kl_vae.read_decoder),
}


def read_model(source: Source, like: Architecture | None = None) -> Model:
    """A pipeline's denoiser, or else the one model that the source holds.

    `like` supplies a UNet's head counts and norm settings if the source comes without a config.
    """
    if isinstance(source, Mapping):
        weights = Weights.of(source)
        return sd3.read_checkpoint(weights) or read_unet(weights, None, like)
    path = _path(source)
    if path.is_dir():
        folder = next((path / name for name in _DENOISERS if (path / name).is_dir()), path)
        return replace(_configured(open_diffusers_folder(folder), folder), name=path.absolute().name)
    weights = open_safetensors(path)
    if path.name.startswith("diffusion_pytorch_model.") and path.with_name("config.json").exists():
        return replace(_configured(weights, path.parent), name=path.stem)
    return replace(
        sd3.read_checkpoint(weights) or read_unet(weights, hints_beside(path), like), name=path.stem
    )


def read_parts(source: str | os.PathLike[str], roles: Collection[Role]) -> list[Model]:
    """Every model that has one of these roles, in the order of the roles."""
    path = _path(source)
    found = list(_parts_of_folder(path, roles) if path.is_dir() else _parts_of_file(path, roles))
    if not found:
        raise EngineError(
            f"{path} holds no {' or '.join(role.value for role in roles)} that has engines. Give the folder "
            "of a diffusers pipeline: text encoders are read only from there."
        )
    return sorted(found, key=lambda model: list(roles).index(model.architecture.role))


def _path(source: object) -> Path:
    if not isinstance(source, str | os.PathLike):
        raise EngineError(
            f"Cannot read a model from a {type(source).__name__}. Pass a checkpoint's path, "
            "a diffusers folder, or a mapping of names to tensors such as a state_dict()."
        )
    return Path(source).expanduser()


def _configured(weights: Weights, folder: Path) -> Model:
    config = read_config(folder / "config.json")
    # Of a VAE's halves, the decoder; and a config that names no class is taken for a UNet's.
    *_, family = _families(config) or families_of(["UNet2DConditionModel"])
    return _read(family, weights, config)


def _parts_of_folder(path: Path, roles: Collection[Role]) -> Iterator[Model]:
    for file in sorted([*path.glob("config.json"), *path.glob("*/config.json")]):
        config = read_config(file)
        for family in _families(config):
            if family.role in roles:
                model = _read(family, open_diffusers_folder(file.parent), config)
                yield replace(model, name=path.absolute().name)


def _parts_of_file(path: Path, roles: Collection[Role]) -> Iterator[Model]:
    weights = open_safetensors(path)
    for role, (half, read) in _HALVES.items():
        for prefix in (f"first_stage_model.{half}", half) if role in roles else ():
            if f"{prefix}conv_in.weight" in weights:
                yield replace(read(weights.under(prefix), {}), name=path.stem)
    is_a_vae = "decoder.conv_in.weight" in weights
    if any(role.runs_every_step for role in roles) and not is_a_vae:
        yield from (model for model in [read_model(path)] if model.architecture.role in roles)


def _families(config: Config) -> list[Family]:
    names = config.get("architectures")
    return families_of([str(config.get("_class_name")), *(names if isinstance(names, list) else ())])


def _read(family: Family, weights: Weights, config: Config) -> Model:
    return family.read(weights.under(f"{family.part}.") if family.part else weights, config)
