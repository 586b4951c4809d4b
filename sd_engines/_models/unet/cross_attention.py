"""Cross-attention as a masked sum of several attentions, for IP-Adapter, regional prompts and NegPiP.

Each term of the sum has its own keys and values, and a mask for each level of the UNet. An image prompt adds
a term to the prompt's attention. Regions take the place of that attention.
"""

from __future__ import annotations

import functools
import itertools
import string
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import torch

from ..._base.errors import EngineError
from ..._base.profiles import CallShape, Range
from ..._graphs.builder import Value
from ..._graphs.layers import Layers
from ..._graphs.ports import Tensors
from ..architecture import DrawInputs
from ..call import Examples, Options, require
from ..denoiser import DenoiserCall
from .blocks import level_axes, level_size

if TYPE_CHECKING:
    from .architecture import UNetArchitecture

Masks = Mapping[int, torch.Tensor]
"""A mask of [rows, 1, height, width] for each level that has cross-attention."""


class ImagePrompt(NamedTuple):
    """Keys and values that an adapter has projected, with its weights folded into the values.

    Both are [rows, tokens, channels], with the channels of all `cross_attentions` joined in their order.
    """

    keys: torch.Tensor
    values: torch.Tensor
    masks: Masks | None = None


class Region(NamedTuple):
    """A context of [rows, tokens, width], which the UNet's own layers project."""

    context: torch.Tensor
    masks: Masks | None = None
    signs: torch.Tensor | None = None
    """A factor for each token's value, as [rows, tokens]."""


class TermKind(NamedTuple):
    """A kind of term. Its options count the terms, as "regions-3" does."""

    noun: str
    most: int
    tokens: Range

    def option(self, count: int) -> str:
        return f"{self.noun.replace(' ', '-')}s-{count}"

    def terms(self, options: Options) -> list[str]:
        """Names the terms that these options have. The names of a term's inputs start with its own."""
        count = next((count for count in range(1, self.most + 1) if self.option(count) in options), 0)
        return [f"{self.noun.replace(' ', '_')}_{letter}" for letter in string.ascii_lowercase[:count]]

    def all_terms(self) -> list[str]:
        return self.terms((self.option(self.most),))


IMAGE_PROMPTS = TermKind("image prompt", 8, Range(1, 16, 1028))
REGIONS = TermKind("region", 26, Range(1, 77, 1540))

TOKEN_AXES = {f"{term}_tokens": kind.tokens for kind in (IMAGE_PROMPTS, REGIONS) for term in kind.all_terms()}
"""The dynamic axes that the terms add to a graph, with the lengths that an engine takes."""


def with_image_prompts(
    call: DenoiserCall, architecture: UNetArchitecture, prompts: Sequence[ImagePrompt]
) -> DenoiserCall:
    channels = sum(each.channels for each in architecture.cross_attentions)
    terms = []
    for keys, values, masks in prompts:
        require("An image prompt's keys", keys, "rows", "tokens", channels)
        require("An image prompt's values", values, "rows", *keys.shape[1:])
        terms.append({"keys": keys, "values": values, **_mask_inputs(call, architecture, masks)})
    return _with_terms(call, IMAGE_PROMPTS, terms)


def with_regions(
    call: DenoiserCall, architecture: UNetArchitecture, regions: Sequence[Region]
) -> DenoiserCall:
    terms = []
    for context, masks, signs in regions:
        require("A region's context", context, "rows", "tokens", architecture.context_width)
        signs = context.new_ones(1, context.shape[1]) if signs is None else signs
        require("A region's signs", signs, "rows", context.shape[1])
        terms.append({"context": context, "signs": signs, **_mask_inputs(call, architecture, masks)})
    if terms:  # The graph does not read the context, so its length must not keep the call from an engine.
        call = replace(call, context=call.context[:, : architecture.limits.usual_context_length])
    return _with_terms(call, REGIONS, terms)


def _with_terms(call: DenoiserCall, kind: TermKind, terms: Sequence[Tensors]) -> DenoiserCall:
    if not terms:
        return call
    if kind.terms(call.options):
        raise EngineError(f"Two patches both bring {kind.noun}s, which engines do not combine.")
    if len(terms) > kind.most:
        raise EngineError(f"The job has {len(terms)} {kind.noun}s, and engines take up to {kind.most}.")
    option, inputs = kind.option(len(terms)), dict[str, torch.Tensor]()
    for term, tensors in zip(kind.terms((option,)), terms, strict=True):
        if (length := next(iter(tensors.values())).shape[1]) > kind.tokens.max:
            raise EngineError(
                f"One of the {kind.noun}s has {length} tokens, and engines take up to {kind.tokens.max}."
            )
        inputs |= {f"{term}.{name}": x for name, x in tensors.items()}
    return call.with_options([option], inputs)


