"""The tensors of one call to a UNet or a ControlNet, checked against the architecture."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from .._errors import EngineError
from .._profiles import CallShape
from .._weights.lazy import Shape
from .architecture import Architecture

Residuals = Mapping[int, torch.Tensor]
Outputs = Sequence[torch.Tensor]
"""A UNet's prediction alone, or a ControlNet's unscaled residuals."""


@dataclass(frozen=True)
class Call:
    """Every tensor has the same batch on its first axis."""

    latent: torch.Tensor
    timesteps: torch.Tensor
    context: torch.Tensor
    y: torch.Tensor | None = None
    control: tuple[torch.Tensor, ...] = ()
    adapter: tuple[torch.Tensor, ...] = ()
    """A T2I-Adapter's features, one for each of the architecture's `adapter_sites`."""
    hint: torch.Tensor | None = None
    """A ControlNet's, encoded to the latent's size."""

    @classmethod
    def checked(
        cls,
        architecture: Architecture,
        latent: torch.Tensor,
        timesteps: torch.Tensor | float,
        context: torch.Tensor,
        y: torch.Tensor | None = None,
        control: Sequence[torch.Tensor] | None = None,
    ) -> "Call":
        """Takes what a caller passed. One timestep may stand for the whole batch."""
        _require("latent", latent, "batch", architecture.in_channels, "height", "width")
        batch = len(latent)
        _require("context", context, batch, "length", architecture.context_width)

        if isinstance(timesteps, int | float | np.number):
            timesteps = torch.tensor(float(timesteps))
        if isinstance(timesteps, torch.Tensor):
            timesteps = timesteps.float()
            if timesteps.numel() == 1:
                timesteps = timesteps.reshape(1).expand(batch)
        _require("timesteps", timesteps, batch)

        if architecture.label_width is not None:
            _require("y", y, batch, architecture.label_width)
        elif y is not None:
            raise EngineError(f"This {architecture.family} UNet takes no y. Leave it out.")

        if control is None:
            return cls(latent, timesteps, context, y)
        residuals = architecture.residuals
        if not isinstance(control, Sequence) or len(control) != len(residuals):
            raise EngineError(
                f"control must be a list of {len(residuals)} tensors for this UNet. "
                "Pass a ControlNet's down-block residuals, then its middle one."
            )
        call = cls(latent, timesteps, context, y, tuple(control))
        for index, shape in enumerate(call._residual_shapes(architecture)):
            _require(f"control[{index}]", control[index], *shape)
        return call

    @classmethod
    def example(cls, architecture: Architecture, shape: CallShape, device: torch.device) -> "Call":
        """Seeded inputs for checks and benchmarks, which every precision can hold without rounding."""
        generator, size = torch.Generator().manual_seed(0), (shape.latent_height, shape.latent_width)

        def noise(*axes: int) -> torch.Tensor:
            values = torch.randn(shape.unet_batch, *axes, generator=generator)
            return ((values * 32).round() / 32).to(device)

        return cls(
            noise(architecture.in_channels, *size),
            (torch.linspace(800, 200, shape.unet_batch) / 4).round().mul(4).to(device),
            noise(shape.context_length, architecture.context_width),
            noise(architecture.label_width) if architecture.label_width else None,
            hint=noise(architecture.width, *size) if architecture.is_controlnet else None,
        )

    def with_residuals(self, architecture: Architecture, control: Residuals, adapter: Residuals) -> "Call":
        """Takes what a host would add to the input blocks' results. The middle block comes after those."""
        shapes = self._residual_shapes(architecture)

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

    def with_hint(self, architecture: Architecture, encoded: torch.Tensor) -> "Call":
        return replace(self, hint=_broadcast(encoded, self._residual_shapes(architecture)[0]))

    @property
    def shape(self) -> CallShape:
        batch, _, height, width = self.latent.shape
        return CallShape(batch, height, width, self.context.shape[1])

    def map(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "Call":
        y, hint = (None if x is None else change(x) for x in (self.y, self.hint))
        control, adapter = tuple(map(change, self.control)), tuple(map(change, self.adapter))
        return Call(
            change(self.latent), change(self.timesteps), change(self.context), y, control, adapter, hint
        )

    def rows(self, start: int, stop: int) -> "Call":
        return self.map(lambda x: x[start:stop])

    def padded(self, batch: int) -> "Call":
        """Repeats the last row until the batch is at least `batch`."""
        missing = batch - len(self.latent)
        if missing <= 0:
            return self
        return self.map(lambda x: torch.cat([x, x[-1:].expand(missing, *x.shape[1:])]))

    def with_context_repeated(self, times: int) -> "Call":
        """Attention over whole repeats of its keys and values gives the same result."""
        return self if times == 1 else replace(self, context=self.context.repeat(1, times, 1))

    def inputs(self) -> dict[str, torch.Tensor]:
        """The tensors under their names in the graph."""
        named = {"latent": self.latent, "timesteps": self.timesteps, "context": self.context}
        named |= {name: x for name, x in (("y", self.y), ("hint", self.hint)) if x is not None}
        for kind, residuals in (("control", self.control), ("adapter", self.adapter)):
            named |= {f"{kind}.{index}": x for index, x in enumerate(residuals)}
        return named

    def _residual_shapes(self, architecture: Architecture) -> list[Shape]:
        batch, _, *size = self.latent.shape
        return [
            (batch, channels, *(math.ceil(side / 2**level) for side in size))
            for channels, level in architecture.residuals
        ]


def _broadcast(x: torch.Tensor, shape: Shape) -> torch.Tensor:
    try:
        return x.expand(shape)
    except RuntimeError:
        raise EngineError(
            f"A residual of shape {list(x.shape)} does not fit its block's {list(shape)}."
        ) from None


def _require(name: str, value: object, *axes: int | str) -> None:
    """An axis given by name may have any size but zero."""
    if not isinstance(value, torch.Tensor):
        found = "missing" if value is None else f"a {type(value).__name__}"
    elif not value.is_floating_point():
        found = f"of type {value.dtype}"
    elif value.ndim == len(axes) and all(
        size > 0 if isinstance(axis, str) else size == axis
        for size, axis in zip(value.shape, axes, strict=True)
    ):
        return
    else:
        found = f"of shape {list(value.shape)}"
    raise EngineError(
        f"{name} is {found}. Pass a floating-point tensor of shape [{', '.join(map(str, axes))}]."
    )
