"""Turns the patches in a call's `transformer_options` into graph options, where it knows them."""

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from ..._base.errors import Fallback
from ..._models.denoiser import DenoiserCall
from ..._models.unet.architecture import UNetArchitecture
from .._ldm.freeu import BuiltInFreeU, is_freeu
from .._ldm.image_prompts import Place
from .couple import Couple, is_couple
from .ip_adapter import IPAdapter, is_ip_adapter

Options = Mapping[str, Any]

_COUPLE_SLOTS = ("attn2_patch", "attn2_output_patch")


class Known(NamedTuple):
    """The host's own objects for the patches that graph options reproduce."""

    freeu: tuple[Any, ...] = ()
    couple: tuple[Any, ...] = ()
    ip_adapter: tuple[tuple[Place, Any], ...] = ()


def split(options: Options) -> tuple[Known, Options]:
    """Returns the known patches, and the options without them."""
    patches, replaced = (dict(options.get(name) or {}) for name in ("patches", "patches_replace"))
    known = Known()
    if len(of_blocks := patches.get("output_block_patch", ())) == 1 and is_freeu(of_blocks[0]):
        known = known._replace(freeu=tuple(patches.pop("output_block_patch")))
    if is_couple(*(patches.get(slot, ()) for slot in _COUPLE_SLOTS)):
        known = known._replace(couple=tuple(patches.pop(slot)[0] for slot in _COUPLE_SLOTS))
    if isinstance(layers := replaced.get("attn2"), Mapping) and all(map(is_ip_adapter, layers.values())):
        known = known._replace(ip_adapter=tuple(replaced.pop("attn2").items()))
    return known, {**options, "patches": patches, "patches_replace": replaced}


class CallPatches:
    """Adds the known patches to each call. What it learns of them is kept until a call brings others."""

    def __init__(self) -> None:
        self._begin(Known())

    def extend(
        self,
        call: DenoiserCall,
        architecture: UNetArchitecture,
        unet: torch.nn.Module,
        known: Known,
        options: Options,
    ) -> DenoiserCall:
        if known != self._known:
            self._begin(known)
        if self._freeu:
            call = self._freeu.extend(call, architecture)
        if not (self._couple or self._ip_adapter):
            return call
        if inspect.isfunction(vars(unet.get_submodule(architecture.cross_attentions[0].name)).get("forward")):
            feature = "IP-Adapter" if self._ip_adapter else "Forge Couple"
            raise Fallback(f"engines do not combine {feature} with Regional Prompter or NegPiP")
        notes = {"cond_or_uncond": options["cond_or_uncond"], "original_shape": list(call.latent.shape)}
        spread = self._couple.spread(call, architecture, notes) if self._couple else None
        if self._ip_adapter:
            call = self._ip_adapter.extend(call, architecture, notes, float(options["sigmas"][0]), spread)
        return self._couple.extend(call, architecture, spread) if self._couple and spread else call

    def _begin(self, known: Known) -> None:
        self._known = known
        self._freeu = BuiltInFreeU(*known.freeu) if known.freeu else None
        self._couple = Couple(*known.couple) if known.couple else None
        self._ip_adapter = IPAdapter(dict(known.ip_adapter)) if known.ip_adapter else None
