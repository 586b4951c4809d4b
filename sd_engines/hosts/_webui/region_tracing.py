"""Reads regional prompts off an extension's own cross-attention code, without repeating its arithmetic.

The code runs on a stand-in layer, which notes each context that it is given and answers with a one-hot
channel. Each channel of the code's result is then the mask of one context. The tokens of the prompt are
numbered beforehand, so that the regions hold for any prompt of that length.
"""

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from ..._models.denoiser import DenoiserCall
from ..._models.unet.options import Region, level_size
from .._server.foreign_code import Mismatch, require_close

Attend = Callable[[Any, torch.Tensor, torch.Tensor], torch.Tensor]
"""An extension's cross-attention. It takes the layer, the image's tokens and the context."""

_CHANNELS = 32
"""The stand-in layers' width, which is the most contexts that one row can be seen to attend to."""
_FIRST_NUMBER = 2**20
"""The number of the prompt's first token. It is exact in fp32, and far above any embedding's values."""
_MOST_ADDED_TOKENS = 308


class _Attention(NamedTuple):
    """One use of the layer. Each of its rows stands for a row of the call, or for none if that is -1."""

    rows: list[int]
    channels: list[int]
    context: torch.Tensor
    signs: torch.Tensor


class Trace(NamedTuple):
    """What the extension did in one layer."""

    attentions: list[_Attention]
    masks: torch.Tensor
    """The extension's result, as [rows, channels, height, width]."""

    def attends_like(self, other: "Trace") -> bool:
        return len(self.attentions) == len(other.attentions) and all(
            a.rows == b.rows and a.context.equal(b.context) and a.signs.equal(b.signs)
            for a, b in zip(self.attentions, other.attentions, strict=True)
        )


class TracedRegion(NamedTuple):
    """A region whose context is made of the prompt's tokens and of tokens that the extension adds."""

    is_prompt: torch.Tensor
    indices: torch.Tensor
    """Where `is_prompt` holds, the token's index among those of all the prompt's rows."""
    added: torch.Tensor
    signs: torch.Tensor
    masks: Mapping[int, torch.Tensor]
    origins: list[int]
    """For each row, its place in the batch that the extension gave to the layer."""

    def of(self, context: torch.Tensor) -> Region:
        tokens = torch.where(self.is_prompt, context.flatten(0, 1)[self.indices], self.added.to(context))
        return Region(tokens, self.masks, self.signs)


class _Recorder:
    """A cross-attention with one query, which attends evenly to one-hot values and so shows their signs."""

    heads = 2

    def __init__(self, prompt_length: int) -> None:
        self.attentions: list[_Attention] = []
        self._width = self.heads * (prompt_length + _MOST_ADDED_TOKENS)
        self._counts: collections.Counter[int] = collections.Counter()

    def to_q(self, x: torch.Tensor) -> torch.Tensor:
        self._x = x
        return x.new_zeros(len(x), 1, self._width)

    def to_k(self, context: torch.Tensor) -> torch.Tensor:
        self._context = context
        return context.new_zeros(*context.shape[:2], self._width)

    def to_v(self, context: torch.Tensor) -> torch.Tensor:
        return torch.eye(context.shape[1], self._width, device=context.device).repeat(len(context), 1, 1)

    def to_out(self, mean: torch.Tensor) -> torch.Tensor:
        rows, channels = (self._x[:, 0, 0].long() - 1).tolist(), []
        for row in rows:
            channels.append(self._counts[row])
            self._counts[row] += 1
        signs = mean[:, 0, : self._context.shape[1]].sign()
        self.attentions.append(_Attention(rows, channels, self._context, signs))
        return torch.eye(_CHANNELS, device=mean.device)[channels, None].repeat(1, self._x.shape[1], 1)


class _RandomLayer:
    """A cross-attention with random weights. It leaves torch's global generator, and so the seed, alone."""

    heads = 2

    def __init__(self, context_width: int, device: torch.device) -> None:
        self._generator, self._device = torch.Generator().manual_seed(0), device
        widths = _CHANNELS, context_width, context_width, _CHANNELS
        self.to_q, self.to_k, self.to_v, self.to_out = map(self._linear, widths)

    def noise(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=self._generator).to(self._device)

    def _linear(self, width: int) -> Callable[[torch.Tensor], torch.Tensor]:
        weight, bias = self.noise(width, _CHANNELS) / width**0.5, self.noise(_CHANNELS) / 8
        return lambda x: x @ weight + bias


