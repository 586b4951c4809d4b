"""Merges LoRAs into a denoiser's weights as they are read."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from ..._base.errors import EngineError
from ..._base.precision import Precision
from ..._weights.lazy import Shape, Weights
from ..._weights.quantised import QuantisedWeight, Stored
from ..architecture import Architecture, Role
from ..dit import DiT
from ..model import Model, Source
from ..storages import storages_for
from ..unet.architecture import UNetArchitecture
from ..unet.diffusers_format import diffusers_layers
from .files import open_lora
from .keys import DENOISER
from .matching import Delta, match_lora
from .targets import Target

Loras = Sequence[tuple[Source, float]]


def with_loras(model: Model, loras: Loras) -> Model:
    """Checks every LoRA now, and returns a model that merges a tensor each time it is read."""
    _require_pairs(loras)
    if not loras:
        return model
    architecture = model.architecture
    if architecture.role is not Role.DENOISER and not isinstance(architecture, UNetArchitecture):
        raise EngineError(
            f"LoRA files are merged only into denoisers, and this is {architecture.family}.",
            remedy="Leave them out, or use `sd-engines generate --lora`.",
        )
    target, halves = _target_and_halves(architecture)

    stacks: dict[str, list[tuple[Delta, float]]] = {}
    labels = [model.name or "unnamed model"]
    for number, (source, strength) in enumerate(loras, start=1):
        lora = open_lora(source, strength, number)
        deltas = match_lora(lora, {DENOISER: target})[DENOISER]
        if lora.strength:
            labels.append(f"{lora.name}:{lora.strength:g}")
            for name, delta in deltas.items():
                stacks.setdefault(name, []).append((delta, lora.strength))
    if not stacks:
        return model
    wholes = {half: name for name, pair in halves.items() for half in pair}

    changed = {name for name in model.weights if wholes.get(name, name) in stacks}
    in_8_bits = {f"{layer}.weight" for layer in storages_for(model, Precision.FP32)}
    in_8_bits |= {name for name, x in model.weights.storages.items() if x.precision is Precision.INT8}

    def merged(name: str) -> torch.Tensor:
        whole = wholes.get(name, name)
        names = halves.get(whole, (name,))
        bases = [model.weights[each].detach() for each in names]
        # Machines add up a product in different orders. In fp32 that would show in the fingerprint.
        weight = torch.cat([base.cpu().double() for base in bases])
        for delta, strength in stacks[whole]:
            weight = delta.applied(weight, strength)
        return weight.chunk(len(names))[names.index(name)].float().contiguous().to(bases[0].device)

    def read(name: str) -> Stored:
        if name not in changed:
            return model.weights.stored(name)
        return requantised(model.weights, name, merged(name)) if name in in_8_bits else merged(name)

    weights = model.weights.computed(changed - in_8_bits, read)
    return replace(model, weights=weights, name=" + ".join(labels))


def requantised(weights: Weights, name: str, merged: torch.Tensor) -> QuantisedWeight:
    """Puts a merged weight back into its 8-bit form, so that it needs no more memory and no other engine."""
    # The name alone seeds a random model's weight, of which the noise must be independent.
    noise = torch.Generator().manual_seed(zlib.crc32(f"rounding {name}".encode()))
    return QuantisedWeight.of(weights.stored(name), weights.storages[name]).changed_to(merged, noise)


def _target_and_halves(architecture: Architecture) -> tuple[Target, dict[str, tuple[str, ...]]]:
    if isinstance(architecture, DiT):
        return Target.of_dit(architecture), {}
    shapes = dict(architecture.weight_shapes)
    halves = _halves_of_modulations(shapes)
    shapes |= {name: (2 * shapes[scale][0], *shapes[scale][1:]) for name, (scale, _) in halves.items()}
    aliases = diffusers_layers(architecture) if isinstance(architecture, UNetArchitecture) else {}
    return Target.of(architecture.family, shapes, aliases), halves


def _halves_of_modulations(shapes: Mapping[str, Shape]) -> dict[str, tuple[str, ...]]:
    """Maps diffusers' name for each AdaLN tensor that SD3's graph splits to the names of its two halves."""
    return {
        name.replace(".scale.", ".linear."): (name, name.replace(".scale.", ".shift."))
        for name in shapes
        if ".scale." in name
    }


def _require_pairs(loras: Loras) -> None:
    is_sequence = isinstance(loras, Sequence) and not isinstance(loras, str)
    if not (is_sequence and all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in loras)):
        raise EngineError(
            "loras is not a list of (source, strength) pairs.",
            remedy="Pass it as in [('style.safetensors', 0.7)].",
        )
