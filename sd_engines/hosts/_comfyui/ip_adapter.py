"""Recognises ComfyUI_IPAdapter_plus, which replaces each cross-attention by an object that holds all units.

That object's own code runs with a stand-in for the attention function, which notes each unit's keys and
values and answers with a one-hot channel. Each channel of the result is then one unit's weight and mask.
"""

import copy
import functools
import math
from collections.abc import Mapping
from typing import Any

import torch

from ..._models.denoiser import DenoiserCall
from ..._models.unet.architecture import UNetArchitecture
from ..._models.unet.options import ImagePrompt, level_size, with_image_prompts
from .._ldm.image_prompts import Place, Term, joined, place_of, silenced
from .._server.foreign_code import Findings, Mismatch, name_of, rebound, require_close

_NAMES = {"CrossAttentionPatch.py:Attn2Replace.__call__", "CrossAttentionPatch.py:ipadapter_attention"}
_Unit = tuple[ImagePrompt, float, float]
"""An image prompt, with the lowest and the highest sigma at which it acts."""


def is_ip_adapter(patch: Any) -> bool:
    return set(map(name_of, [type(patch).__call__, *getattr(patch, "callback", ())])) == _NAMES


class IPAdapter:
    def __init__(self) -> None:
        self._findings = Findings[list[_Unit]]("IP-Adapter")

    def extend(
        self,
        call: DenoiserCall,
        architecture: UNetArchitecture,
        patches: Mapping[Place, Any],
        options: Mapping[str, Any],
    ) -> DenoiserCall:
        notes = {"cond_or_uncond": options["cond_or_uncond"], "original_shape": list(call.latent.shape)}
        situation = call.shape, tuple(notes["cond_or_uncond"]), *patches.items()
        units = self._findings.get(situation, lambda: _units(call, architecture, patches, notes))
        sigma = float(options["sigmas"][0])
        prompts = [each if lowest <= sigma <= highest else silenced(each) for each, lowest, highest in units]
        return with_image_prompts(call, architecture, prompts) if prompts else call


def _units(
    call: DenoiserCall, architecture: UNetArchitecture, patches: Mapping[Place, Any], notes: Mapping[str, Any]
) -> list[_Unit]:
    (windows,) = {tuple((x["sigma_end"], x["sigma_start"]) for x in each.kwargs) for each in patches.values()}
    blocks = list(dict.fromkeys(place_of(each.name)[:2] for each in architecture.cross_attentions))
    units: list[dict[str, Term]] = [{} for _ in windows]
    masks: dict[tuple[int, int], torch.Tensor] = {}
    for name, _, level in architecture.cross_attentions:
        place = place_of(name)
        if not (patch := patches.get(place) or patches.get(place[:2])):
            continue
        here = {**notes, "block": place[:2], "transformer_index": blocks.index(place[:2])}
        trace = functools.partial(_trace, patch, here, call.latent, level_size(call, level))
        masked = trace()
        # The weight differs from layer to layer, so it goes into the values. The mask is the level's.
        for unit, (keys, values, unmasked) in trace(mask=None).items():
            weights = unmasked[:, :, :1, :1]
            mask = masks.setdefault((unit, level), masked[unit].mask / weights)
            require_close(masked[unit].mask, mask * weights)
            require_close(unmasked, weights.expand_as(unmasked))
            units[unit][name] = Term(keys, values * weights[:, 0], mask)
    pairs = zip(units, windows, strict=True)
    return [(joined(terms, call, architecture), *window) for terms, window in pairs if terms]


def _trace(
    patch: Any, notes: Mapping[str, Any], latent: torch.Tensor, size: tuple[int, int], **changes: object
) -> dict[int, Term]:
    """Traces one layer with every unit switched on, and returns the terms of those that act there."""
    rows, count, given = len(latent), len(patch.callback), {}
    one_hot = torch.eye(count + 1, device=latent.device) * 2  # so that a power of it would show

    def attend(unit: int, query: torch.Tensor, keys: Any, values: Any, heads: int) -> torch.Tensor:
        if heads != 1 or not (query == 1).all() or unit in given:
            raise Mismatch
        given[unit] = keys, values
        return one_hot[unit].repeat(rows, math.prod(size), 1)

    def traced(function: Any, unit: int) -> Any:
        return rebound(function, optimized_attention=functools.partial(attend, unit))

    patch, always = copy.copy(patch), {"sigma_start": math.inf, "sigma_end": -math.inf}
    patch.callback = [traced(each, unit) for unit, each in enumerate(patch.callback)]
    patch.kwargs, patch.multigpu_kwargs = [each | always | changes for each in patch.kwargs], {}
    query, text = one_hot.new_ones(rows, math.prod(size), count + 1), (object(), object())
    result = traced(type(patch).__call__, count)(patch, query, *text, {**notes, "n_heads": 1}) / 2
    *factors, of_text = result.transpose(1, 2).unflatten(2, size).split(1, dim=1)
    require_close(of_text, torch.ones_like(of_text))
    if given.pop(count) != text or any(len(keys) != rows for keys, _ in given.values()):
        raise Mismatch
    return {unit: Term(*pair, factors[unit]) for unit, pair in given.items() if factors[unit].any()}
