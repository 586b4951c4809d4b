"""Writes small models with seeded random weights from ComfyUI's own classes, and has ComfyUI accept them.

ComfyUI picks a family from a table of real widths, and builds text encoders and VAEs at fixed sizes. This
changes those sizes in memory only. Its own loaders then read the files.
"""

import functools
import itertools
import json
import zlib
from pathlib import Path

import comfy.cldm.cldm
import comfy.clip_model
import comfy.controlnet
import comfy.ldm.anima.model
import comfy.ldm.flux.controlnet
import comfy.model_detection
import comfy.ops
import comfy.quant_ops
import comfy.sd
import comfy.supported_models as table
import comfy.t2i_adapter.adapter
import folder_paths
import torch
from comfy.ldm.models.autoencoder import AutoencoderKL
from comfy.ldm.modules.diffusionmodules import model as vae_code
from safetensors.torch import save_file

IMAGE_WIDTH = 16
CLIP = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2}
VAE = {"ch": 32, "ch_mult": [1, 1, 1, 1], "num_res_blocks": 1}
_UNET = {
    "image_size": 32, "in_channels": 4, "out_channels": 4, "model_channels": 32, "legacy": False,
    "use_spatial_transformer": True, "use_temporal_attention": False, "use_temporal_resblock": False,
}  # fmt: skip
UNETS = {
    "sd1": _UNET
    | {"context_dim": 32, "channel_mult": [1, 2, 4, 4], "num_res_blocks": [2] * 4, "adm_in_channels": None}
    | {"transformer_depth": [1] * 6 + [0] * 2, "transformer_depth_output": [1] * 9 + [0] * 3}
    | {"transformer_depth_middle": 1, "use_linear_in_transformer": False},
    "sdxl": _UNET
    | {"context_dim": 64, "channel_mult": [1, 2, 4], "num_res_blocks": [2] * 3, "num_classes": "sequential"}
    | {"transformer_depth": [0, 0, 1, 1, 2, 2], "transformer_depth_output": [0] * 3 + [1] * 3 + [2] * 3}
    | {"transformer_depth_middle": 2, "use_linear_in_transformer": True, "adm_in_channels": 32 + 6 * 256},
}
_SD3 = {
    "in_channels": 16, "patch_size": 2, "depth": 3, "input_size": None, "adm_in_channels": 32,
    "num_patches": 48**2, "pos_embed_max_size": 48, "pos_embed_scaling_factor": None, "qk_norm": "rms",
    "context_embedder_config": { "target": "torch.nn.Linear",
    "params": {"in_features": 48, "out_features": 192}, },
}  # fmt: skip
_FLUX = {
    "image_model": "flux", "hidden_size": 256, "num_heads": 2, "depth": 2, "depth_single_blocks": 2,
    "in_channels": 16, "out_channels": 16, "patch_size": 2, "context_in_dim": 48, "vec_in_dim": 32,
    "axes_dim": [16, 56, 56], "theta": 10_000, "txt_ids_dims": [], "mlp_ratio": 4.0, "qkv_bias": True,
    "guidance_embed": True,
}  # fmt: skip
_FLUX2 = _FLUX | {
    "image_model": "flux2", "in_channels": 128, "out_channels": 128, "patch_size": 1, "vec_in_dim": None,
    "axes_dim": [32] * 4, "mlp_ratio": 3.0, "qkv_bias": False, "ops_bias": False, "guidance_embed": False,
    "global_modulation": True, "mlp_silu_act": True,
}  # fmt: skip
_Z_IMAGE = {
    "image_model": "lumina2", "dim": 1024, "n_heads": 8, "n_kv_heads": 8, "n_layers": 2, "qk_norm": True,
    "in_channels": 16, "cap_feat_dim": 48, "axes_dims": [32, 48, 48], "axes_lens": [1536, 512, 512],
    "rope_theta": 256.0, "ffn_dim_multiplier": 8 / 3, "z_image_modulation": True, "time_scale": 1000.0,
    "pad_tokens_multiple": 32, "n_refiner_layers": 1,
}  # fmt: skip
_ANIMA = {
    "image_model": "anima", "model_channels": 256, "num_heads": 2, "num_blocks": 2, "in_channels": 16,
    "out_channels": 16, "max_img_h": 240, "max_img_w": 240, "max_frames": 128, "patch_spatial": 2,
    "patch_temporal": 1, "pos_emb_cls": "rope3d", "use_adaln_lora": True,
}  # fmt: skip
_WAN = {
    "image_model": "wan2.1", "model_type": "t2v", "dim": 256, "ffn_dim": 512, "num_heads": 2, "num_layers": 2,
}  # fmt: skip
TRANSFORMERS = {
    "sd3": (table.SD3, _SD3),
    "flux": (table.Flux, _FLUX),
    "flux2": (table.Flux2, _FLUX2),
    "z_image": (table.ZImage, _Z_IMAGE),
    "anima": (table.Anima, _ANIMA),
    "wan": (table.WAN21_T2V, _WAN),
    "wan_i2v": (table.WAN21_I2V, _WAN | {"model_type": "i2v", "in_dim": 36}),
    "wan22": (table.WAN22_T2V, _WAN | {"in_dim": 48, "out_dim": 48}),
}
FAMILIES = {"sd1": (table.SD15, UNETS["sd1"]), "sdxl": (table.SDXL, UNETS["sdxl"]), **TRANSFORMERS}
_CONVROT = {"convrot": True, "convrot_groupsize": 256}
_FORMS = {
    "fp8": ("TensorCoreFP8E4M3Layout", {"format": "float8_e4m3fn"}, {"scale": "recalculate"}),
    "int8": (
        "TensorWiseINT8Layout",
        {"format": "int8_tensorwise", **_CONVROT},
        {"per_channel": True, **_CONVROT},
    ),
    "e5m2": ("TensorCoreFP8E5M2Layout", {"format": "float8_e5m2"}, {"scale": "recalculate"}),
}


