"""Nearest doubling and a 3x3 convolution, in a quarter of the multiplications.

Doubling only repeats pixels. So each of the filter's nine taps multiplies the small image, once, and the
large one is put together from those products: along an axis, pixel 2i takes taps 0, 1, 2 from pixels
i - 1, i, i of the small image, and pixel 2i + 1 from i, i, i + 1.
On an axis that wraps, those neighbours come from the opposite edge.
"""

from .._graphs.builder import Value
from .._graphs.layers import Layers

_FLOAT = 1


def assemble(nn: Layers, name: str, products: Value, size: Value, crops_first: bool) -> Value:
    """Builds the large NCHW image from `products`, which has the channels of each tap in reading order."""
    graph = nn.graph

    def wraps(axis: int) -> bool:
        return "NCHW"[axis] in nn.wrapped_axes

    def shifted(x: Value, axis: int, by: int) -> Value:
        if wraps(axis):
            return graph.op("Concat", nn.span(x, axis, -by), nn.span(x, axis, 0, -by), axis=axis)
        pads = [0] * 8
        pads[axis if by > 0 else 4 + axis] = 1
        padded = graph.op("Pad", x, graph.ints(*pads))
        return nn.span(padded, axis, 0, -1) if by > 0 else nn.span(padded, axis, 1)

    def count_odd_pixels(axis: int) -> Value:
        return graph.op("Div", graph.op("Gather", size, graph.ints(axis - 2)), graph.ints(2))

    def odd_pixels_that_exist(axis: int) -> Value:
        """Returns a mask without the last odd pixel if cropping removes it before the convolution."""
        first, step = graph.constant(0, "int64"), graph.constant(1, "int64")
        indices = graph.op("Range", first, graph.op("Squeeze", nn.size(products, axis), graph.ints(0)), step)
        exists = graph.op("Less", indices, count_odd_pixels(axis))
        return nn.reshape(graph.op("Cast", exists, to=_FLOAT), -1, *[1] * (3 - axis))

    def cropped(x: Value, axis: int) -> Value:
        """Puts what lies beyond the edge in place of the last odd pixel, if cropping removes that."""
        if not wraps(axis):
            return graph.op("Mul", x, odd_pixels_that_exist(axis))
        kept = count_odd_pixels(axis)
        removed = graph.op("Sub", nn.size(x, axis), kept)
        return graph.op("Concat", nn.head(x, kept, axis), nn.head(x, removed, axis), axis=axis)

    def phases(x: Value, axis: int) -> tuple[Value, Value]:
        before, own, after = graph.op_with_outputs(3, "Split", x, axis=1)
        beside = cropped(after, axis) if crops_first else after
        even = graph.op("Add", graph.op("Add", own, beside), shifted(before, axis, 1))
        return even, graph.op("Add", graph.op("Add", own, before), shifted(after, axis, -1))

    quarters = [each for rows in phases(products, 2) for each in phases(rows, 3)]
    large = graph.op("DepthToSpace", graph.op("Concat", *quarters, axis=1), blocksize=2)
    return graph.op("Add", nn.crop_to(large, size), nn.reshape(nn.weight(f"{name}.bias"), -1, 1, 1))
