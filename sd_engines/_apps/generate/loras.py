"""Merges LoRAs into a loaded pipeline's denoiser and CLIP text encoders, in place."""

import contextlib
import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from ..._base.device import torch_memory_errors
from ..._base.errors import EngineError
from ..._models.architecture import Role
from ..._models.dit import DiT
from ..._models.family import PipelineType
from ..._models.lora.deltas import LayerDelta
from ..._models.lora.files import Lora
from ..._models.lora.keys import DENOISER
from ..._models.lora.matching import Delta, match_lora
from ..._models.lora.merge import requantised
from ..._models.lora.targets import Target
from ..._models.registry import families_of
from ..._models.unet.diffusers_format import checkpoint_names
from ..._weights.lazy import Weights
from ..._weights.quantised import QuantisedWeight
from ..._weights.quantised_linear import with_quantised_weights

_log = logging.getLogger(__name__)


def prompt_tag(lora: Lora) -> str:
    """Returns the tag by which a WebUI's prompt names the LoRA."""
    return f"<lora:{lora.name}:{lora.strength:g}>"


@torch.no_grad()
def merge_loras(pipe: Any, pipeline_type: PipelineType, loras: Sequence[Lora]) -> None:
    """Merges in place, so that a LoRA needs no second copy of the weights and slows no comparison."""
    modules = {name: x for name, x in pipe.components.items() if type(x).__name__.startswith("CLIPText")}
    modules[DENOISER] = getattr(pipe, pipeline_type.denoiser)
    targets, tensors = {}, {}
    for name, module in modules.items() if loras else ():
        targets[name], tensors[name] = _target(pipeline_type.title, module)
    stacks: dict[tuple[str, str], list[tuple[Lora, Delta, float]]] = {}
    for lora in loras:
        for component, deltas in match_lora(lora, targets).items():
            for name, (delta, strength) in _scaled_as_in_diffusers(lora, component, deltas).items():
                stacks.setdefault((component, name), []).append((lora, delta, strength))
    for (component, name), stack in stacks.items():
        with torch_memory_errors():
            _merge(tensors[component], name, stack)


def _merge(weights: Weights, name: str, stack: Sequence[tuple[Lora, Delta, float]]) -> None:
    """Adds up all the LoRAs first, so that the tensor is rounded only once.

    It adds in fp64 as `with_loras` does, so that an engine baked with the same LoRAs knows the weights.
    """
    stored, base = weights.stored(name), weights[name]
    merged = base.double()
    for lora, delta, strength in stack:
        merged = delta.applied(merged, strength)
        if not merged.to(base.dtype).isfinite().all():
            raise EngineError(f"The LoRA {lora.subject} makes {name} overflow.", remedy="Lower its strength.")
    if not isinstance(stored, QuantisedWeight):
        stored.copy_(merged.float())
    elif any(lora.strength for lora, *_ in stack):
        rounded = requantised(weights, name, merged.float())
        stored.values.copy_(rounded.values)
        stored.scale.copy_(rounded.row_scales)


def _target(title: str, module: Any) -> tuple[Target, Weights]:
    """Returns the module as a target, and its parameters, or views of them, under that target's names."""
    weights = Weights.of(with_quantised_weights(module, dict(module.named_parameters())))
    for family in families_of([type(module).__name__]):
        with contextlib.suppress(EngineError):  # a model without engines still takes diffusers' names
            if family.role is Role.DENOISER:
                model = family.read(weights, module.config)
                if isinstance(model.architecture, DiT):
                    return Target.of_dit(model.architecture), model.weights
    names = checkpoint_names([name for name in weights if name.endswith(".weight")])
    aliases = {a.removesuffix(".weight"): b.removesuffix(".weight") for a, b in names.items()}
    return Target.of(title, weights.shapes, aliases), weights


def _scaled_as_in_diffusers(
    lora: Lora, component: str, deltas: dict[str, Delta]
) -> dict[str, tuple[Delta, float]]:
    """Returns each delta with its strength, so that an image matches that of `load_lora_weights`.

    In these three cases diffusers differs from the WebUIs, which `export --bake` follows.
    """
    scaled = {name: (delta, lora.strength) for name, delta in deltas.items()}
    products = {name: x for name, x in deltas.items() if isinstance(x, LayerDelta)}
    plain = {name: x for name, x in products.items() if "down" in x.factors and "mid" not in x.factors}
    if not plain or len(plain) < len(deltas):  # diffusers reads no other algorithm
        return scaled
    layers = [x.factors for x in plain.values()]
    first = min(layers, key=lambda factors: factors.origin("up")) if component == DENOISER else layers[0]
    has_alphas = lora.config(component) or any("alpha" in factors for factors in layers)
    if any("dora_scale" in factors for factors in layers):
        _log.warning(
            "The DoRA magnitudes of %s for the %s are left out, as in diffusers.", lora.subject, component
        )
    for name, delta in plain.items():
        # LyCORIS' DoRA magnitudes are dropped.
        delta = replace(delta, factors=delta.factors.only(lambda factor: factor != "dora_scale"))
        # A file with no alphas has its first layer's rank as the alpha of every layer.
        scale = delta.scale if has_alphas else first.shapes["down"][0] / delta.factors.shapes["down"][0]
        # PEFT's DoRA takes the strength before it sets the magnitudes.
        inner, outer = (lora.strength, 1.0) if "magnitude" in delta.factors else (1.0, lora.strength)
        scaled[name] = replace(delta, scale=scale * inner), outer
    return scaled
