"""What changes the PyTorch UNet behind an engine's back runs on PyTorch, says so, and leaves no trace."""

import pytest

from tests.webui.checks import assert_all_differ, assert_fell_back, assert_ran_on, generate_and_compare
from tests.webui.jobs import (
    HYPERNETWORK,
    PROMPT,
    SD1,
    SD1_IN_SUBFOLDER,
    SD1_SAME_CONFIG,
    job,
    script,
    trick,
    with_loras,
)

pytestmark = pytest.mark.webui

SIZE = {"width": 256, "height": 256}  # Hypertile leaves smaller pictures in one piece.


@pytest.fixture
def engine(module_engine):
    return module_engine


def check_fallback_between_plain_jobs(webui, engine, reason, **change):
    before, changed, after = generate_and_compare(webui, job(**SIZE), job(**SIZE, **change), job(**SIZE))
    assert_all_differ(before, changed)
    assert_ran_on(before, engine)
    assert_fell_back(changed, reason)
    assert_ran_on(after, engine)


CHANGES = {
    "a1111": {
        "hypernetwork": {"prompt": f"{PROMPT} <hypernet:{HYPERNETWORK}:1>"},
        "token merging": {"settings": {"token_merging_ratio": 0.5}},
        "Hypertile": {"settings": {"hypertile_enable_unet": True}},
    },
    "forge": {
        "token merging": {"settings": {"token_merging_ratio": 0.5}},
    },
    "reforge": {
        "token merging": {"settings": {"token_merging_ratio": 0.5}},
    },
}


@pytest.mark.field_case("Hypernetworks and ToMe give PyTorch's image, with a reason")
@pytest.mark.parametrize("reason", sorted(set().union(*CHANGES.values())))
def test_change_to_the_unet(only_on, webui, engine, reason):
    only_on(*(host for host in CHANGES if reason in CHANGES[host]))
    # sd-webui-controlnet's reference unit disables token merging until the model is built again.
    webui.load(SD1_IN_SUBFOLDER)
    webui.load(SD1)
    check_fallback_between_plain_jobs(webui, engine, reason, **CHANGES[webui.server.host][reason])


def test_guidance_takes_pytorch_for_its_own_calls_alone(only_on, webui, engine):
    only_on("forge")
    guidance = script("PerturbedAttentionGuidance Integrated", True, 12, 0, 0, 1)
    guided, after = generate_and_compare(webui, job(**guidance), job())
    assert_all_differ(guided, after)
    assert (guided.engines, guided.counts["unet"]) == ({engine["id"]}, 2)
    assert "Perturbed-Attention Guidance" in guided.fallback
    assert_ran_on(after, engine)


def test_low_bits_run_on_the_engine_unless_loras_stay_out_of_the_weights(only_on, webui, engine):
    only_on("forge")
    # Forge reads this setting when the checkpoint changes.
    merged, apart = (
        job(SD1_SAME_CONFIG, {"forge_unet_storage_dtype": storage}, prompt=with_loras("LoCon:1"))
        for storage in ("float8-e4m3fn", "float8-e4m3fn (fp16 LoRA)")
    )
    results = [generate_and_compare(webui, request, job()) for request in (merged, apart)]
    for result, plain in results:
        assert_all_differ(result, plain)
        assert_ran_on(plain, engine)
    assert_ran_on(results[0][0], engine)
    assert_fell_back(results[1][0], "applies LoRAs as each layer runs")


@pytest.mark.field_case("Added motion layers run on PyTorch, with the reason")
@pytest.mark.field_case("Tiling along one axis, or any other patch, gives PyTorch's image")
@pytest.mark.parametrize("name", ["motion", "skips", "seamless"])
def test_a_patch_from_an_unknown_extension(only_on, webui, engine, name):
    if name == "seamless":  # Forge's convolutions pass over a `_conv_forward` of their own
        only_on("a1111")
    check_fallback_between_plain_jobs(webui, engine, "the extension tests", **trick(name))


def test_another_of_torchs_layers_is_named_on_the_console_once(webui, engine):
    reason = "the layer out.1 is a Tanh"
    check_fallback_between_plain_jobs(webui, engine, reason, **trick("activation"))
    webui.generate(job(**trick("activation")))
    assert webui.server.log.count(f"SD Engines runs the denoiser on PyTorch, because {reason}") == 1


def test_the_hosts_own_attention_stays_on_the_engine(only_on, webui, engine):
    only_on("a1111")
    try:
        for name in ("Doggettx", "sub-quadratic", "V1 - original v1", "InvokeAI", "None"):
            webui.set_options(cross_attention_optimization=name)
            assert_ran_on(webui.generate(job()), engine)
        assert "Applying attention optimization: sub-quadratic" in webui.server.log
    finally:
        webui.set_options(cross_attention_optimization="Automatic")
