"""Small seeded pipelines of every kind, and a way to draw with them."""

import copy
import json
import string
import tempfile
from pathlib import Path

import diffusers
import numpy as np
import tokenizers
import torch
from PIL import Image
from transformers import (
    CLIPTokenizer,
    PreTrainedTokenizerFast,
    Qwen3Config,
    Qwen3ForCausalLM,
    Qwen3Model,
    UMT5Config,
    UMT5EncoderModel,
)

from tests.support import dits, models, parts

PROMPT = "a red fox"
_UNGUARDED = {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}


def clip_tokenizer():
    letters = [*string.ascii_lowercase, *(f"{letter}</w>" for letter in string.ascii_lowercase)]
    words = [
        *letters,
        *map(str, range(parts.VOCABULARY - len(letters) - 2)),
        "<|startoftext|>",
        "<|endoftext|>",
    ]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "vocab.json").write_text(json.dumps({word: index for index, word in enumerate(words)}))
        Path(folder, "merges.txt").write_text("#version: 0.2\n")
        return CLIPTokenizer.from_pretrained(folder, model_max_length=77)


def t5_tokenizer():
    words = {word: index for index, word in enumerate(["<pad>", "<unk>", *PROMPT.split(), "blue"])}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "<unk>"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="<pad>", unk_token="<unk>")


def _scheduler():
    return diffusers.EulerDiscreteScheduler(steps_offset=1)


def sd(kind=diffusers.StableDiffusionPipeline, unet=None, **others):
    text = {"text_encoder": parts.clip(models.CONTEXT_WIDTH), "tokenizer": clip_tokenizer()}
    unet = unet or models.build(sample_size=8)
    return kind(vae=parts.vae(), unet=unet, scheduler=_scheduler(), **text, **_UNGUARDED, **others)


def sdxl(kind=diffusers.StableDiffusionXLPipeline, **others):
    text = {
        "text_encoder": parts.clip(8),
        "text_encoder_2": parts.clip(16, projection=16, hidden_act="gelu"),
        "tokenizer": clip_tokenizer(),
        "tokenizer_2": clip_tokenizer(),
    }
    unet = models.build("SDXL", layers_per_block=1, transformer_layers_per_block=1, sample_size=8)
    return kind(vae=parts.vae(), unet=unet, scheduler=_scheduler(), **text, **others)


def sd3(version="3"):
    return diffusers.StableDiffusion3Pipeline(
        parts.sd3(version),
        diffusers.FlowMatchEulerDiscreteScheduler(),
        parts.vae(latent_channels=16, shift_factor=0.06, use_quant_conv=False, use_post_quant_conv=False),
        *(parts.clip(8, projection=8), clip_tokenizer()),
        *(parts.clip(16, projection=16, hidden_act="gelu"), clip_tokenizer()),
        *(parts.t5(), t5_tokenizer()),
    )


def flux(kind=diffusers.FluxPipeline, transformer=None, **others):
    return kind(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True),
        vae=parts.vae(latent_channels=4, shift_factor=0.1, use_quant_conv=False, use_post_quant_conv=False),
        text_encoder=parts.clip(),
        tokenizer=clip_tokenizer(),
        text_encoder_2=parts.t5(),
        tokenizer_2=t5_tokenizer(),
        transformer=transformer or parts.flux(),
        **others,
    )


def flux2(transformer=None):
    """Its text encoder has the 27 layers that the pipeline reads, and is guided, as Klein's base model is."""
    tokenizer, layers = t5_tokenizer(), {"num_hidden_layers": 28, "intermediate_size": 8, "head_dim": 8}
    tokenizer.chat_template = "{{ messages[0].content }} blue"
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1}
    config = Qwen3Config(vocab_size=8, hidden_size=parts.T5_WIDTH // 3, **layers, **heads)
    widths = {"block_out_channels": (16, 16, 32, 32), "latent_channels": 4, "norm_num_groups": 8}
    return diffusers.Flux2KleinPipeline(
        diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True),
        parts.seeded(lambda: diffusers.AutoencoderKLFlux2(**widths)),
        parts.seeded(lambda: Qwen3ForCausalLM(config)),
        tokenizer,
        transformer or parts.flux2(),
    )


