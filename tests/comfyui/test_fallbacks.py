"""What engines cannot reproduce runs on PyTorch with its reason, and gives the same picture."""

import pytest

from tests.comfyui.workflows import (
    STEPS,
    engines,
    lora,
    on_engines,
    on_pytorch,
    patch,
    same_picture,
    trick,
)

pytestmark = [pytest.mark.comfyui, pytest.mark.slow]


@pytest.fixture
def _fresh_models(comfyui):
    yield
    comfyui.post("/free", unload_models=True, free_memory=True)


@pytest.mark.usefixtures("_fresh_models")
def test_a_lora_that_stays_unmerged_for_lack_of_memory(comfyui):
    on_engines(comfyui, "sd1", engines(), lora())
    on_pytorch(comfyui, "sd1", engines(), trick("little memory"), lora(), because="as each layer runs")


@pytest.mark.parametrize("name", ["attention patch", "forward"])
def test_an_unknown_patch_leaves_its_layers_to_pytorch(comfyui, name):
    result = same_picture(comfyui, "sd1", engines(), trick(name))
    assert result.engine_runs > STEPS
    assert result.fallbacks
    assert all(" alone, " in reason for reason in result.fallbacks)


@pytest.mark.usefixtures("_fresh_models")
def test_a_weight_wrapper(comfyui):
    on_pytorch(comfyui, "sd1", engines(), trick("weight wrapper"), because="as each layer runs")


def test_a_lora_that_bypasses_the_weights(comfyui):
    def bypass(flow):
        patch("LoraLoaderBypassModelOnly", lora_name=flow.file("loras"), strength_model=1)(flow)

    assert same_picture(comfyui, "sd1", engines(), bypass).fallbacks


def hook_lora(*prompts):
    def step(flow):
        hooks = flow.add("CreateHookLora", lora_name=flow.file("loras"), strength_model=1, strength_clip=0)
        for name in prompts:
            inputs = {"cond_NEW": getattr(flow, name), "strength": 1, "set_cond_area": "default"}
            setattr(flow, name, flow.add("ConditioningSetProperties", hooks=hooks, **inputs))

    return step


def test_a_hook_lora_on_both_prompts_runs_on_the_engine(comfyui):
    on_engines(comfyui, "sd1", engines(), hook_lora("positive", "negative"))


def test_a_hook_lora_on_one_prompt_goes_to_pytorch(comfyui):
    result = same_picture(comfyui, "sd1", engines(), hook_lora("positive"))
    assert result.fallbacks == ["the weights change from step to step, as with hook LoRAs"]


def test_a_precision_that_the_machine_lacks(comfyui):
    result = on_engines(comfyui, "sd1", engines(precision="fp8"))
    assert "without the chosen precision" in result.text
