"""Recognises the built-in IP-Adapter, which replaces each cross-attention by an object that holds all units.

That object's own code runs with a stand-in for the attention function, which notes each unit's keys and
values and answers with a one-hot channel. Each channel of the result is then one unit's weight and mask.
"""

import copy
import math
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import torch

from ..._base.errors import Fallback
from ..._models.denoiser import DenoiserCall
from ..._models.unet.architecture import UNetArchitecture
from ..._models.unet.options import ImagePrompt, level_size, with_image_prompts
from .._ldm.image_prompts import Place, Term, joined, place_of, silenced
from .._server.foreign_code import Findings, Mismatch, frozen, name_of, rebound, require_close
from .couple import Spread

_NAME = "IPAdapterPlus.py:CrossAttentionPatch.__call__"


def is_ip_adapter(patch: object) -> bool:
    return name_of(type(patch).__call__) == _NAME


class IPAdapter:
    def __init__(self, patches: Mapping[Place, Any]) -> None:
        self._patches, self._findings = patches, Findings[list[list[ImagePrompt]]]("IP-Adapter")

    def extend(
        self,
        call: DenoiserCall,
        architecture: UNetArchitecture,
        notes: Mapping[str, Any],
        sigma: float,
        spread: Spread | None,
    ) -> DenoiserCall:
        windows = {(*zip(each.sigma_end, each.sigma_start, strict=True),) for each in self._patches.values()}
        if len(windows) > 1:
            raise Fallback("the IP-Adapter units differ from layer to layer, which engines do not reproduce")
        weights = frozen([each.weights for each in self._patches.values()])
        situation = call.shape, tuple(notes["cond_or_uncond"]), weights
        units = self._findings.get(situation, lambda: self._trace(call, architecture, notes, spread))
        prompts = [
            prompt if lowest <= sigma <= highest else silenced(prompt)
            for unit, (lowest, highest) in zip(units, windows.pop(), strict=True)
            for prompt in unit
        ]
        return with_image_prompts(call, architecture, prompts)

    def _trace(
        self,
        call: DenoiserCall,
        architecture: UNetArchitecture,
        notes: Mapping[str, Any],
        spread: Spread | None,
    ) -> list[list[ImagePrompt]]:
        rows, layers = spread.rows if spread else len(call.latent), {}
        for index, (name, _, level) in enumerate(architecture.cross_attentions):
            place = place_of(name)
            if patch := self._patches.get(place) or self._patches.get(place[:2]):
                # A result that is not linear in the attentions shows as masks that differ with their gain.
                shape, gain = (rows, *level_size(call, level)), 2 ** (index % 8)
                layers[name] = _terms_of(patch, notes, shape, gain, call.latent.device)
        units = [dict(zip(layers, terms, strict=True)) for terms in zip(*layers.values(), strict=True)]
        prompts = [joined(unit, call, architecture) for unit in units]
        return [_in_regions(each, spread) if spread else [each] for each in prompts]


def _terms_of(
    patch: Any, notes: Mapping[str, Any], shape: tuple[int, int, int], gain: float, device: torch.device
) -> list[Term]:
    """Traces one layer, with every unit between its start and its end."""
    (rows, height, width), units, given = shape, len(patch.weights), []
    one_hot = torch.eye(1 + units, device=device) * gain

    def attend(query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, heads: int) -> torch.Tensor:
        # The graph gives every term the layer's own query and heads.
        if heads != 1 or not (query == 1).all():
            raise Mismatch
        given.append((keys, values))
        return one_hot[len(given) - 1].repeat(rows, height * width, 1)

    patch = copy.copy(patch)
    patch.sigma_start, patch.sigma_end = [math.inf] * units, [-math.inf] * units
    forge, reforge = SimpleNamespace(attention_function=attend), attend
    run = rebound(type(patch).__call__, attention=forge, optimized_attention=reforge)
    query, text = one_hot.new_ones(rows, height * width, 1 + units), (object(), object())
    result = run(patch, query, *text, {**notes, "n_heads": 1, "sigmas": torch.ones(1)}) / gain
    of_text, *masks = result.transpose(1, 2).unflatten(2, (height, width)).split(1, dim=1)
    require_close(of_text, torch.ones_like(of_text))
    if given[0] != text or any(len(keys) != rows for keys, _ in given[1:]):
        raise Mismatch
    return [Term(*pair, mask) for pair, mask in zip(given[1:], masks, strict=True)]


def _in_regions(prompt: ImagePrompt, spread: Spread) -> list[ImagePrompt]:
    """Brings an image prompt from Forge Couple's longer batch back to the call's.

    IP-Adapter gives the negative image to the first half of a guided batch, so the regions of one row may get
    different images. Each image becomes a prompt of its own, under the masks of the regions that get it.
    """
    keys, values, masks = prompt
    both = torch.cat([keys, values], 1).flatten(1)
    has_first, has_last = ((both == both[end]).all(1) for end in (0, -1))
    if not (has_first | has_last).all():
        raise Mismatch

    def summed(level: int, mask: torch.Tensor) -> torch.Tensor:
        return torch.stack([each.masks[level] * mask[each.origins] for each in spread.regions]).sum(0)

    return [
        ImagePrompt(
            keys[end, None],
            values[end, None],
            {level: summed(level, mask * rows.view(-1, 1, 1, 1)) for level, mask in (masks or {}).items()},
        )
        for end, rows in ((0, has_first), (-1, ~has_first))
    ]
