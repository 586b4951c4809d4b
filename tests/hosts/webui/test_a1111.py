"""The adapter, on a stand-in WebUI."""

import functools
import gc
import runpy
import weakref

import pytest
import torch

from sd_engines._base.errors import OutOfMemory
from sd_engines._base.progress import Progress
from sd_engines._runtime.request import Request
from sd_engines.ort_backend._runner import OrtRunner
from tests.support import models
from tests.support.engines import SMALL, rewrite_check


@pytest.fixture
def engine(adapter, unet, service):
    return service.export(Request.parse(adapter.store, profile=SMALL), Progress())


@pytest.fixture
def generate(host, reference):
    """Samples, holds every result against diffusers, and returns the infotext fields."""

    def generate(*sizes, job=None, reference=reference):
        steps, expected = zip(*(models.example(reference, **size) for size in sizes or [{}, {}]), strict=True)
        host.pytorch_calls = 0
        job, results = host.sample(steps, job=job)
        assert max(map(models.error, results, expected)) < 1e-4
        fields = job.extra_generation_params
        assert (host.pytorch_calls == 0) == (set(fields) == {"Engine"})
        return fields

    return generate


def test_before_an_export_pytorch_runs_and_says_why(unet, generate, service):
    assert generate() == {"Engine fallback": "no engine has been exported for this SD 1.x model yet"}
    assert service.last_picture().startswith("The last picture ran on PyTorch, because no engine")


def test_after_an_export_the_engine_runs_and_is_bound_once(binds, engine, generate, host):
    assert (engine.check.passed, engine.check.reference) == (True, "the WebUI's UNet")
    assert generate() == generate({"batch": 1, "length": 154}, {"batch": 6}) == {"Engine": engine.id}
    assert len(binds) == 1
    job, _ = host.sample([models.example(models.shared())[0]])
    assert list(job.comments) == ['SD Engines: ran on engine "SD 1.x, 32 to 128 px".']


@pytest.mark.slow
def test_the_sd_unet_setting(engine, generate, host, adapter):
    assert [option.label for option in host.options] == ["Engines (always)", engine.label]
    assert host.modules.sd_unet.get_unet_option(engine.label) is None  # so the host parks nothing
    rewrite_check(adapter.store, engine, engine_seconds=1e3)
    outcomes = {}
    for setting in ("Automatic", "Engines (always)", engine.label, "None"):
        host.opts.sd_unet = setting
        outcomes[setting] = generate()
    assert "slower than PyTorch" in outcomes["Automatic"]["Engine fallback"]
    assert outcomes["Engines (always)"] == outcomes[engine.label] == {"Engine": engine.id}
    assert outcomes["None"] == {}


@pytest.mark.slow
@pytest.mark.field_case("Delete takes an engine off the disk and out of every list")
def test_delete_clears_the_lists_the_setting_and_the_memory(engine, generate, host, adapter, binds, service):
    adapter.release()
    host.opts.sd_unet = engine.label
    generate()
    service.remove(engine.id)
    assert ([option.label for option in host.options], host.opts.sd_unet) == (
        ["Engines (always)"],
        "Automatic",
    )
    assert binds[0]._session is None
    assert "no engine" in generate()["Engine fallback"]


def test_a_hires_pass_joins_its_picture_and_the_next_batch_starts_afresh(engine, host, service):
    small, large = (models.example(models.shared(), height=height)[0] for height in (8, 24))
    job, _ = host.sample([small])
    job.is_hr_pass = True
    host.sample([large], job=job)
    assert list(job.extra_generation_params) == ["Engine", "Engine fallback"]
    assert "partly on PyTorch, because no engine fits 64x192" in service.last_picture()
    job.iteration, job.is_hr_pass = 1, False
    host.sample([small], job=job)
    assert (job.extra_generation_params, len(job.comments)) == ({"Engine": engine.id}, 1)


@pytest.mark.slow
@pytest.mark.field_case("Changing or unloading the checkpoint frees the engine")
def test_another_checkpoint_frees_the_engine_and_takes_it_again(binds, engine, generate, host):
    other = models.build(seed=1)
    host.load(other)
    assert binds[0]._session is None
    assert generate(reference=other) == {"Engine": engine.id}
    host.modules.sd_models.send_model_to_cpu(None)
    assert binds[1]._session is None


@pytest.mark.slow
def test_a_dropped_checkpoint_is_freed_without_the_garbage_collector(engine, generate, host, unet):
    generate()
    weight = weakref.ref(unet.get_parameter("out.2.weight"))
    gc.disable()
    try:
        host.modules.sd_models.send_model_to_trash(None)
        unet.to("meta")
        assert weight() is None
    finally:
        gc.enable()


@pytest.mark.slow
def test_reload_ui_keeps_the_hook_and_doubles_nothing(engine, generate, host, engine_runs):
    host.reload_ui()
    assert (generate({}), len(engine_runs), len(host.options)) == ({"Engine": engine.id}, 1, 2)


@pytest.mark.parametrize("write", [lambda weight: weight.mul_(2), lambda weight: weight.data.mul_(2)])
def test_weights_changed_in_place_reach_the_engine(write, engine, generate, reference):
    generate()
    write(reference.conv_out.weight)
    assert generate() == {"Engine": engine.id}


