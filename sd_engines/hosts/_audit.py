"""Decides whether a live model still computes what its graph does.

Only the code of torch and of the host itself is known to. Code from anywhere else, in any layer's
forward pass, sends the call to PyTorch.
"""

import functools
import inspect
import math
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar

import torch

from ._watch import Table

_FUNCTIONS_OF_LAYERS = ("timestep_embedding", "checkpoint")
_LIBRARY_FUNCTIONS = {
    "torch": ("baddbmm", "bmm", "cat", "einsum", "matmul", "softmax"),
    "torch.nn.functional": (
        *("conv2d", "dropout", "gelu", "group_norm", "interpolate", "layer_norm", "linear"),
        *("scaled_dot_product_attention", "silu", "softmax"),
    ),
    "xformers.ops": ("memory_efficient_attention",),
    "modules.hypernetworks.hypernetwork": ("apply_hypernetworks",),
}

# Settings that change a layer's maths and not its tensors, with the value that the graph assumes.
_SETTINGS = {
    "padding_mode": "zeros",
    "dilation": (1, 1),
    "updown": False,
    "disable_self_attn": False,
}


class Audit:
    packages: tuple[str, ...]
    """Those whose code is safe. A host's subclass may also name what is safe in an extension."""
    features: ClassVar[dict[str, str]] = {"tomesd": "token merging"}
    """These only choose the words. Everything that is not listed as safe falls back, named here or not."""

    def obstacle(self, module: torch.nn.Module) -> str | None:
        """Why an engine would not give this module's result, if it would not."""
        places = list(self.safe_places())
        for file in dict.fromkeys(self._code_in(module)):
            if not any(map(Path(file).is_relative_to, places)):
                subject = self.subject(module)
                return f"{self._owner(file)} changes the {subject} in a way that engines do not reproduce"
        return next(filter(None, map(_odd_setting, module.modules())), None)

    def subject(self, module: torch.nn.Module) -> str:
        return "model"

    def owner_of(self, *patches: object) -> str | None:
        """The feature or extension that the first function among these comes from."""
        return next(map(self._owner, self._files_of(*patches)), None)

    def tables(self, module: torch.nn.Module) -> Iterator[Table]:
        """What the audit reads beside the layers themselves. It holds while these stay the same."""
        yield from map(vars, _classes(module))
        for code in _defining_modules(module):
            yield vars(code)
            if getattr(code, "th", torch) is not torch:
                yield vars(code.th)
        yield from _global_hooks()
        yield from (vars(sys.modules[name]) for name in _LIBRARY_FUNCTIONS if name in sys.modules)

    def safe_places(self) -> Iterator[Path]:
        yield Path(__file__).parent
        for package in (*self.packages, "xformers"):
            yield from self.places_of(package)

    def places_of(self, package: str) -> Iterator[Path]:
        return map(Path, getattr(sys.modules.get(package), "__path__", ()))

    def place_of(self, file: str) -> str:
        path = Path(file)
        return f"code in {path.parent.name}/{path.name}" if path.parent.name else f"a patch ({file})"

    def other_functions(self) -> Iterator[object]:
        """Those that layers call and do not hold."""
        return iter(())

    def behind_patch(self, layer: torch.nn.Module, patch: Any) -> list[object]:
        """The code that counts when a layer has a `forward` of its own."""
        return [patch]

    def inside(self, item: object) -> list[object] | None:
        """What a callable object of the host's calls in turn, if it is one."""
        return None

    def _owner(self, file: str) -> str:
        place = self.place_of(file)
        return next((feature for word, feature in self.features.items() if word in place.lower()), place)

    def _code_in(self, module: torch.nn.Module) -> Iterator[str]:
        """The source file of every function that the forward pass may run through."""
        for layer in module.modules():
            for name, value in vars(layer).items():
                if name.endswith("forward") and hasattr(type(layer), name):
                    yield from self._files_of(*self.behind_patch(layer, value))
            if layer is not module:  # the root's hooks run around an engine as they do around PyTorch
                yield from self._files_of(*layer._forward_pre_hooks.values(), *layer._forward_hooks.values())
        for cls in _classes(module):
            for name, member in vars(cls).items():
                if name.endswith(("forward", "__call__")):
                    yield from self._files_of(member)
            yield getattr(sys.modules.get(cls.__module__), "__file__", None) or cls.__module__
        for code in _defining_modules(module):
            yield from self._files_of(*(getattr(code, name, None) for name in _FUNCTIONS_OF_LAYERS))
            yield from self._files_of(getattr(code, "th", torch).cat)  # joins the skip tensors
        for hooks in _global_hooks():
            yield from self._files_of(*hooks.values())
        for library, names in _LIBRARY_FUNCTIONS.items():
            yield from self._files_of(*(getattr(sys.modules.get(library), name, None) for name in names))
        yield from self._files_of(*self.other_functions())

    def _files_of(self, *functions: object) -> Iterator[str]:
        """Follows wrappers down to what they wrap."""
        pending, seen = list(functions), set()
        while pending:
            item = pending.pop()
            if id(item) in seen or not callable(item) or inspect.isbuiltin(item) or inspect.isclass(item):
                continue
            seen.add(id(item))
            if inspect.isfunction(item):
                yield item.__code__.co_filename
                pending += inspect.getclosurevars(item).nonlocals.values() if item.__closure__ else ()
            elif inspect.ismethod(item):
                pending.append(item.__func__)
            elif isinstance(item, functools.partial):
                pending += (item.func, *item.args, *item.keywords.values())
            elif (inner := self.inside(item)) is not None:
                pending += inner
            else:
                call = type(item).__call__
                yield call.__code__.co_filename if inspect.isfunction(call) else type(item).__name__


def _odd_setting(layer: torch.nn.Module) -> str | None:
    attributes = vars(layer)
    if attributes.get("padding_mode") == "circular":
        return "tiling is on, which engines do not reproduce"
    expected: dict[str, Any] = dict(_SETTINGS)
    if isinstance(layer, torch.nn.Conv3d):
        expected["dilation"] = (1, 1, 1)
    # A VAE pads by itself before it halves, and patches have no padding.
    if isinstance(layer, torch.nn.Conv2d) and (layer.stride == (1, 1) or layer.padding != (0, 0)):
        expected["padding"] = tuple(side // 2 for side in layer.kernel_size)
    if isinstance(layer, torch.nn.Dropout) and layer.p:
        expected["training"] = False
    if "heads" in attributes and "scale" in attributes:
        usual = (layer.get_parameter("to_q.weight").shape[0] / attributes["heads"]) ** -0.5
        expected["scale"] = attributes["scale"] if math.isclose(attributes["scale"], usual) else usual
    for name, value in expected.items():
        if attributes.get(name, value) != value:
            return f"a {type(layer).__name__} has {name} {attributes[name]}, which engines do not reproduce"
    return None


def _classes(module: torch.nn.Module) -> list[type]:
    leaves = dict.fromkeys(map(type, module.modules()))
    return list(
        dict.fromkeys(cls for leaf in leaves for cls in leaf.__mro__ if issubclass(cls, torch.nn.Module))
    )


def _defining_modules(module: torch.nn.Module) -> list[Any]:
    names = dict.fromkeys(cls.__module__ for cls in _classes(module))
    return [sys.modules[name] for name in names if name in sys.modules and not name.startswith("torch.")]


def _global_hooks() -> tuple[Mapping[Any, Any], ...]:
    code = torch.nn.modules.module
    return code._global_forward_pre_hooks, code._global_forward_hooks
