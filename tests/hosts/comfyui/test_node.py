"""The node in a stand-in ComfyUI, loaded from the checkout's `__init__.py` as ComfyUI loads it."""

import asyncio
import contextlib
import sys

import pytest
import torch

from sd_engines import EngineError
from sd_engines.hosts import register_nodes
from sd_engines.hosts._server.presets import PresetExports
from sd_engines.ort_backend._runner import OrtRunner
from tests.hosts.comfyui.standin import ComfyUI, Interrupted
from tests.support import models
from tests.support.reads import device_reads
from tests.support.standins import gpu as standin_gpu

ARGUMENTS = torch.randn(2, 4, 32, 32), torch.tensor([500.0, 20.0]), torch.randn(2, 77, models.CONTEXT_WIDTH)


@pytest.fixture
def comfyui(tmp_path, monkeypatch):
    yield ComfyUI(tmp_path, monkeypatch)
    for name in [x for x in sys.modules if x.startswith(("sd_engines.hosts._comfyui", "custom_node."))]:
        del sys.modules[name]  # they hold this test's stand-in


@pytest.fixture
def reference():
    return models.build()


@pytest.fixture
def model(comfyui, reference):
    return comfyui.through_the_node(comfyui.load(reference))


def status(comfyui):
    # `asyncio.run` would leave this thread without a loop, which Gradio needs in later tests.
    with contextlib.closing(asyncio.new_event_loop()) as loop:
        return loop.run_until_complete(comfyui.routes["/sd-engines/v1/status"](None))


def assert_right(result, reference):
    with torch.no_grad():
        torch.testing.assert_close(result, reference(*ARGUMENTS).sample, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_it_exports_follows_a_lora_and_unloads(comfyui, model, reference, engine_runs, tmp_path, monkeypatch):
    assert status(comfyui) == {"engines": [], "fallbacks": []}
    assert_right(comfyui.sample(model, ARGUMENTS), reference)
    (manifest,) = tmp_path.glob("Engines/*/manifest.json")
    assert status(comfyui) == {"engines": [manifest.parent.name], "fallbacks": []}
    assert len(set(comfyui.bar)) > 2
    assert comfyui.texts[0][1].startswith("Exporting an engine")
    assert comfyui.texts[-1][0] == "7"
    assert "x PyTorch's speed" in comfyui.texts[-1][1]

    model.patch_weight_to_device()
    reference.conv_out.weight = torch.nn.Parameter(reference.conv_out.weight * 2)
    engine_runs.clear()
    assert_right(comfyui.sample(model, ARGUMENTS), reference)
    assert len(engine_runs) == 1
    assert "_forward" not in vars(model.model.diffusion_model)

    closed = []
    monkeypatch.setattr(OrtRunner, "close", lambda self: closed.append(self))
    model.detach(False)  # as for a clone, which goes on with the same weights
    assert not closed
    model.detach(True)
    assert closed


@pytest.mark.slow
def test_on_a_gpu_it_reads_the_weights_in_place_and_waits_once_a_step(comfyui, model, reference, monkeypatch):
    gpu = standin_gpu.install(monkeypatch)
    monkeypatch.setattr(
        sys.modules["sd_engines.hosts._comfyui.servers"], "PresetExports", lambda: PresetExports("trt")
    )
    assert_right(comfyui.sample(model, ARGUMENTS, steps=3), reference)
    assert status(comfyui)["fallbacks"] == []
    given = {address for context in gpu.contexts for address in context._addresses.values()}
    assert reference.time_embedding.linear_1.weight.data_ptr() in given
    counts = []
    for steps in (3, 5):
        with device_reads(torch.device("cpu")) as reads:
            comfyui.sample(model, ARGUMENTS, steps=steps)
        counts.append(len(reads))
    assert counts[1] - counts[0] == 2


@pytest.mark.parametrize(
    ("attribute", "because"), [("weight_function", "as each layer runs"), ("_v", "pages the model's weights")]
)
def test_weights_that_are_not_the_layers_own(comfyui, model, reference, engine_runs, attribute, because):
    setattr(reference.conv_in, attribute, [torch.clone])
    assert_right(comfyui.sample(model, ARGUMENTS), reference)
    assert not engine_runs
    (reason,) = status(comfyui)["fallbacks"]
    assert because in reason
    assert comfyui.texts[-1][1] == f"The model ran on PyTorch, because {reason}."


@pytest.mark.parametrize("option", ["multigpu_clones", "torch_compile_kwargs"])
def test_a_workflow_that_runs_the_model_in_another_way(comfyui, model, reference, engine_runs, option):
    assert_right(comfyui.sample(model, ARGUMENTS, {option: {}}), reference)
    assert not engine_runs
    (reason,) = status(comfyui)["fallbacks"]
    assert reason.startswith("the workflow")


def test_an_interrupt_ends_the_job_and_stores_nothing(comfyui, model, tmp_path):
    comfyui.is_interrupted = True
    with pytest.raises(Interrupted):
        comfyui.sample(model, ARGUMENTS)
    assert not list(tmp_path.glob("Engines/*/*"))
    assert "_forward" not in vars(model.model.diffusion_model)


@pytest.mark.parametrize(
    ("change", "stays_paged"),
    [
        (lambda comfyui, model: None, False),
        (lambda comfyui, model: setattr(comfyui, "vram", 105), True),
        (lambda comfyui, model: setattr(model, "cached_patcher_init", None), True),
        (lambda comfyui, model: setattr(model.model, "diffusion_model", torch.nn.Identity()), True),
        (lambda comfyui, model: setattr(model, "injections", {"bypass_lora": [object()]}), True),
    ],
    ids=["fits", "too large", "no way to reload", "no engines", "bypass LoRA"],
)
def test_a_paged_model_is_loaded_whole_only_if_that_can_help(comfyui, reference, change, stays_paged):
    model = comfyui.load(reference)
    model.is_paged = True
    change(comfyui, model)
    assert comfyui.through_the_node(model).is_dynamic() == stays_paged


def test_a_clone_without_its_runtimes_says_what_to_run(monkeypatch):
    monkeypatch.setattr("sd_engines.hosts.find_spec", lambda name: None)
    with pytest.raises(EngineError, match=r"install\.py\W+--repair"):
        register_nodes()
