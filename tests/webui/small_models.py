"""Write small models with seeded random weights, laid out like a WebUI's `models` folder.

This is a script for the WebUI's own Python, because it builds the WebUI's own model classes:

    python small_models.py WEBUI_DIR OUT_DIR

The UNets have the real families' blocks at a tenth of the width. All checkpoints of a family share their
VAE and text encoder, so only the UNet can make two of their pictures differ.
"""

import json
import sys
from pathlib import Path
from pydoc import locate

import open_clip
import small_extras as extras
import small_flux
import small_sd3
import torch
import transformers
import yaml
from safetensors.torch import save_file

WIDTH = 32  # The least that a group norm of 32 groups accepts.
CLIP_WIDTH = 48
CLIP_HEAD_WIDTH = 64  # The real one's.
OPEN_CLIP_ARCH = "ViT-S-32-alt"  # The smallest text encoder that open_clip knows by name.
OPEN_CLIP_WIDTH = 256
SIZE_EMBEDDING_WIDTH = 8
SHARE_FROM_BELOW = 0.8  # Of the variance in each output block's input. The skip tensor has the rest.
LEAST_EFFECT = 0.3  # Of any one block on the UNet's output, in standard deviations of that output.


def component(target, **params):
    return {"target": target, "params": params}


def build(config):
    return locate(config["target"])(**config["params"])


def random_like(name, shape):
    """Values that keep activations near unit size, so that every layer shows in the picture."""
    noise = torch.randn(shape)
    if len(shape) > 1:
        return noise / shape[1:].numel() ** 0.5
    # Biases are off centre because prompt emphasis divides by the mean of the text encoding.
    return 0.1 * noise + (0.05 if name.endswith("bias") else 1)


def random_weights(config, prefix, seed):
    """Replace every parameter: the classes start some at zero, which would hide whole blocks."""
    parameters = build(config).named_parameters()
    torch.manual_seed(seed)
    return {f"{prefix}.{name}": random_like(name, parameter.shape) for name, parameter in parameters}


def write_clip(folder, width=CLIP_WIDTH, heads=2):
    """A CLIP text model for `from_pretrained`, with the real vocabulary, which open_clip ships."""
    config = transformers.CLIPTextConfig(
        hidden_size=width, intermediate_size=width, num_hidden_layers=2, num_attention_heads=heads
    )
    transformers.CLIPTextModel(config).save_pretrained(folder)
    tokenizer = open_clip.tokenizer.SimpleTokenizer()
    renamed = {"<start_of_text>": "<|startoftext|>", "<end_of_text>": "<|endoftext|>"}
    vocabulary = {renamed.get(token, token): index for token, index in tokenizer.encoder.items()}
    merges = ["#version: 0.2", *map(" ".join, tokenizer.bpe_ranks)]
    (folder / "vocab.json").write_text(json.dumps(vocabulary))
    (folder / "merges.txt").write_text("\n".join(merges), encoding="utf-8")


def vae(target):
    layout = {
        "ch": WIDTH,
        "ch_mult": [1, 1, 1, 1],
        "num_res_blocks": 0,
        "attn_type": "none",
        "attn_resolutions": [],
        "resolution": 64,
        "in_channels": 3,
        "out_ch": 3,
        "z_channels": 4,
        "double_z": True,
    }
    return component(target, embed_dim=4, ddconfig=layout, lossconfig=component("torch.nn.Identity"))


def unet(package, **layout):
    common = {
        "in_channels": 4,
        "out_channels": 4,
        "model_channels": WIDTH,
        "channel_mult": [1, 2, 4, 4],
        "num_res_blocks": 2,
        "attention_resolutions": [1, 2, 4],
        "use_spatial_transformer": True,
        "legacy": False,
    }
    return component(f"{package}.modules.diffusionmodules.openaimodel.UNetModel", **common | layout)


