"""The tables of rotary position embeddings (RoPE), which graphs take as inputs.

They are computed on the positions' own device and never read back, so a step does not wait for them.
"""

import functools
from collections.abc import Sequence

import torch


def rope_tables(
    positions: torch.Tensor, axis_widths: Sequence[int], theta: float | Sequence[float]
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the fp32 cosines and sines of [..., head_width / 2], for positions of [..., axes].

    Each axis turns its own `axis_widths` channels of a head, and may have its own `theta`.
    """
    thetas = tuple(theta) if isinstance(theta, Sequence) else (theta,) * len(axis_widths)
    axes, frequencies = _frequencies(tuple(axis_widths), thetas, positions.device)
    angles = positions.index_select(-1, axes).double() * frequencies
    return angles.cos().float(), angles.sin().float()


def grid_positions(sizes: Sequence[int], device: torch.device) -> torch.Tensor:
    """Returns the fp32 coordinates of a grid's tokens in reading order, as [tokens, axes]."""
    axes = [torch.arange(size, dtype=torch.float32, device=device) for size in sizes]
    return torch.stack(torch.meshgrid(*axes, indexing="ij"), -1).view(-1, len(sizes))


def video_axis_widths(head_width: int) -> tuple[int, int, int]:
    """Returns the channels for frames, rows and columns, as Wan and Cosmos divide a head."""
    side = head_width // 6 * 2
    return head_width - 2 * side, side, side


@functools.lru_cache(maxsize=16)
def _frequencies(
    widths: tuple[int, ...], thetas: tuple[float, ...], device: torch.device
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the axis and the frequency of each pair of channels."""
    axes = [axis for axis, width in enumerate(widths) for _ in range(width // 2)]
    frequencies = [
        theta ** (-channel / width)
        for width, theta in zip(widths, thetas, strict=True)
        for channel in range(0, width, 2)
    ]
    return torch.tensor(axes, device=device), torch.tensor(frequencies, dtype=torch.float64, device=device)
