"""Small transformers, quantised and run by comfy-kitchen, the reference code of these formats' makers."""

import json

import torch
from safetensors.torch import save_file

from sd_engines._models.model import random_model
from sd_engines._models.sd3 import SD3
from sd_engines._runtime.reference import library_module

ARCHITECTURE = SD3(width=256, depth=2, heads=4, table_side=16, context_width=64, label_width=32)
LAYOUTS = {
    "convrot": ("TensorWiseINT8Layout", {"per_channel": True, "convrot": True}),
    "convrot-64": ("TensorWiseINT8Layout", {"per_channel": True, "convrot": True, "convrot_groupsize": 64}),
    "int8": ("TensorWiseINT8Layout", {}),
    "fp8": ("TensorCoreFP8Layout", {}),
}


def transformer():
    return library_module(random_model(ARCHITECTURE), torch.device("cpu"), torch.float32)


def arguments(batch=2, height=6, width=10):
    noise = torch.Generator().manual_seed(1)
    shapes = (batch, 16, height, width), (batch, 7, 64), (batch, 32)
    latent, context, y = (torch.randn(shape, generator=noise) for shape in shapes)
    return latent, torch.full([batch], 500.0), context, y


def answer(module, latent, timesteps, context, y):
    return module(latent, context, y, timesteps).sample


def is_large(name):
    return ".attn." in name or ".ff" in name


def quantise(module, form, is_wanted=is_large):
    """Gives the layers comfy-kitchen's tensors. Returns the file's tensors, and each layer's settings."""
    from comfy_kitchen.tensor import QuantizedTensor

    (layout, options), tensors, layers = LAYOUTS[form], dict(module.state_dict()), {}
    for name, layer in module.named_modules():
        if isinstance(layer, torch.nn.Linear) and is_wanted(name):
            weight = QuantizedTensor.from_float(layer.weight.data, layout, **options)
            layer.weight = torch.nn.Parameter(weight, requires_grad=False)
            tensors |= {f"{name}.weight": weight._qdata, f"{name}.weight_scale": weight._params.scale}
            rotation = {key: value for key, value in options.items() if "convrot" in key}
            layers[name] = {"format": "float8_e4m3fn" if form == "fp8" else "int8_tensorwise", **rotation}
    return tensors, layers


def as_json(settings):
    return torch.tensor(list(json.dumps(settings).encode()), dtype=torch.uint8)


def save(folder, module, tensors, layers, where="tensors"):
    """Writes a model's folder, with the layers' settings in their own tensors or in the header."""
    module.save_config(folder)
    metadata = {"_quantization_metadata": json.dumps({"layers": layers})} if where == "header" else None
    if where == "tensors":
        tensors = tensors | {f"{name}.comfy_quant": as_json(settings) for name, settings in layers.items()}
    tensors = {name: x.contiguous() for name, x in tensors.items()}
    save_file(tensors, folder / "diffusion_pytorch_model.safetensors", metadata)
    return folder


def rms(a, b):
    return float((a - b).norm() / b.norm())