def shrink():
    for name in UNETS:
        family, layout = FAMILIES[name]
        family.unet_config = {key: layout[key] for key in family.unet_config}
    _before(comfy.clip_model.CLIPTextModel, lambda config, *rest: ((config | CLIP, *rest), {}))
    for half in (vae_code.Encoder, vae_code.Decoder):
        _before(half, lambda **layout: ((), layout | VAE))
    adapter = {"source_dim": 32, "target_dim": 32, "model_dim": 32, "num_layers": 1, "num_heads": 2}
    _before(comfy.ldm.anima.model.LLMAdapter, lambda **given: ((), given | adapter))
    table.ZImage.unet_config = table.ZImage.unet_config | {"dim": _Z_IMAGE["dim"]}
    detect = comfy.model_detection.detect_unet_config

    def with_small_sizes(*args, **kwargs):
        """ComfyUI knows the head counts of these two only by their real widths."""
        config = detect(*args, **kwargs)
        return config and config | {"lumina2": _Z_IMAGE, "anima": _ANIMA}.get(config.get("image_model"), {})

    comfy.model_detection.detect_unet_config = with_small_sizes


def _before(kind, change):
    original = kind.__init__

    def init(self, *args, **kwargs):
        args, kwargs = change(*args, **kwargs)
        original(self, *args, **kwargs)

    kind.__init__ = init


def drawn(shapes, seed=""):
    """Values that keep activations near unit size, so that every layer shows in the picture."""

    def draw(name, shape):
        noise = torch.randn(
            shape, generator=torch.Generator().manual_seed(zlib.crc32((seed + name).encode()))
        )
        if len(shape) > 1:
            return noise / torch.Size(shape[1:]).numel() ** 0.5
        is_of_a_query = any(x in name for x in ("query_norm", "q_norm", "norm_q", "ln_q"))
        return 0.1 * noise + (3 if is_of_a_query else not name.endswith("bias"))  # flat attention hides RoPE

    return {name: draw(name, tuple(getattr(x, "shape", x))) for name, x in shapes.items()}


def prefixed(prefix, tensors):
    return {prefix + name: x for name, x in tensors.items()}


@functools.cache
def config_of(family):
    kind, layout = FAMILIES[family]
    config = kind(dict(layout))
    config.set_inference_dtype(torch.float32, None)
    return config


def denoiser(family):
    """Anima's tables for RoPE are buffers, which its file leaves out."""
    tensors = config_of(family).get_model({}, device="meta").diffusion_model.state_dict()
    return drawn({name: x for name, x in tensors.items() if not name.startswith("pos_embedder.")})


def diffusion_model(name):
    """A name such as "flux-int8" has its blocks' linear layers quantised, by ComfyUI's own code."""
    family, _, form = name.partition("-")
    tensors = denoiser(family)
    for key, x in list(tensors.items()) if form else ():
        if x.ndim == 2 and "blocks." in key and key.endswith(".weight"):
            layout, settings, options = _FORMS[form]
            tensors |= comfy.quant_ops.QuantizedTensor.from_float(x, layout, **options).state_dict(key)
            described = torch.tensor(list(json.dumps(settings).encode()), dtype=torch.uint8)
            tensors[f"{key.removesuffix('weight')}comfy_quant"] = described
    return tensors


