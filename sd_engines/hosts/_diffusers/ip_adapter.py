"""Turns the IP-Adapters that `load_ip_adapter` has put into a UNet into image prompts for its engine.

The adapters' own layers run on PyTorch, once a job: the image projection, and each cross-attention's layers
for keys and values. Their scales are read at every step, since a callback may set them.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, NamedTuple

import torch

from ..._base.errors import EngineError
from ..._models.call import require
from ..._models.denoiser import DenoiserCall
from ..._models.unet.architecture import UNetArchitecture
from ..._models.unet.diffusers_format import diffusers_layers
from ..._models.unet.options import ImagePrompt, level_size, with_image_prompts
from .twin import Places, is_from_diffusers
from .unwrapping import plain_name

PROJECTION = "encoder_hid_proj"
MASKS = "ip_adapter_masks"
_PROCESSORS = ("IPAdapterAttnProcessor", "IPAdapterAttnProcessor2_0", "IPAdapterXFormersAttnProcessor")


def has_ip_adapters(config: Mapping[str, Any]) -> bool:
    return config.get("encoder_hid_dim_type") == "ip_image_proj"


def is_ip_processor(processor: object) -> bool:
    return is_from_diffusers(processor, *_PROCESSORS)


class _Term(NamedTuple):
    """The attention to all images of one adapter, or to one of them if they have masks."""

    adapter: int
    image: int | None
    unscaled: ImagePrompt


@dataclass
class ImagePromptCache:
    """What a job's steps share. It holds the image prompts, and all that they were computed from."""

    key: object = None
    sources: Sequence["_Source"] = ()
    terms: Sequence[_Term] = ()
    scales: list[list[float]] = field(default_factory=list)
    prompts: Sequence[ImagePrompt] = ()


