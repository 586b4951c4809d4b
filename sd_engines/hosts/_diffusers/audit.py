"""The audit in a pipeline. diffusers can change a model in many ways itself, so its code is not enough of a
warrant: each layer must also be what the model's config builds.
"""

import inspect
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from ..._architecture import Architecture
from ..._meta import blank
from .._audit import Audit
from .unwrapping import innermost

_EXACT_PROCESSORS = (
    *("AttnProcessor", "AttnProcessor2_0", "SlicedAttnProcessor"),
    *("XFormersAttnProcessor", "XFormersJointAttnProcessor"),
)
_HARMLESS = ("training", "gradient_checkpointing", "upcast_attention", "upcast_softmax", "fused_projections")
_PLAIN = (bool, int, float, str, tuple)


class PipelineAudit(Audit):
    packages = ("torch", "diffusers", "transformers", "peft")

    def __init__(self, component: Any, part: str) -> None:
        self._component, self._part = component, part
        self._own_code: list[Path] = []
        self._twin: tuple[str, torch.nn.Module] | None = None

    def fault(
        self, forward: Callable[..., Any], architecture: Architecture | None, module: torch.nn.Module
    ) -> str | None:
        """`forward` is the one that an engine would run in place of."""
        is_foreign = architecture is not None and architecture.has_own_code
        self._own_code = [Path(inspect.getfile(type(module))).parent] if is_foreign else []
        if not _is_its_own(forward, module):
            return "its forward has been replaced"
        return next(filter(None, self._differences(module, architecture)), None) or self.obstacle(module)

    def safe_places(self) -> Iterator[Path]:
        yield from super().safe_places()
        yield from self._own_code

    def behind_patch(self, layer: torch.nn.Module, patch: Any) -> list[object]:
        return []  # `_differences` allows none

    def other_functions(self) -> Iterator[object]:
        return (vars(layer).get("processor") for layer in self._component.get_submodule(self._part).modules())

    def _differences(
        self, module: torch.nn.Module, architecture: Architecture | None
    ) -> Iterator[str | None]:
        key = architecture.key if architecture else ""
        if self._twin is None or self._twin[0] != key:
            self._twin = key, blank(self._build_again).get_submodule(self._part)
        pending = [("", module, self._twin[1])]
        while pending:
            path, parent, parents_twin = pending.pop()
            for name, twin in parents_twin.named_children():
                if (wrapper := parent._modules.get(name)) is None:
                    yield f"the layer {path}{name} is gone"
                    continue
                layer = innermost(wrapper)._modules.get("base_layer") or innermost(wrapper)
                yield _difference(f"{path}{name}", layer, twin)
                pending.append((f"{path}{name}.", layer, twin))

    def _build_again(self) -> torch.nn.Module:
        kind, config = type(self._component), self._component.config
        twin: torch.nn.Module = kind.from_config(config) if hasattr(kind, "from_config") else kind(config)
        return twin


def _difference(name: str, layer: Any, twin: Any) -> str | None:
    ours, usual = vars(layer), vars(twin)
    if type(layer) is not type(twin):
        return f"the layer {name} has become a {type(layer).__name__}"
    if not _is_its_own(layer.forward, layer):
        return f"the layer {name} has a hook, as for offloading by layer, casting or caching"
    kind = type(getattr(layer, "processor", None))
    is_exact = kind.__name__ in _EXACT_PROCESSORS and kind.__module__.startswith("diffusers.")
    if not is_exact and kind is not type(getattr(twin, "processor", None)):
        return f"engines do not reproduce the attention processor {kind.__name__}"
    if all(ours.get(factor) for factor in ("s1", "s2", "b1", "b2")):
        return "engines do not reproduce FreeU"
    for setting, value in usual.items():
        counts = isinstance(value, _PLAIN) and setting not in _HARMLESS and not setting.startswith("_")
        if counts and ours.get(setting) != value:
            return f"the layer {name} has {setting} {ours.get(setting)}, and its config says {value}"
    return None


def _is_its_own(forward: Any, module: torch.nn.Module) -> bool:
    """Bound to the module, or else partial, as in a copy of an accelerated one."""
    return getattr(forward, "__func__", getattr(forward, "func", None)) is type(module).forward
