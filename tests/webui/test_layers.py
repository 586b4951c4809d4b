"""A patch that no graph reproduces costs only the layers that it touches."""

import pytest

from tests.webui.checks import assert_all_differ, assert_ran_on, generate_and_compare
from tests.webui.jobs import SD1, SD1_IN_SUBFOLDER, SDXL, hires, job, script, trick, unit, units, with_loras

pytestmark = pytest.mark.webui

SIZE = {"width": 256, "height": 256}  # Hypertile leaves smaller pictures in one piece.
BETWEEN, TRANSFORMERS = "the code between its layers", "every SpatialTransformer"
SEG_EXTENSION = "sd-perturbed-attention"
PAG = script("PerturbedAttentionGuidance Integrated", True, 12, 0, 0, 1)

# The hosts that have each patch, the fields of its job, and the part that PyTorch runs with its reason.
PATCHES = {
    "PAG": (["forge"], PAG, "middle_block.1 alone, Perturbed-Attention Guidance"),
    "SAG": (
        ["forge"],
        script("SelfAttentionGuidance Integrated (SD 1.x, SD 2.x, SDXL)", True, 2.0, 2.0, 0.5),
        "middle_block.1 alone, Self-Attention Guidance",
    ),
    "deep shrink": (
        ["forge"],
        script("Kohya HRFix Integrated", True, 3, 2.0, 0.0, 0.9, True, "bicubic", "bicubic"),
        f"{BETWEEN} alone, Kohya HRFix",
    ),
    "token merging": (
        ["a1111", "forge", "reforge"],
        {"settings": {"token_merging_ratio": 0.5}},
        f"{TRANSFORMERS} alone, token merging",
    ),
    "Hypertile": (["a1111"], {"settings": {"hypertile_enable_unet": True}}, " alone, Hypertile"),
    "skip tensors": (["a1111", "forge", "reforge"], trick("skips"), f"{BETWEEN} alone, the extension tests"),
    "activation": (["a1111", "forge", "reforge"], trick("activation"), f"{BETWEEN} alone, the layer out.1"),
}


@pytest.fixture(scope="module")
def shared_webui(installation, start_webui):
    has_seg = installation.host == "forge" and installation.has_extension(SEG_EXTENSION)
    with start_webui(*[SEG_EXTENSION] * has_seg) as webui:
        yield webui


@pytest.fixture
def engine(webui, module_engine):
    """The plain engine. Jobs build the others, as they do for users."""
    webui.set_options(sd_engines_build_automatically=True)
    yield module_engine
    webui.set_options(sd_engines_build_automatically=False)


def assert_ran_by_layer(webui, result, part):
    (layerwise,) = (x for x in webui.engines() if x["id"] in result.engines and x["options"] == ["layerwise"])
    assert layerwise["check"]["passed"]
    assert part in result.fallback
    assert result.counts["stage"] > 20


@pytest.mark.parametrize("name", PATCHES)
def test_a_patch_costs_only_its_layers_and_leaves_no_trace(only_on, webui, engine, name):
    hosts, change, part = PATCHES[name]
    only_on(*hosts)
    # sd-webui-controlnet's reference unit disables token merging until the model is built again.
    webui.load(SD1_IN_SUBFOLDER)
    webui.load(SD1)
    first, patched, after = generate_and_compare(webui, *[job(**SIZE, **change)] * 2, job(**SIZE))
    assert_all_differ(patched, after)
    assert (patched.engines, patched.counts["builds"]) == (first.engines, 0)  # so no self-check is counted
    assert_ran_by_layer(webui, patched, part)
    assert_ran_on(after, engine)


def test_guidance_keeps_the_whole_engine_for_its_ordinary_calls(only_on, webui, engine):
    only_on("forge")
    (guided,) = generate_and_compare(webui, job(**PAG))
    assert engine["id"] in guided.engines
    assert "the denoiser layer by layer, and middle_block.1 on PyTorch" in webui.server.log


def test_smoothed_energy_guidance_in_chosen_blocks(only_on, installation, webui, engine):
    only_on("forge")
    if not installation.has_extension(SEG_EXTENSION):
        pytest.skip(f"SD_WEBUI_EXTENSIONS_DIR does not name a folder with {SEG_EXTENSION}")
    seg = script("Smoothed Energy Guidance", True, 30, 0, "full", -1, "middle", 0, "d0,m0")
    guided, after = generate_and_compare(webui, job(**seg), job())
    assert_all_differ(guided, after)
    assert_ran_by_layer(webui, guided, "input_blocks.1.1 and middle_block.1 alone")
    assert_ran_on(after, engine)


@pytest.mark.parametrize("checkpoint", [SD1, SDXL])
def test_loras_odd_sizes_and_a_hires_pass_reach_the_layers(webui, engine, checkpoint):
    fields = {"width": 136, "height": 104, **trick("activation"), **hires()}
    loras = ("LoCon:1", "LoHa:1") if checkpoint == SD1 else ()
    requests = [job(checkpoint, **fields), *(job(prompt=with_loras(lora), **fields) for lora in loras)]
    results = generate_and_compare(webui, *requests)
    assert_all_differ(*results)
    for result in results:
        assert_ran_by_layer(webui, result, BETWEEN)


def test_a_controlnet_works_beside_a_patch(controlnet, webui, engine):
    patch = trick("activation")
    both = {"alwayson_scripts": patch["alwayson_scripts"] | units(unit())["alwayson_scripts"]}
    patched, controlled = generate_and_compare(webui, job(**patch), job(**both))
    assert_all_differ(patched, controlled)
    assert_ran_by_layer(webui, controlled, BETWEEN)


def test_a_reference_unit_leaves_the_res_blocks_on_the_engine(only_on, controlnet, webui, engine):
    only_on("a1111", "forge")
    reference = units(unit(module="reference_only", model="None", weight=2))
    referred, after = generate_and_compare(webui, job(**reference), job())
    assert_all_differ(referred, after)
    assert_ran_by_layer(webui, referred, TRANSFORMERS)
    assert_ran_on(after, engine)