def ltx(kind=diffusers.LTXPipeline, version="0.9"):
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    return kind(scheduler, parts.ltx_vae(version), parts.t5(), t5_tokenizer(), parts.ltx())


def _qwen():
    sizes = {"hidden_size": dits.TEXT_WIDTH, "intermediate_size": 8, "head_dim": 8, "num_hidden_layers": 2}
    config = Qwen3Config(vocab_size=8, num_attention_heads=1, num_key_value_heads=1, **sizes)
    return parts.seeded(lambda: Qwen3Model(config))


def _video_vae(kind=diffusers.AutoencoderKLWan, **changes):
    return parts.seeded(lambda: kind(base_dim=4, dim_mult=[1, 1, 1, 1], num_res_blocks=1, **changes))


def z_image(kind=diffusers.ZImagePipeline, transformer=None):
    tokenizer = t5_tokenizer()
    tokenizer.chat_template = "{{ messages[0].content }} blue"
    return kind(
        diffusers.FlowMatchEulerDiscreteScheduler(shift=3),
        parts.vae(latent_channels=16, shift_factor=0.1, use_quant_conv=False, use_post_quant_conv=False),
        _qwen(),
        tokenizer,
        transformer or dits.z_image(),
    )


def anima(transformer=None):
    widths = dict.fromkeys(("source_dim", "target_dim", "model_dim"), dits.TEXT_WIDTH)
    sizes = {"num_layers": 1, "num_attention_heads": 2, "target_vocab_size": 8, "min_sequence_length": 16}
    pipe = diffusers.AnimaAutoBlocks().init_pipeline()
    pipe.update_components(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3),
        vae=_video_vae(diffusers.AutoencoderKLQwenImage),
        text_encoder=_qwen(),
        tokenizer=t5_tokenizer(),
        t5_tokenizer=t5_tokenizer(),
        text_conditioner=parts.seeded(lambda: diffusers.AnimaTextConditioner(**widths, **sizes)),
        transformer=transformer or dits.anima(),
    )
    return pipe


def wan(kind=diffusers.WanPipeline, transformer=None, vae=None, **others):
    sizes = {
        "vocab_size": 8,
        "d_model": parts.T5_WIDTH,
        "d_ff": 8,
        "num_layers": 1,
        "num_heads": 1,
        "d_kv": 8,
    }
    return kind(
        scheduler=diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True),
        vae=vae or _video_vae(),
        text_encoder=parts.seeded(lambda: UMT5EncoderModel(UMT5Config(**sizes))),
        tokenizer=t5_tokenizer(),
        transformer=transformer or dits.wan(),
        **others,
    )


def wan_5b(kind=diffusers.WanImageToVideoPipeline):
    """Its VAE has 48 channels at a sixteenth of the size, and each token has a timestep of its own."""
    latent = {"z_dim": 48, "latents_mean": [0.0] * 48, "latents_std": [1.0] * 48, "scale_factor_spatial": 16}
    vae = _video_vae(in_channels=12, out_channels=12, is_residual=True, patch_size=2, **latent)
    return wan(kind, dits.wan(in_channels=48, out_channels=48), vae, expand_timesteps=True)


def picture(width=64, height=64, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))


def draw(pipe, prompt=PROMPT, **options):
    """In levels of 255. The global generator gives the noise, so a draw that engines add or drop shows."""
    pipe.set_progress_bar_config(disable=True)
    torch.manual_seed(0)
    prompt = copy.copy(prompt)  # Z-Image's pipeline writes into a list of prompts
    options = {"prompt": prompt, "output_type": "np", "num_inference_steps": 3} | options
    is_modular = not isinstance(pipe, diffusers.DiffusionPipeline) and hasattr(pipe, "blocks")
    return 255 * (pipe(**options, output="images") if is_modular else pipe(**options)[0])


def distance(a, b):
    assert a.shape == b.shape
    return np.abs(a - b).max()
