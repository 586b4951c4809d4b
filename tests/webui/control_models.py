"""The rarer control models, made from the small ControlNets that `small_models.py` writes."""

import itertools

import torch
from safetensors.torch import load_file, save_file

from tests.webui.small_extras import RANK, convolutions, factor

WIDTH = 32
PROMAX_TASKS = 8


def write(models_dir, folder):
    torch.manual_seed(0)
    sd15, xl = (
        {
            name.removeprefix("control_model."): x
            for name, x in load_file(models_dir / "ControlNet" / f"canny_{family}.safetensors").items()
        }
        for family in ("sd15", "xl")
    )
    folder.mkdir()
    for name, tensors in {
        "union_xl": xl | union_layers(),
        "small_xl": without_attention(xl),
        "control_lora_sd15": control_lora(sd15),
        "light_sd15": light_adapter(),
    }.items():
        save_file(tensors, folder / f"{name}.safetensors")


def union_layers():
    shapes = {
        "control_add_embedding.linear_1": (4 * WIDTH, 256 * PROMAX_TASKS),
        "control_add_embedding.linear_2": (4 * WIDTH, 4 * WIDTH),
        "spatial_ch_projs": (WIDTH, WIDTH),
        "transformer_layes.0.attn.in_proj": (3 * WIDTH, WIDTH),
        "transformer_layes.0.attn.out_proj": (WIDTH, WIDTH),
        "transformer_layes.0.mlp.c_fc": (4 * WIDTH, WIDTH),
        "transformer_layes.0.mlp.c_proj": (WIDTH, 4 * WIDTH),
    }
    embedding = convolutions({name: shapes.pop(name) for name in list(shapes)[:2]}, gain=3)
    return embedding | convolutions(shapes) | {"task_embedding": torch.randn(PROMAX_TASKS, WIDTH) / 2}


def without_attention(controlnet):
    """Of its transformers, SDXL's small ControlNet keeps only the middle one's norm and projections."""

    def is_dropped(name):
        path = name.split(".")
        return "transformer_blocks" in path or (path[0] == "input_blocks" and path[2] == "1")

    return {name: x for name, x in controlnet.items() if not is_dropped(name)}


def control_lora(controlnet):
    """Some layers have neither a weight nor factors, and so use the UNet's weight as it is."""
    tensors = {"lora_controlnet": torch.zeros(0)}
    for name, x in controlnet.items():
        layer = name.removesuffix(".weight")
        if x.ndim == 1 or name.startswith(("input_hint_block", "zero_convs", "middle_block_out")):
            tensors[name] = x
        elif not layer.endswith("to_v"):
            tensors[f"{layer}.down"] = factor(RANK, *x.shape[1:])
            tensors[f"{layer}.up"] = factor(len(x), RANK, *[1] * (x.ndim - 2)) / 2
    return tensors


def light_adapter():
    shapes = {}
    for level, (before, after) in enumerate(
        itertools.pairwise((192, WIDTH, 2 * WIDTH, 4 * WIDTH, 4 * WIDTH))
    ):
        inner = after // 4
        shapes[f"body.{level}.in_conv"] = (inner, before, 1, 1)
        shapes |= {f"body.{level}.body.{i}.block{j}": (inner, inner, 3, 3) for i in range(4) for j in (1, 2)}
        shapes[f"body.{level}.out_conv"] = (after, inner, 1, 1)
    return convolutions(shapes, gain=0.8)
