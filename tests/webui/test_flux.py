"""Forge runs Flux.1's transformer on an engine."""

import pytest

from tests.support.browser import Tab, open_page
from tests.webui.checks import (
    assert_all_differ,
    assert_fell_back,
    assert_ran_on,
    assert_ran_with,
    check_step_cache_with,
    generate_and_compare,
)
from tests.webui.client import EXPORT
from tests.webui.jobs import (
    FLUX,
    FLUX_OTHER,
    FLUX_SCALED_FP8,
    SD1,
    SOURCE_PICTURE,
    job,
    prompt_of,
    script,
    trick,
    with_loras,
)

pytestmark = pytest.mark.webui

PROFILE = {"batch": [1, 1, 2], "height_px": [64, 128, 256], "width_px": [64, 128, 256], "tokens": 75}


def flux(checkpoint=FLUX, settings=None, **fields):
    return job(checkpoint, settings, **{"cfg_scale": 1, "scheduler": "Simple", **fields})


@pytest.fixture(autouse=True)
def _only_on_forge(only_on):
    only_on("forge")


@pytest.fixture
def engine(webui):
    engine = webui.export(FLUX, profile=PROFILE)
    assert (engine["family"], engine["check"]["passed"]) == ("Flux.1", True)
    assert engine["check"]["reference"] == "the WebUI's transformer"
    return engine


def test_loras_checkpoints_and_jobs(webui, engine):
    loras = (flux(prompt=with_loras(f"flux:{strength}")) for strength in (1, -0.5))
    different = (*loras, flux(), flux(FLUX_OTHER), flux(distilled_cfg_scale=7), flux(cfg_scale=3))
    others = (
        flux(width=168, height=104, batch_size=2),  # Forge pads an odd latent
        flux(init_images=[SOURCE_PICTURE], steps=3),
        flux(prompt=prompt_of(300)),
    )
    results = generate_and_compare(webui, *different, *others)
    assert_all_differ(*results[: len(different)])
    for result in results:
        assert_ran_on(result, engine)
        assert not result.counts["builds"]
    assert webui.call("GET", "/sd-engines/v1/status") == {"engines": [engine["id"]], "fallbacks": []}


def test_fp8_runs_on_an_engine_unless_loras_stay_out_of_the_weights(webui, engine):
    def stored(checkpoint, storage, **fields):  # Forge reads this setting when the checkpoint changes.
        return flux(checkpoint, {"forge_unet_storage_dtype": storage}, **fields)

    requests = (
        stored(FLUX_SCALED_FP8, "float8-e4m3fn"),
        stored(FLUX_OTHER, "float8-e4m3fn", prompt=with_loras("flux:1")),
        flux(FLUX_SCALED_FP8),
        stored(FLUX_OTHER, "float8-e4m3fn (fp16 LoRA)", prompt=with_loras("flux:1")),
        flux(),
    )
    webui.set_options(sd_engines_build_automatically=True)
    try:
        scaled, merged, widened, apart, plain = generate_and_compare(webui, *requests)
    finally:
        webui.set_options(sd_engines_build_automatically=False)
    for result in (merged, scaled):
        assert_ran_with(webui, result)
        assert result.engines != {engine["id"]}  # it takes the weights in 8 bits
    assert_fell_back(widened, "choose float8-e4m3fn")
    assert_fell_back(apart, "applies LoRAs as each layer runs")
    assert_ran_on(plain, engine)


def test_patches_run_on_pytorch(webui, engine):
    patched = (flux(**trick(name)) for name in ("flux_activation", "flux_block", "flux_pass"))
    activation, block, whole, plain = generate_and_compare(webui, *patched, flux())
    assert_fell_back(activation, "the layer single_blocks.0.mlp_act is a Tanh")
    for result in (block, whole):
        assert_fell_back(result, "changes the transformer in a way that engines do not reproduce")
    assert_all_differ(activation, block, whole, plain)
    assert_ran_on(plain, engine)
    assert (
        "no engines for Flux.1's ControlNets" in webui.request("POST", EXPORT, {"model": "controlnet"}).text
    )


def test_the_step_cache(webui, engine):
    check_step_cache_with(webui, flux, distilled_cfg_scale=7)


def test_int8_jobs_share_one_engine_whatever_their_loras(webui, engine):
    fields = script("SD Engines", "off", "int8") | {"settings": {"sd_engines_build_automatically": True}}
    prompts = with_loras(), with_loras("flux:1")
    plain, merged = (webui.reference(flux(prompt=prompt)).pixels for prompt in prompts)
    first, second = (webui.generate(flux(prompt=prompt, **fields)) for prompt in prompts)
    assert first.engines == second.engines != {engine["id"]}
    for result, expected in ((first, plain), (second, merged)):
        assert (result.fields["Engine precision"], result.fallback) == ("int8", None)
        assert 0 < abs(result.pixels - expected).mean() < abs(plain - merged).mean() / 3


def test_automatic_builds_serve_it_and_its_vae(webui):
    webui.export(SD1)
    webui.set_options(sd_engines_build_automatically=True)
    try:
        (result,) = generate_and_compare(webui, flux())
    finally:
        webui.set_options(sd_engines_build_automatically=False)
    engines = {engine["id"]: engine for engine in webui.engines()}
    assert [(engines[x]["family"], engines[x]["check"]["passed"]) for x in result.engines] == [
        ("Flux.1", True)
    ]
    assert (result.fallback, result.counts["unet"] > 0, result.counts["vae"] > 0) == (None, True, True)


def test_the_tab_exports_for_it(webui):
    webui.load(FLUX)
    with open_page(webui.server.url) as page:
        tab = Tab(page)
        tab.open()
        tab.part("export").click()
        tab.wait_for("table", "Flux.1")
    (engine,) = (each for each in webui.engines() if each["family"] == "Flux.1")
    assert (engine["preset"], engine["check"]["passed"]) == ("Default", True)
    (result,) = generate_and_compare(webui, flux(width=512, height=512))
    assert_ran_on(result, engine)
