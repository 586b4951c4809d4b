"""A ControlNet skips the steps that the denoiser reuses, and the image stays that of a whole ControlNet.

The reference is the same cached job with diffusers' own ControlNet, which PyTorch runs whole at every step.
"""

import contextlib

import diffusers
import pytest
import torch

import sd_engines
from sd_engines._base.errors import OutOfMemory
from sd_engines.hosts._diffusers.hook import model_in
from sd_engines.ort_backend._runner import OrtRunner
from tests.hosts.diffusers import small
from tests.models.families.cases import sd3_controlnet
from tests.models.unet import variants
from tests.support import models, parts
from tests.support.standins import gpu

STEPS = 6
ALTERNATE = {"every": 2}
TOLERANCE = 0.05
"""In levels of 255."""
ONE = {"image": small.picture()}
TWO = {"image": [small.picture(), small.picture(seed=1)]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("store")


def controlled(controlnet, make=small.sd, kind=diffusers.StableDiffusionControlNetPipeline):
    pipe = make(kind, controlnet=controlnet)
    pipe.scheduler = diffusers.EulerDiscreteScheduler(beta_end=0.001)  # or the residuals would soar
    return pipe


@contextlib.contextmanager
def on_pytorch(pipe):
    """A hook inside a ControlNet rules its engine out. Yields a list with an item for each of its runs."""
    runs, nets = [], set(getattr(pipe.controlnet, "nets", [pipe.controlnet]))
    with contextlib.ExitStack() as hooks:
        for net in nets:
            layer = net.conv_in if hasattr(net, "conv_in") else net.pos_embed_input
            hooks.enter_context(layer.register_forward_hook(lambda *_: runs.append(1)))
        yield runs


@pytest.fixture
def compare(folder, engine_runs, reused):
    """Returns the steps on which a ControlNet's engine ran, and those on which the denoiser reused."""

    def compare(pipe, step_cache=ALTERNATE, **options):
        sd_engines.accelerate(pipe, "ort", folder, step_cache=step_cache)
        options |= {"num_inference_steps": STEPS, "height": 64, "width": 64}
        small.draw(pipe, **options)  # exports and self-checks
        reused.clear()
        with on_pytorch(pipe) as runs:
            expected = small.draw(pipe, **options)
        assert len(runs) >= STEPS
        expected_reuse = list(reused)
        reused.clear()
        engine_runs.clear()
        assert small.distance(small.draw(pipe, **options), expected) < TOLERANCE
        assert reused == expected_reuse
        timesteps = pipe.scheduler.timesteps.tolist()
        steps = [timesteps.index(float(x["timesteps"][0])) for x in engine_runs if "hint" in x]
        return steps, [step for step, was_reused in reused if was_reused]

    return compare


@pytest.mark.parametrize(
    "options",
    [{}, {"guess_mode": True}, {"num_images_per_prompt": 2, "controlnet_conditioning_scale": 0.5}],
    ids=["plain", "guess mode", "a batch"],
)
def test_one_unit_runs_only_on_computed_steps(options, compare):
    assert compare(controlled(models.controlnet()), **ONE, **options) == ([0, 2, 4], [1, 3, 5])


def test_without_a_step_cache_it_runs_at_every_step(compare):
    assert compare(controlled(models.controlnet()), "off", **ONE) == (list(range(STEPS)), [])


def test_a_controlnet_that_tiles_wraps_its_first_residual_too(compare):
    pipe = controlled(models.controlnet())
    for layer in pipe.controlnet.modules():
        if isinstance(layer, torch.nn.Conv2d):
            layer.padding_mode = "circular"
    assert compare(pipe, **ONE) == ([0, 2, 4], [1, 3, 5])


@pytest.mark.parametrize("is_shared", [False, True], ids=["two models", "one model"])
def test_a_unit_that_ends_on_a_reused_step_makes_the_other_run(is_shared, compare):
    first = models.controlnet()
    pipe = controlled([first, first if is_shared else models.controlnet(seed=1)])
    assert compare(pipe, **TWO) == ([0, 0, 2, 2, 4, 4], [1, 3, 5])
    options = {"control_guidance_end": [0.5, 1.0], "controlnet_conditioning_scale": [1.0, 0.5]}
    assert compare(pipe, **TWO, **options) == ([0, 0, 2, 2, 3, 3, 4, 4], [1, 5])


def test_a_unit_that_starts_on_a_reused_step_runs_there(compare):
    options = {"control_guidance_start": 0.1, "step_cache": {"every": 3}}
    assert compare(controlled(models.controlnet()), **ONE, **options) == ([0, 1, 3], [2, 4, 5])


def test_an_edit_to_the_negative_prompt_that_the_controlnet_never_sees_makes_it_run(compare):
    def edit(_pipe, index, _timestep, tensors):
        negative, positive = tensors["prompt_embeds"].chunk(2)
        return {"prompt_embeds": torch.cat([-negative, positive])} if index == 2 else {}

    options = {"callback_on_step_end": edit, "callback_on_step_end_tensor_inputs": ["prompt_embeds"]}
    pipe = controlled(models.controlnet())
    assert compare(pipe, **ONE, guess_mode=True, **options) == ([0, 2, 3, 4], [1, 5])


@pytest.mark.slow
@pytest.mark.parametrize("layer", ["mid_block.resnets.0", "time_embedding"])
def test_a_unet_that_leaves_its_engine_during_the_job_gets_true_residuals(layer, compare):
    pipe, hooks = controlled(models.controlnet()), contextlib.ExitStack()

    def patch(_pipe, index, _timestep, _tensors):
        if index == 2:
            hooks.enter_context(pipe.unet.get_submodule(layer).register_forward_hook(lambda *_: None))
        elif index == STEPS - 1:
            hooks.close()
        return {}

    assert compare(pipe, **ONE, callback_on_step_end=patch) == ([0, 2, 3, 4, 5], [1])


def test_new_weights_on_a_reused_step_make_it_run(compare):
    pipe = controlled(models.controlnet())

    def change(_pipe, index, _timestep, _tensors):
        if index in (2, STEPS - 1):
            pipe.controlnet.controlnet_down_blocks[0].weight.neg_()
        return {}

    assert compare(pipe, **ONE, callback_on_step_end=change) == ([0, 2, 3, 4], [1, 3, 5])


def test_a_cut_that_keeps_deeper_blocks_fresh_gets_true_residuals(compare):
    schedule = ALTERNATE | {"blocks": ["middle_block"]}
    assert compare(controlled(models.controlnet()), schedule, **ONE) == (list(range(STEPS)), [1, 3, 5])


def test_pytorch_takes_over_a_deferred_run_that_fails(compare, monkeypatch):
    pipe, run = controlled(models.controlnet()), OrtRunner.run

    def fail_on_step_1(self, inputs):
        if "hint" in inputs and inputs["timesteps"][0] == pipe.scheduler.timesteps[1]:
            raise OutOfMemory("There is too little memory.")
        return run(self, inputs)

    monkeypatch.setattr(OrtRunner, "run", fail_on_step_1)
    assert compare(pipe, **ONE, control_guidance_start=0.1) == ([0], [3, 5])
    assert model_in(pipe.controlnet).report.reasons


@pytest.mark.slow
def test_on_a_gpu_a_deferred_run_comes_between_the_unets_stages(store, reused, monkeypatch):
    gpu.install(monkeypatch)
    pipe = sd_engines.accelerate(controlled(models.controlnet()), "trt", store.root, step_cache=ALTERNATE)
    options = ONE | {"num_inference_steps": STEPS, "control_guidance_start": 0.5}
    with on_pytorch(pipe):
        expected = small.draw(pipe, **options)
    reused.clear()
    assert small.distance(small.draw(pipe, **options), expected) < TOLERANCE
    assert [step for step, was_reused in reused if was_reused] == [1, 5]
    assert model_in(pipe.controlnet).report.engines


@pytest.mark.slow
def test_a_union_with_two_control_images(compare):
    kind = diffusers.StableDiffusionXLControlNetUnionPipeline
    pipe = controlled(variants.union(), small.sdxl, kind)
    options = {"control_image": TWO["image"], "control_mode": [1, 4]}
    assert compare(pipe, **options, controlnet_conditioning_scale=[0.3, 0.9]) == ([0, 2, 4], [1, 3, 5])
    steps, _ = compare(pipe, **options, control_guidance_end=[0.5, 1.0])
    assert steps == [0, 2, 3, 4]


@pytest.mark.slow
def test_sdxls_small_controlnet_which_reads_no_prompt(compare):
    pipe = controlled(variants.small_controlnet(), small.sdxl, diffusers.StableDiffusionXLControlNetPipeline)
    assert compare(pipe, **ONE) == ([0, 2, 4], [1, 3, 5])


@pytest.mark.slow
def test_sd3s_controlnet(compare):
    components = small.sd3("3.5").components | {"transformer": parts.sd3("3.5", num_layers=3)}
    pipe = diffusers.StableDiffusion3ControlNetPipeline(**components, controlnet=sd3_controlnet("3.5"))
    options = {"control_image": small.picture(), "max_sequence_length": 8, "guidance_scale": 2}
    assert compare(pipe, **options) == ([0, 2, 4], [1, 3, 5])
    assert compare(pipe, **options, control_guidance_end=0.5) == ([0, 2, 3, 4], [1, 5])
