"""Anima, whose denoiser is the image model of NVIDIA's Cosmos Predict2.

Each block has self-attention, cross-attention and an MLP. All three are modulated by a low-rank layer of
their own (adaLN-LoRA), on top of a modulation that the whole model shares. The adapter that turns Qwen3's
tokens into the context is a text encoder of its own, and stays with the host.
"""

from ..architecture import Role
from ..family import Family, PipelineType
from .architecture import Anima
from .reading import LIBRARY_QK_EPS, TEXT_ADAPTER, read, read_checkpoint

__all__ = ["FAMILIES", "TEXT_ADAPTER", "Anima", "read", "read_checkpoint"]


FAMILIES = (
    Family(
        "CosmosTransformer3DModel",
        Role.DENOISER,
        read,
        layouts={"anima": Anima(), "anima-short": Anima(depth=6)},
        read_single_file=lambda weights, _path, _like: read_checkpoint(weights, Anima(qk_eps=LIBRARY_QK_EPS)),
        rescales_timestep=True,
        pipeline_types=[
            PipelineType(
                "Anima",
                ("AnimaModularPipeline",),
                "blocks.0.adaln_modulation_self_attn.",
                {"text_encoder": "text_encoders.qwen3_06b.", "text_conditioner": "text_conditioner."},
                denoiser="transformer",
                multiple_px=16,
                is_xl=True,
                overflows_fp16=True,  # Its engine does not, but diffusers keeps no residual stream in fp32.
                packages={"torchvision": "anima"},
            )
        ],
    ),
)
