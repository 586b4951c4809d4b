"""Each family against its own library, on each back end."""

import onnx
import onnxruntime
import pytest
import torch
from transformers import AutoTokenizer, T5EncoderModel

import sd_engines
from sd_engines.hosts._diffusers.pipeline import hooked_models
from tests.models.families.cases import (
    CASES,
    Case,
    alone,
    anima_calls,
    decoder_calls,
    results,
    t5_calls,
    video_decoder_calls,
    z_image_calls,
)
from tests.ort import standin as ort_cuda
from tests.support import dits, models, parts
from tests.support.layers import LayersRun
from tests.support.standins import gpu

pytestmark = pytest.mark.slow

OUTSIDE_THE_GRAPH = {"quant_conv.weight", "post_quant_conv.weight"}


def compare(case, store, backend="ort", precision="fp32", expected=None):
    """The largest error, on engines alone."""
    model = case.build()
    expected = expected or results(case, model)
    pipe = sd_engines.accelerate(alone(model), backend, store.root, precision)
    results(case, model)  # a self-check runs PyTorch
    with LayersRun() as layers:
        found = results(case, model)
    assert [part.report.reasons for part in hooked_models(pipe) if part.report.reasons] == []
    assert layers.of(model) <= OUTSIDE_THE_GRAPH
    assert {engine.family for engine in store.engines()} == {case.family}
    sd_engines.restore(pipe)
    assert len(found) == len(expected)
    return max(map(models.error, found, expected))


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("place", ["ort cpu", "ort standin", "trt standin"])
def test_it_matches_its_library_at_every_size(name, place, store, monkeypatch):
    if place == "ort standin":
        ort_cuda.install(monkeypatch)
    elif place == "trt standin":
        gpu.install(monkeypatch)
    assert compare(CASES[name], store, place.split()[0]) < 1e-4
    assert len(store.engines()) == 1


@pytest.mark.parametrize(("release", "is_fused"), [("1.18.0", False), ("1.21.0", True)])
def test_modulation_and_rope_are_fused_on_cuda_if_the_release_can(release, is_fused, store, monkeypatch):
    ort_cuda.install(monkeypatch)
    monkeypatch.setattr(onnxruntime, "__version__", release)
    assert compare(CASES["flux dev"], store) < 1e-4
    nodes = onnx.load(store.engines()[0].folder / "model.onnx").graph.node
    assert any(x.op_type == "RotaryEmbedding" for x in nodes) == is_fused
    assert any(x.op_type == "LayerNormalization" and len(x.input) == 3 for x in nodes) == is_fused


@pytest.mark.parametrize(
    "name",
    [
        "sd3.5",
        "flux dev",
        "flux2 klein",
        "ltx",
        "wan by token",
        "open clip",
        "t5",
        "decoder",
        "ltx decoder 0.9.5",
    ],
)
def test_half_precision_passes_its_self_check(name, store):
    assert compare(CASES[name], store, precision="fp16") < 1e-2
    assert all(engine.check.passed for engine in store.engines())


def loud_t5():
    model = parts.t5()
    for name, weight in model.named_parameters():
        weight *= 60 if "DenseReluDense" in name else 1
    return model


def loud_z_image():
    model = dits.z_image()
    for name, weight in model.named_parameters():
        weight *= 150 if "feed_forward" in name else 400 if "to_v" in name or "to_out" in name else 1
    return model


def loud_anima():
    """Its branches fit fp16, and their gates take the residual stream beyond it."""
    model = dits.anima()
    for name, weight in model.named_parameters():
        weight *= 3e3 if name.endswith("ff.net.2.weight") else 1
    model.time_embed.t_embedder.linear_2.weight[-32:] *= 3e3
    return model


def loud_video_vae():
    vae = parts.ltx_vae()
    for layer in (vae.decoder.conv_in, vae.decoder.mid_block.resnets[0].conv2):
        layer.conv.weight *= 2e5
    return vae


@pytest.mark.parametrize(
    "case",
    [
        Case("T5 text encoder", loud_t5, t5_calls),
        Case("LTX-Video VAE decoder", loud_video_vae, video_decoder_calls),
        Case("Z-Image", loud_z_image, z_image_calls),
        Case("Anima", loud_anima, anima_calls),
    ],
    ids=["t5", "video", "z-image", "anima"],
)
def test_activations_beyond_fp16_come_out_right_in_fp16(case, store, monkeypatch):
    peaks, model = [], case.build()
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear | torch.nn.Conv3d) or type(layer).__name__.startswith(
            "CosmosTransformerB"
        ):
            layer.register_forward_hook(lambda _layer, _inputs, x: peaks.append(x.abs().max()))
    results(case, model)
    assert max(peaks) > torch.finfo(torch.half).max
    assert all(weight.half().isfinite().all() for weight in model.parameters())
    ort_cuda.install(monkeypatch)  # it rounds every node's result, and the CPU's provider does not
    assert compare(case, store, precision="fp16") < 1e-2


def test_fluxs_residual_stream_may_grow_beyond_fp16(store, monkeypatch):
    def loud():
        model = parts.flux()
        for block in model.single_transformer_blocks:
            block.norm.linear.bias[-model.inner_dim :] = 6e4  # the gates
        return model

    case, peaks, model = Case("Flux.1", loud, CASES["flux dev"].calls), [], loud()
    model.norm_out.register_forward_pre_hook(lambda _layer, inputs: peaks.append(inputs[0].abs().max()))
    results(case, model)
    assert max(peaks) > torch.finfo(torch.half).max
    ort_cuda.install(monkeypatch)
    assert compare(case, store, precision="fp16") < 1e-2


def test_a_wide_decoder_matches_on_winograds_convolution(store):
    case = Case("VAE decoder", lambda: parts.vae(block_out_channels=(16, 16, 128, 128)), decoder_calls)
    assert compare(case, store) < 1e-4


@pytest.mark.parametrize(("precision", "dtype"), [("fp32", torch.float32), ("fp16", torch.half)])
def test_t5_on_trained_weights_is_as_exact_as_pytorch(precision, dtype, store):
    """They magnify rounding, so far that PyTorch's own fp32 is 1e-4 off. Both sides are held against fp64."""
    name = "google/flan-t5-small"
    try:
        tokenizer, model = AutoTokenizer.from_pretrained(name), T5EncoderModel.from_pretrained(name)
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")

    def calls(model):
        prompts = ["A heron lands on a misty lake at dawn, and the camera pans slowly to the left.", "Rain."]
        yield model(**tokenizer(prompts, padding=True, return_tensors="pt"))
        yield model(
            tokenizer(prompts[0], padding="max_length", max_length=256, return_tensors="pt").input_ids
        )

    case = Case("T5 text encoder", lambda: model, calls)
    truth = results(case, T5EncoderModel.from_pretrained(name).double())
    theirs = results(case, T5EncoderModel.from_pretrained(name, torch_dtype=dtype))
    own_error = max(map(models.error, theirs, truth))
    assert compare(case, store, precision=precision, expected=truth) < max(1e-4, 2 * own_error) < 1
