"""Compares a pipeline's model, layer by layer, with a twin that was built from the same config."""

import inspect
from collections.abc import Callable, Iterator, Set
from typing import Any

import torch

from ..._base.errors import with_article
from ..._weights.quantised_linear import QuantisedLinear
from .unwrapping import plain_layer

Counts = Callable[[str], bool]
"""Whether an attribute of that name can change the model's result."""
Places = Set[tuple[torch.nn.Module, str]]
"""Attributes, children and attention processors, each as its layer and its name there."""

FREEU_FACTORS = ("s1", "s2", "b1", "b2")
_ROPE_EMBEDDER = "RopeEmbedder"
"""Z-Image's, which is no module. It keeps its tables from its first call on, and the twin's has none."""

# The processors in each group compute the same attention.
_EQUAL_PROCESSORS = (
    {"AttnProcessor", "AttnProcessor2_0", "SlicedAttnProcessor", "XFormersAttnProcessor"},
    {"JointAttnProcessor2_0", "XFormersJointAttnProcessor"},
)
_TORCHS_OWN = frozenset(vars(torch.nn.Module()))
_CONTAINERS = (torch.nn.Sequential, torch.nn.ModuleList, torch.nn.ModuleDict)


def differences(
    module: torch.nn.Module, twin: torch.nn.Module, own_title: str, counts: Counts, reproduced: Places
) -> Iterator[str]:
    """Each way in which the model may compute something else than its twin, as a reason for the user.

    The model may differ in the places that an engine has `reproduced`.
    """
    pending: list[tuple[str, Any, Any]] = [("", module, twin)]
    while pending:
        path, layer, usual = pending.pop()
        title = f"the layer {path}" if path else own_title
        if type(layer) is not type(usual) and (type(layer), type(usual)) != (
            QuantisedLinear,
            torch.nn.Linear,
        ):
            yield f"{title} has become {with_article(type(layer).__name__)}"
            continue
        if (layer, "processor") not in reproduced:
            yield from _processor_differences(title, layer, usual, counts)
        if all(getattr(layer, name, None) and (layer, name) not in reproduced for name in FREEU_FACTORS):
            yield "engines do not reproduce FreeU"
        for name, reason in _setting_differences(title, layer, usual, counts):
            if (layer, name) not in reproduced:
                yield reason
        names = [name for name in layer._modules if name != "processor"]
        if isinstance(layer, _CONTAINERS) and names != list(usual._modules):
            yield f"{title} holds other layers than its config builds"
        for name in dict.fromkeys([*usual._modules, *names]):
            child, usual_child = layer._modules.get(name), usual._modules.get(name)
            place = f"{path}.{name}".lstrip(".")
            if usual_child is None:
                if child is not None and counts(name) and (layer, name) not in reproduced:
                    yield f"the layer {place} has been added"
            elif child is None:
                yield f"the layer {place} is gone"
            else:
                if any(map(_has_another_forward, child.modules() if _is_wrapped(child) else [child])):
                    yield f"the layer {place} has a hook, as for offloading by layer, casting or caching"
                pending.append((place, plain_layer(child), usual_child))


def is_from_diffusers(item: object, *class_names: str) -> bool:
    return type(item).__name__ in class_names and type(item).__module__.startswith("diffusers.")


def _is_wrapped(layer: torch.nn.Module) -> bool:
    return "base_layer" in layer._modules


def _has_another_forward(layer: torch.nn.Module) -> bool:
    """Taking a hook off a layer leaves the class's own method among the layer's attributes."""
    forward = vars(layer).get("forward")
    is_its_own = getattr(forward, "__self__", None) is layer and forward.__func__ is type(layer).forward  # type: ignore[union-attr]
    return forward is not None and not is_its_own and "_orig_mod" not in layer._modules


def _processor_differences(title: str, layer: Any, usual: Any, counts: Counts) -> Iterator[str]:
    ours, theirs = (vars(x).get("processor", x._modules.get("processor")) for x in (layer, usual))
    if ours is None and theirs is None:
        return
    kind = type(ours)
    equals = next((group for group in _EQUAL_PROCESSORS if type(theirs).__name__ in group), ())
    if kind is not type(theirs) and not is_from_diffusers(ours, *equals):
        yield f"engines do not reproduce the attention processor {kind.__name__}"
    else:
        settings = _setting_differences(f"the attention processor of {title}", ours, theirs, counts)
        yield from (reason for _, reason in settings)


def _setting_differences(title: str, layer: Any, usual: Any, counts: Counts) -> Iterator[tuple[str, str]]:
    """Yields the name of each attribute that differs, with the reason."""
    ours, theirs = vars(layer), vars(usual)
    for name in filter(counts, (ours.keys() | theirs.keys()) - _TORCHS_OWN - set(FREEU_FACTORS)):
        is_a_method = callable(getattr(type(layer), name, None))  # the review of the code checks those
        if not is_a_method and not _is_same(ours.get(name), theirs.get(name)):
            found, wanted = (_short(each.get(name)) for each in (ours, theirs))
            yield name, f"{title} has {name} {found}, and its config says {wanted}"
    # Of transformers' text encoders, CLIP keeps this outside its weights.
    if (positions := ours.get("_buffers", {}).get("position_ids")) is not None and not positions.is_meta:
        in_order = torch.arange(positions.shape[-1], device=positions.device).expand_as(positions)
        if not torch.equal(positions, in_order.to(positions.dtype)):
            yield "position_ids", f"{title} has other position_ids than its config builds"


def _is_same(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, list | tuple) and isinstance(theirs, list | tuple):
        return len(ours) == len(theirs) and all(map(_is_same, ours, theirs))
    if isinstance(ours, torch.Tensor) or isinstance(theirs, torch.Tensor):
        return False  # the twin's tensors have no values to compare with
    if type(ours) is type(theirs) and is_from_diffusers(ours, _ROPE_EMBEDDER):
        return all(_is_same(vars(ours).get(name), x) for name, x in vars(theirs).items() if x is not None)
    if inspect.ismethod(ours) and inspect.ismethod(theirs):
        return ours.__func__ is theirs.__func__
    return bool(ours == theirs)


def _short(value: object) -> str:
    is_plain = value is None or isinstance(value, bool | int | float | str | tuple)
    return str(value) if is_plain else f"set to a {type(value).__name__}"
