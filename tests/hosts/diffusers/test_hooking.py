"""`accelerate` and `restore` beside whatever else wraps, copies or moves a pipeline's models."""

import copy
import inspect
import itertools
import pickle
from concurrent.futures import ThreadPoolExecutor

import diffusers
import pytest
import torch
from accelerate.hooks import CpuOffload, add_hook_to_module, remove_hook_from_module
from peft import LoraConfig, get_peft_model

import sd_engines
from sd_engines import EngineError
from tests.hosts.diffusers import small
from tests.hosts.diffusers.small import distance, draw
from tests.support import models, parts
from tests.support.layers import LayersRun


def attributes(pipe):
    models = [each for each in vars(pipe).values() if isinstance(each, torch.nn.Module)]
    return set(vars(pipe)), [set(vars(layer)) for model in models for layer in model.modules()]


@pytest.mark.slow
def test_restore_leaves_no_trace_even_after_accelerating_twice(accelerate, draw_on_engines, engine_runs):
    pipe = small.sd()
    expected, before, signature = draw(pipe), attributes(pipe), inspect.signature(pipe.unet.forward)
    draw_on_engines(accelerate(accelerate(pipe)))
    assert inspect.signature(pipe.unet.forward) == signature
    assert sd_engines.restore(sd_engines.restore(pipe)) is pipe
    engine_runs.clear()
    assert distance(draw(pipe), expected) == 0
    assert (attributes(pipe), engine_runs) == (before, [])


def never(*_):
    raise AssertionError("the compiler ran")


@pytest.mark.slow
def test_compiled_modules_are_unwrapped_and_come_back(accelerate, draw_on_engines):
    nets = [models.controlnet(), models.controlnet(seed=1)]
    pipe, job = (
        small.sd(diffusers.StableDiffusionControlNetPipeline, controlnet=nets),
        {"image": [small.picture()] * 2},
    )
    expected, whole = draw(pipe, **job), {"backend": never, "fullgraph": True}
    pipe.unet = unet = torch.compile(pipe.unet, **whole)
    pipe.controlnet.nets[1] = net = torch.compile(nets[1], **whole)
    pipe.vae.decode = decode = torch.compile(pipe.vae.decode, **whole)
    pipe.text_encoder.compile(**whole)
    assert distance(draw_on_engines(accelerate(pipe), **job), expected) < 0.5
    sd_engines.restore(pipe)
    assert (pipe.unet, pipe.controlnet.nets[1], pipe.vae.decode) == (unet, net, decode)
    assert pipe.text_encoder._compiled_call_impl


@pytest.mark.slow
def test_a_peft_model_is_unwrapped(accelerate, draw_on_engines):
    pipe = small.sd()
    pipe.unet = get_peft_model(pipe.unet, LoraConfig(target_modules=["to_v"], init_lora_weights=False))
    expected = draw(pipe)
    assert distance(expected, draw(small.sd())) > 2
    assert distance(draw_on_engines(accelerate(pipe)), expected) < 0.5


@pytest.mark.slow
@pytest.mark.parametrize("is_offloaded_first", [True, False])
def test_the_engine_runs_inside_an_offloading_hook(
    is_offloaded_first, accelerate, draw_on_engines, engine_runs
):
    fetches = []

    class Counted(CpuOffload):
        def pre_forward(self, module, *args, **kwargs):
            fetches.append(module)
            return super().pre_forward(module, *args, **kwargs)

    pipe = small.sd()
    expected = draw(pipe)
    if is_offloaded_first:
        add_hook_to_module(pipe.unet, Counted("cpu"))
    accelerate(pipe)
    for _ in range(2):  # as a pipeline does after each job
        remove_hook_from_module(pipe.unet)
        add_hook_to_module(pipe.unet, Counted("cpu"))
        assert distance(draw_on_engines(pipe), expected) < 0.5
    fetches.clear(), engine_runs.clear()
    assert distance(draw(sd_engines.restore(pipe)), expected) == 0
    assert (len(fetches), engine_runs) == (3, [])


@pytest.mark.slow
def test_a_copy_of_a_model_has_its_own_weights_and_runs_on_pytorch(accelerate, draw_on_engines):
    pipe = accelerate(small.sd())
    draw_on_engines(pipe)
    (latent, timesteps, context, _), expected = models.example(models.shared())
    for twin in (copy.deepcopy(pipe.unet), pickle.loads(pickle.dumps(pipe.unet))):
        twin.conv_out.bias += 1
        with LayersRun() as layers:
            assert models.error(twin(latent, timesteps, context).sample - 1, expected) < 1e-4
        assert layers.of(twin)


@pytest.mark.slow
@pytest.mark.field_case("A deep copy of a pipeline says why it runs on PyTorch")
def test_a_deep_copy_says_once_that_it_runs_on_pytorch_and_can_be_accelerated(
    accelerate, warned, engine_runs
):
    pipe = accelerate(small.sd())
    expected, twin = draw(pipe), copy.deepcopy(pipe)
    engine_runs.clear()
    for _ in range(2):
        assert distance(draw(twin), expected) < 0.5
    assert not engine_runs
    assert ["copy of an accelerated model" in warning for warning in warned()] == [True] * 3
    draw(accelerate(twin))
    with LayersRun() as layers:
        assert distance(draw(twin), expected) < 0.5
    assert (layers.of(twin.unet), len(warned())) == (set(), 3)


class Caching:
    """Replaces `forward` as the DeepCache package does, and puts back what it found."""

    def __init__(self, unet):
        self.found = {layer: layer.forward for layer in (unet, unet.mid_block)}
        unet.forward = lambda *args, **kwargs: self.found[unet](*args, **kwargs)
        unet.mid_block.forward = lambda x, *_, **__: 9 * x

    def disable(self):
        for layer, forward in self.found.items():
            layer.forward = forward


