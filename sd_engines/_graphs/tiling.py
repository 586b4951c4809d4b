"""Tiling: convolutions that wrap around an image's edges, so that the image repeats without a seam."""

from collections.abc import Collection

TILING = {"tiling-x": "W", "tiling-y": "H"}
"""The graph options, each with the axis that it wraps. They have no inputs."""


def wrapped_axes(options: Collection[str]) -> str:
    return "".join(sorted(axis for option, axis in TILING.items() if option in options))
