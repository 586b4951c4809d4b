"""Small seeded models of the families beside the UNets, built by diffusers and transformers."""

import torch
from diffusers import (
    AutoencoderKL,
    AutoencoderKLLTXVideo,
    Flux2Transformer2DModel,
    FluxTransformer2DModel,
    LTXVideoTransformer3DModel,
    SD3Transformer2DModel,
)
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTextModelWithProjection, T5Config, T5EncoderModel

VOCABULARY = 64
T5_WIDTH = 48
LTX_CHANNELS = 8

_LTX_VAE = {
    "latent_channels": LTX_CHANNELS,
    "block_out_channels": (8, 16, 16, 16),
    "decoder_block_out_channels": (8, 16, 16, 16),
    "layers_per_block": (1,) * 5,
    "decoder_layers_per_block": (1,) * 5,
}
_TIMED_DECODER = {
    "decoder_block_out_channels": (16, 32, 64),
    "decoder_layers_per_block": (1,) * 4,
    "decoder_spatio_temporal_scaling": (True,) * 3,
    "upsample_residual": (True,) * 3,
    "upsample_factor": (2,) * 3,
    "timestep_conditioning": True,
}
LTX_VAES = {
    "0.9": _LTX_VAE,
    "0.9.1": _LTX_VAE | _TIMED_DECODER | {"decoder_inject_noise": (True, True, True, False)},
    "0.9.5": _LTX_VAE
    | _TIMED_DECODER
    | {
        "block_out_channels": (8, 16, 32, 64, 128),
        "down_block_types": ("LTXVideo095DownBlock3D",) * 4,
        "downsample_type": ("spatial", "temporal", "spatiotemporal", "spatiotemporal"),
        "spatio_temporal_scaling": (True,) * 4,
        "spatial_compression_ratio": 32,
        "temporal_compression_ratio": 8,
    },
}


def seeded(make, seed=0):
    """Fresh norms are ones and zeros, and fresh noise has no strength, which would hide mistakes."""
    torch.manual_seed(seed)
    model = make().eval().requires_grad_(False)
    for parameter in model.parameters():
        if parameter.ndim == 1 or not parameter.any():
            parameter += 0.2 * torch.randn_like(parameter)
    return model


def sd3(version="3", seed=0, **changes):
    config = {
        "num_layers": 2,
        "num_attention_heads": 2,
        "attention_head_dim": 64,
        "caption_projection_dim": 128,
        "joint_attention_dim": T5_WIDTH,
        "pooled_projection_dim": 24,
        "pos_embed_max_size": 24,
        "sample_size": 8,
    }
    if version == "3.5":
        config |= {"qk_norm": "rms_norm", "dual_attention_layers": (0,)}
    return seeded(lambda: SD3Transformer2DModel(**config | changes), seed)


def flux(seed=0, kind=FluxTransformer2DModel, **changes):
    config = {
        "in_channels": 16,
        "num_layers": 2,
        "num_single_layers": 3,
        "attention_head_dim": 16,
        "num_attention_heads": 2,
        "joint_attention_dim": T5_WIDTH,
        "guidance_embeds": True,
    }
    if kind is FluxTransformer2DModel:
        config |= {"pooled_projection_dim": 24, "axes_dims_rope": (4, 6, 6)}
    return seeded(lambda: kind(**config | changes), seed)


def flux2(seed=0, **changes):
    config = {"axes_dims_rope": (4, 4, 6, 2), "guidance_embeds": False}
    return flux(seed, Flux2Transformer2DModel, **config | changes)


def ltx(seed=0, kind=LTXVideoTransformer3DModel, **changes):
    config = {
        "in_channels": LTX_CHANNELS,
        "out_channels": LTX_CHANNELS,
        "num_attention_heads": 2,
        "attention_head_dim": 16,
        "cross_attention_dim": 32,
        "num_layers": 2,
        "caption_channels": T5_WIDTH,
    }
    return seeded(lambda: kind(**config | changes), seed)


def ltx_vae(version="0.9"):
    vae = seeded(lambda: AutoencoderKLLTXVideo(**LTX_VAES[version]))
    vae.latents_mean.normal_()
    vae.latents_std.uniform_(0.5, 2)
    return vae


def vae(seed=0, **changes):
    config = {
        "block_out_channels": (16, 16, 32, 32),
        "down_block_types": ("DownEncoderBlock2D",) * 4,
        "up_block_types": ("UpDecoderBlock2D",) * 4,
        "norm_num_groups": 8,
        "sample_size": 64,
    }
    return seeded(lambda: AutoencoderKL(**config | changes), seed)


def clip(width=24, projection=None, seed=0, **changes):
    sizes = {"hidden_size": width, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 2}
    tokens = {"vocab_size": VOCABULARY, "bos_token_id": VOCABULARY - 2, "eos_token_id": VOCABULARY - 1}
    config = CLIPTextConfig(**sizes | tokens | changes, projection_dim=projection or width)
    return seeded(lambda: (CLIPTextModelWithProjection if projection else CLIPTextModel)(config), seed)


def t5(**changes):
    sizes = {
        "vocab_size": VOCABULARY,
        "d_model": T5_WIDTH,
        "d_ff": 40,
        "num_layers": 2,
        "num_heads": 2,
        "d_kv": 8,
    }
    return seeded(lambda: T5EncoderModel(T5Config(**sizes | {"feed_forward_proj": "gated-gelu"} | changes)))
