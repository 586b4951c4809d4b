"""Small random IP-Adapters of every kind, as the files that `load_ip_adapter` reads."""

import torch
from torch import nn

from tests.support.models import CONTEXT_WIDTH

EMBEDDING_WIDTH = 8
_HEAD_WIDTH = 64


def _norm(width=CONTEXT_WIDTH):
    return nn.LayerNorm(width)


def _matrix(inputs, outputs):
    return nn.Linear(inputs, outputs, bias=False)


def _plain():
    return nn.ModuleDict(
        {"proj": nn.Linear(EMBEDDING_WIDTH, 4 * CONTEXT_WIDTH), "norm": _norm()}
    ).state_dict()


def _face_id():
    inner = 2 * EMBEDDING_WIDTH
    layers = nn.Linear(EMBEDDING_WIDTH, inner), nn.GELU(), nn.Linear(inner, 4 * CONTEXT_WIDTH)
    return nn.ModuleDict({"proj": nn.Sequential(*layers), "norm": _norm()}).state_dict()


def _plus(width=16):
    def block():
        attention = {
            "norm1": _norm(width),
            "norm2": _norm(width),
            "to_q": _matrix(width, _HEAD_WIDTH),
            "to_kv": _matrix(width, 2 * _HEAD_WIDTH),
            "to_out": _matrix(_HEAD_WIDTH, width),
        }
        feed_forward = _norm(width), _matrix(width, 4 * width), nn.GELU(), _matrix(4 * width, width)
        return nn.ModuleList([nn.ModuleDict(attention), nn.Sequential(*feed_forward)])

    resampler = {
        "proj_in": nn.Linear(EMBEDDING_WIDTH, width),
        "layers": nn.ModuleList(block() for _ in range(4)),
        "proj_out": nn.Linear(width, CONTEXT_WIDTH),
        "norm_out": _norm(),
    }
    return {"latents": torch.randn(1, 16, width), **nn.ModuleDict(resampler).state_dict()}


_PROJECTIONS = {"plain": _plain, "Plus": _plus, "FaceID": _face_id}


def _file(unet, kind):
    layers = {}
    for number, name in enumerate(unet.attn_processors):
        attention = unet.get_submodule(name.removesuffix(".processor"))
        if attention.is_cross_attention:
            layers |= {
                f"{number}.to_{x}_ip.weight": torch.randn(attention.to_k.weight.shape) / 2 for x in "kv"
            }
        for part in ("q", "k", "v", "out") * (kind == "FaceID"):
            outputs, inputs = attention.get_submodule(
                "to_out.0" if part == "out" else f"to_{part}"
            ).weight.shape
            layers[f"{number}.to_{part}_lora.down.weight"] = torch.randn(2, inputs) / 4
            layers[f"{number}.to_{part}_lora.up.weight"] = torch.randn(outputs, 2) / 4
    return {"image_proj": _PROJECTIONS[kind](), "ip_adapter": layers}


def load(pipe, *kinds):
    torch.manual_seed(1)
    files, names = [_file(pipe.unet, kind) for kind in kinds], [""] * len(kinds)
    pipe.load_ip_adapter(files, names, names, image_encoder_folder=None)
    return pipe


def embeds(*kinds, images=1, seed=0):
    """The arguments of a job with guidance."""
    generator = torch.Generator().manual_seed(seed)
    shapes = [(2, images, *[5] * (kind == "Plus"), EMBEDDING_WIDTH) for kind in kinds]
    return {"ip_adapter_image_embeds": [torch.randn(shape, generator=generator) for shape in shapes]}
