"""Builds a whole diffusers pipeline with seeded random weights, in the layout of a well-known model."""

from dataclasses import replace
from typing import Any, NamedTuple

import diffusers
import torch
import transformers

from ..._models.bridge import on_meta_device, with_weights
from ..._models.clip import CLIP
from ..._models.model import random_model
from ..._models.unet.diffusers_format import checkpoint_names, config_for
from ..._models.unet.layouts import LAYOUTS, Layout
from ..._runtime.reference import library_module
from .. import builtin_model

PROMPT = "a b c"
"""The built-in model's tokenizer gives single letters the same ids as CLIP's does."""

_CLIP_L = CLIP(49408, 77, 768, 3072, 12, 12, "quick_gelu", 1e-5, None, 49407)
_OPEN_CLIP_H = CLIP(49408, 77, 1024, 4096, 23, 16, "gelu", 1e-5, None, 49407)
_OPEN_CLIP_G = CLIP(49408, 77, 1280, 5120, 32, 20, "gelu", 1e-5, 1280, 49407)
_SDXL_SIZES = 6
"""SDXL is conditioned on three pairs of numbers: the original size, the crop and the target size."""


class PipelineLayout(NamedTuple):
    unet: Layout
    text_encoders: tuple[CLIP, ...]
    """SDXL has two."""
    vae_widths: tuple[int, ...] = (128, 256, 512, 512)


PIPELINE_LAYOUTS = {
    "small": PipelineLayout(
        LAYOUTS["small"], (replace(_CLIP_L, vocabulary=1024, inner_width=64, depth=1),), (32, 32, 32, 32)
    ),
    "sd15": PipelineLayout(LAYOUTS["sd15"], (_CLIP_L,)),
    "sd21": PipelineLayout(LAYOUTS["sd21"], (_OPEN_CLIP_H,)),
    "sdxl": PipelineLayout(LAYOUTS["sdxl"], (_CLIP_L, _OPEN_CLIP_G)),
}


def random_pipeline(layout: PipelineLayout, device: torch.device, dtype: torch.dtype) -> Any:
    tokenizer = transformers.CLIPTokenizer.from_pretrained(builtin_model.FOLDER / "tokenizer")
    first, *others = (_text_encoder(each, tokenizer, device, dtype) for each in layout.text_encoders)
    components = {
        "tokenizer": tokenizer,
        "text_encoder": first,
        "unet": _unet(layout, device, dtype),
        "vae": _vae(layout.vae_widths, device, dtype),
        "scheduler": diffusers.EulerDiscreteScheduler(
            beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear", steps_offset=1
        ),
    }
    if others:
        return diffusers.StableDiffusionXLPipeline(
            **components, tokenizer_2=tokenizer, text_encoder_2=others[0], add_watermarker=False
        )
    return diffusers.StableDiffusionPipeline(
        **components, safety_checker=None, feature_extractor=None, requires_safety_checker=False
    )


def _text_encoder(clip: CLIP, tokenizer: Any, device: torch.device, dtype: torch.dtype) -> torch.nn.Module:
    """Builds an encoder that gives `PROMPT` the same embedding under this tokenizer and under CLIP's.

    A rival brings CLIP's tokenizer, in which the start and end tokens have the last two ids.
    """
    module: Any = library_module(random_model(replace(clip, end_token=tokenizer.eos_token_id)), device, dtype)
    embeddings = module.get_input_embeddings().weight
    embeddings[-2:] = embeddings[[tokenizer.bos_token_id, tokenizer.eos_token_id]]
    return module  # type: ignore[no-any-return]


def _unet(layout: PipelineLayout, device: torch.device, dtype: torch.dtype) -> torch.nn.Module:
    architecture = layout.unet.architecture()
    config = config_for(architecture) | {"sample_size": 64}
    if architecture.label_width:  # A pipeline passes the pooled text and the sizes, and not a finished label.
        sizes_width = architecture.label_width - (layout.text_encoders[-1].projection_width or 0)
        config |= {
            "class_embed_type": None,
            "addition_embed_type": "text_time",
            "addition_time_embed_dim": sizes_width // _SDXL_SIZES,
        }
    unet: torch.nn.Module = on_meta_device(lambda: diffusers.UNet2DConditionModel(**config))
    weights, names = random_model(architecture).weights, checkpoint_names(unet.state_dict())
    tensors = {theirs: weights[name].to(device, dtype) for name, theirs in names.items()}
    return with_weights(unet, tensors).eval()


def _vae(widths: tuple[int, ...], device: torch.device, dtype: torch.dtype) -> torch.nn.Module:
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        vae: torch.nn.Module = diffusers.AutoencoderKL(
            down_block_types=["DownEncoderBlock2D"] * len(widths),
            up_block_types=["UpDecoderBlock2D"] * len(widths),
            block_out_channels=widths,
            layers_per_block=2,
            force_upcast=False,
        )
    return torch.nn.Module.to(vae, device, dtype).eval()  # diffusers' own `to` warns of every cast