def checkpoint(family):
    config = config_of(family)
    layout = {"z_channels": 4, "double_z": True, "in_channels": 3, "out_ch": 3, "resolution": 256}
    vae = drawn(AutoencoderKL(ddconfig=layout | {"attn_resolutions": []}, embed_dim=4).state_dict())
    vae["decoder.conv_out.weight"] *= 0.6  # keeps pixels off black and white
    clip = drawn(config.clip_target().clip().state_dict())
    return (
        prefixed("model.diffusion_model.", denoiser(family))
        | prefixed("first_stage_model.", vae)
        | config.process_clip_state_dict_for_saving(clip)
    )


def lora(family):
    tensors = {}
    for name, x in denoiser(family).items():
        if x.ndim == 2 and name.endswith(".weight") and any(part in name for part in ("att", "blocks")):
            layer = f"diffusion_model.{name.removesuffix('.weight')}"
            factors = drawn(
                {f"{layer}.lora_down.weight": (4, x.shape[1]), f"{layer}.lora_up.weight": (len(x), 4)}
            )
            tensors |= {key: factor * 0.6 for key, factor in factors.items()}
    return tensors


def union():
    """ComfyUI builds a Union's own layers 320 wide, and reads one only under diffusers' names."""
    code = comfy.cldm.cldm.ControlNet.__init__.__code__
    comfy.cldm.cldm.ControlNet.__init__.__code__ = code.replace(
        co_consts=tuple(32 if x == 320 else x for x in code.co_consts)
    )
    model = _controlnet("sdxl", union_controlnet_num_control_type=6, dtype=torch.float32)
    return comfy.controlnet.ControlNet(model, load_device=torch.device("cpu"))


def controlnet(family):
    if family == "adapter":
        layout = {"channels": [32, 64, 128, 128], "nums_rb": 2, "ksize": 1, "sk": True, "use_conv": False}
        return drawn(comfy.t2i_adapter.adapter.Adapter(cin=192, xl=False, **layout).state_dict())
    if family == "control_lora":
        own = {key: x for key, x in _controlnet("sd1").state_dict().items() if key not in denoiser("sd1")}
        factors = drawn({"time_embed.2.up": (128, 4), "time_embed.2.down": (4, 128)})
        return own | factors | {"lora_controlnet": torch.zeros(0)}
    if family == "flux":
        layout = {**_FLUX, "depth_single_blocks": 0, "operations": comfy.ops.manual_cast}
        tensors = drawn(comfy.ldm.flux.controlnet.ControlNetFlux(**layout).state_dict(), "control")
        return {key.replace("_norm.weight", "_norm.scale"): x for key, x in tensors.items()}
    return prefixed("control_model.", _controlnet(family).state_dict())


def _controlnet(family, **others):
    layout = {name: x for name, x in config_of(family).unet_config.items() if name != "out_channels"}
    model = comfy.cldm.cldm.ControlNet(**layout | others, hint_channels=3)
    gains, tensors = {"input_hint_block": 1.8, "zero_convs": 0.5}, drawn(model.state_dict(), "control")
    model.load_state_dict({name: x * gains.get(name.partition(".")[0], 1) for name, x in tensors.items()})
    return model


def ip_adapter(family):
    """Its layers are numbered through the input blocks, the output blocks and then the middle block."""
    keys = {name: x for name, x in denoiser(family).items() if name.endswith("attn2.to_k.weight")}
    ordered = [
        x for part in ("input", "output", "middle") for name, x in keys.items() if name.startswith(part)
    ]
    width = ordered[0].shape[1]
    shapes = {
        f"ip_adapter.{2 * index + 1}.to_{part}_ip.weight": x
        for (index, x), part in itertools.product(enumerate(ordered), "kv")
    }
    shapes |= {"image_proj.proj.weight": (4 * width, IMAGE_WIDTH), "image_proj.proj.bias": (4 * width,)}
    return drawn(shapes | {"image_proj.norm.weight": (width,), "image_proj.norm.bias": (width,)})


WRITERS = {
    "checkpoints": checkpoint,
    "diffusion_models": diffusion_model,
    "loras": lora,
    "controlnet": controlnet,
    "ipadapter": ip_adapter,
}


@torch.no_grad()
def write(name):
    """`name` is a folder of ComfyUI's models and a family, as in "loras/sd1"."""
    folder, family = name.split("/")
    path = Path(folder_paths.models_dir, f"{name}.safetensors")
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        tensors = WRITERS[folder](family)
        save_file({key: x.contiguous().clone() for key, x in tensors.items()}, path)
        folder_paths.filename_list_cache.clear()
