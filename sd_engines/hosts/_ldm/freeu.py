"""Recognises the built-in FreeU, a patch of the output blocks that holds its factors by backbone width."""

from collections.abc import Mapping
from typing import Any

import torch

from ..._models.denoiser import DenoiserCall
from ..._models.unet.architecture import UNetArchitecture
from ..._models.unet.options import FreeU, with_freeu
from .._server.foreign_code import Findings, closure_of, name_of, require_close

_VERSIONS: dict[str | None, int] = {
    "forge_freeu.py:patch_freeu_v2.<locals>.output_block_patch": 2,
    "nodes_freelunch.py:FreeU_V2.patch.<locals>.output_block_patch": 2,  # reForge's
    "nodes_freelunch.py:FreeU.execute.<locals>.output_block_patch": 1,  # ComfyUI's
    "nodes_freelunch.py:FreeU_V2.execute.<locals>.output_block_patch": 2,
}
_Blocks = list[FreeU]


def is_freeu(patch: object) -> bool:
    return name_of(patch) in _VERSIONS and isinstance(closure_of(patch).get("scale_dict"), Mapping)


class BuiltInFreeU:
    def __init__(self, patch: Any) -> None:
        self._patch, self._findings = patch, Findings[_Blocks]("FreeU")
        self._version = _VERSIONS[name_of(patch)]

    def extend(self, call: DenoiserCall, architecture: UNetArchitecture) -> DenoiserCall:
        # Forge's script switches the patch off before its start step and after its end step.
        is_on = getattr(self._patch.__globals__.get("FreeUForForge"), "doFreeU", True)
        factors = closure_of(self._patch)["scale_dict"] if is_on else {}
        widths = tuple(channels for channels, _ in architecture.backbones)
        blocks = self._findings.get((widths, *factors.items()), lambda: self._verified(widths, factors))
        return with_freeu(call, architecture, blocks, self._version)

    def _verified(self, widths: tuple[int, ...], factors: Mapping[int, tuple[float, float]]) -> _Blocks:
        """Runs the patch on small tensors for which the result of FreeU is known."""
        ramp = torch.linspace(0, 1, 16).view(1, 1, 4, 4)
        # The filter takes frequency -1 and not 1, so it scales a wave of that frequency by half as much.
        constant, slow, fast = torch.tensor([[1.0, 1, 1, 1], [1, 0, -1, 0], [1, -1, 1, -1]])
        blocks = {width: FreeU(*factors.get(width, ())) for width in widths}
        for width, (gain, low, _) in blocks.items():
            backbone, skip = (ramp + 1).repeat(1, width, 1, 1), (constant + slow + fast).repeat(1, 1, 4, 1)
            amplified, filtered = self._patch(backbone.clone(), skip.clone(), {})
            backbone[:, : width // 2] *= 1 + (gain - 1) * (ramp if self._version == 2 else 1)
            require_close(amplified, backbone)
            require_close(filtered, skip + (low - 1) * (constant + slow / 2))
        return [blocks[width] for width in widths]
