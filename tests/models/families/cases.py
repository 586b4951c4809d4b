"""For each family: a small model, and calls to it at two sizes in its own library's terms."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import NamedTuple

import torch
from diffusers import AutoencoderTiny, SD3ControlNetModel

from tests.models.families.multi_view import MultiView
from tests.support import dits, parts


class Case(NamedTuple):
    family: str
    build: Callable
    calls: Callable
    """Yields what the model returns."""


def sd3_calls(model):
    for batch, height, width, length in ((2, 8, 8, 333), (1, 6, 14, 20)):
        context, pooled = torch.randn(batch, length, parts.T5_WIDTH), torch.randn(batch, 24)
        yield model(torch.randn(batch, 16, height, width), context, pooled, 999 * torch.rand(batch))


def patched_sd3_calls(model):
    """Two residuals for five blocks, and one for each. The last block is among those skipped."""
    for batch, height, width, count, skipped in ((2, 8, 8, 2, [0, 4]), (1, 6, 14, 5, [2]), (1, 2, 4, 1, [])):
        context, pooled = torch.randn(batch, 20, parts.T5_WIDTH), torch.randn(batch, 24)
        residuals = [torch.randn(batch, height * width // 4, model.inner_dim) for _ in range(count)]
        latent, timesteps = torch.randn(batch, 16, height, width), 999 * torch.rand(batch)
        yield model(latent, context, pooled, timesteps, residuals, skip_layers=skipped)


def sd3_controlnet(version="3", seed=1, **changes):
    config = {name: x for name, x in parts.sd3(version).config.items() if not name.startswith("_")}
    return parts.seeded(lambda: SD3ControlNetModel(**config | changes), seed)


def sd3_controlnet_calls(model):
    for batch, height, width, length in ((2, 8, 8, 333), (1, 6, 14, 20)):
        context = torch.randn(batch, length, parts.T5_WIDTH) if model.context_embedder else None
        hint = torch.randn(batch, model.pos_embed_input.proj.in_channels, height, width)
        latent, pooled = torch.randn(batch, 16, height, width), torch.randn(batch, 24)
        yield model(latent, hint, 0.7, context, pooled, 999 * torch.rand(batch), return_dict=batch == 1)


def flux_arguments(model, batch, tokens, length):
    """Positions are scattered, as those of reference images are."""
    config = model.config
    arguments = {
        "hidden_states": torch.randn(batch, tokens, config.in_channels),
        "encoder_hidden_states": torch.randn(batch, length, config.joint_attention_dim),
        "timestep": torch.rand(batch),
        "img_ids": torch.randint(64, (tokens, len(config.axes_dims_rope))).float(),
        "txt_ids": torch.randint(length, (length, len(config.axes_dims_rope))).float(),
        "guidance": 1 + 3 * torch.rand(batch) if config.guidance_embeds else None,
    }
    if width := config.get("pooled_projection_dim"):
        arguments["pooled_projections"] = torch.randn(batch, width)
    return arguments


def flux_calls(model):
    for sizes in ((2, 12, 20), (1, 21, 7), (1, 37, 512)):
        yield model(**flux_arguments(model, *sizes))


def controlled_flux_calls(model):
    for batch, tokens, counts, repeats in ((2, 12, (2, 2), False), (1, 21, (2, 3), True)):
        double, single = ([torch.randn(batch, tokens, model.inner_dim) for _ in range(n)] for n in counts)
        yield model(
            **flux_arguments(model, batch, tokens, 9),
            controlnet_block_samples=double,
            controlnet_single_block_samples=single,
            controlnet_blocks_repeat=repeats,
        )


def z_image_calls(model):
    """Captions that fill one multiple of 32 and several, images of unlike sizes, and no learned token."""
    for sizes, lengths in (
        ([(6, 14)] * 2, (5, 31)),
        ([(10, 6), (10, 6), (2, 4), (10, 6)], (40, 7, 7, 64)),
        ([(16, 8)], (32,)),
    ):
        images = [torch.randn(16, 1, *size) for size in sizes]
        yield model(images, torch.rand(len(sizes)), [torch.randn(x, dits.TEXT_WIDTH) for x in lengths])


def anima_calls(model):
    for batch, height, width, length in ((2, 6, 14, 20), (1, 10, 2, 512)):
        latent, context = (
            torch.randn(batch, 16, 1, height, width),
            torch.randn(batch, length, dits.TEXT_WIDTH),
        )
        mask = torch.rand(1, 1, 8 * height + 3, 8 * width).round()
        yield model(latent, torch.rand(batch), context, fps=16, padding_mask=mask)


def wan_calls(model, times=(0, 0, 0), length=None):
    """`times` has 0 for one timestep, 1 for one for each frame, and 2 for one for each token."""
    config = model.config
    for kind, (batch, frames, rows, columns) in zip(
        times, ((2, 3, 3, 5), (1, 1, 7, 2), (1, 2, 1, 3)), strict=True
    ):
        tokens, image = frames * rows * columns, None
        timesteps = 999 * torch.rand(batch, (1, frames, tokens)[kind])
        if config.image_dim:
            image = torch.randn(batch * (2 if config.pos_embed_seq_len else 1), 5, config.image_dim)
        yield model(
            torch.randn(batch, config.in_channels, frames, 2 * rows, 2 * columns),
            timesteps.repeat_interleave(tokens // timesteps.shape[1], 1) if kind else timesteps[:, 0],
            torch.randn(batch, length or 9 + rows, parts.T5_WIDTH),
            image,
        )


def ltx_calls(model, views=()):
    """One timestep, one for each frame, and one for each token; at three frame rates."""
    sizes = ((2, 2, 2, 3, 25), (1, 3, 4, 2, 30), (1, 1, 2, 5, 8))
    for index, (batch, frames, height, width, rate) in enumerate(sizes):
        count = views[index] if views else 1
        rows, tokens, length = batch * count, frames * height * width, 12 + index
        times = 999 * torch.rand(rows, (1, frames, tokens)[index])
        yield model(
            hidden_states=torch.randn(rows, tokens, parts.LTX_CHANNELS),
            encoder_hidden_states=torch.randn(batch, length, parts.T5_WIDTH),
            timestep=times.repeat_interleave(tokens // times.shape[1], 1) if index else times[:, 0],
            encoder_attention_mask=torch.arange(length) < torch.randint(1, length, (batch, 1)),
            num_frames=frames,
            height=height,
            width=width,
            rope_interpolation_scale=(8 / rate, 32, 32),
            **({"n_view": count} if views else {}),
        )


def text_calls(model, **options):
    ids = torch.randint(parts.VOCABULARY - 1, (2, 77))
    ids[0, 5:] = ids[1, 9] = parts.VOCABULARY - 1
    yield model(ids, **options)
    yield model(ids[:1, :12], attention_mask=(torch.arange(12) < 7).long()[None], return_dict=False)


def clip_calls(model):
    return text_calls(model, output_hidden_states=True)


def t5_calls(model):
    yield from text_calls(model)
    yield model(torch.randint(parts.VOCABULARY, (1, 300)))


def encoder_calls(vae):
    for size in ((1, 3, 64, 64), (2, 3, 40, 72)):
        yield vae.encode(torch.randn(size)).latent_dist.parameters


def decoder_calls(vae):
    for batch, *size in ((1, 8, 8), (2, 5, 9)):
        yield vae.decode(torch.randn(batch, vae.config.latent_channels, *size))


def tiny_vae(width=8, **changes):
    """Its weights keep the scale of their inputs, so that the first layers still show in the result."""
    widths = {f"{half}_block_out_channels": (width,) * 4 for half in ("encoder", "decoder")}
    vae = parts.seeded(lambda: AutoencoderTiny(**widths | changes))
    for weight in vae.parameters():
        weight *= 1.6 if weight.ndim == 4 else 0.2
    return vae


def tiny_encoder_calls(vae):
    for size in ((1, 3, 64, 64), (2, 3, 40, 72)):
        yield vae.encode(torch.randn(size))


def video_encoder_calls(vae):
    for size in ((1, 3, 9, 64, 32), (2, 3, 1, 32, 96)):
        yield vae.encode(torch.randn(size)).latent_dist.parameters


def video_decoder_calls(vae):
    for batch, *size in ((1, 2, 2, 1), (2, 1, 1, 3)):
        timestep = torch.rand(batch) / 10 if vae.config.timestep_conditioning else None
        yield vae.decode(torch.randn(batch, parts.LTX_CHANNELS, *size), timestep)


CASES = {
    "sd3": Case("SD3", parts.sd3, sd3_calls),
    "sd3.5": Case("SD3.5", lambda: parts.sd3("3.5"), sd3_calls),
    "sd3.5 patched": Case("SD3.5", lambda: parts.sd3("3.5", num_layers=5), patched_sd3_calls),
    "sd3 controlnet": Case(
        "SD3 ControlNet", lambda: sd3_controlnet(extra_conditioning_channels=1), sd3_controlnet_calls
    ),
    "sd3.5 controlnet": Case("SD3.5 ControlNet", lambda: sd3_controlnet("3.5"), sd3_controlnet_calls),
    "sd3.5 controlnet without text": Case(
        "SD3.5 ControlNet", lambda: sd3_controlnet(joint_attention_dim=None), sd3_controlnet_calls
    ),
    "flux dev": Case("Flux.1", parts.flux, flux_calls),
    "flux schnell fill": Case(
        "Flux.1", lambda: parts.flux(guidance_embeds=False, in_channels=40, out_channels=16), flux_calls
    ),
    "flux controlled": Case("Flux.1", lambda: parts.flux(num_layers=3), controlled_flux_calls),
    "flux2 klein": Case("Flux.2", parts.flux2, flux_calls),
    "flux2 dev": Case("Flux.2", lambda: parts.flux2(guidance_embeds=True, rope_theta=500), flux_calls),
    "z-image": Case("Z-Image", dits.z_image, z_image_calls),
    "anima": Case("Anima", dits.anima, anima_calls),
    "wan": Case("Wan", dits.wan, wan_calls),
    "wan by token": Case(
        "Wan", lambda: dits.wan(in_channels=48, out_channels=48), lambda model: wan_calls(model, (1, 1, 2))
    ),
    "wan with clip": Case("Wan", dits.wan_with_clip, lambda model: wan_calls(model, length=512)),
    "wan with two frames in the prompt": Case(
        "Wan", lambda: dits.wan_with_clip(added_kv_proj_dim=None, pos_embed_seq_len=10), wan_calls
    ),
    "ltx": Case("LTX-Video", parts.ltx, ltx_calls),
    "ltx views": Case(
        "LTX-Video multi-view",
        lambda: parts.ltx(kind=MultiView, num_layers=4),
        lambda model: ltx_calls(model, views=(3, 2, 1)),
    ),
    "clip": Case("CLIP text encoder", lambda: parts.clip(eos_token_id=2), clip_calls),
    "open clip": Case(
        "OpenCLIP text encoder", lambda: parts.clip(projection=16, hidden_act="gelu"), clip_calls
    ),
    "t5": Case("T5 text encoder", parts.t5, t5_calls),
    "t5 relu": Case("T5 text encoder", lambda: parts.t5(feed_forward_proj="relu"), t5_calls),
    "encoder": Case("VAE encoder", parts.vae, encoder_calls),
    "decoder": Case("VAE decoder", parts.vae, decoder_calls),
    "sd3 decoder": Case(
        "VAE decoder", lambda: parts.vae(latent_channels=16, use_post_quant_conv=False), decoder_calls
    ),
    "tiny encoder": Case("Tiny VAE encoder", tiny_vae, tiny_encoder_calls),
    "tiny decoder": Case("Tiny VAE decoder", lambda: tiny_vae(latent_channels=16), decoder_calls),
    **{
        f"ltx {half} {version}": Case(f"LTX-Video VAE {half}", lambda v=version: parts.ltx_vae(v), calls)
        for half, calls, versions in (
            ("encoder", video_encoder_calls, ("0.9", "0.9.5")),
            ("decoder", video_decoder_calls, parts.LTX_VAES),
        )
        for version in versions
    },
}


def results(case, model):
    """Every tensor of every call, from the same seed."""
    torch.manual_seed(1)
    with torch.no_grad():
        return list(_tensors(list(case.calls(model))))


def alone(model):
    """A pipeline of one model."""
    return SimpleNamespace(model=model)


def _tensors(value):
    if isinstance(value, torch.Tensor):
        yield value
    else:
        for each in value.values() if isinstance(value, dict) else value:
            yield from _tensors(each)