class IPAdapters:
    def __init__(
        self,
        unet: torch.nn.Module,
        architecture: UNetArchitecture,
        loras_scaled: Callable[[], AbstractContextManager[None]],
    ) -> None:
        """Raises `EngineError` unless the adapters are as diffusers loads them."""
        layers = {plain_name(name): layer for name, layer in unet.named_modules()}
        paths = {
            ours: theirs.removesuffix(".to_q") for theirs, ours in diffusers_layers(architecture).items()
        }
        attentions: list[Any] = [layers[paths[f"{x.name}.to_q"]] for x in architecture.cross_attentions]
        self._architecture, self._loras_scaled = architecture, loras_scaled
        self._projection = getattr(unet, PROJECTION)
        self._processors = [attention.processor for attention in attentions]
        if not is_from_diffusers(self._projection, "MultiIPAdapterImageProjection"):
            raise EngineError("The IP-Adapter's image projection is not diffusers' own.")
        if others := [type(x).__name__ for x in self._processors if not is_ip_processor(x)]:
            raise EngineError(f"Engines do not reproduce the attention processor {others[0]}.")
        self._count = len(self._projection.image_projection_layers)
        if any({len(x.to_k_ip), len(x.to_v_ip)} != {self._count} for x in self._processors):
            raise EngineError("Not every cross-attention has layers for each IP-Adapter.")
        self.places: Places = {(unet, PROJECTION), *((x, "processor") for x in attentions)}

    def extend(
        self, call: DenoiserCall, arguments: Mapping[str, Any], cache: ImagePromptCache
    ) -> DenoiserCall:
        embeds, masks = self._images_in(arguments)
        given = [*embeds, *(mask for mask in masks if mask is not None)]
        key = self, call.latent.shape, call.latent.device, [mask is None for mask in masks]
        if cache.key != key or not all(map(_Source.is_still, cache.sources, given)):
            with self._loras_scaled():
                cache.terms, cache.scales = self._terms(call, embeds, masks), []
            cache.key, cache.sources = key, list(map(_Source, given))
        if (scales := [self._scales_of(term, embeds) for term in cache.terms]) != cache.scales:
            cache.prompts, cache.scales = list(map(self._scaled, cache.terms, scales)), scales
        return with_image_prompts(call, self._architecture, cache.prompts)

    def _images_in(
        self, arguments: Mapping[str, Any]
    ) -> tuple[list[torch.Tensor], list[torch.Tensor | None]]:
        embeds = arguments.get("added_cond_kwargs", {}).get("image_embeds")
        masks = arguments.get(MASKS, [None] * self._count)
        if isinstance(masks, torch.Tensor):
            masks = list(masks.unsqueeze(1))
        for name, entries in (("image_embeds", embeds), (MASKS, masks)):
            if not isinstance(entries, list) or len(entries) != self._count:
                raise EngineError(f"{name} is not a list with an entry for each IP-Adapter.")
        return embeds, masks

    def _terms(
        self, call: DenoiserCall, embeds: list[torch.Tensor], masks: Sequence[torch.Tensor | None]
    ) -> list[_Term]:
        terms = []
        for adapter, (tokens, mask) in enumerate(zip(self._projection(embeds), masks, strict=True)):
            keys = torch.cat([x.to_k_ip[adapter](tokens) for x in self._processors], dim=-1)
            values = torch.cat([x.to_v_ip[adapter](tokens) for x in self._processors], dim=-1)
            if mask is None:
                terms.append(_Term(adapter, None, ImagePrompt(_by_row(keys, call), _by_row(values, call))))
                continue
            require("An IP-Adapter's mask", mask, "rows", tokens.shape[1], "height", "width")
            for image in range(tokens.shape[1]):
                own = _by_row(keys[:, image], call), _by_row(values[:, image], call)
                terms.append(_Term(adapter, image, ImagePrompt(*own, self._by_level(mask[:, image], call))))
        return terms

    def _by_level(self, mask: torch.Tensor, call: DenoiserCall) -> dict[int, torch.Tensor]:
        """diffusers guesses each level's sides from the mask's, so only its own resizing gives its result."""
        from diffusers.image_processor import IPAdapterMaskProcessor

        masks = {}
        for level in self._architecture.cross_attention_levels:
            height, width = level_size(call, level)
            flat = IPAdapterMaskProcessor.downsample(mask, len(call.latent), height * width, 1)
            masks[level] = flat.view(-1, 1, height, width).to(call.latent)
        return masks

    def _scales_of(self, term: _Term, embeds: Sequence[torch.Tensor]) -> list[float]:
        """Reads the term's scale in each cross-attention."""
        scales = []
        for processor in self._processors:
            scale = processor.scale[term.adapter] if len(processor.scale) == self._count else None
            if (
                isinstance(scale, list)
                and term.image is not None
                and len(scale) == embeds[term.adapter].shape[1]
            ):
                scale = scale[term.image]
            if not isinstance(scale, Real):
                raise EngineError("An IP-Adapter's scale is neither a number nor one for each masked image.")
            scales.append(float(scale))
        return scales

    def _scaled(self, term: _Term, scales: Sequence[float]) -> ImagePrompt:
        values = term.unscaled.values
        widths = torch.tensor([each.channels for each in self._architecture.cross_attentions])
        factors = torch.tensor(scales).repeat_interleave(widths).to(values.device)
        return term.unscaled._replace(values=(values * factors).to(values.dtype))


class _Source:
    """Remembers a tensor's values. On a GPU, torch's count of writes spares the wait for a comparison."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor, self._values = tensor, tensor.clone()
        self._version = None if tensor.is_cpu or tensor.is_inference() else tensor._version

    def is_still(self, tensor: torch.Tensor) -> bool:
        if tensor is self._tensor and self._version is not None:
            return tensor._version == self._version
        return tensor.device == self._values.device and torch.equal(tensor, self._values)


def _by_row(x: torch.Tensor, call: DenoiserCall) -> torch.Tensor:
    """As in diffusers, the tokens are dealt out to the call's rows, however many rows they came in."""
    tokens, batch = x.flatten(0, -2), len(call.latent)
    if len(tokens) % batch:
        raise EngineError(f"An IP-Adapter's {len(tokens)} tokens do not fit a batch of {batch}.")
    return tokens.view(batch, -1, x.shape[-1])
