"""A step waits for the GPU once, and what it assumes in order to do so never costs a right result."""

import contextlib

import diffusers
import pytest
import torch

import sd_engines
from sd_engines._base.device import read_together, with_index
from sd_engines._base.errors import NotFinite
from sd_engines._base.precision import Precision
from sd_engines._models.denoiser import DenoiserCall
from sd_engines._models.loading import read_model
from sd_engines._runtime.binding import Binding
from sd_engines._runtime.cuda_stream import Stream
from sd_engines._runtime.dispatch import Choice, Dispatcher
from tests.hosts.diffusers import small
from tests.support import models
from tests.support.engines import export_small
from tests.support.reads import device_reads
from tests.support.standins import gpu as standin

STEPS = 5
FITTED = '{"forecast": "fitted"}'
FP32 = Choice(Precision.FP32)


@pytest.fixture(params=["stand-in", pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request, monkeypatch):
    """The back end and its device."""
    if request.param == "cuda":
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
        return "ort", with_index(torch.device("cuda"))
    standin.install(monkeypatch)
    return "trt", torch.device("cpu")


def dispatcher_for(module, place, store):
    backend, device = place
    binding = Binding(read_model(module.state_dict()), device, backend)
    export_small(store, binding, "fp32")
    return Dispatcher(binding, store)


def reads_by_step(pipe, device, **options):
    """Those of a picture's steps, as far as they happen inside its denoiser and its ControlNet."""
    calls, counting = [], contextlib.ExitStack()
    modules = list(filter(None, (pipe.unet, getattr(pipe, "controlnet", None))))
    with contextlib.ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(
                module.register_forward_pre_hook(
                    lambda *_: calls.append(counting.enter_context(device_reads(device)))
                )
            )
            hooks.enter_context(module.register_forward_hook(lambda *_: counting.close()))
        picture = small.draw(pipe, num_inference_steps=STEPS, **options)
    steps = zip(*(calls[index :: len(modules)] for index in range(len(modules))), strict=True)
    return picture, [[read for reads in step for read in reads] for step in steps]


def test_the_counter_sees_every_kind_of_read(monkeypatch):
    monkeypatch.setattr("tests.support.reads._note", lambda reads: reads.append("read"))
    x = torch.ones(2)
    with device_reads(x.device) as reads:
        torch.equal(x, x), float(x[0]), bool(x.all()), x.tolist(), x.cpu().sum().item(), x.nonzero()
    assert len(reads) == 6


@pytest.mark.slow
@pytest.mark.parametrize(
    ("step_cache", "has_controlnet", "waits"),
    [("off", False, 1), ("off", True, 1), (FITTED, False, 2), (FITTED, True, 3)],
)
def test_a_pipelines_steps_after_the_first(step_cache, waits, has_controlnet, place, store):
    backend, device = place
    pipe, options = small.sd(), {}
    if has_controlnet:
        pipe = small.sd(diffusers.StableDiffusionControlNetPipeline, controlnet=models.controlnet())
        pipe.scheduler = diffusers.EulerDiscreteScheduler(beta_end=0.001)  # or the residuals would soar
        options = {"image": small.picture()}
    expected = small.draw(pipe.to(device), num_inference_steps=STEPS, **options)
    sd_engines.accelerate(pipe, backend, store.root, step_cache=step_cache)
    small.draw(pipe, **options)
    picture, (_, *later) = reads_by_step(pipe, device, **options)
    assert [len(reads) for reads in later] == [waits] * (STEPS - 1), later
    assert step_cache != "off" or small.distance(picture, expected) < 0.5


@pytest.mark.slow
@pytest.mark.parametrize("change", ["latent", "timesteps"])
def test_a_batch_that_stops_being_guidance_pairs_is_computed_again(change, place, store):
    unet, dispatcher = models.shared(), dispatcher_for(models.shared(), place, store)
    (latent, timesteps, context, _), _ = models.example(unet)
    paired = {"latent": latent[[0, 0]], "timesteps": timesteps[[0, 0]]}
    apart = paired | {change: {"latent": latent, "timesteps": timesteps}[change]}
    counts = []
    for given in (paired, paired, apart, apart, paired):
        call = DenoiserCall(**given, context=context).map(lambda x: x.to(place[1]))
        with device_reads(place[1]) as reads:
            noise = dispatcher.run(call, FP32).noise
        assert models.error(noise, unet(*given.values(), context).sample) < 1e-4
        counts.append(len(reads))
    assert counts[1:] == [1, 2, 1, 1]


@pytest.mark.slow
def test_a_controlnet_that_overflowed_unseen_is_checked_at_every_later_step(place, store):
    dispatcher = dispatcher_for(models.controlnet(), place, store)
    sound = models.controlnet_example(models.controlnet())[0].map(lambda x: x.to(place[1]))
    broken = DenoiserCall(sound.latent, sound.timesteps, sound.context, hint=sound.hint * torch.inf)
    with pytest.raises(NotFinite):
        dispatcher_for(models.controlnet(), place, store).run(broken, FP32)

    dispatcher.run(sound, FP32)
    residuals = dispatcher.run(broken, FP32).outputs
    controlled = DenoiserCall(sound.latent, sound.timesteps, sound.context, control=tuple(residuals))
    with pytest.raises(NotFinite, match="A ControlNet gave NaN"):
        dispatcher_for(models.shared(), place, store).run(controlled, FP32)

    dispatcher.begin_job()
    dispatcher.run(sound, FP32)
    with pytest.raises(NotFinite):
        dispatcher.run(broken, FP32)


@pytest.mark.slow
@pytest.mark.parametrize("has_room", [True, False])
def test_cuda_graphs_stay_from_picture_to_picture_while_memory_allows(has_room, place, store, monkeypatch):
    backend, device = place
    monkeypatch.setattr("sd_engines._runtime.binding.has_room_to_spare", lambda device, cells: has_room)
    pipe = sd_engines.accelerate(small.sd().to(device), backend, store.root)
    first = small.draw(pipe, num_inference_steps=STEPS)
    captures, capture = [], Stream.capture
    monkeypatch.setattr(Stream, "capture", lambda *given: captures.append(None) or capture(*given))
    small.draw(pipe, num_inference_steps=STEPS)  # the text encoder and the VAE may be recorded now
    captures.clear()
    assert small.distance(small.draw(pipe, num_inference_steps=STEPS), first) < 0.5
    assert bool(captures) != has_room


def test_tensors_of_any_type_and_shape_are_read_together():
    tensors = [torch.tensor(True), torch.tensor([2**62 + 1]), torch.randn(3, 2).T, torch.zeros(2, 0)]
    tensors += [torch.tensor(5.0).expand(1), torch.randn(3, 2)[:1, 1]]
    with device_reads(torch.device("cpu")) as reads:
        copies = read_together(*tensors)
    assert len(reads) == 1
    assert all(
        copy.dtype == x.dtype and torch.equal(copy, x) for copy, x in zip(copies, tensors, strict=True)
    )
