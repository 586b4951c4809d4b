"""Which weights a session on the CPU gets a repacked copy of, and how it tells that they have changed."""

import hashlib

import onnx
import torch

from .._graphs.ports import Port, Ports, Tensors
from .._graphs.weight_inputs import WeightInput

_HALVINGS_TO_A_SMALL_IMAGE = 3
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def worth_packing(graph: onnx.ModelProto) -> dict[WeightInput, Port]:
    """Those of the convolutions, except on the innermost of four levels.

    A linear layer runs as fast on PyTorch's own tensor. So does a convolution on so small an image, and
    SD 1.5 has half of its filters there.
    """
    read = {name for node in graph.graph.node if _is_planar_conv(node) for name in node.input}
    weights = Ports(graph).weights.items()  # in running order
    convolutions = [
        (weight, port) for weight, port in weights if port.name in read or port.axes[2:] == (3, 3)
    ]
    names = [port.name for _, port in convolutions]
    halvings = [index for index, name in enumerate(names) if name.endswith(".op.weight")]
    doublings = [index for index, name in enumerate(names) if name.endswith(".conv.weight")]
    if len(halvings) >= _HALVINGS_TO_A_SMALL_IMAGE:
        del convolutions[halvings[-1] : min(doublings, default=len(names))]
    return dict(convolutions)


def _is_planar_conv(node: onnx.NodeProto) -> bool:
    """The runtime repacks no others."""
    return node.op_type == "Conv" and len(onnx.helper.get_node_attr_value(node, "strides")) == 2


def checksum(weights: Tensors) -> str:
    """Of each tensor's sums by row and by column, which take a fifth of a hash's time.

    Sums of bits see the least change, and sums of values see signs, whose bits would cancel in pairs.
    """
    digest = hashlib.sha256()
    for x in weights.values():
        rows = x.detach().reshape(len(x), -1)
        bits = rows.view(_INTEGERS[x.element_size()])
        for sums in (bits.sum(0, dtype=bits.dtype), bits.sum(1, dtype=bits.dtype), rows.float().sum(1)):
            digest.update(sums.cpu().numpy().data)
    return digest.hexdigest()
