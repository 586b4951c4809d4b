"""Flux's tensors under Black Forest Labs' names, made from a diffusers model without our own name tables."""

import re

import torch

from tests.support import parts

_NAMES = {
    r"^x_embedder": "img_in",
    r"^context_embedder": "txt_in",
    r"^time_\w+\.timestep_embedder": "time_in",
    r"^time_\w+\.guidance_embedder": "guidance_in",
    r"^time_\w+\.text_embedder": "vector_in",
    r"_in\.linear_1": "_in.in_layer",
    r"_in\.linear_2": "_in.out_layer",
    r"^norm_out\.linear": "final_layer.adaLN_modulation.1",
    r"^proj_out": "final_layer.linear",
    r"^single_transformer_blocks(\.\d+)\.attn\.norm_": r"single_blocks\1.norm.",
    r"^single_transformer_blocks(\.\d+)\.(attn\.to_[qkv]\w*|proj_mlp)": r"single_blocks\1.linear1",
    r"^single_transformer_blocks(\.\d+)\.(attn\.to_out|proj_out)": r"single_blocks\1.linear2",
    r"^single_transformer_blocks(\.\d+)\.norm\.": r"single_blocks\1.modulation.",
    r"^transformer_blocks": "double_blocks",
    r"\.attn\.to_[qkv]": ".img_attn.qkv",
    r"\.attn\.add_[qkv]_proj": ".txt_attn.qkv",
    r"\.attn\.to_out\.0": ".img_attn.proj",
    r"\.attn\.to_add_out": ".txt_attn.proj",
    r"\.attn\.norm_added_": ".txt_attn.norm.",
    r"\.attn\.norm_": ".img_attn.norm.",
    r"\.q\.weight": ".query_norm.scale",
    r"\.k\.weight": ".key_norm.scale",
    r"\.norm1_context": ".txt_mod",
    r"\.norm1": ".img_mod",
    r"\.ff_context": ".txt_mlp",
    r"\.ff": ".img_mlp",
    r"\.(net\.0\.proj|linear_in)": ".0",
    r"\.(net\.2|linear_out)": ".2",
    r"(mod|modulation\w*)\.linear": r"\1.lin",
}


def with_full_heads(version, **changes):
    """A single file does not state RoPE's axes, so its model has the released ones."""
    build, axes = {1: (parts.flux, (16, 56, 56)), 2: (parts.flux2, (32,) * 4)}[version]
    sizes = {"attention_head_dim": 128, "num_attention_heads": 1, "num_layers": 1, "num_single_layers": 2}
    return build(**sizes | changes, axes_dims_rope=axes)


def original_tensors(tensors):
    """Takes a model's `state_dict()`."""
    rows = {}
    for name in sorted(tensors, key=_place_in_a_fused_layer):
        x = torch.cat(tensors[name].chunk(2)[::-1]) if name.startswith("norm_out") else tensors[name]
        for pattern, replacement in _NAMES.items():
            name = re.sub(pattern, replacement, name)
        rows.setdefault(name, []).append(x)
    return {name: torch.cat(each) for name, each in rows.items()}


def _place_in_a_fused_layer(name):
    match = re.search(r"(?:to|add)_([qkv])[._]", name)
    return "qkv".index(match[1]) if match else 3
