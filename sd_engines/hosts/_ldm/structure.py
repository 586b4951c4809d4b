"""Checks that a host's model has the layers and the settings that its graph assumes.

The weights' names and shapes tell most of a model's structure. They do not show layers without weights, such
as activations, or settings such as a norm's epsilon. A WebUI keeps no config to build a twin from.
"""

import itertools
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..._base.errors import Fallback
from ..._models.unet.embeddings import CONTROL_LAYERS
from .._server.audit import check_settings

_PERCEPTRON = (nn.Linear, nn.SiLU, nn.Linear)
# What each `nn.Sequential` holds, by the end of its path.
_SEQUENCES: dict[str, tuple[type, ...]] = {
    "in_layers": (nn.GroupNorm, nn.SiLU, nn.Conv2d),
    "emb_layers": (nn.SiLU, nn.Linear),
    "out_layers": (nn.GroupNorm, nn.SiLU, nn.Dropout, nn.Conv2d),
    "out": (nn.GroupNorm, nn.SiLU, nn.Conv2d),
    "to_out": (nn.Linear, nn.Dropout),
    "net": (nn.Module, nn.Dropout, nn.Linear),
    "time_embed": _PERCEPTRON,
    "label_emb.0": _PERCEPTRON,
    "mlp": _PERCEPTRON,
    "adaLN_modulation": (nn.SiLU, nn.Linear),
}
# The layers without weights that stand outside those, by name. Any other must pass its input on unchanged.
_WITHOUT_WEIGHTS: dict[str, type] = {
    "swish": nn.SiLU,
    "act": nn.GELU,
    **dict.fromkeys(("norm1", "norm2", "norm_final"), nn.LayerNorm),
}
_UNCHANGING = (nn.Identity, nn.Dropout)
_SWITCHES: dict[str, Any] = {
    **dict.fromkeys(("disable_self_attn", "exchange_temb_dims", "ff_in", "skip_t_emb", "updown"), False),
    **dict.fromkeys(("give_pre_end", "predict_codebook_ids", "scale_mod_only", "tanh_out"), False),
    **dict.fromkeys(("is_res", "with_conv"), True),
}
_TRANSFORMER_NORM_EPS = _VAE_NORM_EPS = _SD3_NORM_EPS = 1e-6
_LAYER_NORM_EPS = 1e-5
_VAE_NORM_GROUPS = 32
_SD3_HEAD_WIDTH = 64
_TRANSFORMER = re.compile(r"(.*)\.transformer_blocks\.\d+\.attn\d")


def check_structure(module: nn.Module, is_read: Callable[[str], bool], within: str = "") -> None:
    """`is_read` tells whether the forward pass may read an attribute. `within` names a layer to check."""
    layers = dict(module.named_modules(remove_duplicate=False))
    for path, layer in module.get_submodule(within).named_modules(prefix=within, remove_duplicate=False):
        if path.startswith(CONTROL_LAYERS):  # PyTorch runs them
            continue
        if name := _odd_child(path, layer, is_read):
            child, where = layer._modules.get(name), f"{path}.{name}".lstrip(".")
            state = "is gone" if child is None else f"is a {type(child).__name__}"
            raise Fallback(f"the layer {where} {state}, which engines do not reproduce")
        check_settings(layer, _settings(path, layer, layers))


def _odd_child(path: str, layer: nn.Module, is_read: Callable[[str], bool]) -> str | None:
    """The name of the first child that is missing, or is not of the class that belongs there."""
    children, is_sequence = layer._modules, isinstance(layer, nn.Sequential)
    is_a_list = is_sequence or isinstance(layer, nn.ModuleList)
    if is_a_list and (moved := [name for index, name in enumerate(children) if name != str(index)]):
        return moved[0]
    if is_sequence and (kinds := _SEQUENCES.get(path) or _SEQUENCES.get(path.rpartition(".")[2])):
        for index, (child, kind) in enumerate(itertools.zip_longest(children.values(), kinds)):
            if not _is_a(child, *([kind] if kind else _UNCHANGING)):
                return str(index)
        return None
    run = ((name, x) for name, x in children.items() if x is not None and (is_a_list or is_read(name)))
    return next((name for name, child in run if not _fits(name, child)), None)


def _fits(name: str, layer: nn.Module) -> bool:
    """Whether a layer outside the known sequences is of a class that its name and its weight allow."""
    if isinstance(weight := layer._parameters.get("weight"), torch.Tensor):
        if weight.ndim == 1:
            return _is_a(layer, nn.GroupNorm, nn.LayerNorm) or name.startswith("ln_")
        return _is_a(layer, nn.Linear if weight.ndim == 2 else nn.Conv2d)
    if layer._modules or isinstance(layer, nn.ModuleList):
        return True
    return _is_a(layer, *([_WITHOUT_WEIGHTS[name]] if name in _WITHOUT_WEIGHTS else _UNCHANGING))


def _is_a(layer: object, *kinds: type) -> bool:
    """Compares class names, since Forge has a `Linear` that is no subclass of torch's."""
    return any(base.__name__ == kind.__name__ for base in type(layer).__mro__ for kind in kinds)


def _settings(path: str, layer: Any, layers: dict[str, Any]) -> dict[str, Any]:
    expected, name = dict(_SWITCHES), path.rpartition(".")[2]
    is_decoder, is_sd3 = "conv_out" in layers, "joint_blocks" in layers
    if isinstance(layer, nn.Conv2d):
        stride = (2, 2) if name == "op" else (1, 1)
        is_patching = path == "x_embedder.proj"
        padding = (0, 0) if is_patching else tuple(side // 2 for side in layer.kernel_size)
        expected |= {"stride": layer.kernel_size if is_patching else stride, "padding": padding, "groups": 1}
    elif isinstance(layer, nn.GroupNorm) and is_decoder:
        expected |= {"num_groups": _VAE_NORM_GROUPS, "eps": _VAE_NORM_EPS}
    elif isinstance(layer, nn.GroupNorm):
        usual = layers.get("middle_block.0.in_layers.0", layer)  # the graph takes its settings from this one
        eps = _TRANSFORMER_NORM_EPS if name == "norm" else getattr(usual, "eps", None)
        expected |= {"num_groups": getattr(usual, "num_groups", None), "eps": eps}
    elif is_sd3:
        expected |= {"eps": _SD3_NORM_EPS, "approximate": "tanh", "head_dim": _SD3_HEAD_WIDTH}
    elif isinstance(layer, nn.LayerNorm):
        expected["eps"] = _LAYER_NORM_EPS
    elif match := _TRANSFORMER.fullmatch(path):
        expected["heads"] = getattr(layers.get(f"{match[1]}.transformer_blocks.0.attn1"), "heads", None)
    elif is_decoder and not path and "up" in layer._modules:
        levels = layer.up
        expected |= {"num_resolutions": len(levels), "num_res_blocks": len(levels[0].block) - 1}
    elif layer._modules.keys() in ({"conv"}, {"op"}):
        expected |= {"use_conv": True, "dims": 2}
    return expected
