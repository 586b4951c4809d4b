"""Turns a host's call to a ControlNet into its engine's call."""

from typing import Any

import torch

from ..._base.errors import Fallback
from ..._models.denoiser import Denoiser, DenoiserCall
from .._server.control_images import EncodedHints, taken_as_encoded


def controlnet_call(
    architecture: Denoiser,
    controlnet: Any,
    hints: EncodedHints,
    x: torch.Tensor,
    hint: torch.Tensor,
    timesteps: torch.Tensor,
    context: torch.Tensor,
    y: torch.Tensor | None,
    tasks: list[int] | None,
) -> DenoiserCall:
    """`tasks` has a Union's control types."""
    encoder = controlnet.get_submodule("input_hint_block")
    encoded, embedding = hints.encode(lambda hint: encoder(hint, None, None), hint, like=x), None
    if architecture.embedding_width:
        encoded, embedding = _for_tasks(controlnet, encoded, tasks)
    label = y if architecture.label_width else None
    call = DenoiserCall.checked(architecture, x, timesteps, context, label, embedding=embedding)
    return call.with_hint(architecture, encoded)


def _for_tasks(
    union: Any, encoded: torch.Tensor, tasks: list[int] | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns a Union's hint and its task embedding, as its own small layers compute them."""
    if tasks is None:
        raise Fallback("engines run a ControlNet Union only with the control types of sd-webui-controlnet")
    embedding = union.control_add_embedding(tasks, encoded.dtype, encoded.device)
    if not tasks:
        return encoded, embedding
    with taken_as_encoded(union):
        return union.union_controlnet_merge(encoded[None], tasks, None, None), embedding
