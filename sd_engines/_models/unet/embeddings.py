"""The layers that embed a UNet's or a ControlNet's conditions on PyTorch, so that their results are inputs.

They are small or run once in a job, and they come in many forms that would each need a graph of their own.
"""

import contextlib
from collections.abc import Iterator

import torch

from ..._weights.lazy import Weights

TASK_EMBEDDING = "control_add_embedding"
"""The layer of a ControlNet Union that embeds which kinds of control image it is given."""
CONTROL_LAYERS = (
    *("input_hint_block", "controlnet_cond_embedding"),
    *(TASK_EMBEDDING, "task_embedding", "transformer_layes", "spatial_ch_projs"),  # as the files spell them
)
"""A ControlNet's hint encoder under both of its names, and what a Union adds to that."""


def in_the_graph(weights: Weights, has_class_embedding: bool) -> Weights:
    """Leaves out the tensors of the layers that PyTorch computes."""
    outside = (*CONTROL_LAYERS, "class_embedding") if has_class_embedding else CONTROL_LAYERS
    return weights.only(lambda name: name.partition(".")[0] not in outside)


def is_a_union(weights: Weights) -> bool:
    return any(TASK_EMBEDDING in name for name in weights)


@contextlib.contextmanager
def embedding_given(
    module: torch.nn.Module, time_layer: str, own_layer: str | None, embedding: torch.Tensor | None
) -> Iterator[None]:
    """Lets a module take its engine's call: `embedding` stands in for the result of its `own_layer`."""
    if embedding is None:
        yield
        return
    own = {name: layer for name, layer in module._modules.items() if name == own_layer}
    module._modules.update(dict.fromkeys(own))
    try:
        with module.get_submodule(time_layer).register_forward_hook(lambda _, __, x: x + embedding.to(x)):
            yield
    finally:
        module._modules.update(own)