def latent_diffusion(text_encoder, layout, target="ldm.models.diffusion.ddpm.LatentDiffusion", **params):
    common = {
        "unet_config": unet("ldm", image_size=8, **layout),
        "first_stage_config": vae("ldm.models.autoencoder.AutoencoderKL"),
        "cond_stage_config": text_encoder,
        "cond_stage_key": "txt",
        "conditioning_key": "crossattn",
        "channels": 4,
        "scale_factor": 0.18215,
        "timesteps": 1000,
        "linear_start": 0.00085,
        "linear_end": 0.012,
    }
    return component(target, **common | params)


def sd1(clip, in_channels=4, **params):
    text_encoder = component("ldm.modules.encoders.modules.FrozenCLIPEmbedder", version=str(clip))
    layout = {"in_channels": in_channels, "context_dim": CLIP_WIDTH, "num_heads": 8}
    return latent_diffusion(text_encoder, layout, **params)


def sd1_whole(clip):
    """With every kind of layer that the real VAE has, which a dump for Burn asks for."""
    model = sd1(clip)
    model["params"]["unet_config"]["params"]["context_dim"] = CLIP_HEAD_WIDTH
    model["params"]["first_stage_config"]["params"]["ddconfig"].update(num_res_blocks=2, attn_type="vanilla")
    return model


def sd1_inpainting(clip):
    target = "ldm.models.diffusion.ddpm.LatentInpaintDiffusion"
    return sd1(clip, 9, target=target, conditioning_key="hybrid", finetune_keys=None)


def sd1_pix2pix(clip):
    target = "modules.models.diffusion.ddpm_edit.LatentDiffusion"
    return sd1(clip, 8, target=target, conditioning_key="hybrid", cond_stage_key="edit")


def sd2_v_prediction():
    text_encoder = component(
        "ldm.modules.encoders.modules.FrozenOpenCLIPEmbedder", arch=OPEN_CLIP_ARCH, version=None
    )
    layout = {"context_dim": OPEN_CLIP_WIDTH, "num_head_channels": 16, "use_linear_in_transformer": True}
    return latent_diffusion(text_encoder, layout, parameterization="v")


def embedder(kind, input_key, **params):
    return component(f"sgm.modules.encoders.modules.{kind}", **params) | {"input_key": input_key}


def diffusion_engine(text_encoders, numbers, **layout):
    """An SDXL-like model. `numbers` maps each numeric condition to how many values it holds."""
    pooling_encoder = embedder(
        "FrozenOpenCLIPEmbedder2",
        "txt",
        arch=OPEN_CLIP_ARCH,
        version=None,
        layer="penultimate",
        always_return_pooled=True,
        legacy=False,
    )
    number_encoders = [
        embedder("ConcatTimestepEmbedderND", key, outdim=SIZE_EMBEDDING_WIDTH) for key in numbers
    ]
    diffusion = "sgm.modules.diffusionmodules"
    return component(
        "sgm.models.diffusion.DiffusionEngine",
        scale_factor=0.13025,
        network_config=unet(
            "sgm",
            attention_resolutions=[2, 4],
            num_head_channels=32,
            use_linear_in_transformer=True,
            num_classes="sequential",
            adm_in_channels=OPEN_CLIP_WIDTH + SIZE_EMBEDDING_WIDTH * sum(numbers.values()),
            **layout,
        ),
        first_stage_config=vae("sgm.models.autoencoder.AutoencoderKLInferenceWrapper"),
        conditioner_config=component(
            "sgm.modules.GeneralConditioner", emb_models=[*text_encoders, pooling_encoder, *number_encoders]
        ),
        denoiser_config=component(
            f"{diffusion}.denoiser.DiscreteDenoiser",
            num_idx=1000,
            scaling_config=component(f"{diffusion}.denoiser_scaling.EpsScaling"),
            weighting_config=component(f"{diffusion}.denoiser_weighting.EpsWeighting"),
            discretization_config=component(f"{diffusion}.discretizer.LegacyDDPMDiscretization"),
        ),
    )


def sdxl(clip):
    return diffusion_engine(
        [embedder("FrozenCLIPEmbedder", "txt", version=str(clip), layer="hidden", layer_idx=1)],
        {"original_size_as_tuple": 2, "crop_coords_top_left": 2, "target_size_as_tuple": 2},
        channel_mult=[1, 2, 4],
        transformer_depth=[1, 1, 2],
        context_dim=CLIP_WIDTH + OPEN_CLIP_WIDTH,
    )


