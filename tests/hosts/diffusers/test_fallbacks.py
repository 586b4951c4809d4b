"""What engines do not reproduce gives PyTorch's picture, and one warning for each reason."""

import errno
import math
from types import SimpleNamespace

import diffusers
import pytest
import torch
from diffusers.models.attention_processor import AttnProcessor, AttnProcessor2_0
from diffusers.models.resnet import ResnetBlock2D
from peft import LoraConfig

from sd_engines._base.errors import BuildFailed
from sd_engines.ort_backend._backend import OrtBackend
from sd_engines.ort_backend._runner import OrtRunner
from tests.hosts.diffusers import small
from tests.hosts.diffusers.small import distance, draw
from tests.support import models
from tests.support.engines import rewrite_check
from tests.support.layers import LayersRun


class Loud(AttnProcessor2_0):
    def __call__(self, *args, **kwargs):
        return 3 * super().__call__(*args, **kwargs)


def tile_the_decoder(unet):
    for layer in unet.up_blocks.modules():
        if isinstance(layer, torch.nn.Conv2d):
            layer.padding_mode = "circular"


def tile_along_x(unet):
    def convolve(layer, x, weight, bias):
        x = torch.nn.functional.pad(x, (layer.padding[1],) * 2 + (0, 0), mode="circular")
        return torch.nn.functional.conv2d(x, weight, bias, layer.stride, (layer.padding[0], 0))

    for layer in unet.modules():
        if isinstance(layer, torch.nn.Conv2d):
            layer._conv_forward = convolve.__get__(layer)


def stop_time(unet):
    embed = unet.get_time_embed
    unet.get_time_embed = lambda sample, timestep: 9 * embed(sample, 0 * timestep)


def change_a_default(unet):
    """The layers keep the epsilon that they were built with, and diffusers lists the entry as a default."""
    unet.register_to_config(norm_eps=5.0)
    unet.conv_norm_out.eps = 5.0


CHANGES = {
    "code in diffusers/test_fallbacks.py": tile_along_x,
    "test_fallbacks.py changes the model": stop_time,
    "center_input_sample": lambda unet: unet.register_to_config(center_input_sample=True),
    "config says 5.0": change_a_default,
    "other layers": lambda unet: (
        unet.down_blocks[0].attentions[0].transformer_blocks[0].ff.net.append(torch.nn.Softmax(1))
    ),
    "Loud": lambda unet: unet.set_attn_processor(Loud()),
    "FreeU": lambda unet: unet.enable_freeu(*torch.tensor([0.5, 0.2, 1.5, 1.6])),
    "circular": tile_the_decoder,
    "test_fallbacks.py": lambda unet: unet.conv_in.register_forward_hook(lambda _layer, _inputs, x: -x),
    "ReLU": lambda unet: setattr(unet, "conv_act", torch.nn.ReLU()),
    "eps": lambda unet: setattr(unet.conv_norm_out, "eps", 5.0),
    "has a hook": lambda unet: setattr(unet.conv_act, "forward", torch.tanh),
}


@pytest.mark.slow
@pytest.mark.field_case("Tiling along one axis, or any other patch, gives PyTorch's image")
@pytest.mark.parametrize("words", CHANGES)
def test_a_change_to_the_layers(words, accelerate, draw_on_engines, warned):
    # With one channel in each group, a norm would take the timestep's embedding out again.
    pipe, twin = (small.sd(unet=models.build(sample_size=8, norm_num_groups=8)) for _ in range(2))
    plain = draw_on_engines(accelerate(pipe))
    CHANGES[words](pipe.unet), CHANGES[words](twin.unet)
    expected = draw(twin)
    assert distance(expected, plain) > 2
    assert distance(draw(pipe), expected) < 0.5
    draw(pipe)
    assert {words in each for each in warned()} == {True}
    assert len(warned()) == len(set(warned()))


def change_the_longest_period(patch):
    function = diffusers.models.embeddings.get_timestep_embedding
    patch.setattr(function, "__defaults__", (*function.__defaults__[:-1], 3))


def change_a_kernel(patch):
    patch.setattr(torch._C._nn, "silu", torch.tanh)


