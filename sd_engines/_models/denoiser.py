"""The contract that every denoiser meets, be it a UNet or a diffusion transformer, of images or of video.

The step cache, calibration and the hosts know a denoiser only by what is in this module.
"""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import numpy as np
import torch

from .._base.errors import EngineError
from .._base.profiles import PIXELS_PER_LATENT, CallShape
from .._graphs.ports import Tensors
from .._weights.lazy import Shape, Weights
from .architecture import Architecture
from .call import Change, Examples, ModelCall, mapped, require

Residuals = Mapping[int, torch.Tensor]

_ROPE = ("cos", "sin")
_NO_CONDITIONING = ("latent", "timesteps", "control", "adapter", *_ROPE)

PREFIXES = (
    "model.diffusion_model.",
    "diffusion_model.",
    "unet.",
    "transformer.",
    "control_model.",
    "_orig_mod.",
    "",
)
"""The prefixes under which files and modules hold a denoiser's tensors."""


class Conditioning(NamedTuple):
    """One encoded prompt. The fields are those of a `DenoiserCall`, with one row."""

    context: torch.Tensor
    y: torch.Tensor | None = None
    mask: torch.Tensor | None = None


class Denoiser(Architecture):
    """A model that takes a `DenoiserCall`. With `blocks`, it gets the step cache and quantisation."""

    in_channels: int
    out_channels: int
    context_width: int
    """The width of the prompt's tokens, or 0 if the model has no cross-attention."""
    label_width: int | None
    """The width of `y`, if the model takes one."""
    guidance_width: int | None = None
    """The width of the embedded guidance scale, if the model takes one."""

    never_quantised: ClassVar[tuple[str, ...]]
    """Patterns for the layers that are too sensitive to quantise, or too small to gain from it."""
    is_flow: ClassVar[bool] = False
    """Whether the model predicts the velocity of flow matching."""
    channel_axis: ClassVar[int] = 1
    """The axis of the latent, and of the prediction, that holds the channels."""

    def layer_names(self, theirs: Collection[str]) -> Mapping[str, str]:
        """Maps our name for each layer to its name in a module, be that diffusers' or a WebUI's."""
        return {name: name for name in theirs}

    def readings(self, weights: Weights) -> Iterable[Weights]:
        """Returns the tensors under our names, once for each way in which files name them."""
        return [weights]

    def among(self, weights: Weights) -> Weights:
        """Returns the reading of a file's tensors that finds most of this model, however little is there."""
        readings = (each for prefix in PREFIXES for each in self.readings(weights.under(prefix)))
        return max(readings, key=lambda each: len(each.shapes.keys() & self.weight_shapes.keys()))

    @property
    def residuals(self) -> tuple[tuple[int, int], ...]:
        """The channels and level of each tensor that a ControlNet adds to, if the graph takes any."""
        return ()

    @property
    def adapter_sites(self) -> tuple[int, ...]:
        """The indices of the `residuals` that a T2I-Adapter adds to."""
        return ()

    @property
    def embedding_width(self) -> int | None:
        """The width of a call's `embedding`, if the model takes one."""
        return None

    def require_size(self, latent_height: int, latent_width: int) -> None:
        """Raises for a latent that the model itself cannot take."""

    def example(self, shape: CallShape, device: torch.device) -> "DenoiserCall":
        return self._draw_example(Examples(shape.unet_batch, device), shape)

    def calibration_call(self, job: "DenoiserCall") -> "DenoiserCall":
        """Returns a call of the job's size that PyTorch's module can run with other latents and prompts."""
        return replace(job, control=(), adapter=())

    def _draw_example(self, draw: Examples, shape: CallShape) -> "DenoiserCall":
        sizes = self.limits.sizes(shape)
        size = [sizes[side] * self.limits.step_px // PIXELS_PER_LATENT for side in ("height", "width")]
        latent, timesteps = draw.noise(self.in_channels, *size), draw.timesteps()
        if shape.unet_batch % 2 == 0:  # A job's batch is made of guidance pairs.
            latent, timesteps = (torch.cat([x.chunk(2)[0]] * 2) for x in (latent, timesteps))
        context = draw.noise(shape.context_length, self.context_width)
        y = draw.noise(self.label_width) if self.label_width else None
        guidance = draw.noise(self.guidance_width) if self.guidance_width else None
        embedding = draw.noise(self.embedding_width) if self.embedding_width else None
        return DenoiserCall(latent, timesteps, context, y, guidance=guidance, embedding=embedding)


@dataclass(frozen=True)
class DenoiserCall(ModelCall):
    latent: torch.Tensor
    """An image of [batch, channels, height, width], or else tokens in the family's own layout."""
    timesteps: torch.Tensor
    """One timestep for each row, or several where a row's frames or tokens differ in their noise."""
    context: torch.Tensor
    y: torch.Tensor | None = None
    control: tuple[torch.Tensor, ...] = ()
    """A ControlNet's residuals, one for each of the architecture's `residuals`."""
    adapter: tuple[torch.Tensor, ...] = ()
    """A T2I-Adapter's features, one for each of the architecture's `adapter_sites`."""
    hint: torch.Tensor | None = None
    """A ControlNet's control image, encoded to the latent's size."""
    hint_sources: tuple[tuple[torch.Tensor, float], ...] = ()
    """Each encoded control image with its weight, if `hint` depends on the latent too."""
    mask: torch.Tensor | None = None
    """The context's attention mask, with zeros for padding."""
    rope: tuple[torch.Tensor, ...] = ()
    """The cosines and the sines of the rotary position embedding (RoPE)."""
    size: CallShape | None = None
    """The height, width and frames, where the latent is made of tokens and does not show them."""
    guidance: torch.Tensor | None = None
    """An LCM's embedded guidance scale (diffusers' `timestep_cond`), or Flux's scale for each row."""
    embedding: torch.Tensor | None = None
    """A class embedding or a ControlNet Union's task embedding, which is added to the time embedding."""

    @classmethod
    def checked(
        cls,
        architecture: Denoiser,
        latent: torch.Tensor,
        timesteps: torch.Tensor | float,
        context: torch.Tensor,
        y: torch.Tensor | None = None,
        control: Sequence[torch.Tensor] | None = None,
        *,
        guidance: torch.Tensor | None = None,
        embedding: torch.Tensor | None = None,
    ) -> "DenoiserCall":
        """Checks a caller's arguments, and makes the call. One timestep may stand for the whole batch."""
        require("latent", latent, "batch", architecture.in_channels, "height", "width")
        architecture.require_size(*latent.shape[2:])
        batch = len(latent)
        if architecture.context_width:
            require("context", context, batch, "length", architecture.context_width)
        else:
            context = latent.new_empty(batch, 0, 0)

        if isinstance(timesteps, int | float | np.number):
            timesteps = torch.tensor(float(timesteps))
        if isinstance(timesteps, torch.Tensor):
            timesteps = timesteps.float()
            if timesteps.numel() == 1:
                timesteps = timesteps.reshape(1).expand(batch)
        require("timesteps", timesteps, batch)

        if architecture.label_width is not None:
            require("y", y, batch, architecture.label_width)
        elif y is not None:
            raise EngineError(f"This {architecture.family} UNet takes no y.", remedy="Leave it out.")

        if architecture.guidance_width and guidance is None:  # Its projection has no bias.
            guidance = latent.new_zeros(1, architecture.guidance_width)
        if architecture.embedding_width and embedding is None:
            raise EngineError(
                f"This {architecture.family} model needs class labels or a control type, and got none.",
                remedy="Run it in its diffusers pipeline, with sd_engines.accelerate.",
            )
        guidance = _in_each_row("guidance embedding", guidance, batch, architecture.guidance_width)
        embedding = _in_each_row("class or task embedding", embedding, batch, architecture.embedding_width)

        call = cls(latent, timesteps, context, y, guidance=guidance, embedding=embedding)
        if control is None:
            return call
        if not (residuals := architecture.residuals):
            raise EngineError(
                f"An engine for {architecture.family} takes no control.", remedy="Leave it out."
            )
        if not isinstance(control, Sequence) or len(control) != len(residuals):
            raise EngineError(
                f"control must be a list of {len(residuals)} tensors for this UNet.",
                remedy="Pass a ControlNet's down-block residuals, then its middle one.",
            )
        for index, shape in enumerate(call.residual_shapes(architecture)):
            require(f"control[{index}]", control[index], *shape)
        return replace(call, control=tuple(control))

    def with_residuals(
        self, architecture: Denoiser, control: Residuals, adapter: Residuals
    ) -> "DenoiserCall":
        """Adds a host's residuals, which are numbered by input block, with the middle block last."""
        shapes = self.residual_shapes(architecture)

        def filled(given: Residuals, sites: Sequence[int]) -> tuple[torch.Tensor, ...]:
            if stray := given.keys() - set(sites):
                raise EngineError(f"Engines take no residual at input block {min(stray)}.")
            zero = self.latent.new_zeros(())
            return tuple(_broadcast(given.get(site, zero), shapes[site]) for site in sites) if given else ()

        return replace(
            self,
            control=filled(control, range(len(shapes))),
            adapter=filled(adapter, architecture.adapter_sites),
        )

    def with_hint(self, architecture: Denoiser, encoded: torch.Tensor) -> "DenoiserCall":
        return replace(self, hint=_broadcast(encoded, self.residual_shapes(architecture)[0]))

    @property
    def shape(self) -> CallShape:
        batch, length = len(self.latent), self.context.shape[1]
        if self.size is not None:
            return self.size._replace(unet_batch=batch, context_length=length)
        *_, height, width = self.latent.shape
        return CallShape(batch, height, width, length)

    @property
    def lead(self) -> torch.Tensor:
        return self.latent

    @property
    def has_adapter(self) -> bool:
        return bool(self.adapter)

    def map(self, change: Change) -> "DenoiserCall":
        optional = self.y, self.hint, self.mask, self.guidance, self.embedding
        y, hint, mask, guidance, embedding = (None if x is None else change(x) for x in optional)
        control, adapter, rope = (
            tuple(map(change, each)) for each in (self.control, self.adapter, self.rope)
        )
        return replace(
            self,
            latent=change(self.latent),
            timesteps=change(self.timesteps),
            context=change(self.context),
            y=y,
            control=control,
            adapter=adapter,
            hint=hint,
            mask=mask,
            rope=rope,
            guidance=guidance,
            embedding=embedding,
            extra=mapped(self.extra, change),
        )

    def with_context_repeated(self, times: int) -> "DenoiserCall":
        """Repeats the context, which is exact: attention gives the same over repeated keys and values."""
        return self if times == 1 else replace(self, context=self.context.repeat(1, times, 1))

    def inputs(self) -> dict[str, torch.Tensor]:
        named = {"latent": self.latent, "timesteps": self.timesteps}
        optional = {
            "context": self.context if self.context.shape[-1] else None,
            "y": self.y,
            "hint": self.hint,
            "mask": self.mask,
            "guidance": self.guidance,
            "embedding": self.embedding,
        }
        named |= {name: x for name, x in optional.items() if x is not None}
        for kind, residuals in (("control", self.control), ("adapter", self.adapter)):
            named |= {f"{kind}.{index}": x for index, x in enumerate(residuals)}
        return named | dict(zip(_ROPE, self.rope, strict=False)) | dict(self.extra)

    def residual_shapes(self, architecture: Denoiser) -> list[Shape]:
        batch, _, *size = self.latent.shape
        return [
            (batch, channels, *(math.ceil(side / 2**level) for side in size))
            for channels, level in architecture.residuals
        ]


def row_timesteps(inputs: Tensors) -> torch.Tensor:
    """Returns the sampler's timestep for each row. Frames that condition a video have lower ones."""
    timesteps = inputs["timesteps"]
    return timesteps if timesteps.ndim == 1 else timesteps.flatten(1).amax(1)


def conditioning_in(inputs: Tensors) -> list[torch.Tensor]:
    """Returns the inputs that tell one guidance branch from another: the prompt's and the graph options'."""
    return [x for name, x in inputs.items() if name.partition(".")[0] not in _NO_CONDITIONING]


def _in_each_row(noun: str, x: torch.Tensor | None, batch: int, width: int | None) -> torch.Tensor | None:
    """Checks an embedding, of which one row may stand for the whole batch."""
    if x is None:
        return None
    if width is None:
        raise EngineError(f"This model takes no {noun}.", remedy="Leave it out.")
    rows = 1 if isinstance(x, torch.Tensor) and x.shape[:1] == (1,) else batch
    return require(f"The {noun}", x, rows, width).expand(batch, width)


def _broadcast(x: torch.Tensor, shape: Shape) -> torch.Tensor:
    try:
        return x.expand(shape)
    except RuntimeError:
        raise EngineError(
            f"A residual of shape {list(x.shape)} does not fit its block's {list(shape)}."
        ) from None
