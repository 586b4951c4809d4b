"""Small UNets with LCM's guidance embedding or a class embedding, and the rarer kinds of ControlNet."""

import torch
from diffusers import ControlNetUnionModel

from sd_engines._models.unet.diffusers_format import checkpoint_names
from tests.support import models

_SHALLOW_SDXL = {"layers_per_block": 1, "transformer_layers_per_block": 1}
_NO_ATTENTION = ("DownBlock2D",) * 3


def unet(**changes):
    """A norm whose groups have one channel each would cancel the time embedding."""
    return models.build(norm_num_groups=4, **changes)


def lcm(**changes):
    return unet(time_cond_proj_dim=16, **changes)


def upscaler(**changes):
    """As in the x4 upscaler, the first level has no self-attention."""
    return unet(
        in_channels=7,
        num_class_embeds=400,
        only_cross_attention=(True, False),
        use_linear_projection=True,
        **changes,
    )


def small_controlnet():
    sizes = {"layers_per_block": 1, "transformer_layers_per_block": 0}
    return models.controlnet("SDXL", down_block_types=_NO_ATTENTION, **sizes)


def mid_controlnet():
    blocks = (*_NO_ATTENTION[:2], "CrossAttnDownBlock2D")
    sizes = {"layers_per_block": 1, "transformer_layers_per_block": (0, 0, 1)}
    return models.controlnet("SDXL", down_block_types=blocks, **sizes)


def union(tasks=6, seed=0):
    """ProMax has eight tasks."""
    config = {name: x for name, x in models.CONFIGS["SDXL"].items() if name != "up_block_types"}
    torch.manual_seed(seed)
    model = ControlNetUnionModel(
        **config | _SHALLOW_SDXL,
        cross_attention_dim=models.CONTEXT_WIDTH,
        conditioning_embedding_out_channels=(8, 8, 8, 8),
        num_control_type=tasks,
        num_trans_channel=32,
        num_proj_channel=32,
    )
    for parameter in model.eval().requires_grad_(False).parameters():
        if parameter.ndim == 1 or not parameter.any():
            parameter += 0.2 * torch.randn_like(parameter)
    return model


def control_lora(controlnet, rank=4):
    """A file in Stability AI's form: low ranks for the layers that a UNet has too, and all others in full."""
    generator, tensors = torch.Generator().manual_seed(0), controlnet.state_dict()
    lora = {"lora_controlnet": torch.zeros(0)}
    for name, theirs in checkpoint_names(tensors).items():
        x = tensors[theirs]
        if name.startswith("controlnet_cond_embedding."):
            continue
        if x.ndim == 1 or name.startswith(("zero_convs.", "middle_block_out.")):
            lora[name] = x + 0.05 * torch.randn(x.shape, generator=generator)
        else:
            layer, kernel = name.removesuffix(".weight"), [1] * (x.ndim - 2)
            lora[f"{layer}.down"] = torch.randn(rank, *x.shape[1:], generator=generator) / x[0].numel() ** 0.5
            lora[f"{layer}.up"] = torch.randn(len(x), rank, *kernel, generator=generator) / 8
    encoder = controlnet.controlnet_cond_embedding
    for index, layer in enumerate((encoder.conv_in, *encoder.blocks, encoder.conv_out)):
        lora |= {f"input_hint_block.{2 * index}.{kind}": x.clone() for kind, x in layer.state_dict().items()}
    return lora
