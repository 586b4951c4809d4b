"""Recognises Regional Prompter's attention mode and NegPiP, which replace every cross-attention's `forward`.

Both count the layers that have run, to tell the prompt's call from the negative prompt's. So for each state
that they are found in, their code is traced through all the layers in order, and the state is put back. Once
an engine has served the call, they get the state that those layers left.
"""

import contextlib
import functools
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from ..._base.errors import Fallback
from ..._models.denoiser import DenoiserCall
from ..._models.unet.architecture import UNetArchitecture
from ..._models.unet.options import with_regions
from .._server.foreign_code import Findings, Mismatch, closure_of, frozen, name_of, rebound
from .._server.live_module import Patches
from .._server.recognised import Recognised, attributes_set
from .region_tracing import RegionCount, Trace, TracedRegion, regions_in, trace, verify

_REGIONAL_PROMPTER = "Regional Prompter"
_EXTENSIONS = {
    "attention.py:hook_forward.<locals>.forward": _REGIONAL_PROMPTER,
    "negpip.py:hook_forward.<locals>.forward": "NegPiP",
}
_UNUSED_COUNTERS = ("step", "condi")
"""These change with every call, and matter only in Regional Prompter's prompt and latent modes."""

_Namespace = dict[str, Any]


class _Outcome(NamedTuple):
    regions: list[TracedRegion]
    changes: list[tuple[_Namespace, _Namespace]]
    """Each namespace of the extension's state, with the values that a call leaves in it."""


def recognise_prompt_extensions(module: torch.nn.Module) -> Recognised | None:
    layers = {name: layer for name, layer in module.named_modules() if name.endswith(".attn2")}
    forwards: list[Any] = [vars(layer).get("forward") for layer in layers.values()]
    names = set(map(name_of, forwards))
    if len(names) != 1 or not (extension := _EXTENSIONS.get(names.pop() or "")):
        return None
    closures = list(map(closure_of, forwards))
    if (script := closures[0].get("self")) is None or any(
        closure.get("self") is not script or closure.get("module") is not layer
        for closure, layer in zip(closures, layers.values(), strict=True)
    ):
        return None
    patch = _ReplacedForwards(extension, script, dict(zip(layers, forwards, strict=True)))
    return Recognised(
        Patches(extend=patch.extend, after_engine=patch.advance),
        lambda: attributes_set(layers.values(), forward=None),
    )


class _ReplacedForwards:
    def __init__(self, extension: str, script: Any, forwards: Mapping[str, Any]) -> None:
        self._extension, self._script, self._forwards = extension, script, forwards
        self._findings, self._count = Findings[_Outcome](extension), RegionCount()
        self._changes: list[tuple[_Namespace, _Namespace]] = []

    def extend(self, call: DenoiserCall, architecture: UNetArchitecture) -> DenoiserCall:
        if self._extension == _REGIONAL_PROMPTER and "Prompt" in self._script.mode:
            raise Fallback("Regional Prompter's prompt mode reads attention maps, which engines do not give")
        situation = call.shape, self._state()
        regions, self._changes = self._findings.get(situation, lambda: self._rehearse(call, architecture))
        return with_regions(call, architecture, self._count.padded(regions, call.context))

    def advance(self) -> None:
        for namespace, values in self._changes:
            namespace.update(values)

    def _rehearse(self, call: DenoiserCall, architecture: UNetArchitecture) -> _Outcome:
        traces: dict[int, Trace] = {}
        with self._state_restored() as changes:
            for name, _, level in architecture.cross_attentions:
                found = trace(functools.partial(self._attend, name), call, level)
                earlier = traces.setdefault(level, found)
                if not (found.attends_like(earlier) and found.masks.equal(earlier.masks)):
                    raise Mismatch
        regions = regions_in(traces, call.context.dtype)
        name, _, level = architecture.cross_attentions[0]
        with self._state_restored():
            verify(functools.partial(self._attend, name), regions, call, level)
        return _Outcome(regions, changes)

    def _attend(self, name: str, stand_in: Any, x: torch.Tensor, context: torch.Tensor) -> torch.Tensor:
        forward = self._forwards[name]
        # Regional Prompter reads the name that the WebUI's LoRA code has given to the layer.
        labels = vars(closure_of(forward)["module"]).items()
        vars(stand_in).update((key, value) for key, value in labels if isinstance(value, str))
        result: torch.Tensor = rebound(forward, module=stand_in)(x, context=context)
        return result

    def _namespaces(self) -> list[_Namespace]:
        """Regional Prompter also does NegPiP's work, with the state of that extension's script."""
        scripts = filter(None, (self._script, getattr(self._script, "negpip", None)))
        return [next(iter(self._forwards.values())).__globals__, *(each.__dict__ for each in scripts)]

    def _state(self) -> Hashable:
        items = (item for namespace in self._namespaces() for item in namespace.items())
        return tuple((name, frozen(value)) for name, value in items if name not in _UNUSED_COUNTERS)

    @contextlib.contextmanager
    def _state_restored(self) -> Iterator[list[tuple[_Namespace, _Namespace]]]:
        """Yields a list that, on exit, holds the changes that were undone."""
        saved = [(namespace, dict(namespace)) for namespace in self._namespaces()]
        changes: list[tuple[_Namespace, _Namespace]] = []
        try:
            yield changes
        finally:
            for namespace, old in saved:
                new = {name: x for name, x in namespace.items() if name not in old or old[name] is not x}
                changes.append((namespace, {name: new[name] for name in new.keys() - _UNUSED_COUNTERS}))
                namespace.update(old)
                for name in new.keys() - old.keys():
                    del namespace[name]
