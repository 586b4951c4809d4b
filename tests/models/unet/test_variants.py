"""Guidance and class embeddings, and the rarer ControlNets, from files and against diffusers."""

import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file

from sd_engines import EngineError, load_unet
from sd_engines._base.precision import Precision
from sd_engines._base.progress import Progress
from sd_engines._models.architecture import LAYERWISE, Upsampling
from sd_engines._models.denoiser import DenoiserCall
from sd_engines._models.loading import read_model
from sd_engines._models.unet.diffusers_format import checkpoint_names
from sd_engines._runtime.dispatch import Choice, Dispatcher
from sd_engines._runtime.export import export
from sd_engines._runtime.request import Request
from tests.models.unet import variants
from tests.support import engines, models

LIMIT = 1e-4
PROJECTED = {"projection_class_embeddings_input_dim": 10}


def exported(module, store, folder):
    """Returns the architecture of a saved model, and a function that runs its engine."""
    module.save_pretrained(folder)
    binding = engines.bind()
    binding.model = read_model(folder)
    assert engines.export_small(store, binding).check.passed
    return binding.model, lambda call: Dispatcher(binding, store).run(call, Choice(Precision.FP32)).outputs


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "family", "argument", "values"),
    [
        (variants.lcm, "SD 1.x LCM", "timestep_cond", torch.linspace(-9, 9, 64).view(4, 16)),
        (variants.upscaler, "SD 2.x upscaler", "class_labels", torch.tensor([0, 7, 20, 399])),
        (
            lambda: variants.unet(class_embed_type="timestep"),
            "SD 1.x",
            "class_labels",
            torch.tensor([0, 7, 20, 399]),
        ),
        (
            lambda: variants.unet(class_embed_type="identity"),
            "SD 1.x",
            "class_labels",
            torch.linspace(-2, 2, 512).view(4, 128),
        ),
        (
            lambda: variants.unet(class_embed_type="simple_projection", **PROJECTED),
            "SD 1.x",
            "class_labels",
            torch.linspace(-2, 2, 40).view(4, 10),
        ),
    ],
    ids=["LCM", "upscaler", "timestep", "identity", "simple_projection"],
)
def test_each_row_of_a_guidance_pair_gets_its_own_embedding(build, family, argument, values, store, tmp_path):
    unet = build()
    model, run = exported(unet, store, tmp_path / "unet")
    (latent, timesteps, context, _), _ = models.example(unet, height=9, **{argument: values[:2]})
    arguments = latent.repeat(2, 1, 1, 1), timesteps.repeat(2), torch.cat([context, -context])
    expected = unet(*arguments, **{argument: values}).sample
    assert models.error(unet(*arguments, **{argument: values.flip(0)}).sample, expected) > 100 * LIMIT

    architecture = model.architecture
    call = architecture.bridge.translate(unet, *arguments, **{argument: values}).call
    eager = architecture.eager_module(model.weights, Upsampling.CROP_FIRST)
    assert architecture.family == family
    assert models.error(run(call)[0], expected) < LIMIT
    assert models.error(eager(call, torch.float32)[0], expected) < LIMIT


@pytest.mark.slow
@pytest.mark.parametrize("options", [(LAYERWISE,), ("tiling-x",)])
def test_graph_options_keep_the_embeddings_and_the_missing_self_attention(options, store, tmp_path):
    """The self-check's reference is the plain PyTorch UNet, which the test above holds against diffusers."""
    variants.upscaler(time_cond_proj_dim=16).save_pretrained(tmp_path / "unet")
    binding = engines.bind()
    binding.model = read_model(tmp_path / "unet")
    request = replace(Request.parse(store, profile=engines.SMALL), options=options)
    assert export(binding, store, request, Progress()).check.passed


def test_what_changes_the_graph_and_no_shape_changes_the_key(tmp_path):
    keys = set()
    for index, changes in enumerate(({}, {"num_class_embeds": 4}, {"only_cross_attention": True})):
        models.build(cross_attention_dim=32, **changes).save_pretrained(tmp_path / str(index))
        keys.add(read_model(tmp_path / str(index)).architecture.key)
    assert len(keys) == 3


def test_an_lcm_runs_without_its_guidance_as_in_diffusers(store, tmp_path):
    unet = variants.lcm()
    unet.save_pretrained(tmp_path / "unet")
    arguments, expected = models.example(unet)
    assert models.error(load_unet(tmp_path / "unet", store=store.root)(*arguments), expected) < LIMIT


def test_embeddings_that_are_missing_misshapen_or_stray_are_refused(tmp_path):
    variants.upscaler().save_pretrained(tmp_path)
    upscaler, lcm = (read_model(each).architecture for each in (tmp_path, variants.lcm().state_dict()))
    for architecture, given, words in (
        (upscaler, {}, "needs class labels"),
        (lcm, {"guidance": torch.ones(3, 16)}, r"guidance embedding is of shape \[3, 16\]"),
        (lcm, {"embedding": torch.ones(2, 128)}, "takes no class or task embedding"),
    ):
        latent, context = (
            torch.ones(2, architecture.in_channels, 8, 8),
            torch.ones(2, 77, models.CONTEXT_WIDTH),
        )
        with pytest.raises(EngineError, match=words):
            DenoiserCall.checked(architecture, latent, 1, context, **given)


def test_a_controlnet_with_a_class_embedding_is_refused(tmp_path):
    models.controlnet(num_class_embeds=4).save_pretrained(tmp_path)
    with pytest.raises(EngineError, match="ControlNet has a class embedding"):
        read_model(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "family"),
    [(variants.small_controlnet, "SDXL small ControlNet"), (variants.mid_controlnet, "SDXL ControlNet")],
)
def test_sdxls_smaller_controlnets(build, family, store, tmp_path):
    controlnet = build()
    model, run = exported(controlnet, store, tmp_path / "folder")
    given, expected = models.controlnet_example(controlnet, batch=3, height=13, width=9)
    call = DenoiserCall.checked(model.architecture, given.latent, given.timesteps, given.context, given.y)
    outputs = run(call.with_hint(model.architecture, given.hint))
    assert (model.architecture.family, len(outputs)) == (family, len(expected))
    assert max(map(models.error, outputs, expected)) < LIMIT
    assert single_file(controlnet, tmp_path).architecture.key == model.architecture.key


@pytest.mark.slow
def test_union_and_promax_share_an_engine_in_every_form_of_file(store, tmp_path):
    model, _ = exported(variants.union(), store, tmp_path / "folder")
    assert model.architecture.family == "SDXL ControlNet Union"
    assert single_file(variants.union(tasks=8), tmp_path).architecture.key == model.architecture.key

    config = tmp_path / "folder" / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"_class_name": "ControlNetModel"}))
    assert read_model(tmp_path / "folder").architecture == model.architecture


def single_file(controlnet, folder):
    tensors = controlnet.state_dict()
    named = {f"control_model.{name}": tensors[theirs] for name, theirs in checkpoint_names(tensors).items()}
    save_file(named, folder / "single.safetensors")
    return read_model(folder / "single.safetensors")
