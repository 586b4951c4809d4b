"""A 3x3 convolution in fewer multiplications, by Winograd's minimal filtering.

The image is cut into overlapping tiles. Tiles and filters are evaluated at a few points as polynomials,
multiplied point by point, and interpolated back. For 4x4 output pixels that takes 36 products where the
plain way takes 144. GPUs' libraries do this by themselves; ONNX Runtime's CPU kernels do not.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._graphs.builder import GraphBuilder, Value
from .._weights.lazy import Shape

# With the point at infinity, tile + 2 of them. Small ones of mixed size keep the rounding error low.
_POINTS = {2: (0, 1, -1), 4: (0, 1, -1, 0.5, -2)}
FEWEST_CHANNELS = 128  # below this, the transforms cost what the products save
_LARGEST_FILTER = 30_000_000
"""The most elements in a transformed filter. A larger one would take a step's memory above PyTorch's."""
_HALVINGS_TO_A_SMALL_IMAGE = 3


def plan_tiles(weight_shapes: Mapping[str, Shape]) -> dict[str, int]:
    """Chooses the tile size for each convolution that gains. `weight_shapes` are in running order.

    A filter grows from 9 values to 16 or 36, at every call. On the innermost of four levels, where the image
    is small, that would cost more than it saves.
    """
    names = [name for name, shape in weight_shapes.items() if shape[2:] == (3, 3)]
    halvings = [index for index, name in enumerate(names) if name.endswith(".op.weight")]
    if len(halvings) >= _HALVINGS_TO_A_SMALL_IMAGE:
        doublings = (index for index, name in enumerate(names) if name.endswith(".conv.weight"))
        del names[halvings[-1] : next(doublings, len(names))]
    tiles = {}
    for name in names:
        channels = weight_shapes[name][:2]
        fitting = [tile for tile in _POINTS if math.prod(channels) * (tile + 2) ** 2 <= _LARGEST_FILTER]
        if fitting and min(channels) >= FEWEST_CHANNELS:
            tiles[name] = max(fitting)
    return tiles


def winograd_conv(
    graph: GraphBuilder,
    image: Value,
    weight: Value,
    channels: int,
    in_channels: int,
    tile: int,
    pads: Sequence[int] = (1, 1, 1, 1),
) -> Value:
    """Convolves with stride 1 and ONNX's `pads`. The result has whole tiles, for the caller to crop."""
    span = tile + 2
    points = span * span
    to_pixels, of_filter, of_image = (np.kron(matrix, matrix) for matrix in _transforms(tile))

    def reshape(x: Value, *shape: int) -> Value:
        return graph.op("Reshape", x, graph.ints(*shape))

    # These nodes depend on the weight alone, so a baked engine runs them once.
    filters = graph.op("Gemm", graph.floats(of_filter.tolist()), reshape(weight, -1, 9), transB=1)
    filters = reshape(filters, points, channels, in_channels)

    planes = graph.op(
        "Reshape", image, graph.op("Concat", graph.ints(-1, 1), graph.op("Shape", image, start=2), axis=0)
    )
    evaluate = graph.floats(of_image.reshape(points, 1, span, span).tolist())
    to_whole_tiles = [*pads[:2], *(pad + tile - 1 for pad in pads[2:])]
    tiles = graph.op("Conv", planes, evaluate, strides=[tile, tile], pads=to_whole_tiles)
    grid = graph.op("Shape", tiles, start=2)
    tiles = graph.op("Reshape", tiles, graph.op("Concat", graph.ints(-1, in_channels, points), grid, axis=0))
    tiles = graph.op("Transpose", reshape(tiles, 0, 0, 0, -1), perm=[0, 2, 1, 3])

    products = graph.op("MatMul", filters, tiles)  # [batch, points, channels, tiles]
    pixels = graph.op("MatMul", graph.floats(to_pixels.tolist()), reshape(products, 0, 0, -1))
    pixels = graph.op(
        "Reshape", pixels, graph.op("Concat", graph.ints(0, tile * tile * channels), grid, axis=0)
    )
    return graph.op("DepthToSpace", pixels, blocksize=tile)


def _transforms(tile: int) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """Returns Winograd's three matrices in one dimension: for the output, the filter and the input."""

    def evaluation(terms: int) -> NDArray[Any]:
        at_infinity = np.eye(terms)[-1]
        return np.vstack([np.vander(_POINTS[tile], terms, increasing=True), at_infinity])

    return evaluation(tile).T, evaluation(3), np.linalg.inv(evaluation(tile + 2)).T