def _mask_inputs(call: DenoiserCall, architecture: UNetArchitecture, masks: Masks | None) -> Tensors:
    inputs = {}
    for level in architecture.cross_attention_levels:
        size = level_size(call, level)
        mask = call.latent.new_ones(()).expand(1, 1, *size) if masks is None else masks.get(level)
        inputs[f"mask.{level}"] = require(f"The mask for level {level}", mask, "rows", 1, *size)
    return inputs


def options_of(architecture: UNetArchitecture) -> dict[str, DrawInputs]:
    return {
        kind.option(count): functools.partial(_draw_inputs, architecture, kind, count)
        for kind in (IMAGE_PROMPTS, REGIONS)
        for count in range(1, kind.most + 1)
    }


def _draw_inputs(
    architecture: UNetArchitecture, kind: TermKind, count: int, draw: Examples, shape: CallShape
) -> Tensors:
    inputs, length = {}, kind.tokens.opt
    for term in kind.terms((kind.option(count),)):
        if kind is REGIONS:
            inputs[f"{term}.context"] = draw.noise(length, architecture.context_width)
            inputs[f"{term}.signs"] = draw.noise(length).add(1).sign()
        else:
            channels = sum(each.channels for each in architecture.cross_attentions)
            inputs |= {f"{term}.{name}": draw.noise(length, channels) for name in ("keys", "values")}
        for level in architecture.cross_attention_levels:
            inputs[f"{term}.mask.{level}"] = draw.noise(1, *level_size(shape, level)).clamp(0, 1)
    return inputs


class CrossAttentionWriter:
    """Writes the cross-attentions of a graph that has image prompts or regions."""

    def __init__(self, architecture: UNetArchitecture, layers: Layers, options: Options) -> None:
        self._nn, self._context_width = layers, architecture.context_width
        self._images, self._regions = IMAGE_PROMPTS.terms(options), REGIONS.terms(options)
        self._sites = {each.name: each for each in architecture.cross_attentions}
        *starts, self._all_channels = 0, *itertools.accumulate(x.channels for x in self._sites.values())
        self._starts = dict(zip(self._sites, starts, strict=True))
        self._mask = functools.cache(self._declare_mask)
        self._region = functools.cache(self._declare_region)

    @property
    def has_terms(self) -> bool:
        return bool(self._images or self._regions)

    def attend(self, name: str, tokens: Value, context: Value, batch: Value, heads: int) -> Value:
        """Does what `Layers.attend` does, for every term, and returns their masked sum."""
        nn, graph, (_, channels, level) = self._nn, self._nn.graph, self._sites[name]
        query, parts = nn.linear(f"{name}.to_q", tokens), []

        def add_term(term: str | None, key: Value, value: Value) -> None:
            mixed = nn.attend_projected(query, key, value, batch, heads, channels)
            parts.append(graph.op("Mul", mixed, self._mask(term, level)) if term else mixed)

        def projected(source: Value) -> list[Value]:
            return [nn.linear(f"{name}.to_{part}", source) for part in "kv"]

        if not self._regions:
            add_term(None, *projected(context))
        for term in self._regions:
            source, signs = self._region(term)
            key, value = projected(source)
            add_term(term, key, graph.op("Mul", value, signs))
        for term in self._images:
            add_term(term, *(self._share_of(term, part, name) for part in ("keys", "values")))
        return functools.reduce(functools.partial(graph.op, "Add"), parts)

    def _declare_mask(self, term: str, level: int) -> Value:
        mask = self._nn.input(f"{term}.mask.{level}", "batch", 1, *level_axes(level))
        return self._nn.tokens(mask, 1)

    def _declare_region(self, term: str) -> tuple[Value, Value]:
        nn, width = self._nn, self._context_width
        context = nn.input(f"{term}.context", "batch", f"{term}_tokens", width)
        return nn.tokens(context, width), nn.tokens(nn.input(f"{term}.signs", "batch", f"{term}_tokens"), 1)

    def _share_of(self, term: str, part: str, site: str) -> Value:
        """Takes one cross-attention's channels out of an image prompt's keys or values."""
        nn = self._nn
        joined = nn.input(f"{term}.{part}", "batch", f"{term}_tokens", self._all_channels)
        start, channels = self._starts[site], self._sites[site].channels
        return nn.tokens(nn.span(joined, 2, start, start + channels), channels)
