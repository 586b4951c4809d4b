"""Reads all of an SD 1.x checkpoint, and refuses one that stable-diffusion-burn would not run as it is."""

import contextlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, cast

from ..._base.errors import EngineError
from ..._models.architecture import Architecture, affine
from ..._models.clip import CLIP
from ..._models.kl_vae import KLHalf
from ..._models.loading import read_model
from ..._models.loading.location import CONFIG, ModelLocation
from ..._models.model import Model
from ..._models.registry import families_of
from ..._models.unet.architecture import UNetArchitecture
from ..._models.unet.blocks import Transformer
from ..._models.unet.layouts import LAYOUTS
from ..._weights.configs import Config, read_config
from ..._weights.files import open_any, open_folder
from ..._weights.lazy import Weights
from .schedule import Schedule, schedule_of_file, schedule_of_pipeline

_LATENT_CHANNELS = 4
_LATENT_SCALE = 0.18215
_CLIP_HEAD_WIDTH = 64
_FOLDERS = ("unet", "text_encoder", "vae")
_CLIP_TENSOR = re.compile(r"(text_model\.)?(embeddings|encoder|final_layer_norm)\.")
_CLIP_REQUIRED_LAYERS = (
    "embeddings.token_embedding",
    "embeddings.position_embedding",
    "encoder.layers.0.mlp.fc1",
)


class _Component(NamedTuple):
    weights: Weights
    config: Config | None
    """None for a single-file checkpoint, which has no configs."""


@dataclass(frozen=True)
class Checkpoint:
    location: ModelLocation
    unet: UNetArchitecture
    clip: CLIP
    encoder: KLHalf
    decoder: KLHalf
    weights: Mapping[str, Weights]
    """The tensors of each model above by its name. "vae" has the convolutions around the latent."""
    schedule: Schedule
    _stamp: object

    @classmethod
    def read(cls, location: ModelLocation) -> "Checkpoint":
        """Opens and checks a checkpoint. The only tensor that is read is the noise schedule."""
        location = location.downloaded(_FOLDERS, also=["scheduler/*.json"])
        stamp, unet = _stamp_of(path := location.path), read_model(location)
        architecture = _require_sd1(path, unet.architecture)
        text, vae, schedule = _open(path)
        clip = _read_clip(path, text, architecture.context_width)
        encoder, decoder = _read_vae(path, vae)
        models = {"unet": unet, "clip": clip, "encoder": encoder, "decoder": decoder}
        return cls(
            location,
            architecture,
            cast(CLIP, clip.architecture),
            cast(KLHalf, encoder.architecture),
            cast(KLHalf, decoder.architecture),
            {component: model.weights for component, model in models.items()} | {"vae": vae.weights},
            schedule,
            stamp,
        )

    def reopened(self) -> "Checkpoint":
        """Opens the checkpoint again, since mapped pages stay in memory until their mapping is closed."""
        again = self.read(self.location)
        if _stamp_of(self.location.path) != self._stamp:
            raise EngineError(f"{self.location} changed while it was being dumped.", remedy="Dump it again.")
        return again


def _open(path: Path) -> tuple[_Component, _Component, Schedule]:
    """Opens the text encoder, the VAE and the schedule. A component that a file lacks has no tensors."""
    if not path.is_dir():
        weights = open_any(path)
        text, vae = (weights.under(each) for each in ("cond_stage_model.transformer.", "first_stage_model."))
        return _Component(text, None), _Component(vae, None), schedule_of_file(path, weights)

    def open_component(folder: Path) -> _Component:
        if (weights := open_folder(folder)) is None:
            raise EngineError(
                f"{path} has no {folder.name}.", remedy="Give the folder of a whole diffusers pipeline."
            )
        return _Component(weights, read_config(folder / CONFIG))

    return open_component(path / "text_encoder"), open_component(path / "vae"), schedule_of_pipeline(path)


def _stamp_of(path: Path) -> object:
    """Returns a value that changes when a file of weights is written or replaced."""
    files = (file for component in _FOLDERS for file in path.glob(f"{component}/*"))
    with contextlib.suppress(OSError):  # the reader says what is wrong
        statuses = {file: file.stat() for file in (files if path.is_dir() else [path])}
        return {
            file: (status.st_ino, status.st_size, status.st_mtime_ns) for file, status in statuses.items()
        }
    return None


def can_dump(denoiser: Architecture) -> bool:
    """Whether stable-diffusion-burn has this denoiser's layers."""
    with contextlib.suppress(EngineError):
        return bool(_require_sd1(Path(), denoiser))
    return False


