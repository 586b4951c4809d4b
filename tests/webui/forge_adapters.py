"""Writes small random IP-Adapters for the test checkpoints, in the layouts that Forge tells apart."""

import torch
from safetensors.torch import save_file

EMBEDDING_WIDTH = 32  # That of the encoder in `image_encoder`.
SD1_WIDTH = 48
SDXL_WIDTH = 2048  # Forge knows an adapter for SDXL by this width.

# The width of each cross-attention by its number: input blocks first, then output blocks, then the middle.
SD1_LAYERS = dict(enumerate([32, 32, 64, 64, 128, 128, *[128] * 3, *[64] * 3, *[32] * 3, 128]))
# The real SDXL has ten transformer blocks where the test checkpoint has two, and two where that has one.
SDXL_LAYERS = dict.fromkeys((0, 2, 54, 56, 58), 64) | {
    first + index: 128 for first in (4, 14, 24, 34, 44, 60) for index in range(2)
}


def linear(name, rows, columns, bias=True):
    weight = {f"{name}.weight": torch.randn(rows, columns) / columns**0.5}
    return weight | ({f"{name}.bias": torch.randn(rows) / 4} if bias else {})


def norm(name, width):
    return {f"{name}.weight": torch.ones(width), f"{name}.bias": torch.zeros(width)}


def plain(width):
    return linear("proj", 4 * width, EMBEDDING_WIDTH) | norm("norm", width)


def plus(width):
    weights = {"latents": torch.randn(1, 16, width)} | norm("norm_out", width)
    weights |= linear("proj_in", width, EMBEDDING_WIDTH) | linear("proj_out", width, width)
    shapes = {"0.to_q": (768, width), "0.to_kv": (1536, width), "0.to_out": (width, 768)}
    shapes |= {"1.1": (4 * width, width), "1.3": (width, 4 * width)}
    for layer in range(4):
        for name, shape in shapes.items():
            weights |= linear(f"layers.{layer}.{name}", *shape, bias=False)
        for name in ("0.norm1", "0.norm2", "1.0"):
            weights |= norm(f"layers.{layer}.{name}", width)
    return weights


def face_id(width):
    return linear("proj.0", 1024, 512) | linear("proj.2", 4 * width, 1024) | norm("norm", width)


def write_adapters(folder):
    torch.manual_seed(0)
    for name, projection, width, layers in (
        ("ip-adapter", plain, SD1_WIDTH, SD1_LAYERS),
        ("ip-adapter-plus", plus, SD1_WIDTH, SD1_LAYERS),
        ("ip-adapter-faceid", face_id, SD1_WIDTH, SD1_LAYERS),
        ("ip-adapter-xl", plain, SDXL_WIDTH, SDXL_LAYERS),
    ):
        weights = {f"image_proj.{key}": x for key, x in projection(width).items()}
        for number, channels in layers.items():
            for part in "kv":
                weights |= linear(f"ip_adapter.{2 * number + 1}.to_{part}_ip", channels, width, bias=False)
        if projection is face_id:  # Forge knows it by its LoRA, which users load as a file of its own.
            weights |= linear("ip_adapter.0.to_q_lora.down", 4, 32, bias=False)
        save_file({key: x.half() for key, x in weights.items()}, folder / f"{name}.safetensors")
