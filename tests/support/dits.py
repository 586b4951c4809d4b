"""Small seeded models of Z-Image, Anima and Wan, and their tensors under the names of single files."""

import re
from types import ModuleType, SimpleNamespace

import torch
from diffusers import CosmosTransformer3DModel, WanTransformer3DModel, ZImageTransformer2DModel
from diffusers.models.transformers import transformer_cosmos
from diffusers.pipelines.wan import pipeline_wan_i2v

from tests.support.parts import T5_WIDTH, seeded

TEXT_WIDTH = 24
IMAGE_WIDTH = 20
"""The width of the CLIP tokens that Wan 2.1 reads for image to video."""
FULL_HEADS = {
    "z_image": {"dim": 256, "axes_dims": [32, 48, 48]},
    "anima": {"attention_head_dim": 128},
    "wan": {"attention_head_dim": 128},
}
"""The config changes that give the released models' head width, which a single file does not state."""


def z_image(seed=0, **changes):
    config = {
        "dim": 48,
        "n_layers": 3,
        "n_refiner_layers": 1,
        "n_heads": 2,
        "n_kv_heads": 2,
        "cap_feat_dim": TEXT_WIDTH,
        "axes_dims": [12, 6, 6],
    }
    return seeded(lambda: ZImageTransformer2DModel(**config | changes), seed)


def anima(seed=0, **changes):
    _stand_in_for_torchvision()
    config = {
        "num_attention_heads": 2,
        "attention_head_dim": 16,
        "num_layers": 2,
        "mlp_ratio": 2,
        "text_embed_dim": TEXT_WIDTH,
        "adaln_lora_dim": 8,
        "rope_scale": (1.0, 4.0, 4.0),
        "extra_pos_embed_type": None,
    }
    return seeded(lambda: CosmosTransformer3DModel(**config | changes), seed)


def wan(seed=0, **changes):
    config = {
        "num_attention_heads": 2,
        "attention_head_dim": 16,
        "text_dim": T5_WIDTH,
        "ffn_dim": 40,
        "num_layers": 2,
    }
    return seeded(lambda: WanTransformer3DModel(**config | changes), seed)


def wan_with_clip(seed=0, **changes):
    width = 2 * changes.get("attention_head_dim", 16)
    return wan(seed, **{"in_channels": 36, "image_dim": IMAGE_WIDTH, "added_kv_proj_dim": width} | changes)


def z_image_file(model):
    tensors = dict(model.state_dict())
    for name in [name for name in tensors if name.endswith("to_q.weight")]:
        joined = [tensors.pop(name.replace("to_q", f"to_{part}")) for part in "qkv"]
        tensors[name.replace("to_q", "qkv")] = torch.cat(joined)
    return _renamed(tensors, {r"all_(\w+)\.2-1": r"\1", "to_out.0": "out", r"norm_([qk])": r"\1_norm"})


def anima_file(model):
    rules = {
        "^transformer_": "",
        r"time_embed\.t_embedder": "t_embedder.1",
        r"time_embed\.norm": "t_embedding_norm",
        r"patch_embed\.proj": "x_embedder.proj.1",
        r"norm_out\.linear_": "final_layer.adaln_modulation.",
        "proj_out": "final_layer.linear",
        r"norm1\.linear_": "adaln_modulation_self_attn.",
        r"norm2\.linear_": "adaln_modulation_cross_attn.",
        r"norm3\.linear_": "adaln_modulation_mlp.",
        "attn1": "self_attn",
        "attn2": "cross_attn",
        r"to_out\.0": "output_proj",
        "to_([qkv])": r"\1_proj",
        "norm_([qk])": r"\1_norm",
        r"ff\.net\.0\.proj": "mlp.layer1",
        r"ff\.net\.2": "mlp.layer2",
        "^": "net.",
    }
    return _renamed(model.state_dict(), rules)


def wan_file(model):
    rules = {
        r"condition_embedder\.(time|text)_embedder\.linear_1": r"\1_embedding.0",
        r"condition_embedder\.(time|text)_embedder\.linear_2": r"\1_embedding.2",
        r"condition_embedder\.time_proj": "time_projection.1",
        r"condition_embedder\.image_embedder": "img_emb",
        r"img_emb\.norm1": "img_emb.proj.0",
        r"img_emb\.ff\.net\.0\.proj": "img_emb.proj.1",
        r"img_emb\.ff\.net\.2": "img_emb.proj.3",
        r"img_emb\.norm2": "img_emb.proj.4",
        "pos_embed": "emb_pos",
        "^scale_shift_table": "head.modulation",
        "scale_shift_table": "modulation",
        "proj_out": "head.head",
        "attn1": "self_attn",
        "attn2": "cross_attn",
        r"to_out\.0": "o",
        "to_([qkv])": r"\1",
        "add_([kv])_proj": r"\1_img",
        "norm_added_k": "norm_k_img",
        r"ffn\.net\.0\.proj": "ffn.0",
        r"ffn\.net\.2": "ffn.2",
        "norm2": "norm3",
    }
    return _renamed(model.state_dict(), rules)


def _renamed(tensors, rules):
    def new(name):
        for pattern, replacement in rules.items():
            name = re.sub(pattern, replacement, name)
        return name

    return {new(name): x for name, x in tensors.items()}


def stand_in_for_ftfy():
    """diffusers cleans the prompt of image to video with ftfy, which the tests do not install."""
    vars(pipeline_wan_i2v).setdefault("ftfy", SimpleNamespace(fix_text=str))


def _stand_in_for_torchvision():
    """diffusers resizes the padding mask with torchvision, which the tests do not install."""
    if hasattr(transformer_cosmos, "transforms"):
        return
    transforms = transformer_cosmos.transforms = ModuleType("transforms")
    transforms.InterpolationMode = SimpleNamespace(NEAREST="nearest")
    transforms.functional = SimpleNamespace(
        resize=lambda x, size, interpolation: torch.nn.functional.interpolate(x, size, mode=interpolation)
    )
