"""Small LoRAs, hypernetworks and control models. Like `small_models.py`, this needs the WebUI's Python."""

import itertools

import torch

RANK = 4


def factor(rows, columns, *kernel):
    return torch.randn(rows, columns, *kernel) / (columns * torch.Size(kernel).numel()) ** 0.5


def low_rank(rows, columns, *kernel):
    up = factor(rows, RANK, *[1] * len(kernel)) / 2
    return {"lora_down.weight": factor(RANK, columns, *kernel), "lora_up.weight": up}


def is_attention(name):
    return name.endswith(("to_q", "to_v"))


# Which layers each kind changes, and its tensors for a layer with a weight of the given shape.
KINDS = {
    "LoRA": (is_attention, low_rank),
    "LoCon": (
        lambda name: name.endswith("in_layers.2"),
        lambda *shape: low_rank(*shape) | {"alpha": torch.tensor(2.0)},
    ),
    "DoRA": (is_attention, lambda m, n: low_rank(m, n) | {"dora_scale": 0.5 + torch.rand(1, n)}),
    "LoHa": (
        is_attention,
        lambda m, n: (
            {f"hada_w{i}_a": factor(m, RANK) for i in "12"}
            | {"hada_w1_b": factor(RANK, n), "hada_w2_b": torch.randn(RANK, n) / 2}
        ),
    ),
    "LoKr": (is_attention, lambda m, n: {"lokr_w1": factor(4, 4) / 2, "lokr_w2": factor(m // 4, n // 4)}),
    "IA3": (is_attention, lambda m, _: {"weight": torch.randn(m) / 2, "on_input": torch.tensor(0)}),
    "full": (
        lambda name: name.endswith("to_out.0"),
        lambda m, n: {"diff": factor(m, n) / 2, "diff_b": torch.randn(m) / 8},
    ),
    "norm": (
        lambda name: name.endswith(("norm1", "in_layers.0")),
        lambda m: {"w_norm": torch.randn(m) / 4, "b_norm": torch.randn(m) / 4},
    ),
    "GLoRA": (
        is_attention,
        lambda m, n: (
            {"a1.weight": factor(RANK, n), "a2.weight": factor(n, RANK) / 2}
            | {"b1.weight": factor(RANK, n), "b2.weight": factor(m, RANK) / 2, "alpha": torch.tensor(4.0)}
        ),
    ),
    "OFT": (
        is_attention,
        lambda m, _: {"oft_blocks": torch.randn(4, m // 4, m // 4) / 16, "alpha": torch.tensor(1.0)},
    ),
}


def lora(unet, kind="LoRA"):
    """Changes the UNet and nothing else, so an engine that ignores it gives the plain picture."""
    changes, tensors = KINDS[kind]
    return {
        f"lora_unet_{name.replace('.', '_')}.{part}": tensor
        for name, layer in unet.named_modules()
        if changes(name)
        for part, tensor in tensors(*layer.weight.shape).items()
    }


def named(layer, tensors):
    return {f"{layer}.{part}": tensor for part, tensor in tensors.items()}


def with_text_encoder(weights, width):
    return weights | named("lora_te_text_model_encoder_layers_0_mlp_fc2", low_rank(width, width))


def with_a_stray_layer(weights):
    return weights | named("lora_unet_input_blocks_40_1_proj_in", low_rank(8, 8))


def hypernetwork(width):
    def layer():
        return torch.nn.ModuleDict({"linear": torch.nn.Sequential(torch.nn.Linear(width, width))})

    return {"layer_structure": [1, 1], width: (dict(layer().state_dict()), dict(layer().state_dict()))}


def convolutions(shapes, gain=1.0):
    weights = {}
    for name, shape in shapes.items():
        weights |= {f"{name}.weight": gain * factor(*shape), f"{name}.bias": torch.zeros(shape[0])}
    return weights


def t2i_adapter(width, patch_side=8):
    """SD 1.x's reads the picture in patches of 8 pixels, and SDXL's in patches of 16."""
    shapes, previous = {"conv_in": (width, 3 * patch_side**2, 3, 3)}, width
    for index, channels in enumerate(width * each for each in (1, 1, 2, 2, 4, 4, 4, 4)):
        if channels != previous:
            shapes[f"body.{index}.in_conv"] = (channels, previous, 1, 1)
        shapes[f"body.{index}.block1"] = (channels, channels, 3, 3)
        shapes[f"body.{index}.block2"] = (channels, channels, 1, 1)
        previous = channels
    return convolutions(shapes)


def controlnet(unet_weights):
    """The encoder of a UNet with these weights, and the layers that a ControlNet adds."""
    weights = {name: x for name, x in unet_weights.items() if not name.startswith("out")}
    first_layers = (".0.weight", ".0.op.weight", ".0.in_layers.2.weight")
    widths = [
        len(weights[name])
        for index in range(12)
        for name in (f"input_blocks.{index}{ending}" for ending in first_layers)
        if name in weights
    ]
    outputs = {f"zero_convs.{index}.0": (width, width, 1, 1) for index, width in enumerate(widths)}
    outputs["middle_block_out.0"] = (widths[-1], widths[-1], 1, 1)
    hint = itertools.pairwise((3, 16, 16, 32, 32, 96, 96, 256, widths[0]))
    encoder = {
        f"input_hint_block.{2 * index}": (after, before, 3, 3) for index, (before, after) in enumerate(hint)
    }
    weights |= convolutions(outputs, gain=0.5) | convolutions(encoder, gain=1.8)
    return {f"control_model.{name}": x for name, x in weights.items()}