def sdxl_refiner():
    numbers = {"original_size_as_tuple": 2, "crop_coords_top_left": 2, "aesthetic_score": 1}
    return diffusion_engine([], numbers, context_dim=OPEN_CLIP_WIDTH)


@torch.no_grad()
def favour_inner_blocks(config, weights, prefix):
    """With even weights, each output block halves what comes from below, and the innermost hardly show."""
    model = build(config).eval()
    below = model.middle_block[0].out_channels
    for index, block in enumerate(model.output_blocks):
        for layer in ("in_layers.2", "skip_connection"):
            weight = weights[f"{prefix}.output_blocks.{index}.0.{layer}.weight"]
            channels = weight.shape[1]
            weight[:, :below] *= (SHARE_FROM_BELOW * channels / below) ** 0.5
            weight[:, below:] *= ((1 - SHARE_FROM_BELOW) * channels / (channels - below)) ** 0.5
        below = block[0].out_channels
    model.load_state_dict({name: weights[f"{prefix}.{name}"] for name in model.state_dict()})
    check_every_block_shows(model, config["params"])


def check_every_block_shows(model, layout):
    """Gives each block in turn the result of another picture, as a stale cache would."""
    inputs = torch.randn(2, layout["in_channels"], 16, 16), torch.full([2], 500.0)
    conditions = {"context": torch.randn(2, 77, layout["context_dim"])}
    if "adm_in_channels" in layout:
        conditions["y"] = torch.randn(2, layout["adm_in_channels"])
    exact = model(*inputs, **conditions)
    for index, block in enumerate((*model.input_blocks, model.middle_block, *model.output_blocks)):
        with block.register_forward_hook(lambda _block, _inputs, result: result.roll(1, 0)):
            effect = (model(*inputs, **conditions) - exact).std() / exact.std()
        assert effect > LEAST_EFFECT, f"block {index} moves the output by only {effect:.2f}"


def write_checkpoint(path, model, unet_seed):
    prefixes = {
        "unet_config": "model.diffusion_model",
        "network_config": "model.diffusion_model",
        "first_stage_config": "first_stage_model",
        "cond_stage_config": "cond_stage_model",
        "conditioner_config": "conditioner",
    }
    weights = {}
    for key, prefix in prefixes.items():
        if key in model["params"]:
            seed = unet_seed if prefix == "model.diffusion_model" else 0
            weights |= random_weights(model["params"][key], prefix, seed)
    favour_inner_blocks(unet_config(model), weights, "model.diffusion_model")
    weights["first_stage_model.decoder.conv_out.weight"] *= 0.6  # Keeps pixels off black and white.
    # No variance: the WebUI samples an encoded picture without a seed, so img2img would never repeat.
    weights["first_stage_model.quant_conv.bias"][4:] = -100
    save(path, {name: tensor.half() for name, tensor in weights.items()})
    path.with_suffix(".yaml").write_text(yaml.safe_dump({"model": model}))


def write_other_vae(path):
    weights = random_weights(vae("ldm.models.autoencoder.AutoencoderKL"), "", seed=1)
    weights[".decoder.conv_out.weight"] *= 0.6
    save(path, {name[1:]: tensor for name, tensor in weights.items()})


def write_sd3(path, transformer_seed):
    weights = {}
    for index, (name, shape) in enumerate(small_sd3.shapes().items()):
        torch.manual_seed(index + 1000 * transformer_seed * name.startswith("model."))
        weights[name] = torch.randn(shape) / 2 if name.endswith("pos_embed") else random_like(name, shape)
    weights["first_stage_model.decoder.conv_out.weight"] *= 0.6
    save(path, {name: tensor.half() for name, tensor in weights.items()})


def write_flux(path, transformer_seed):
    weights = {}
    for index, (name, shape) in enumerate(small_flux.shapes().items()):
        torch.manual_seed(index + 1000 * transformer_seed * name.startswith("model."))
        weights[name] = random_like(name, shape)
    weights["vae.decoder.conv_out.weight"] *= 0.6
    save(path, {name: tensor.half() for name, tensor in weights.items()})
    return weights


