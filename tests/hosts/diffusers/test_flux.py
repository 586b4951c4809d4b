"""Flux's pipelines on engines, against the same pipelines on PyTorch."""

import diffusers
import pytest
import torch
from peft import LoraConfig

from tests.hosts.diffusers import small
from tests.hosts.diffusers.small import distance, draw
from tests.models.families.cases import CASES, alone, results
from tests.support import models, parts
from tests.support.layers import LayersRun

pytestmark = pytest.mark.slow

SIZE = {"height": 48, "width": 80, "max_sequence_length": 12}


def controlled():
    config = {
        name: x for name, x in parts.flux(num_layers=1, num_single_layers=2).config.items() if name[0] != "_"
    }
    del config["out_channels"]
    controlnet = parts.seeded(lambda: diffusers.FluxControlNetModel(**config))
    return small.flux(diffusers.FluxControlNetPipeline, controlnet=controlnet)


PIPELINES = {
    "dev": (
        small.flux,
        {"prompt": [small.PROMPT, "blue"], "negative_prompt": ["a", ""], "true_cfg_scale": 2},
    ),
    "kontext": (
        lambda: small.flux(diffusers.FluxKontextPipeline),
        {"image": small.picture(32, 48), "max_area": 48 * 80, "_auto_resize": False},
    ),
    "fill": (
        lambda: small.flux(diffusers.FluxFillPipeline, parts.flux(in_channels=288, out_channels=16)),
        {"image": small.picture(80, 48), "mask_image": small.picture(80, 48, seed=1)},
    ),
    "controlnet": (controlled, {"control_image": small.picture(80, 48)}),
    "klein": (
        small.flux2,
        {"prompt": [small.PROMPT, "blue"], "image": [small.picture(), small.picture(64, 96)]},
    ),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_only_what_has_no_engines_stays_on_pytorch(name, accelerate, warned):
    build, options = PIPELINES[name]
    pipe, options = build(), SIZE | options
    expected = draw(pipe, **options)
    draw(accelerate(pipe), **options)
    with LayersRun() as layers:
        assert distance(draw(pipe, **options), expected) < 0.1
    modules = {key: x for key, x in pipe.components.items() if isinstance(x, torch.nn.Module)}
    on_pytorch = {key for key, x in modules.items() if any("quant_conv" not in each for each in layers.of(x))}
    assert on_pytorch == {"controlnet": {"controlnet"}, "klein": {"text_encoder"}}.get(name, set())
    assert [message.split()[4] for message in warned()] == list(on_pytorch)


@pytest.mark.parametrize("build", [small.flux, small.flux2])
def test_a_lora_needs_no_export(build, accelerate, store):
    pipe, twin = accelerate(build()), build()
    plain, engines = draw(pipe, **SIZE), len(store.engines())
    for each in (pipe, twin):
        torch.manual_seed(2)
        each.transformer.add_adapter(LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False))
    for strength in (1.0, -0.5):
        for each in (pipe, twin):
            each.set_adapters("default", strength)
        with LayersRun() as layers:
            found = draw(pipe, **SIZE)
        assert not layers.of(pipe.transformer)
        assert distance(found, draw(twin, **SIZE)) < 0.1 < 1 < distance(found, plain)
    assert len(store.engines()) == engines


@pytest.mark.parametrize(("build", "calls"), [(small.flux, 1), (small.flux2, 2)])
def test_the_step_cache_reuses_and_is_exact_when_it_does_not(build, calls, accelerate, reused):
    pipe, options = build(), SIZE | {"num_inference_steps": 8}
    expected = draw(pipe, **options)
    assert distance(draw(accelerate(pipe, step_cache={"every": 1}), **options), expected) < 0.1
    reused.clear()
    assert (
        0.1 < distance(draw(accelerate(pipe, step_cache={"every": 2, "first": 1}), **options), expected) < 30
    )
    assert reused == [(step, bool(step % 2)) for step in range(8) for _ in range(calls)]


def test_the_step_cache_counts_from_where_image_to_image_begins(accelerate, reused):
    pipe = accelerate(small.flux(diffusers.FluxImg2ImgPipeline), step_cache={"every": 2, "first": 1})
    draw(pipe, **SIZE, image=small.picture(80, 48), strength=0.5, num_inference_steps=16)
    assert reused == [(step, bool(step % 2)) for step in range(8)]


@pytest.mark.parametrize("build", [parts.flux, parts.flux2])
def test_fused_projections_alone_count(build, accelerate, warned):
    model, case = build(), CASES["flux dev"]
    model.fuse_qkv_projections()
    model.requires_grad_(False)
    model.transformer_blocks[0].attn.to_added_qkv.weight *= 3
    expected = results(case, model)
    pipe = accelerate(alone(model))
    assert max(map(models.error, results(case, pipe.model), expected)) < 1e-4
    assert warned() == []