@pytest.mark.slow
@pytest.mark.parametrize("is_early", [False, True], ids=["after accelerate", "before"])
@pytest.mark.parametrize(
    ("change", "words"), [(change_the_longest_period, "get_timestep_embedding"), (change_a_kernel, "silu")]
)
def test_a_change_to_a_library(change, words, is_early, accelerate, draw_on_engines, warned, monkeypatch):
    pipe, twin = (small.sd(unet=models.build(sample_size=8, norm_num_groups=8)) for _ in range(2))
    plain = draw_on_engines(accelerate(pipe))
    change(monkeypatch)
    expected = draw(twin)
    assert distance(expected, plain) > 2
    assert distance(draw(accelerate(twin) if is_early else pipe), expected) < 0.5
    assert {words in each for each in warned()} == {True}


class Doubled:
    def __get__(self, layer, owner=None):
        return 2.0

    def __set__(self, layer, value):
        pass


class QuietWeight(torch.nn.Parameter):
    @classmethod
    def __torch_function__(cls, function, _types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **kwargs or {})
        return 0.3 * result if function is torch.conv2d else result


def attention_of(pipe):
    return pipe.unet.down_blocks[0].attentions[0].transformer_blocks[0].attn2


def run_the_first_text_layer_last(pipe, _patch):
    layers = next(x for x in pipe.text_encoder.modules() if isinstance(x, torch.nn.ModuleList))
    layers._modules["0"] = layers._modules.pop("0")


def replace_a_layers_call(pipe, _patch):
    layer = pipe.unet.conv_out
    layer._compiled_call_impl = lambda x: 0.3 * layer._call_impl(x)


def setting(holder, name, value):
    return lambda pipe, patch: patch.setattr(holder(pipe), name, value, raising=False)


INDIRECT_CHANGES = {
    "other layers": run_the_first_text_layer_last,
    "test_fallbacks.py changes": replace_a_layers_call,
    "code in diffusers/test_fallbacks.py": setting(lambda _: ResnetBlock2D, "output_scale_factor", Doubled()),
    "another bias": setting(lambda _: torch.nn.Conv2d, "bias", None),
    "Loud": lambda pipe, _: setattr(attention_of(pipe).processor, "__class__", Loud),
    "quantised": lambda pipe, _: setattr(pipe.unet.conv_out.weight, "__class__", QuietWeight),
    "math has been replaced": setting(
        lambda _: diffusers.models.embeddings, "math", SimpleNamespace(log=math.log10)
    ),
    "log has been replaced": setting(lambda _: math, "log", math.log10),
}


@pytest.mark.slow
@pytest.mark.parametrize("words", INDIRECT_CHANGES)
def test_a_change_that_leaves_each_method_as_it_was(words, accelerate, warned, monkeypatch):
    pipe, twin = (small.sd(unet=models.build(sample_size=8, norm_num_groups=8)) for _ in range(2))
    plain = draw(accelerate(pipe))
    assert warned() == []
    INDIRECT_CHANGES[words](pipe, monkeypatch), INDIRECT_CHANGES[words](twin, monkeypatch)
    expected = draw(twin)
    assert distance(expected, plain) > 2
    assert distance(draw(pipe), expected) < 0.5
    assert any(words in each for each in warned())


ADAPTER_CHANGES = {
    "an activation": lambda layer: layer.lora_dropout.update({"default": torch.nn.Tanh()}),
    "a bias": lambda layer: setattr(layer.lora_A.default, "bias", torch.nn.Parameter(torch.ones(2))),
    "a stride": lambda layer: setattr(layer.lora_A.default, "stride", (8, 8)),
}


@pytest.mark.slow
@pytest.mark.parametrize("change", ADAPTER_CHANGES)
def test_a_change_inside_an_adapter(change, accelerate, warned):
    pipe, twin = small.sd(), small.sd()
    for each in (pipe, twin):
        torch.manual_seed(1)
        each.unet.add_adapter(LoraConfig(r=2, target_modules=["conv_out"], init_lora_weights=False))
    plain = draw(accelerate(pipe))
    assert warned() == []
    ADAPTER_CHANGES[change](pipe.unet.conv_out), ADAPTER_CHANGES[change](twin.unet.conv_out)
    expected = draw(twin)
    assert distance(expected, plain) > 2
    assert distance(draw(pipe), expected) < 0.5
    assert "not as PEFT builds them" in warned()[0]