def unet_config(model):
    return model["params"].get("unet_config") or model["params"]["network_config"]


def write_loras(folder, sd1_config, sdxl_config):
    model = build(sd1_config)
    loras = {kind: extras.lora(model, kind) for kind in extras.KINDS} | {
        "my lora v1.5": extras.lora(model),
        "text": extras.with_text_encoder(extras.lora(model), CLIP_WIDTH),
        "stray": extras.with_a_stray_layer(extras.lora(model)),
        "xl": extras.lora(build(sdxl_config)),
    }
    for name, weights in loras.items():
        save(folder / f"{name}.safetensors", weights)


def save(path, weights):
    path.parent.mkdir(parents=True, exist_ok=True)
    (save_file if path.suffix == ".safetensors" else torch.save)(weights, path)


def main(webui_dir, out_dir):
    repositories = ("stable-diffusion-stability-ai", "generative-models")
    sys.path += [str(webui_dir / "repositories" / name) for name in repositories]
    sys.path.append(str(webui_dir))
    clip, one_head_clip = out_dir / "clip", out_dir / "one-head-clip"
    write_clip(clip)
    write_clip(one_head_clip, CLIP_HEAD_WIDTH, heads=1)
    checkpoints = {
        "sd1.safetensors": sd1(clip),
        "sd1.ckpt": sd1(clip),
        "folder/sd1-other.safetensors": sd1(clip),
        "sd1-inpainting.safetensors": sd1_inpainting(clip),
        "sd1-pix2pix.safetensors": sd1_pix2pix(clip),
        "sd2-v.safetensors": sd2_v_prediction(),
        "sdxl.safetensors": sdxl(clip),
        "sdxl-refiner.safetensors": sdxl_refiner(),
        "sd1-whole.safetensors": sd1_whole(one_head_clip),
    }
    for seed, (name, model) in enumerate(checkpoints.items(), start=1):
        write_checkpoint(out_dir / "Stable-diffusion" / name, model, seed)
    write_loras(out_dir / "Lora", *(unet_config(checkpoints[f"{x}.safetensors"]) for x in ("sd1", "sdxl")))
    save(out_dir / "hypernetworks" / "small.pt", extras.hypernetwork(CLIP_WIDTH))
    controlled = {
        "canny_sd15": "sd1",
        "other_sd15": "sd1",
        "other_sd15_shuffle": "sd1",
        "canny_sd21": "sd2-v",
        "canny_xl": "sdxl",
    }
    for seed, (name, checkpoint) in enumerate(controlled.items(), start=100):
        weights = random_weights(unet_config(checkpoints[f"{checkpoint}.safetensors"]), "", seed)
        weights = extras.controlnet({name[1:]: tensor for name, tensor in weights.items()})
        save(out_dir / "ControlNet" / f"{name}.safetensors", weights)
    save(out_dir / "ControlNet" / "adapter_sd15.safetensors", extras.t2i_adapter(WIDTH))
    save(out_dir / "ControlNet" / "adapter_xl.safetensors", extras.t2i_adapter(WIDTH, patch_side=16))
    write_other_vae(out_dir / "VAE" / "other.safetensors")
    for seed, name in enumerate(("sd3", "sd3-other"), start=1):
        write_sd3(out_dir / "Stable-diffusion" / f"{name}.safetensors", seed)
    save(out_dir / "Lora" / "sd3.safetensors", small_sd3.lora())
    for seed, name in enumerate(("flux", "flux-other"), start=1):
        weights = write_flux(out_dir / "Stable-diffusion" / f"{name}.safetensors", seed)
    save(out_dir / "Stable-diffusion" / "flux-scaled.safetensors", small_flux.in_scaled_fp8(weights))
    save(out_dir / "Lora" / "flux.safetensors", small_flux.lora())


if __name__ == "__main__":
    main(*(Path(argument).resolve() for argument in sys.argv[1:]))
