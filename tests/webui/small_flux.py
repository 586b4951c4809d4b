"""The tensors of a small Flux.1 dev checkpoint and of a LoRA for it. This needs AUTOMATIC1111's Python.

`extension/scripts/sd_engines_small_forge_models.py` has Forge expect these sizes.
"""

import small_extras as extras
import torch
import transformers

DEPTH = 2
WIDTH, HEAD_WIDTH = 256, 128
CLIP = {"hidden_size": 48, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
T5 = {"d_model": 32, "d_ff": 32, "d_kv": 16, "num_heads": 2, "num_layers": 2}
VAE = {"ch": 32, "ch_mult": [1, 1, 1, 1], "num_res_blocks": 0, "attn_type": "none", "attn_resolutions": []}


def linear_layers():
    """The outputs and inputs of each, under Black Forest Labs' names."""
    layers = {"img_in": (WIDTH, 64), "txt_in": (WIDTH, T5["d_model"])}
    for name, inputs in (("time", 256), ("guidance", 256), ("vector", CLIP["hidden_size"])):
        layers |= {f"{name}_in.in_layer": (WIDTH, inputs), f"{name}_in.out_layer": (WIDTH, WIDTH)}
    double = {"mod.lin": (6, 1), "attn.qkv": (3, 1), "attn.proj": (1, 1), "mlp.0": (4, 1), "mlp.2": (1, 4)}
    single = {"modulation.lin": (3, 1), "linear1": (7, 1), "linear2": (1, 5)}
    for index in range(DEPTH):
        blocks = [(f"double_blocks.{index}.{side}_", double) for side in ("img", "txt")]
        for prefix, block in (*blocks, (f"single_blocks.{index}.", single)):
            layers |= {prefix + name: (m * WIDTH, n * WIDTH) for name, (m, n) in block.items()}
    return layers | {"final_layer.adaLN_modulation.1": (2 * WIDTH, WIDTH), "final_layer.linear": (64, WIDTH)}


def transformer_shapes():
    shapes = {}
    for name, shape in linear_layers().items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
        if name.endswith(("qkv", "linear1")):
            shapes |= {
                f"{name.rpartition('.')[0]}.norm.{x}_norm.scale": [HEAD_WIDTH] for x in ("query", "key")
            }
    return {f"model.diffusion_model.{name}": torch.Size(shape) for name, shape in shapes.items()}


def shapes():
    from ldm.modules.diffusionmodules import model as vae

    layout = VAE | {"resolution": 64, "in_channels": 3, "out_ch": 3, "z_channels": 16}
    t5 = transformers.T5Config(**T5, feed_forward_proj="gated-gelu")
    parts = {
        "vae.encoder": vae.Encoder(**layout),
        "vae.decoder": vae.Decoder(**layout),
        "text_encoders.clip_l.transformer": transformers.CLIPTextModel(transformers.CLIPTextConfig(**CLIP)),
        "text_encoders.t5xxl.transformer": transformers.T5EncoderModel(t5),
    }
    return transformer_shapes() | {
        f"{prefix}.{name}": x.shape for prefix, part in parts.items() for name, x in part.named_parameters()
    }


def lora():
    """In kohya's names. It changes the layers that Forge holds joined."""
    return {
        f"lora_unet_{name.replace('.', '_')}.{part}": factor
        for name, shape in linear_layers().items()
        if name.endswith(("qkv", "linear1"))
        for part, factor in extras.low_rank(*shape).items()
    }


def in_scaled_fp8(weights):
    weights = dict(weights)
    for layer in (f"model.diffusion_model.{name}" for name in linear_layers()):
        scale = weights[f"{layer}.scale_weight"] = weights[f"{layer}.weight"].abs().max() / 448
        weights[f"{layer}.weight"] = (weights[f"{layer}.weight"] / scale).to(torch.float8_e4m3fn)
    return weights
