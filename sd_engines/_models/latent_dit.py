"""The base of DiTs whose callers pass a latent image or video, which is cut into patches of 2x2 here.

A token has the four pixels of its first channel, then those of the next, so that channels which condition
the model come after those that it predicts.
"""

from collections.abc import Sequence

import torch

from .._base.errors import EngineError
from .._graphs.builder import Value
from .._graphs.layers import Layers
from .._weights.configs import Config
from .call import Examples, Outputs, require
from .denoiser import DenoiserCall
from .dit import DiT

PATCH = 2
PIXELS_PER_PATCH = PATCH**2
LAST_TIMESTEP = 1000
"""The timestep of pure noise in a call, whatever the range of the model's own `forward`."""

Grid = tuple[int, int, int]
"""The frames, rows and columns of a latent's tokens."""


class LatentDiT(DiT):
    """A subclass's `call_at` makes a call without diffusers, and `unpatchified` turns its result back."""

    label_width = None

    def patchified(self, latent: torch.Tensor) -> tuple[torch.Tensor, Grid]:
        """Returns the tokens of a latent of [batch, channels, frames, height, width], and their grid."""
        axes = "batch", self.in_channels // PIXELS_PER_PATCH, "frames", "height", "width"
        *_, frames, height, width = require("The latent", latent, *axes).shape
        if height % PATCH or width % PATCH:
            raise EngineError(
                f"{self.family} takes no latent of {width}x{height}.",
                remedy=f"Use sides that are multiples of {self.limits.step_px} pixels.",
            )
        if frames > 1 and not self.limits.is_video:
            raise EngineError(f"Engines for {self.family} take one frame, not {frames}.")
        return patches_of(latent), (frames, height // PATCH, width // PATCH)

    def unpatchified(self, tokens: torch.Tensor, call: DenoiserCall) -> torch.Tensor:
        """Lays out the call's result, or its latent, as [batch, channels, frames, height, width]."""
        frames, rows, columns = self.grid_of(call)
        x = tokens[:, : frames * rows * columns].reshape(len(tokens), frames, rows, columns, -1, PATCH, PATCH)
        return x.permute(0, 4, 1, 2, 5, 3, 6).reshape(len(x), -1, frames, rows * PATCH, columns * PATCH)

    def grid_of(self, call: DenoiserCall) -> Grid:
        sizes = self.limits.sizes(call.shape)
        return max(1, sizes["frames"]), sizes["height"], sizes["width"]

    def _call(
        self,
        tokens: torch.Tensor,
        grid: Grid,
        timesteps: torch.Tensor,
        context: torch.Tensor,
        rope: Sequence[torch.Tensor],
    ) -> DenoiserCall:
        """`rope` has the tables of one row."""
        (frames, rows, columns), batch = grid, len(tokens)
        return DenoiserCall(
            tokens,
            require("The timestep", timesteps.float(), batch),
            require("The context", context, batch, "length", self.context_width),
            rope=tuple(table.float().expand(batch, -1, -1) for table in rope),
            size=self.limits.call_shape(1, rows, columns, frames * self.limits.is_video),
        )

    def _draw_latent(self, draw: Examples, sizes: dict[str, int]) -> torch.Tensor:
        frames, height, width = max(1, sizes["frames"]), sizes["height"] * PATCH, sizes["width"] * PATCH
        return draw.noise(self.in_channels // PIXELS_PER_PATCH, frames, height, width)


def patches_of(latent: torch.Tensor) -> torch.Tensor:
    *leading, height, width = latent.shape
    x = latent.reshape(*leading, height // PATCH, PATCH, width // PATCH, PATCH)
    return x.permute(0, 2, 3, 5, 1, 4, 6).flatten(4).flatten(1, 3)


def require_patches_of_2x2(config: Config) -> None:
    if (patch := list(config.get("patch_size", (1, PATCH, PATCH)))) != [1, PATCH, PATCH]:
        raise EngineError(
            f"The transformer's config sets patch_size to {patch}, and engines compute only [1, 2, 2].",
            remedy="Run this model on PyTorch.",
        )


def draw_sigmas(draw: Examples) -> torch.Tensor:
    """Draws sixty-fourths, which come through a multiplication by `LAST_TIMESTEP` and back unrounded."""
    return (draw.timesteps() * 64 / LAST_TIMESTEP).ceil() / 64


def transposed_channels(nn: Layers, x: Value, outer: int, inner: int) -> Value:
    """Turns each token's `outer` groups of `inner` channels into `inner` groups of `outer` channels."""
    swapped = nn.graph.op("Transpose", nn.reshape(x, 0, 0, outer, inner), perm=[0, 1, 3, 2])
    return nn.reshape(swapped, 0, 0, outer * inner)


def as_returned(sample: torch.Tensor | Outputs, return_dict: bool) -> object:
    """Wraps a prediction as diffusers' transformers do."""
    from diffusers.models.modeling_outputs import Transformer2DModelOutput

    return Transformer2DModelOutput(sample=sample) if return_dict else (sample,)
