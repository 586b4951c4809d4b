"""Parses a tensor's name in a LoRA file into its component, its layer and its factor."""

import re
from typing import NamedTuple

DENOISER = "denoiser"
"""The component that stands for a UNet or a transformer. Text encoders have diffusers' names."""

_DENOISER_PREFIX = re.compile(
    r"^((lora_unet_(?=_(?!orig_mod))"  # Wan Fun's LoRAs have two underscores there
    r"|lora_unet|lycoris|unet|base_model[._]model|(model\.)?diffusion_model|_orig_mod)[._])+"
)
_TEXT_PREFIXES = {
    "text_encoder": r"lora_te1?[._]|text_encoder\.|(?=text_model\.)",
    "text_encoder_2": r"lora_te2[._]|text_encoder_2\.",
    # These are T5's tensors and bundled embeddings, which are never merged.
    "other text": r"lora_te\d[._]|text_encoder|bundle_emb\.|emb_params$|clip_[lg]$",
}
_ADAPTER_NAME = r"(\.(?!bias$)[^.]+)?(\.weight)?"  # a live PEFT model has one, and a saved one has none
_ENDINGS = {
    "down": rf"\.lora_A{_ADAPTER_NAME}|[._]lora(_linear_layer|_layer)?[._]down\.weight",
    "up": rf"\.lora_B{_ADAPTER_NAME}|[._]lora(_linear_layer|_layer)?[._]up\.weight",
    "up_bias": r"\.lora_B(\.[^.]+)?\.bias",
    "mid": r"\.lora_mid\.weight",
    "magnitude": rf"\.lora_magnitude_vector{_ADAPTER_NAME}",
}
LINEAR1_QKV = "linear1_qkv"
"""Stands for the rows of `linear1`, in Flux's single blocks, that give the queries, keys and values."""
_XLABS_LAYERS = {
    "qkv_lora1": "img_attn.qkv",
    "proj_lora1": "img_attn.proj",
    "qkv_lora2": "txt_attn.qkv",
    "proj_lora2": "txt_attn.proj",
    "qkv_lora": LINEAR1_QKV,
    "proj_lora": "linear2",
}
"""XLabs' LoRAs for Flux belong to a block's processor. Each adds to the result of one of its layers."""
_XLABS_KEY = re.compile(rf"(.*_blocks\.\d+)\.({'|'.join(_XLABS_LAYERS)})\.(down|up)\.weight")


class Key(NamedTuple):
    component: str
    layer: str
    """The layer's name as the file spells it, without the component's prefix."""
    factor: str
    """The tensor's role in its layer, such as "down", "up" or "alpha". LyCORIS' factors keep their names."""


def parse_key(key: str) -> Key:
    component, name = DENOISER, _DENOISER_PREFIX.sub("", key)
    for candidate, prefix in _TEXT_PREFIXES.items():
        if match := re.match(rf"(base_model\.model\.)?({prefix})", key):
            component, name = candidate, key[match.end() :]
            break
    name = name.replace(".processor.", ".")
    if match := _XLABS_KEY.fullmatch(name):
        return Key(component, f"{match[1]}.{_XLABS_LAYERS[match[2]]}", match[3])
    for factor, ending in _ENDINGS.items():
        if match := re.search(f"({ending})$", name):
            layer = name[: match.start()]
            # Old releases of diffusers named the projections after their attention processors.
            layer = re.sub(r"self_attn\.to_(q|k|v|out)$", r"self_attn.\1_proj", layer)
            return Key(component, re.sub(r"\.to_out$", ".to_out.0", layer), factor)
    # LightX2V has a name of its own for the difference of a modulation table in Wan.
    layer, _, factor = re.sub(r"\.diff_m$", ".modulation.diff", name).rpartition(".")
    return Key(component, layer, factor)


def flat(layer: str) -> str:
    """Returns kohya's spelling of a name. It cannot be turned back, so names are compared in this form."""
    return layer.replace(".", "_")
