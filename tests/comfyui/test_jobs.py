"""The node's inputs, an export's progress and interrupt, and ComfyUI's hold on memory."""

import json

import pytest

from tests.comfyui.workflows import STEPS, Workflow, controlnet, engines, latent, lora, on_engines

pytestmark = [pytest.mark.comfyui, pytest.mark.slow]


def manifest(comfyui, engine_id):
    return json.loads((comfyui.store / engine_id / "manifest.json").read_text())


def test_automatic_follows_the_self_check(comfyui):
    (engine_id,) = comfyui.draw(Workflow("sd1", engines())).engines
    file, stored = comfyui.store / engine_id / "manifest.json", manifest(comfyui, engine_id)
    for seconds, runs in ((0.5, STEPS), (2, 0)):
        stored["check"] |= {"engine_seconds": seconds, "pytorch_seconds": 1}
        file.write_text(json.dumps(stored))
        result = comfyui.draw(Workflow("sd1", engines(use="automatic")))
        assert result.engine_runs == runs
        assert ('to "always"' in result.text) == (not runs)


def test_a_preset_gets_its_engine_and_other_sizes_get_the_default(comfyui):
    node = engines(preset="Static 512")
    (default,) = on_engines(comfyui, "sd1", node).engines
    (static,) = comfyui.draw(Workflow("sd1", node, latent("1 4 64 64"), steps=1)).engines
    assert [manifest(comfyui, each)["preset"] for each in (default, static)] == ["Default", "Static 512"]


@pytest.mark.parametrize("others", [[], [controlnet()]], ids=["plain", "controlnet"])
def test_the_step_cache_skips_stages_and_stays_near_the_picture(comfyui, others):
    exact = comfyui.draw(Workflow("sd1", engines(), *others, steps=20))
    cached = comfyui.draw(Workflow("sd1", engines(step_cache="balanced"), *others, steps=20))
    assert 'with the step cache "balanced"' in cached.text
    assert cached.fallbacks == []
    computed, reused = 11, 9  # of three stages, the middle one rests on a reused step, as a ControlNet does
    assert cached.engine_runs == (3 + len(others)) * computed + 2 * reused
    assert 0 < abs(cached.pixels - exact.pixels).mean() < exact.pixels.std() / 4


def test_a_short_job_says_why_it_has_no_step_cache(comfyui):
    result = comfyui.draw(Workflow("sd1", engines(step_cache="fast")))
    assert f"without the step cache, because the pass counts {STEPS} steps" in result.text


def test_int8(comfyui):
    exact = comfyui.draw(Workflow("sd1", engines()))
    result = comfyui.draw(Workflow("sd1", engines(precision="int8")))
    assert " in int8" in result.text
    assert result.engine_runs >= STEPS
    assert 0 < abs(result.pixels - exact.pixels).mean() < exact.pixels.std() / 4


def test_interrupt_stops_an_export_and_leaves_nothing(comfyui):
    workflow = Workflow("sd1", engines(preset="Hires 2x"), latent("1 4 64 64"), steps=1)
    stored = comfyui.stored()
    comfyui.state(hold_exports=True)
    try:
        prompt_id = comfyui.queue(workflow)
        comfyui.wait(lambda: "Exporting an engine: Waiting" in str(comfyui.state()["texts"][-1:]))
        comfyui.post("/interrupt")
        assert comfyui.outcome(prompt_id)["status"]["messages"][-1][0] == "execution_interrupted"
    finally:
        comfyui.state(hold_exports=False)
    assert comfyui.stored() == stored
    assert comfyui.draw(workflow).engine_runs == 1


def test_comfyui_gets_all_its_memory_back(comfyui):
    def census_after(**orders):
        comfyui.post("/free", **orders)
        for _ in range(2):  # the worker frees between prompts
            comfyui.outcome(comfyui.queue(nothing))
        return comfyui.state(census=True)

    nothing = Workflow("sd1")
    nothing.nodes = {}
    nothing.add("PreviewImage", images=nothing.add("RandomImage", side=8))
    before = census_after(unload_models=True, free_memory=True)
    comfyui.draw(Workflow("sd1", lora(), engines(), controlnet()))
    assert comfyui.state(census=True)["OrtRunner"] == 2
    comfyui.post("/free", unload_models=True)
    comfyui.wait(lambda: comfyui.state(census=True)["OrtRunner"] == 0)
    after = census_after(unload_models=True, free_memory=True)
    assert (after["UNetModel"], after["Parameter"]) == (0, before["Parameter"])
