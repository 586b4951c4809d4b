"""Requests for pictures and engines, and the names of the models that `small_models.py` writes."""

import base64
import io

import numpy as np
from PIL import Image

SD1 = "sd1.safetensors"
# Shares `sd1.yaml`. Only between checkpoints with one config file does the WebUI swap weights in place.
SD1_SAME_CONFIG = "sd1.ckpt"
SD1_IN_SUBFOLDER = "folder/sd1-other.safetensors"
SD1_WHOLE = "sd1-whole.safetensors"
SD1_INPAINTING = "sd1-inpainting.safetensors"
SD1_PIX2PIX = "sd1-pix2pix.safetensors"
SD2_V_PREDICTION = "sd2-v.safetensors"
SDXL = "sdxl.safetensors"
SDXL_REFINER = "sdxl-refiner.safetensors"
SD3 = "sd3.safetensors"
SD3_OTHER = "sd3-other.safetensors"
FLUX = "flux.safetensors"
FLUX_OTHER = "flux-other.safetensors"
FLUX_SCALED_FP8 = "flux-scaled.safetensors"
OTHER_VAE = "other.safetensors"
LORA = "my lora v1.5"
HYPERNETWORK = "small"
LORA_KINDS = ("LoRA", "LoCon", "DoRA", "LoHa", "LoKr", "IA3", "full", "norm", "GLoRA", "OFT")
KINDS_THAT_A_HOST_IGNORES = {"a1111": (), "forge": ("IA3", "OFT"), "reforge": ("IA3",)}

PROMPT = "a lighthouse on a cliff"
SMALL_PROFILE = {
    "batch": [1, 1, 4],
    "height_px": [64, 128, 768],
    "width_px": [64, 128, 768],
    "tokens": [75, 75, 300],
}
EVERY_SECOND_STEP = {"sd_engines_step_cache": "custom", "sd_engines_schedule": '{"every": 2}'}
EVERY_STEP = EVERY_SECOND_STEP | {"sd_engines_schedule": '{"every": 1}'}
"""Settings of the step cache. The second runs the engine in stages, and reuses nothing."""


def job(checkpoint=SD1, settings=None, **fields):
    """A request for txt2img, or for img2img if it has `init_images`. No checkpoint means the selected one."""
    choice = {"sd_model_checkpoint": checkpoint} if checkpoint else {}
    return {
        "prompt": PROMPT,
        "negative_prompt": "fog",
        "seed": 1,
        "sampler_name": "Euler",
        "scheduler": "Automatic",
        "steps": 2,
        "cfg_scale": 5,
        "width": 128,
        "height": 128,
        "override_settings": choice | (settings or {}),
        **fields,
    }


def hires(scale=2, **fields):
    return {
        "enable_hr": True,
        "hr_scale": scale,
        "hr_upscaler": "Latent",
        "denoising_strength": 0.8,
        **fields,
    }


def with_loras(*loras):
    return PROMPT + "".join(f"<lora:{lora}>" for lora in loras)


def unit(**fields):
    return {"enabled": True, "module": "canny", "model": "canny_sd15", "image": SOURCE_PICTURE} | fields


def units(*each):
    return script("ControlNet", *each)


def script(title, *arguments):
    return {"alwayson_scripts": {title: {"args": list(arguments)}}}


def scripts(*each):
    """Joins what `script` and `units` return."""
    return {"alwayson_scripts": {title: x for one in each for title, x in one["alwayson_scripts"].items()}}


def trick(name, prompt=""):
    """One of those in `extension/scripts/sd_engines_tricks.py`."""
    return script("Tricks", name, prompt)


def prompt_of(tokens):
    return " ".join(["cat"] * tokens)


def png(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels.astype(np.uint8)).save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()


SOURCE_PICTURE = png(np.random.default_rng(0).integers(0, 256, (16, 16, 3)).repeat(8, 0).repeat(8, 1))
MASK = png(np.pad(np.full((64, 64), 255), 32))