@pytest.mark.slow
@pytest.mark.field_case("The engine returns when DeepCache is disabled")
@pytest.mark.parametrize("is_enabled_first", [True, False])
def test_engines_return_when_another_library_takes_its_forward_out(is_enabled_first, accelerate, warned):
    pipe, twin = small.sd() if is_enabled_first else accelerate(small.sd()), small.sd()
    plain, caching, _ = draw(twin), Caching(pipe.unet), Caching(twin.unet)
    assert distance(draw(twin), plain) > 2
    assert distance(draw(accelerate(pipe) if is_enabled_first else pipe), draw(twin)) < 0.5
    caching.disable()
    draw(pipe)
    with LayersRun() as layers:
        assert distance(draw(pipe), plain) < 0.5
    assert (layers.of(pipe.unet), len(warned())) == (set(), 1)


@pytest.mark.slow
def test_a_wrapper_around_forward_keeps_the_engine_and_a_replacement_is_told(
    accelerate, draw_on_engines, warned
):
    pipe = accelerate(small.sd())
    ours = pipe.unet.forward
    pipe.unet.forward = lambda *args, **kwargs: ours(*args, **kwargs)
    draw_on_engines(pipe)
    pipe.unet.forward = lambda *args, **kwargs: type(pipe.unet).forward(pipe.unet, *args, **kwargs)
    draw(pipe), draw(pipe)
    (warning,) = warned()
    assert "its forward has been replaced" in warning


@pytest.mark.slow
def test_a_model_that_is_replaced_later_gets_engines(accelerate, draw_on_engines):
    pipe, twin = accelerate(small.sd()), small.sd()
    draw_on_engines(pipe)
    pipe.vae, twin.vae = parts.vae(seed=1), parts.vae(seed=1)
    assert distance(draw_on_engines(pipe), draw(twin)) < 0.5


@pytest.mark.slow
def test_other_weights_a_new_token_and_a_derived_pipeline_are_followed(accelerate, draw_on_engines):
    pipe, twin = accelerate(small.sd()), small.sd()
    draw_on_engines(pipe)
    for each in (pipe, twin):
        each.unet.load_state_dict(models.shared(seed=1).state_dict())
        each.vae.load_state_dict(parts.vae(seed=1).state_dict(), assign=True)
        each.load_textual_inversion({"<fox>": torch.linspace(-1, 1, models.CONTEXT_WIDTH)})
    pipe, twin = map(diffusers.StableDiffusionImg2ImgPipeline.from_pipe, (pipe, twin))
    job = {"prompt": "a <fox>", "image": small.picture()}
    assert distance(draw_on_engines(pipe, **job), draw(twin, **job)) < 0.5


@pytest.mark.slow
def test_a_pipeline_in_bf16_passes_its_checks_and_keeps_its_type(accelerate, draw_on_engines, store):
    pipe = accelerate(small.sd3("3.5").to(torch.bfloat16))
    draw_on_engines(pipe, max_sequence_length=8)
    assert all(engine.check.passed for engine in store.engines())
    assert pipe(small.PROMPT, num_inference_steps=1, output_type="latent")[0].dtype == torch.bfloat16


def test_threads_take_turns(accelerate):
    unet = accelerate(small.sd()).unet
    examples = [models.example(models.shared(), height=height) for height in (8, 9, 10, 11)] * 3
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(lambda example: unet(*example[0][:3]).sample, examples)
    assert max(models.error(x, example[1]) for x, example in zip(found, examples, strict=True)) < 1e-4


def test_a_denoiser_of_another_family_is_left_alone_with_a_warning(accelerate, warned):
    unet = diffusers.UNet2DModel(8, block_out_channels=(32,) * 4, layers_per_block=1)
    accelerate(diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()))
    assert "no engines for a UNet2DModel" in warned()[0]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"backend": "cuda"}, "no back end"),
        ({"precision": "fp4"}, "no precision"),
        ({"step_cache": 1}, "no step cache"),
    ],
)
def test_a_wrong_option_is_refused_at_once(options, words):
    with pytest.raises(EngineError, match=words):
        sd_engines.accelerate(small.sd(), **options)


@pytest.mark.parametrize("pipe", [None, "model.safetensors", torch.nn.Linear(1, 1)])
def test_what_is_no_pipeline_is_refused(pipe):
    with pytest.raises(EngineError, match="no pipeline"):
        sd_engines.accelerate(pipe)


def hook_after(model, factor):
    model.register_forward_hook(lambda _model, _inputs, x: (x[0] * factor(),))


def hook_before(model, factor):
    model.register_forward_pre_hook(lambda _model, inputs: (inputs[0] * factor(), *inputs[1:]))


def wrap_forward(model, factor):
    inner = model.forward
    model.forward = lambda *args, **kwargs: (inner(*args, **kwargs)[0] * factor(),)


@pytest.mark.parametrize("surround", [hook_after, hook_before, wrap_forward])
def test_what_surrounds_a_model_takes_no_part_in_its_self_check(surround, accelerate, warned):
    plain, twin, pipe = draw(small.sd()), small.sd(), accelerate(small.sd())
    for each in (twin, pipe):
        surround(each.unet, itertools.count(0.5, 0.25).__next__)  # so that an extra call shows
    expected = draw(twin)
    assert distance(draw(pipe), expected) < 0.5 < 2 < distance(expected, plain)
    with LayersRun() as layers:
        draw(pipe)
    assert (layers.of(pipe.unet), warned()) == (set(), [])
