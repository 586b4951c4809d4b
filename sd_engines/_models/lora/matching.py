"""Pairs a LoRA's tensors with the weights of one or more models, and reports what is left over."""

import logging
import math
import re
from collections.abc import Collection, Mapping
from dataclasses import replace

from ..._base.errors import EngineError
from .deltas import KNOWN_FACTORS, MATRICES, LayerDelta
from .differences import DIFFERENCES, WANS_FIRST_LAYER, Difference, is_for_other_inputs, read_difference
from .files import Lora
from .keys import DENOISER, parse_key
from .targets import Target, transformer_family

_log = logging.getLogger(__name__)

_EXAMPLES = 3
_ADAPTER_PREFIXES = ("lora_", "lycoris_", "base_model.")
_CHECKPOINT_NAME = re.compile(r"input_blocks|middle_block|output_blocks")
_USE_ANOTHER = "Use a LoRA that was trained for this kind of model."

Delta = LayerDelta | Difference
_Layers = dict[str, dict[str, str]]
"""The key of each factor, for each layer as the file spells it."""


def match_lora(lora: Lora, targets: Mapping[str, Target]) -> dict[str, dict[str, Delta]]:
    """Returns each component's deltas by the names of the tensors that they change, in the model's order."""
    layers, title = _layers_by_component(lora, targets), targets[DENOISER].title
    unmatched = _pop_factors_for_other_inputs(lora, layers[DENOISER], targets[DENOISER])
    deltas = {name: _match(lora, name, layers[name], target) for name, target in targets.items()}
    unmatched += [
        key
        for name, target in targets.items()
        for layer, keys in layers[name].items()
        for factor, key in keys.items()
        if not (target.find(layer) or (factor in DIFFERENCES and target.find_table(layer)))
        or is_for_other_inputs(lora, key, layer, factor, target)
    ]
    model = f"{title} UNet" if targets[DENOISER].is_unet else f"{title} model"
    if not any(deltas.values()) or (layers[DENOISER] and not deltas[DENOISER]):
        cause = (
            f"none of its tensors fits a layer ({_examples(unmatched)})"
            if unmatched
            else "it is for text encoders"
        )
        raise EngineError(f"{lora.subject} changes nothing in this {model}: {cause}.", remedy="Leave it out.")
    if count := sum(parse_key(key).component not in targets for key in lora.tensors):
        _log.warning("%s has %d tensors for text encoders, which are passed over.", lora.subject, count)
    if unmatched:
        _log.warning(
            "%s has %d tensors that match no layer of this %s, and are left out: %s.",
            *(lora.subject, len(unmatched), model, _examples(unmatched)),
        )
    return deltas


def _layers_by_component(lora: Lora, components: Collection[str]) -> dict[str, _Layers]:
    keys = {key: parse_key(key) for key in lora.tensors}
    factors = MATRICES | DIFFERENCES.keys()
    if not any(key.startswith(_ADAPTER_PREFIXES) or keys[key].factor in factors for key in keys):
        raise EngineError(
            f"{lora.subject} is not a LoRA: there are no low-rank factors among its {len(keys)} "
            f"tensors ({_examples(keys) or 'none'}).",
            remedy="Give a LoRA, not a checkpoint or an embedding.",
        )
    layers: dict[str, _Layers] = {component: {} for component in components}
    for key, (component, layer, factor) in keys.items():
        if component in layers:
            first = layers[component].setdefault(layer, {}).setdefault(factor, key)
            if first != key:
                raise _twice(lora, first, key)
    return layers


def _pop_factors_for_other_inputs(lora: Lora, layers: _Layers, target: Target) -> list[str]:
    """Does for low-rank factors what `is_for_other_inputs` does for a difference, and returns their keys."""
    for layer, all_keys in layers.items():
        keys = {factor: key for factor, key in all_keys.items() if factor in KNOWN_FACTORS}
        if target.find(layer) == WANS_FIRST_LAYER and MATRICES.intersection(keys):
            outputs, inputs = LayerDelta.read(lora.subject, layer, lora.tensors.renamed(keys), None).shape
            width, channels, *patch = target.shapes[f"{WANS_FIRST_LAYER}.weight"]
            if outputs == width and inputs != channels * math.prod(patch):
                popped = [all_keys.pop(factor) for factor in (*keys, "up_bias") if factor in all_keys]
                if not all_keys:
                    del layers[layer]
                return popped
    return []


