"""A 3x3 convolution in fewer multiplications, by Winograd's minimal filtering.

The image is cut into overlapping tiles. Tiles and filters are evaluated at a few points as polynomials,
multiplied point by point, and interpolated back. For 4x4 output pixels that takes 36 products where the
plain way takes 144. GPUs' libraries do this by themselves; ONNX Runtime's CPU kernels do not.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._graphs.builder import CONTRIB, GraphBuilder, Value
from .._weights.lazy import Shape

# With the point at infinity, tile + 2 of them. Of the simple choices, these give the lowest rounding error.
_POINTS = {2: (0, 1, -1), 4: (0, 0.75, -0.75, 1.5, -1.5)}
_DOUBLING_POINTS = (0, 1, -1, 0.625, -0.625)
FEWEST_CHANNELS = 128  # below this, the transforms cost what the products save
_LARGEST_FILTER = 30_000_000
"""The most elements of a transformed filter at a time. More would take a step's memory above PyTorch's."""
_HALVINGS_TO_A_SMALL_IMAGE = 3


class Transforms(NamedTuple):
    """Winograd's three matrices, in one dimension, with a row or a column for each point."""

    to_pixels: NDArray[Any]
    of_filter: NDArray[Any]
    of_image: NDArray[Any]

    @classmethod
    def for_tile(cls, tile: int) -> "Transforms":
        return cls._at(_POINTS[tile])

    @classmethod
    def for_doubling(cls) -> "Transforms":
        """Returns the transforms that also double the image by repeating its pixels, in tiles of 4.

        With symmetric points, a doubled row's value at -1 is zero, so 25 products remain of the 36.
        """
        to_pixels, of_filter, of_image = cls._at(_DOUBLING_POINTS)
        kept = [index for index in range(len(of_image)) if index != _DOUBLING_POINTS.index(-1)]
        doubling = np.eye(4).repeat(2, 0)[1:-1]
        return cls(to_pixels[:, kept], of_filter[kept], of_image[kept] @ doubling)

    @classmethod
    def _at(cls, points: Sequence[float]) -> "Transforms":
        def evaluation(terms: int) -> NDArray[Any]:
            at_infinity = np.eye(terms)[-1]
            return np.vstack([np.vander(points, terms, increasing=True), at_infinity])

        tile = len(points) - 1
        return cls(evaluation(tile).T, evaluation(3), np.linalg.inv(evaluation(tile + 2)).T)


def plan_tiles(weight_shapes: Mapping[str, Shape]) -> dict[str, int]:
    """Chooses the tile size for each convolution that gains. `weight_shapes` are in running order.

    A filter grows from 9 values to 16 or 36, at every call. On the innermost of four levels, where the image
    is small, that would cost more than it saves. The widest filters are on small images too, so they get 16.
    """
    names = [name for name, shape in weight_shapes.items() if shape[2:] == (3, 3)]
    halvings = [index for index, name in enumerate(names) if name.endswith(".op.weight")]
    if len(halvings) >= _HALVINGS_TO_A_SMALL_IMAGE:
        doublings = (index for index, name in enumerate(names) if name.endswith(".conv.weight"))
        del names[halvings[-1] : next(doublings, len(names))]
    return {
        name: 4 if math.prod(channels) * 36 <= _LARGEST_FILTER else 2
        for name in names
        if min(channels := weight_shapes[name][:2]) >= FEWEST_CHANNELS
    }


def winograd_conv(
    graph: GraphBuilder,
    image: Value,
    weight: Value,
    channels: int,
    in_channels: int,
    transforms: Transforms,
    pads: Sequence[int] = (1, 1, 1, 1),
) -> Value:
    """Convolves with stride 1 and ONNX's `pads`. The result has whole tiles, for the caller to crop."""
    tile, span = len(transforms.to_pixels), transforms.of_image.shape[1]
    to_pixels, of_filter, of_image = (np.kron(matrix, matrix) for matrix in transforms)
    points, stride = len(of_image), span - 2

    def reshape(x: Value, *shape: int, then: Sequence[Value] = ()) -> Value:
        sizes = graph.op("Concat", graph.ints(*shape), *then, axis=0) if then else graph.ints(*shape)
        return graph.op("Reshape", x, sizes)

    by_channel = graph.op("Transpose", image, perm=[1, 0, 2, 3])
    planes = reshape(by_channel, -1, 1, then=[graph.op("Shape", image, start=2)])
    to_whole_tiles = [*pads[:2], *(pad + stride - 1 for pad in pads[2:])]
    products = []
    parts = math.ceil(points * channels * in_channels / _LARGEST_FILTER)
    for some in np.array_split(np.arange(points), min(parts, points)):
        # These nodes depend on the weight alone, so a baked engine runs them once.
        filters = graph.op("Gemm", graph.floats(of_filter[some].tolist()), reshape(weight, -1, 9), transB=1)
        evaluate = graph.floats(of_image[some].reshape(-1, 1, span, span).tolist())
        tiles = graph.op("Conv", planes, evaluate, strides=[stride, stride], pads=to_whole_tiles)
        grid = graph.op("Shape", tiles, start=2)
        rows = reshape(tiles, in_channels, -1, len(some), then=[graph.op("ReduceProd", grid)])
        filters = reshape(filters, 1, len(some), channels, in_channels)
        products.append(graph.op("FusedMatMul", filters, rows, transBatchB=1, domain=CONTRIB))
    # The products are [batch, points, channels, tiles].
    joined = graph.op("Concat", *products, axis=1) if len(products) > 1 else products[0]
    pixels = graph.op("MatMul", graph.floats(to_pixels.tolist()), reshape(joined, 0, 0, -1))
    return graph.op("DepthToSpace", reshape(pixels, 0, tile * tile * channels, then=[grid]), blocksize=tile)
