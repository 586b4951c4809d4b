"""What engines do not reproduce gives PyTorch's picture, and one warning."""

import diffusers
import pytest
import torch
from diffusers.models.attention_processor import AttnProcessor, AttnProcessor2_0

from sd_engines._errors import BuildFailed
from sd_engines.ort_backend._backend import OrtBackend
from sd_engines.ort_backend._runner import OrtRunner
from tests import models
from tests.engines import rewrite_check
from tests.layers import LayersRun
from tests.pipelines import small
from tests.pipelines.small import distance, draw


class Loud(AttnProcessor2_0):
    def __call__(self, *args, **kwargs):
        return 3 * super().__call__(*args, **kwargs)


def set_padding(unet):
    for layer in unet.modules():
        if isinstance(layer, torch.nn.Conv2d):
            layer.padding_mode = "circular"


CHANGES = {
    "Loud": lambda unet: unet.set_attn_processor(Loud()),
    "FreeU": lambda unet: unet.enable_freeu(0.5, 0.2, 1.5, 1.6),
    "circular": set_padding,
    "test_fallbacks.py": lambda unet: unet.conv_in.register_forward_hook(lambda _layer, _inputs, x: -x),
    "ReLU": lambda unet: setattr(unet, "conv_act", torch.nn.ReLU()),
    "eps": lambda unet: setattr(unet.conv_norm_out, "eps", 5.0),
    "has a hook": lambda unet: setattr(unet.conv_act, "forward", torch.tanh),
}


@pytest.mark.parametrize("words", CHANGES)
def test_a_change_to_the_layers(words, accelerate, draw_on_engines, warned):
    pipe, twin = accelerate(small.sd()), small.sd()
    plain = draw_on_engines(pipe)
    CHANGES[words](pipe.unet), CHANGES[words](twin.unet)
    expected = draw(twin)
    assert distance(expected, plain) > 2
    assert distance(draw(pipe), expected) < 0.5
    draw(pipe)
    (warning,) = warned()
    assert words in warning


def test_engines_take_over_again_once_the_change_is_undone(accelerate, warned):
    pipe = accelerate(small.sd())
    pipe.enable_freeu(0.5, 0.2, 1.5, 1.6)
    draw(pipe)
    pipe.disable_freeu()
    pipe.unet.fuse_qkv_projections()
    pipe.unet.unfuse_qkv_projections()
    pipe.unet.set_attn_processor(AttnProcessor())
    draw(pipe)
    with LayersRun() as layers:
        assert distance(draw(pipe), draw(small.sd())) < 0.5
    assert not layers.of(pipe.unet)
    assert len(warned()) == 1


@pytest.mark.parametrize(
    ("build", "options", "words"),
    [
        (
            lambda: small.sd(unet=models.build(sample_size=8, center_input_sample=True)),
            {},
            "center_input_sample",
        ),
        (lambda: small.sd(unet=models.build(sample_size=8, time_cond_proj_dim=8)), {}, "cond_proj"),
        (lambda: small.sd(diffusers.StableDiffusionPAGPipeline), {"pag_scale": 3}, "PAG"),
        (
            small.sd3,
            {"skip_guidance_layers": [0], "skip_layer_guidance_stop": 1.0, "max_sequence_length": 8},
            "skip_layers",
        ),
    ],
)
def test_a_config_or_a_pipeline_that_asks_for_more(build, options, words, accelerate, warned):
    pipe = build()
    expected = draw(pipe, **options)
    assert distance(draw(accelerate(pipe), **options), expected) < 0.5
    (warning,) = warned()
    assert words in warning


def test_a_call_that_needs_gradients_gets_them(accelerate, warned):
    unet = accelerate(small.sd()).unet
    (latent, timesteps, context, _), _ = models.example(models.shared())
    unet(latent.requires_grad_(), timesteps, context).sample.sum().backward()
    assert latent.grad.any()
    assert "gradients" in warned()[0]


def test_a_build_that_fails_is_not_tried_again(accelerate, warned, monkeypatch):
    tries = []

    def fail(_self, model, *_):
        tries.append(model.architecture.role)
        raise BuildFailed("The builder broke.")

    monkeypatch.setattr(OrtBackend, "build", fail)
    pipe = accelerate(small.sd())
    for _ in range(2):
        assert distance(draw(pipe), draw(small.sd())) == 0
    assert len(tries) == len(set(tries)) == len(warned()) == 3


def test_a_decoder_that_gives_nan_leaves_pytorch_the_same_noise(accelerate, warned, monkeypatch):
    pipe, video = small.ltx(version="0.9.1"), {"height": 32, "width": 32, "num_frames": 9}
    expected = draw(pipe, **video)
    draw(accelerate(pipe), **video)
    run = OrtRunner.run
    monkeypatch.setattr(
        OrtRunner, "run", lambda self, x: [y * (torch.nan if "noise.0" in x else 1) for y in run(self, x)]
    )
    assert distance(draw(pipe, **video), expected) < 0.5
    assert "NaN" in warned()[0]


def test_auto_uses_only_what_measured_faster_and_warns_for_the_denoiser(accelerate, store, warned):
    pipe = accelerate(small.sd())
    draw(pipe)
    for slow in ({"text-encoder", "vae-decoder"}, {"denoiser"}):
        for engine in store.engines():
            rewrite_check(
                store, engine, engine_seconds=2 if engine.role.value in slow else 0.5, pytorch_seconds=1
            )
        with LayersRun() as layers:
            draw(accelerate(pipe, "auto"))
        on_pytorch = [bool(layers.of(model)) for model in (pipe.text_encoder, pipe.vae.decoder, pipe.unet)]
        assert on_pytorch == [role in slow for role in ("text-encoder", "vae-decoder", "denoiser")]
        assert len(warned()) == ("denoiser" in slow)
    assert "measured slower" in warned()[0]