@pytest.mark.slow
@pytest.mark.field_case("Hypernetworks and ToMe give PyTorch's image, with a reason")
def test_what_the_engine_does_not_reproduce_runs_on_pytorch(engine, generate, host, reference, monkeypatch):
    layer = reference.conv_in
    patches = {
        "tiling is on in a form": lambda patch: patch.setattr(layer, "padding_mode", "circular"),
        "code in webui/test_a1111.py": lambda patch: patch.setitem(
            layer._forward_hooks, 0, lambda *x: 2 * x[2]
        ),
        "test_a1111.py changes": lambda patch: patch.setattr(
            torch.nn.Linear, "forward", lambda self, x: 2 * torch.nn.functional.linear(x, self.weight)
        ),
        "test_a1111.py changes the": lambda patch: patch.setattr(
            layer, "forward", functools.partial(lambda forward, x: -forward(x), layer.forward)
        ),
        "changes the UNet": lambda patch: patch.setattr(torch.nn.functional, "gelu", lambda x: x.tanh()),
        "hypernetwork": lambda patch: patch.setattr(host.modules.shared, "loaded_hypernetworks", ["style"]),
    }
    for reason, apply in patches.items():
        with monkeypatch.context() as patch:
            apply(patch)
            assert reason in generate()["Engine fallback"]
        assert generate() == {"Engine": engine.id}


EXTENSIONS = {
    "ip-adapter": "attention.to_v.forward = lambda x: 2 * x @ attention.to_v.weight.T",
    "freeu": "unet.get_submodule('output_blocks.0.0.in_layers.0').register_forward_hook(lambda *x: x[2] / 2)",
    "tomesd": "attention.to_k.register_forward_pre_hook(lambda _, x: x[0].roll(1, 1))",
    "motion": """
import torch
class Motion(torch.nn.Linear):
    def forward(self, x):
        return x + super().forward(x.roll(1, 0))
attention.motion = Motion(32, 32)
attention.to_v.register_forward_hook(lambda *x: attention.motion(x[2]))
""",
}
"""They change the UNet by the same means as their namesakes."""


@pytest.mark.field_case("Hypernetworks and ToMe give PyTorch's image, with a reason")
@pytest.mark.field_case("Added motion layers run on PyTorch, with the reason")
@pytest.mark.parametrize("name", EXTENSIONS)
def test_an_extension_that_changes_the_unet_is_named(name, engine, generate, host, unet, reference):
    generate()
    attention = unet.get_submodule("input_blocks.1.1.transformer_blocks.0.attn1")
    script = compile(EXTENSIONS[name], host.extensions_dir / name / "script.py", "exec")
    exec(script, {"unet": unet, "attention": attention})
    assert models.error(models.example(reference)[1], models.example(models.shared())[1]) > 1e-3
    owner = "token merging" if name == "tomesd" else f"the extension {name}"
    reason = f"{owner} changes the UNet in a way that engines do not reproduce"
    if name != "tomesd":
        reason += "; if it is switched off, disable it on the Extensions tab and restart the WebUI"
    assert generate() == {"Engine fallback": reason}


@torch.no_grad()
def test_another_argument_counts_unless_it_is_none(engine, generate, unet, reference, service):
    generate()
    unet(*models.example(reference)[0], frames=None)
    assert "PyTorch" not in service.last_picture()
    unet(*models.example(reference)[0], frames=8, mask=None)
    assert "an extension passes the UNet frames, which" in service.last_picture()


def test_a_patch_for_a_single_step_is_seen(engine, host, reference):
    arguments, expected = models.example(reference)

    def steps():
        yield arguments
        hook = reference.conv_out.register_forward_hook(lambda _layer, _inputs, output: -output)
        yield arguments
        hook.remove()
        yield arguments

    host.pytorch_calls = 0
    _, (before, during, after) = host.sample(steps())
    assert max(models.error(x, expected) for x in (before, -during, after)) < 1e-4
    assert host.pytorch_calls == 1


def test_controlnet_takes_the_whole_forward_and_is_named(engine, generate, host, unet):
    script = host.extensions_dir / "sd-webui-controlnet" / "hook.py"
    script.parent.mkdir(parents=True)
    script.write_text(
        "def forward(unet, host, *args, context, y): host.pytorch_calls += 1; return unet.run(*args, context)"
    )
    original, unet.forward = (
        unet.forward,
        functools.partial(runpy.run_path(str(script))["forward"], unet, host),
    )
    assert generate()["Engine fallback"].startswith("ControlNet changes the UNet")
    unet.forward = original
    assert generate() == {"Engine": engine.id}


@pytest.mark.field_case("A runtime that runs out of memory hands over to PyTorch, for that job alone")
@pytest.mark.field_case("NaN from an overflow in fp16 is computed again, and never makes a black image")
@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (OutOfMemory("There is not enough memory."), "there is not enough memory"),
        (KeyError("bug"), "KeyError"),
        (None, "NaN"),
    ],
)
def test_a_failing_engine_is_left_for_this_job_and_tried_in_the_next(
    fault, reason, engine, generate, monkeypatch
):
    tries = []

    def fail(_self, inputs):
        tries.append(inputs)
        if fault:
            raise fault
        return [inputs["latent"] * float("nan")]

    with monkeypatch.context() as patch:
        patch.setattr(OrtRunner, "run", fail)
        assert reason in generate({"batch": 1}, {"batch": 1})["Engine fallback"]
    assert len(tries) == 1
    assert generate() == {"Engine": engine.id}


def test_calls_for_gradients_or_on_another_unet_pass_through(engine, unet, host, reference):
    (latent, timesteps, context, _), _ = models.example(reference)
    assert unet(latent.requires_grad_(), timesteps, context).requires_grad
    other = host.unet_class()
    other.run = lambda *_: "the upscaler's own"
    with torch.no_grad():
        assert other(latent, timesteps, context) == "the upscaler's own"
