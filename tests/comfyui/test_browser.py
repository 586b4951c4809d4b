"""The example workflows in ComfyUI's own page, with the small models in place of the real ones."""

import json

import pytest
from PIL import Image

from tests.comfyui.server import CHECKOUT
from tests.comfyui.workflows import STEPS, TOLERANCE, VISIBLE
from tests.support.browser import open_page

pytestmark = [pytest.mark.comfyui, pytest.mark.slow]

BYPASSED = 4
FIX_THE_SEEDS = """app.graph.nodes.flatMap(node => node.widgets ?? [])
    .filter(widget => widget.name == 'control_after_generate').forEach(widget => widget.value = 'fixed')"""


@pytest.fixture
def page(comfyui):
    comfyui.state(write=["diffusion_models/flux"])
    comfyui.state(write=[f"{x}/{y}" for x in ("checkpoints", "loras", "controlnet") for y in ("sd1", "sdxl")])
    Image.radial_gradient("L").save(comfyui.base / "input/example.png")
    comfyui.post("/settings", **{"Comfy.TutorialCompleted": True})
    with open_page(comfyui.url) as page:
        page.wait_for_function("window.app?.extensionManager && window.app.graph?.nodes")
        page.get_by_test_id("queue-button").wait_for()
        yield page


def example(comfyui, name, changes):
    """As ComfyUI serves it among its templates, with other widget values for some kinds of node."""
    assert name in comfyui.get("/workflow_templates").json()["sd-engines"]
    workflow = json.loads((CHECKOUT / f"example_workflows/{name}.json").read_text())
    for node in workflow["nodes"]:
        for index, value in changes.get(node["type"], {}).items():
            node["widgets_values"][index] = value
    return workflow


def run(comfyui, page):
    before = comfyui.state()
    with page.expect_response("**/prompt") as answer:
        page.get_by_test_id("queue-button").click()
    return comfyui.result(comfyui.outcome(answer.value.json()["prompt_id"]), before)


def run_with_and_without_the_node(comfyui, page, runs):
    result = run(comfyui, page)
    assert (result.fallbacks, result.engine_runs) == ([], runs)
    page.get_by_text("PyTorch's speed in its self-check").first.wait_for()
    page.screenshot(path=comfyui.base / f"{result.engines[-1]}.png")
    page.evaluate(f"app.graph.findNodesByType('SDEngines')[0].mode = {BYPASSED}")
    expected = run(comfyui, page)
    assert expected.engine_runs == 0
    assert expected.pixels.std() > VISIBLE
    print("distance", result.distance(expected))
    assert result.distance(expected) <= TOLERANCE


@pytest.mark.parametrize("family", ["sd1", "sdxl"])
def test_the_example_with_a_lora_and_a_controlnet(comfyui, page, family):
    changes = {
        x: {0: f"{family}.safetensors"} for x in ("CheckpointLoaderSimple", "LoraLoader", "ControlNetLoader")
    }
    changes |= {"SDEngines": {0: "always"}, "EmptyLatentImage": {0: 256, 1: 256}, "KSampler": {2: STEPS}}
    page.evaluate("x => app.loadGraphData(x)", example(comfyui, "sdxl_lora_controlnet", changes))
    run_with_and_without_the_node(comfyui, page, 2 * STEPS)


def test_the_example_for_flux(comfyui, page):
    """There is no small T5 or VAE for Flux, so the tests' own nodes take their places."""
    changes = {"UNETLoader": {0: "flux.safetensors"}, "SDEngines": {0: "always"}, "KSampler": {2: STEPS}}
    changes["EmptySD3LatentImage"] = {0: 256, 1: 256}
    page.evaluate("x => app.loadGraphData(x)", example(comfyui, "flux", changes))
    nodes = page.evaluate("async () => (await app.graphToPrompt()).output")
    by_kind = {node["class_type"]: node for node in nodes.values()}
    assert by_kind["DualCLIPLoader"]["inputs"]["type"] == "flux"
    prompt = {"seed": 1, "tokens": 256, "width": 48, "pooled": 32}
    by_kind["CLIPTextEncode"].update(class_type="RandomPrompt", inputs=prompt)
    by_kind["VAEDecode"]["class_type"] = "LinearDecode"
    del by_kind["VAEDecode"]["inputs"]["vae"]
    nodes = {key: x for key, x in nodes.items() if x["class_type"] not in ("DualCLIPLoader", "VAELoader")}
    page.evaluate("x => app.loadApiJson(x, 'flux')", nodes)
    page.evaluate(FIX_THE_SEEDS)
    run_with_and_without_the_node(comfyui, page, STEPS)
