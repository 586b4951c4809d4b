"""The tensors of a small SD3 checkpoint and of a LoRA for it. This needs AUTOMATIC1111's Python and folder.

`extension/scripts/sd_engines_small_sd3.py` has the WebUI expect these sizes.
"""

import sys
from types import SimpleNamespace

import small_extras as extras
import torch

DEPTH = 2
WIDTH = 64 * DEPTH
POSITIONS = 48
CLIP = {"hidden_size": 48, "intermediate_size": 48, "num_hidden_layers": 3, "num_attention_heads": 2}
VAE = {"ch": 32, "ch_mult": (1, 1, 2, 2), "num_res_blocks": 1}


@torch.no_grad()
def shapes():
    # The real module would start half of the WebUI.
    sys.modules["modules.sd_hijack"] = SimpleNamespace(
        TextualInversionEmbeddings=lambda count, width, **_: torch.nn.Embedding(count, width)
    )
    from modules.models.sd3 import mmdit, other_impls, sd3_impls

    clip = other_impls.CLIPTextModel(CLIP | {"hidden_act": "gelu"}, None, None)
    context = {"target": "torch.nn.Linear", "params": {"in_features": 4096, "out_features": WIDTH}}
    parts = {
        "model.diffusion_model": mmdit.MMDiT(
            in_channels=16,
            depth=DEPTH,
            num_patches=POSITIONS**2,
            adm_in_channels=2 * CLIP["hidden_size"],
            context_embedder_config=context,
        ),
        "first_stage_model.encoder": sd3_impls.VAEEncoder(**VAE),
        "first_stage_model.decoder": sd3_impls.VAEDecoder(**VAE),
        "text_encoders.clip_l.transformer": clip,
        "text_encoders.clip_g.transformer": clip,
    }
    return {
        f"{prefix}.{name}": x.shape for prefix, part in parts.items() for name, x in part.state_dict().items()
    }


def lora():
    """In diffusers' names. It changes only the layers that the WebUI holds joined, as `qkv`."""
    return {
        f"transformer.transformer_blocks.{index}.attn.{layer}.{part}.weight": factor
        for index in range(DEPTH)
        for layer in ("to_q", "to_k", "to_v")
        for part, factor in (
            ("lora_A", extras.factor(extras.RANK, WIDTH)),
            ("lora_B", extras.factor(WIDTH, extras.RANK)),
        )
    }
