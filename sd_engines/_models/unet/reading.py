"""Finds a UNet or a ControlNet among a checkpoint's tensors, in diffusers' form, or in a live module."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

import torch

from ..._base.errors import EngineError
from ..._weights.configs import Config
from ..._weights.lazy import Weights
from ..._weights.report import LoadReport
from ..architecture import Architecture
from ..denoiser import PREFIXES
from ..model import Misfit, Model
from .architecture import UNetArchitecture
from .blocks import UNetSettings
from .detect import detect
from .diffusers_format import checkpoint_names, settings_from_config
from .embeddings import in_the_graph, is_a_union
from .layouts import LAYOUTS

_IN_A_CHECKPOINT = ("input_blocks.0.0.weight", "time_embed.0.weight", "middle_block.0.in_layers.0.weight")
_IN_DIFFUSERS = ("conv_in.weight", "time_embedding.linear_1.weight", "mid_block.resnets.0.norm1.weight")


def holds_a_unet(weights: Weights) -> bool:
    return _unet_of(weights) is not None


def read_unet(weights: Weights, settings: UNetSettings | None, like: Architecture | None = None) -> Model:
    """Reads a UNet or a ControlNet. Without `settings`, `like` supplies the head counts and the norms."""
    if "lora_controlnet" in weights or "difference" in weights:
        raise EngineError(
            "This ControlNet holds only its difference from a checkpoint.",
            remedy="Export any whole ControlNet of its family, or use the Engines tab: one engine serves "
            "them all.",
        )
    has_class_embedding = settings is not None and settings.has_class_embedding
    if (unet := _unet_of(weights, has_class_embedding)) is None:
        raise EngineError(
            "Unknown architecture: these tensors are not those of a Stable Diffusion UNet.",
            remedy="Use a model of the family SD 1.x, SD 2.x, SDXL, SSD-1B, Vega or SD3.",
        )
    if settings is None and like is not None and unet.shapes == like.weight_shapes:
        return Model.checked(like, unet)
    try:
        architecture = detect(unet.shapes, settings or UNetSettings())
    except EngineError:
        if (usual := _nearest(unet, _usual(unet))) is None or unet.shapes == usual.weight_shapes:
            raise
        architecture = usual
    if has_class_embedding and architecture.is_controlnet:
        raise EngineError("This ControlNet has a class embedding.", remedy="Run it on PyTorch.")
    if unet.shapes == architecture.weight_shapes:
        takes_embedding = is_a_union(weights) if architecture.is_controlnet else has_class_embedding
        return Model.checked(replace(architecture, takes_embedding=takes_embedding), unet)
    # What is left of a badly damaged model outlines another, so the blame goes by the nearest.
    architecture = _nearest(unet, [architecture, *_usual(unet)]) or architecture
    raise Misfit.of(architecture, architecture.among(weights))


def read_with_config(weights: Weights, config: Config) -> Model:
    return read_unet(weights, settings_from_config(config))


def read_module(
    unet: torch.nn.Module, name: str | None = None, tensors: Mapping[str, torch.Tensor] | None = None
) -> Model:
    """Reads a host's live model, which has a checkpoint's layout.

    Its parameters are used in place, unless `tensors` stands in for them.
    """

    def heads(transformer: str, _channels: int, _level: int) -> int:
        return int(getattr(unet.get_submodule(f"{transformer}.transformer_blocks.0.attn1"), "heads", 0))

    norm = dict(unet.named_modules()).get("middle_block.0.in_layers.0")
    settings = (
        UNetSettings(heads, norm.num_groups, norm.eps)
        if isinstance(norm, torch.nn.GroupNorm)
        else UNetSettings(heads)
    )
    return replace(read_unet(Weights.of(tensors or dict(unet.named_parameters())), settings), name=name)


def _unet_of(weights: Weights, has_class_embedding: bool = False) -> Weights | None:
    for prefix in PREFIXES:
        part = in_the_graph(weights.under(prefix), has_class_embedding)
        if any(name in part for name in _IN_A_CHECKPOINT):
            return part
        if any(name in part for name in _IN_DIFFUSERS):
            return part.renamed(checkpoint_names(part))
    return None


def _usual(unet: Weights) -> Iterator[UNetArchitecture]:
    in_channels = (*unet.shapes.get("input_blocks.0.0.weight", ())[1:2], 4)[0]
    for layout in LAYOUTS.values():
        yield replace(layout.architecture(), in_channels=in_channels)
        yield layout.architecture().controlnet()


def _nearest(unet: Weights, candidates: Iterable[UNetArchitecture]) -> UNetArchitecture | None:
    """Returns the candidate that most of the tensors fit, and that lacks the fewest."""
    reports = {each: LoadReport.of(unet, each.weight_shapes) for each in candidates}
    likely = (each for each, report in reports.items() if 2 * len(report.loaded) > len(unet))
    return min(likely, key=lambda each: (-len(reports[each].loaded), reports[each].fault_count), default=None)