@pytest.mark.slow
def test_a_hook_for_saving_and_a_compiled_layer_change_nothing(accelerate, draw_on_engines):
    def save_in_fp8(_module, tensors, _prefix, _metadata):
        tensors.update({name: x.to(torch.float8_e5m2).float() for name, x in tensors.items()})

    pipe = small.sd()
    expected = draw(pipe)
    pipe.unet._register_state_dict_hook(save_in_fp8)
    pipe.unet.conv_act.compile(backend="eager")
    assert distance(draw_on_engines(accelerate(pipe)), expected) < 0.5


@pytest.mark.slow
def test_engines_take_over_again_once_the_change_is_undone(accelerate, warned):
    pipe = accelerate(small.sd())
    pipe.unet.set_attn_processor(Loud())
    draw(pipe)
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
        (lambda: small.sd(diffusers.StableDiffusionPAGPipeline), {"pag_scale": 3}, "PAG"),
    ],
)
def test_a_config_or_a_pipeline_that_asks_for_more(build, options, words, accelerate, warned):
    pipe = build()
    expected = draw(pipe, **options)
    assert distance(draw(accelerate(pipe), **options), expected) < 0.5
    (warning,) = warned()
    assert words in warning


@pytest.mark.slow
def test_what_leaves_the_maths_alone_stays_on_engines(accelerate, draw_on_engines, tmp_path, monkeypatch):
    small.sd().save_pretrained(tmp_path / "pipeline")
    pipe = diffusers.DiffusionPipeline.from_pretrained(tmp_path / "pipeline")
    expected = draw(pipe)
    accelerate(pipe).enable_attention_slicing()
    pipe.unet.enable_gradient_checkpointing()
    pipe.unet.to(memory_format=torch.channels_last).train()
    pipe.unet.register_to_config(sample_size=8)
    pipe.vae.config.force_upcast = False
    pipe.unet.conv_in.note_of_another_library = print
    monkeypatch.setattr(torch.nn.Module, "load_state_dict", lambda *_: None)
    monkeypatch.setattr(torch.nn.Linear, "reset_parameters", lambda _: None)
    monkeypatch.setattr(torch, "load", lambda *_: None)
    assert distance(draw_on_engines(pipe), expected) < 0.5


@pytest.mark.slow
@pytest.mark.parametrize("is_replaced_first", [True, False])
def test_a_kind_of_vae_without_engines_says_so_once(is_replaced_first, accelerate, warned):
    pipe = small.sd() if is_replaced_first else accelerate(small.sd())
    pipe.vae = diffusers.AsymmetricAutoencoderKL(down_block_out_channels=(32,), up_block_out_channels=(32,))
    for _ in range(2):
        draw(accelerate(pipe) if is_replaced_first else pipe)
    (warning,) = warned()
    assert warning.endswith("leaves the vae on PyTorch: there are no engines for an AsymmetricAutoencoderKL.")


def test_a_step_cache_that_is_dropped_with_its_engine_says_so_once(accelerate, warned):
    pipe = accelerate(small.sd(), step_cache="fast")
    pipe.unet.register_to_config(center_input_sample=True)
    draw(pipe), draw(pipe)
    (warning,) = warned()
    assert "on PyTorch and without the step cache, because the UNet's config" in warning


@pytest.mark.slow
def test_a_full_disk_is_tried_again_in_the_next_job(accelerate, store, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    pipe = accelerate(small.sd())
    with monkeypatch.context() as patch:
        patch.setattr(OrtBackend, "build", fail)
        assert distance(draw(pipe), draw(small.sd())) == 0
    draw(pipe)
    assert len(store.engines()) == 3


def test_a_call_that_needs_gradients_gets_them(accelerate, warned):
    unet = accelerate(small.sd()).unet
    (latent, timesteps, context, _), _ = models.example(models.shared())
    unet(latent.requires_grad_(), timesteps, context).sample.sum().backward()
    assert latent.grad.any()
    assert "gradients" in warned()[0]


@pytest.mark.slow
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


@pytest.mark.slow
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
