"""Joins what an IP-Adapter was found to add in each cross-attention into an engine's image prompts."""

from collections.abc import Mapping
from typing import NamedTuple

import torch

from ..._models.denoiser import DenoiserCall
from ..._models.unet.architecture import UNetArchitecture
from ..._models.unet.options import ImagePrompt, level_size
from .._server.foreign_code import Mismatch

Place = tuple[str, int] | tuple[str, int, int]
"""A block, as in ("input", 4), perhaps with the index of one of its transformer blocks."""


class Term(NamedTuple):
    """One unit's attention in one layer."""

    keys: torch.Tensor
    values: torch.Tensor
    mask: torch.Tensor


def place_of(name: str) -> tuple[str, int, int]:
    part, number, *_, index, _ = name.split(".")
    return part.partition("_")[0], 0 if part == "middle_block" else int(number), int(index)


def joined(terms: Mapping[str, Term], call: DenoiserCall, architecture: UNetArchitecture) -> ImagePrompt:
    """Joins one unit's terms, by their layers' names. A layer that has none gets values of zero."""
    some, keys, values = next(iter(terms.values())).keys, [], []
    masks: dict[int, torch.Tensor] = {}
    for name, channels, level in architecture.cross_attentions:
        term, zeros = terms.get(name), some.new_zeros(()).expand(*some.shape[:2], channels)
        keys.append(term.keys if term else zeros)
        values.append(term.values if term else zeros)
        if term and not masks.setdefault(level, term.mask).equal(term.mask):
            raise Mismatch
    for level in set(architecture.cross_attention_levels) - masks.keys():
        masks[level] = some.new_zeros(len(some), 1, *level_size(call, level))
    dtype = call.latent.dtype
    masks = {level: mask.to(dtype).contiguous() for level, mask in masks.items()}
    return ImagePrompt(torch.cat(keys, 2).to(dtype), torch.cat(values, 2).to(dtype), masks)


def silenced(prompt: ImagePrompt) -> ImagePrompt:
    return prompt._replace(masks={level: torch.zeros_like(x) for level, x in (prompt.masks or {}).items()})
