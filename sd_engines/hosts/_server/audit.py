"""Decides whether a live model still computes what its graph does.

A model may run on an engine only if all that bears on its maths is known to be as its library built it. This
file checks the code, and the settings that every host's layers have. Each host's subclass adds what it knows
of the model's structure.
"""

import math
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, ClassVar

import torch

from ..._base.errors import Fallback
from .code_review import HOUSEKEEPING, CodeReview, Trust, files_of
from .layer_watch import LayerWatch, Table

# Layers also reach these through imports inside a function, which the review does not follow.
_LIBRARY_FUNCTIONS = {
    "torch": ("baddbmm", "bmm", "cat", "einsum", "matmul", "softmax"),
    "torch.nn.functional": (
        *("conv2d", "dropout", "gelu", "group_norm", "interpolate", "layer_norm", "linear"),
        *("scaled_dot_product_attention", "silu", "softmax"),
    ),
    "xformers.ops": ("memory_efficient_attention",),
}
IF_IDLE = "if it is switched off, disable it on the Extensions tab and restart the WebUI"
"""Some extensions patch a model as soon as they load, and look at their own switch in every call."""


class Audit:
    libraries: tuple[str, ...]
    """The packages that the model's layers come from."""
    harmless_attributes: tuple[str, ...] = ()
    """The attributes that a forward pass reads, and whose values do not change its result."""
    features: ClassVar[dict[str, str]] = {"tomesd": "token merging"}
    """The names of known features, for messages. All that is not known to be safe falls back anyway."""

    def check(self, module: torch.nn.Module) -> None:
        """Raises `Fallback` if an engine would not give this module's result."""
        self.check_weights(module)
        review = self.review(module)
        self.check_code(module, review)
        self.check_structure(module, review)

    def check_weights(self, module: torch.nn.Module) -> None:
        """Raises `Fallback` if a layer computes with other weights than those that it holds."""

    def watch(self, module: torch.nn.Module, also: Iterable[Table] = ()) -> LayerWatch:
        """The audit's verdict holds until this watch sees a change."""
        return LayerWatch(module, [*also, *self.tables(module)], self.review(module), self.helpers(module))

    def review(self, module: torch.nn.Module) -> CodeReview:
        layers = list(module.modules())
        review = CodeReview(map(type, [*layers, *self.helpers(module)]), self._trust())
        for library in _LIBRARY_FUNCTIONS.keys() & sys.modules.keys():
            for name in _LIBRARY_FUNCTIONS[library]:
                review.add_global(vars(sys.modules[library]), (name,))
        # The root's own hooks run around an engine as they do around PyTorch.
        hooks = (table for x in layers[1:] for table in (x._forward_pre_hooks, x._forward_hooks))
        for table in (*hooks, *_global_hooks()):
            for hook in table.values():
                review.add_hook(hook)
        for layer in layers[1:]:
            if compiled := vars(layer).get("_compiled_call_impl"):  # `layer.compile()` sets it
                review.add_patch(
                    layer, "_call_impl", getattr(compiled, "_torchdynamo_orig_callable", compiled)
                )
        for layer in layers:
            for name, value in [item for item in vars(layer).items() if callable(item[1])]:
                if name in self.harmless_attributes or name in HOUSEKEEPING:
                    continue
                if not callable(getattr(type(layer), name, None)):
                    if review.reads(name):
                        review.add_function(name, value)
                elif layer is not module or review.reads(name):  # the root has many methods for other uses
                    for patch in self.behind_patch(layer, value) if name.endswith("forward") else [value]:
                        review.add_patch(layer, name, patch)
        return review

    def check_code(self, module: torch.nn.Module, review: CodeReview) -> None:
        if not review.faults:
            return
        name, file = min(review.faults, key=lambda fault: fault.file is None)
        if file is None:
            raise Fallback(f"{name} has been replaced by another function, which engines do not reproduce")
        owner = self._owner(file)
        reason = f"{owner} changes the {self.subject(module)} in a way that engines do not reproduce"
        raise Fallback(f"{reason}; {IF_IDLE}" if owner.startswith("the extension ") else reason)

    def check_structure(self, module: torch.nn.Module, review: CodeReview) -> None:
        for layer in module.modules():
            self.check_layer(layer, review)

    def check_layer(self, layer: torch.nn.Module, review: CodeReview) -> None:
        _check_common_settings(layer)
        _check_nothing_is_hidden(layer, review)

    def subject(self, module: torch.nn.Module) -> str:
        return "model"

    def owner_of(self, *patches: object) -> str | None:
        """The feature or extension that the first function among these comes from."""
        return next(map(self._owner, files_of(self._trust(), *patches)), None)

    def tables(self, module: torch.nn.Module) -> Iterator[Table]:
        """The dictionaries and lists that the audit reads beside the layers and their code."""
        yield from _global_hooks()

    def library_places(self) -> Iterator[Path]:
        for package in (*self.libraries, "xformers"):
            yield from self.places_of(package)

    def host_places(self) -> Iterator[Path]:
        """The files whose patches and hooks are known to leave a model's maths alone."""
        yield Path(__file__).parents[1]

    def places_of(self, package: str) -> Iterator[Path]:
        return map(Path, getattr(sys.modules.get(package), "__path__", ()))

    def place_of(self, file: str) -> str:
        path = Path(file)
        return f"code in {path.parent.name}/{path.name}" if path.parent.name else f"a patch ({file})"

    def helpers(self, module: torch.nn.Module) -> Iterator[object]:
        """The other objects that layers call, such as attention processors."""
        return iter(())

    def behind_patch(self, layer: torch.nn.Module, patch: Any) -> list[object]:
        """The code that counts when a layer has a `forward` of its own."""
        return [patch]

    def inside(self, item: object) -> list[object] | None:
        """What a callable object of the host's calls in turn, if it is one."""
        return None

    def _trust(self) -> Trust:
        return Trust(list(self.library_places()), list(self.host_places()), self.inside)

    def _owner(self, file: str) -> str:
        place = self.place_of(file)
        return next((feature for word, feature in self.features.items() if word in place.lower()), place)