def _require_sd1(path: Path, unet: Architecture) -> UNetArchitecture:
    if (
        not isinstance(unet, UNetArchitecture)
        or (unet.in_channels, unet.out_channels) != (_LATENT_CHANNELS, _LATENT_CHANNELS)
        or any((unet.label_width, unet.guidance_width, unet.takes_embedding))
        or unet.transformers[0].linear_projection
    ):
        raise EngineError(
            f"{path} holds a model of the family {unet.family}, and stable-diffusion-burn runs only SD "
            "1.x's text-to-image model.",
            remedy="Give a checkpoint of that.",
        )
    if _block_structure(unet) != _block_structure(LAYOUTS["sd15"].architecture()):
        raise EngineError(
            f"The UNet of {path} has other blocks than SD 1.5's, which are fixed in stable-diffusion-burn: "
            "12 on each side, with one transformer block in each attention.",
            remedy="Give a full SD 1.x checkpoint.",
        )
    return unet


def _block_structure(unet: UNetArchitecture) -> list[object]:
    return [(x.name, type(x), isinstance(x, Transformer) and x.depth) for x in unet.layers]


def _read_clip(path: Path, component: _Component, context_width: int) -> Model:
    weights = component.weights.only(lambda name: bool(_CLIP_TENSOR.match(name)))
    shapes = {name.removeprefix("text_model."): shape for name, shape in weights.shapes.items()}
    if any(len(shapes.get(f"{layer}.weight", ())) != 2 for layer in _CLIP_REQUIRED_LAYERS):
        raise _lacking(path, "CLIP text encoder")
    if (width := shapes["embeddings.token_embedding.weight"][1]) != context_width:
        raise EngineError(
            f"The text encoder of {path} is {width} wide, and its UNet takes {context_width}.",
            remedy="Give a checkpoint whose parts belong together.",
        )
    if component.config is None and width % _CLIP_HEAD_WIDTH:
        raise EngineError(
            f"Cannot tell how the {width} channels of the text encoder in {path} divide into attention "
            "heads.",
            remedy="Give the model's diffusers folder.",
        )
    config = component.config or {
        "num_hidden_layers": len(
            {name.split(".")[2] for name in shapes if name.startswith("encoder.layers.")}
        ),
        "num_attention_heads": width // _CLIP_HEAD_WIDTH,
    }
    _require_setting(path, "text encoder", config, "hidden_act", "quick_gelu")
    (family,) = families_of(["CLIPTextModel"])
    return family.read(weights, config)


def _read_vae(path: Path, component: _Component) -> list[Model]:
    """Reads the VAE's encoder and decoder."""
    weights, config = component.weights, component.config or {}
    around = {
        **dict(affine("quant_conv", 2 * _LATENT_CHANNELS, 2 * _LATENT_CHANNELS, 1, 1)),
        **dict(affine("post_quant_conv", _LATENT_CHANNELS, _LATENT_CHANNELS, 1, 1)),
    }
    if "encoder.conv_in.weight" not in weights or "decoder.conv_in.weight" not in weights:
        raise _lacking(path, "VAE")
    _require_setting(path, "VAE", config, "scaling_factor", _LATENT_SCALE)
    halves = [
        family.read(weights.under(f"{family.part}."), config) for family in families_of(["AutoencoderKL"])
    ]
    layouts = (cast(KLHalf, half.architecture) for half in halves)
    if any(weights.shapes.get(name) != shape for name, shape in around.items()) or not all(
        half.has_attention and half.blocks_per_level == KLHalf.blocks_per_level for half in layouts
    ):
        raise EngineError(
            f"The VAE of {path} has other layers than SD 1.5's, which are fixed in stable-diffusion-burn: 2 "
            "blocks on each level, attention, and a 1x1 convolution on each side of 4 latent channels.",
            remedy="Give a checkpoint with the usual VAE.",
        )
    return halves


def _require_setting(path: Path, component: str, config: Config, option: str, fixed: object) -> None:
    if (value := config.get(option, fixed)) != fixed:
        raise EngineError(
            f"The {component} of {path} sets {option} to {value!r}, and stable-diffusion-burn always uses "
            f"{fixed!r}.",
            remedy=f"Give a model with SD 1.x's {component}.",
        )


def _lacking(path: Path, component: str) -> EngineError:
    return EngineError(
        f"{path} has no whole {component}, and stable-diffusion-burn needs one.",
        remedy="Give a checkpoint that has its VAE and its text encoder in it.",
    )