def attention(layer: Any, x: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Attends to projected keys and values, and leaves `to_out` to the caller."""
    q, k, v = (each.unflatten(2, (layer.heads, -1)).transpose(1, 2) for each in (layer.to_q(x), keys, values))
    return functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)


def trace(attend: Attend, call: DenoiserCall, level: int) -> Trace:
    (rows, length, width), device = call.context.shape, call.context.device
    size, layer = level_size(call, level), _Recorder(length)
    x = torch.arange(1.0, rows + 1, device=device).view(-1, 1, 1).repeat(1, size[0] * size[1], _CHANNELS)
    numbers = torch.arange(rows * length, device=device).float() + _FIRST_NUMBER
    masks = attend(layer, x, numbers.view(rows, length, 1).repeat(1, 1, width))
    return Trace(layer.attentions, masks.transpose(1, 2).unflatten(2, size))


def regions_in(traces: Mapping[int, Trace], dtype: torch.dtype) -> list[TracedRegion]:
    """Takes a trace for each level. Contexts of one length share a region if they are for different rows."""
    first = next(iter(traces.values()))
    for each in traces.values():
        if not each.attends_like(first):
            raise Mismatch
        # The extensions add the bias of `to_out` to every term, and the graph adds it once.
        require_close(each.masks.sum(1), torch.ones_like(each.masks[:, 0]))
    is_used = sum(each.masks.abs().sum((2, 3)) for each in traces.values()).bool().tolist()  # type: ignore[union-attr]

    groups: list[tuple[int, dict[int, tuple[_Attention, int]]]] = []
    for used in first.attentions:
        length = used.context.shape[1]
        for origin, (row, channel) in enumerate(zip(used.rows, used.channels, strict=True)):
            if row >= 0 and is_used[row][channel]:
                if not any(length == tokens and row not in terms for tokens, terms in groups):
                    groups.append((length, {}))
                group = next(terms for tokens, terms in groups if length == tokens and row not in terms)
                group[row] = used, origin
    return [_region(terms, traces, dtype) for _, terms in groups]


def _region(
    terms: Mapping[int, tuple[_Attention, int]], traces: Mapping[int, Trace], dtype: torch.dtype
) -> TracedRegion:
    """A row that has no term gets a context and masks of zeros."""
    masks = {level: torch.zeros_like(each.masks[:, :1], dtype=dtype) for level, each in traces.items()}
    rows, (some, _) = len(next(iter(masks.values()))), next(iter(terms.values()))
    context = some.context.new_zeros(rows, *some.context.shape[1:])
    signs, origins = torch.ones_like(context[..., 0], dtype=dtype), [0] * rows
    for row, (used, origin) in terms.items():
        context[row], signs[row], origins[row] = used.context[origin], used.signs[origin], origin
        for level, each in traces.items():
            masks[level][row] = each.masks[row, used.channels[origin]]
    is_prompt = context[..., :1] >= _FIRST_NUMBER
    indices = (context[..., 0] - _FIRST_NUMBER).clamp(min=0).long()
    return TracedRegion(is_prompt, indices, (context * ~is_prompt).to(dtype), signs, masks, origins)


def verify(attend: Attend, regions: Sequence[TracedRegion], call: DenoiserCall, level: int) -> None:
    """Raises `Mismatch` unless the extension's result on random input is the masked sum of the regions."""
    layer = _RandomLayer(call.context.shape[2], call.context.device)
    height, width = level_size(call, level)
    x, prompt = layer.noise(len(call.context), height * width, _CHANNELS), layer.noise(*call.context.shape)
    mixed = torch.zeros_like(x)
    for each in regions:
        context = each.of(prompt).context
        term = attention(layer, x, layer.to_k(context), layer.to_v(context) * each.signs[..., None])
        mixed += term * each.masks[level].flatten(1)[..., None]
    require_close(attend(layer, x, prompt), layer.to_out(mixed))


class RegionCount:
    """Pads every call of a job to the same number of regions, so that one engine serves them all.

    A WebUI runs the prompt and the negative prompt in turn if their lengths differ, the prompt first.
    """

    def __init__(self) -> None:
        self._most = 0

    def padded(self, regions: Sequence[TracedRegion], context: torch.Tensor) -> list[Region]:
        self._most = max(self._most, len(regions))
        filled = [each.of(context) for each in regions]
        if missing := self._most - len(regions):
            masks = {level: torch.zeros_like(mask) for level, mask in regions[0].masks.items()}
            filled += [Region(torch.zeros_like(context[:, :1]), masks)] * missing
        return filled
