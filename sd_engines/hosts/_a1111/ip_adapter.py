"""Recognises sd-webui-controlnet's IP-Adapter units, and turns them into image prompts.

The extension gives each cross-attention a `forward` that adds one term for each unit before `to_out`. Plain,
Plus and FaceID adapters differ only in how they make their image tokens, which is done before sampling.
"""

import functools
import inspect
from collections import defaultdict
from typing import Any, NamedTuple

import torch

from ..._base.errors import Fallback
from ..._models.denoiser import DenoiserCall
from ..._models.unet.architecture import UNetArchitecture
from ..._models.unet.options import ImagePrompt, level_size, with_image_prompts
from .._server.live_module import Patches
from .._server.recognised import Recognised, attributes_set
from .origin import is_function

TERMS = "ipadapter_hacks"
"""The attribute in which a layer lists the units' functions."""

_MODULE = "scripts.ipadapter.plugable_ipadapter"
_METHODS = (
    "_attn_eval_ipadapter",
    "apply_effective_region_mask",
    "attn_eval",
    "call_ip",
    "weight_on_transformer",
)
"""The methods that compute a unit's term. Another release or another extension may have changed them."""


class _Site(NamedTuple):
    """A cross-attention as the extension numbers it."""

    number: int
    """Its place among the adapter's projections."""
    transformer: int
    """Its place among the unit's weights by layer."""


def recognise_ip_adapters(unet: torch.nn.Module) -> Recognised | None:
    layers = {name: layer for name, layer in unet.named_modules() if _is_patched(layer)}
    if not layers:
        return None
    sites: dict[Any, dict[str, _Site]] = defaultdict(dict)
    for name, layer in layers.items():
        for term in map(inspect.unwrap, vars(layer)[TERMS]):
            if not (name.endswith(".attn2") and is_function(term, _MODULE, "forward")):
                return None
            bound = inspect.getclosurevars(term).nonlocals
            if not _is_known(plugin := bound["self"]) or name in sites[plugin]:
                return None
            sites[plugin][name] = _Site(bound["number"], bound["transformer_index"])
    if any(plugin.ipadapter.is_pulid for plugin in sites):
        raise Fallback("a PuLID unit changes the UNet in a way that engines do not reproduce")
    units = [_Unit(plugin, each) for plugin, each in sites.items()]

    def extend(call: DenoiserCall, architecture: UNetArchitecture) -> DenoiserCall:
        return with_image_prompts(call, architecture, [unit.prompt(call, architecture) for unit in units])

    lifted = functools.partial(attributes_set, layers.values(), forward=None)
    return Recognised(Patches(extend=extend) if units else None, lifted)


def _is_patched(layer: torch.nn.Module) -> bool:
    forward: Any = vars(layer).get("forward")
    is_theirs = is_function(forward, _MODULE, "attn_forward_hacked")
    return is_theirs and getattr(forward, "__self__", None) is layer and TERMS in vars(layer)


def _is_known(plugin: object) -> bool:
    return all(is_function(getattr(plugin, name, None), _MODULE, name) for name in _METHODS)


class _Unit:
    """Makes one unit's image prompt, and keeps it for as long as the steps need the same one."""

    def __init__(self, plugin: Any, sites: dict[str, _Site]) -> None:
        self._plugin, self._sites = plugin, sites
        self._state = plugin.call_ip.__globals__
        self._latest: tuple[object, ImagePrompt] | None = None

    def prompt(self, call: DenoiserCall, architecture: UNetArchitecture) -> ImagePrompt:
        weights = self._weights()
        key = weights, call.latent.shape
        if self._latest is None or self._latest[0] != key:
            keys, values = self._projected(call, architecture, weights)
            self._latest = key, ImagePrompt(keys, values, self._masks(call, architecture))
        return self._latest[1]

    def _weights(self) -> dict[str, float]:
        """The weight of each cross-attention that the unit adds to in this step."""
        plugin = self._plugin
        progress = getattr(self._state["current_model"], "current_sampling_percent", 0.5)
        if not plugin.p_start <= progress <= plugin.p_end:
            return {}
        weights = {name: plugin.weight_on_transformer(x.transformer) for name, x in self._sites.items()}
        return {name: weight for name, weight in weights.items() if weight}

    def _projected(
        self, call: DenoiserCall, architecture: UNetArchitecture, weights: dict[str, float]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Takes the keys and values from the extension's own cache, which its first active call fills.

        The extension then spreads those rows over whatever batch a later call has, and so must we.
        """
        plugin, batch = self._plugin, len(call.latent)
        tokens = plugin.image_emb.eval(self._state["current_model"].cond_mark)

        def project(name: str, part: str, channels: int) -> torch.Tensor:
            layer = f"{2 * self._sites[name].number + 1}_to_{part}_ip"
            projected: torch.Tensor = plugin.call_ip(layer, tokens, device=call.latent.device)
            return projected.view(batch, -1, channels)

        found = {
            name: torch.stack([project(name, "k", channels), weights[name] * project(name, "v", channels)])
            for name, channels, _ in architecture.cross_attentions
            if name in weights
        }
        length = next(iter(found.values())).shape[2] if found else tokens.shape[1]
        parts = [
            found[name].to(call.latent)
            if name in found
            else call.latent.new_zeros(2, batch, length, channels)
            for name, channels, _ in architecture.cross_attentions
        ]
        keys, values = torch.cat(parts, dim=-1)
        return keys, values

    def _masks(self, call: DenoiserCall, architecture: UNetArchitecture) -> dict[int, torch.Tensor]:
        """Has the extension mask an attention result of ones, at the size of each level."""
        masks = {}
        for level in architecture.cross_attention_levels:
            height, width = level_size(call, level)
            masked = self._plugin.apply_effective_region_mask(call.latent.new_ones(1, height * width, 1))
            masks[level] = masked.reshape(-1, 1, height, width)
        return masks