def _match(lora: Lora, component: str, layers: _Layers, target: Target) -> dict[str, Delta]:
    if target.is_unet and (family := transformer_family(layers)):
        raise _for_another_family(lora, family, target)
    if family := target.lookalike_family([key for keys in layers.values() for key in keys.values()]):
        raise _for_another_family(lora, family, target)
    _require_known_factors(lora, layers, target)
    config, deltas = lora.config(component), {}
    for layer, all_keys in layers.items():
        keys = {factor: key for factor, key in all_keys.items() if factor not in DIFFERENCES}
        if keys != all_keys and keys.keys() <= {"alpha"}:
            continue
        try:
            deltas[layer] = LayerDelta.read(lora.subject, layer, lora.tensors.renamed(keys), config)
        except EngineError:
            if target.find(layer):  # any other layer is read only for what it says about the family
                raise
    if target.is_unet and deltas and (family := target.other_unet_family(deltas, lora.tensors.metadata)):
        raise _for_another_family(lora, family, target)
    changed = _with_differences(lora, _fitted(lora, deltas, target), layers, target)
    return {name: changed[name] for name in target.shapes if name in changed}


def _with_differences(
    lora: Lora, deltas: Mapping[str, LayerDelta], layers: _Layers, target: Target
) -> dict[str, Delta]:
    changed: dict[str, Delta] = dict(deltas)
    keys = [(key, layer, x) for layer in layers for x, key in layers[layer].items() if x in DIFFERENCES]
    for key, layer, factor in keys:
        for name, difference in read_difference(lora, key, layer, factor, target):
            first = changed.setdefault(name, difference)
            if isinstance(first, LayerDelta):
                raise _twice(lora, first.factors.origin(min(MATRICES.intersection(first.factors))), key)
            if first is not difference:
                raise _twice(lora, first.key, key)
    return changed


def _require_known_factors(lora: Lora, layers: _Layers, target: Target) -> None:
    """Refuses an unknown algorithm, because merging only its known factors would give an untrained model."""

    def is_known(layer: str, factor: str) -> bool:
        has_bias = f"{target.find(layer)}.bias" in target.shapes
        is_read = factor in KNOWN_FACTORS or factor in DIFFERENCES or (factor == "up_bias" and has_bias)
        return is_read or not target.contains(layer)

    unknown = [
        key for layer in layers for factor, key in layers[layer].items() if not is_known(layer, factor)
    ]
    if unknown:
        raise EngineError(
            f"{lora.subject} is of an unknown kind: {len(unknown)} of its tensors ({_examples(unknown)}) "
            "are no part of a LoRA, LoCon, DoRA, LoHa or LoKr.",
            remedy="Merge it into the checkpoint with the tool that trained it, and use that checkpoint.",
        )


def _fitted(lora: Lora, deltas: Mapping[str, LayerDelta], target: Target) -> dict[str, LayerDelta]:
    spellings: dict[str, str] = {}
    # Some files hold each layer under both diffusers' name and a checkpoint's. The first of those counts.
    for layer in sorted(deltas, key=_is_checkpoint_name):
        if name := target.find(layer):
            first = spellings.setdefault(name, layer)
            if first != layer and _is_checkpoint_name(first) == _is_checkpoint_name(layer):
                raise _twice(lora, first, layer)
    shapes = {name: target.shapes[f"{name}.weight"] for name in spellings}
    if mismatched := [
        name
        for name in spellings
        if not deltas[spellings[name]].fits(shapes[name], target.latent_channels(name))
    ]:
        layer = spellings[mismatched[0]]
        factors = ", ".join(
            f"{x} {list(shape)}" for x, shape in deltas[layer].factors.shapes.items() if shape
        )
        raise EngineError(
            f"{lora.subject} does not fit this {target.title} model: {len(mismatched)} of its layers "
            f"have other shapes, such as {layer} ({factors}) for a weight of {list(shapes[mismatched[0]])}.",
            remedy=_USE_ANOTHER,
        )
    changed: dict[str, LayerDelta] = {}
    changed_by: dict[str, str] = {}
    for name, layer in spellings.items():
        if name in target.fused and deltas[layer].mixes_rows:
            raise EngineError(
                f"{lora.subject} is a DoRA on the columns of {layer}, which engines read in parts.",
                remedy="Merge it into the checkpoint with the tool that trained it, and use that checkpoint.",
            )
        for part, rows in target.parts(name):
            if changed_by.setdefault(part, layer) != layer:
                raise _twice(lora, changed_by[part], layer)
            kinds = ("weight", "bias") if "up_bias" in deltas[layer].factors else ("weight",)
            changed |= {f"{part}.{kind}": replace(deltas[layer], rows=rows) for kind in kinds}
    return changed


def _is_checkpoint_name(layer: str) -> bool:
    return _CHECKPOINT_NAME.match(layer) is not None


def _for_another_family(lora: Lora, family: str, target: Target) -> EngineError:
    return EngineError(
        f"{lora.subject} is for {family}, and the model is {target.title}.", remedy=_USE_ANOTHER
    )


def _twice(lora: Lora, first: str, second: str) -> EngineError:
    return EngineError(
        f"{lora.subject} changes one layer twice, as {first} and {second}.",
        remedy="Give each adapter on its own.",
    )


def _examples(names: Collection[str]) -> str:
    return ", ".join(sorted(names)[:_EXAMPLES]) + (", and more" if len(names) > _EXAMPLES else "")
