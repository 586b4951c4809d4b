"""Decides whether a live UNet still computes what its graph does.

Only the code of torch and of the WebUI itself is known to. Code from anywhere else, in any layer's
forward pass, sends the call to PyTorch.
"""

import functools
import inspect
import math
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from modules import paths, sd_hijack_utils, shared

_PACKAGES_OF_LAYERS = ("torch", "ldm", "sgm")
_FUNCTIONS_OF_LAYERS = ("timestep_embedding", "checkpoint")
_HYPERTILE = "__webui_hypertile_params"

# Settings that change a layer's maths and not its tensors, with the value that the graph assumes.
_SETTINGS = {
    "padding_mode": "zeros",
    "dilation": (1, 1),
    "updown": False,
    "disable_self_attn": False,
}
# These only choose the words. Everything that is not listed as safe falls back, named here or not.
_FEATURES = {"controlnet": "ControlNet", "tomesd": "token merging", "hypertile": "Hypertile"}


def extra_network() -> str | None:
    """The WebUI applies these inside its layers, when they run."""
    if getattr(sys.modules.get("networks"), "loaded_networks", None):
        return "the job uses a LoRA, which engines do not apply"
    if shared.loaded_hypernetworks:
        return "the job uses a hypernetwork, which engines do not apply"
    return None


def obstacle(unet: torch.nn.Module) -> str | None:
    """Why an engine would not give this UNet's result, if it would not."""
    for file in _code_in(unet):
        if not _is_safe(file):
            return f"{_owner(file)} changes the UNet in a way that engines do not reproduce"
    return next(filter(None, map(_odd_setting, unet.modules())), None)


def replaced_forward(unet: torch.nn.Module) -> str:
    """Why a step never reached the UNet class's own `forward`."""
    return obstacle(unet) or "another extension runs the UNet in its own way"


def audited_tables(unet: torch.nn.Module) -> Iterator[Mapping[str, object]]:
    """What the audit reads beside the layers themselves. It holds while these stay the same."""
    for cls in _classes(unet):
        yield vars(cls)
    for module in _defining_modules(unet):
        yield vars(module)
        if getattr(module, "th", torch) is not torch:
            yield vars(module.th)
    for layer in unet.modules():
        if _HYPERTILE in vars(layer):
            yield vars(vars(layer)[_HYPERTILE])
    yield from _global_hooks()


def _code_in(unet: torch.nn.Module) -> Iterator[str]:
    """The source file of every function that the forward pass may run through."""
    for layer in unet.modules():
        yield from _instance_code(layer, is_root=layer is unet)
    for cls in _classes(unet):
        if cls.__module__.partition(".")[0] not in _PACKAGES_OF_LAYERS:
            yield getattr(sys.modules.get(cls.__module__), "__file__", None) or cls.__module__
        for name, member in vars(cls).items():
            if name.endswith(("forward", "__call__")):
                yield from _files_of(member)
    for module in _defining_modules(unet):
        for name in _FUNCTIONS_OF_LAYERS:
            yield from _files_of(getattr(module, name, None))
        yield from _files_of(getattr(module, "th", torch).cat)  # joins the skip tensors
    for hooks in _global_hooks():
        yield from _files_of(*hooks.values())


def _instance_code(layer: torch.nn.Module, is_root: bool) -> Iterator[str]:
    attributes = vars(layer)
    for name, value in attributes.items():
        if name.endswith("forward") and hasattr(type(layer), name):
            # Hypertile's wrapper stays for good, and passes straight through while it is off.
            tiles = attributes.get(_HYPERTILE)
            is_idle = tiles and not tiles.enabled and getattr(value, "__wrapped__", None) == tiles.forward
            yield from _files_of(value.__wrapped__ if is_idle else value)
    if not is_root:  # the root's hooks run around an engine as they do around PyTorch
        yield from _files_of(*layer._forward_pre_hooks.values(), *layer._forward_hooks.values())


def _files_of(*functions: object) -> Iterator[str]:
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
        elif isinstance(item, sd_hijack_utils.CondFunc):
            pending += vars(item).values()
        else:
            call = type(item).__call__
            yield call.__code__.co_filename if inspect.isfunction(call) else type(item).__name__


def _odd_setting(layer: torch.nn.Module) -> str | None:
    attributes = vars(layer)
    if attributes.get("padding_mode") == "circular":
        return "tiling is on, which engines do not reproduce"
    expected: dict[str, Any] = dict(_SETTINGS)
    if isinstance(layer, torch.nn.Conv2d):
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


def _classes(unet: torch.nn.Module) -> list[type]:
    leaves = dict.fromkeys(map(type, unet.modules()))
    return list(
        dict.fromkeys(cls for leaf in leaves for cls in leaf.__mro__ if issubclass(cls, torch.nn.Module))
    )


def _defining_modules(unet: torch.nn.Module) -> list[Any]:
    names = dict.fromkeys(cls.__module__ for cls in _classes(unet))
    return [sys.modules[name] for name in names if name in sys.modules and not name.startswith("torch.")]


def _global_hooks() -> tuple[Mapping[Any, Any], ...]:
    module = torch.nn.modules.module
    return module._global_forward_pre_hooks, module._global_forward_hooks


@functools.cache
def _is_safe(file: str) -> bool:
    folders = [Path(__file__).parent, Path(paths.extensions_builtin_dir, "Lora")]
    for package in (*_PACKAGES_OF_LAYERS, "modules"):
        folders += map(Path, sys.modules[package].__path__)
    return any(map(Path(file).is_relative_to, folders))


def _owner(file: str) -> str:
    path = Path(file)
    owner = f"code in {path.parent.name}/{path.name}" if path.parent.name else f"a patch ({file})"
    for folder in (paths.extensions_dir, paths.extensions_builtin_dir):
        if path.is_relative_to(folder):
            owner = f"the extension {path.relative_to(folder).parts[0]}"
    return next((feature for word, feature in _FEATURES.items() if word in owner.lower()), owner)