def check_settings(layer: torch.nn.Module, expected: dict[str, Any]) -> None:
    """Raises `Fallback` if an attribute has another value. Those that the layer lacks are skipped."""
    for name, value in expected.items():
        if (found := vars(layer).get(name, value)) != value:
            raise Fallback(f"a {type(layer).__name__} has {name} {found}, which engines do not reproduce")


def _check_common_settings(layer: torch.nn.Module) -> None:
    attributes = vars(layer)
    # ComfyUI's patch embedding has a `padding_mode` too, for latents that are not whole patches.
    expected: dict[str, Any] = {"padding_mode": "zeros"} if "patch_size" not in attributes else {}
    if expected and attributes.get("padding_mode") == "circular":
        raise Fallback("tiling is on in a form that engines do not reproduce")
    if isinstance(layer, torch.nn.Conv2d | torch.nn.Conv3d):
        expected["dilation"] = (1,) * len(layer.kernel_size)
    # A VAE pads by itself before it halves, and patches have no padding.
    if isinstance(layer, torch.nn.Conv2d) and (layer.stride == (1, 1) or layer.padding != (0, 0)):
        expected["padding"] = tuple(side // 2 for side in layer.kernel_size)
    drop_rate = layer.p if isinstance(layer, torch.nn.Dropout) else attributes.get("dropout")
    if isinstance(drop_rate, float) and drop_rate:
        expected["training"] = False
    if "heads" in attributes and "scale" in attributes:
        usual = (layer.get_parameter("to_q.weight").shape[0] / attributes["heads"]) ** -0.5
        expected["scale"] = attributes["scale"] if math.isclose(attributes["scale"], usual) else usual
    check_settings(layer, expected)


def _check_nothing_is_hidden(layer: torch.nn.Module, review: CodeReview) -> None:
    """Python finds an attribute of the layer or of its class before a weight or a child of that name."""
    namespaces = [vars(layer), *map(vars, type(layer).__mro__)]
    for name, value in (*layer._parameters.items(), *layer._buffers.items(), *layer._modules.items()):
        for found in (each[name] for each in namespaces if name in each):
            if found is not value and not isinstance(found, property) and review.reads(name):
                raise Fallback(
                    f"a {type(layer).__name__} has another {name} than the one that it registered, "
                    "which engines do not reproduce"
                )


def _global_hooks() -> tuple[dict[Any, Any], ...]:
    code = torch.nn.modules.module
    return code._global_forward_pre_hooks, code._global_forward_hooks
