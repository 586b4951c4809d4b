"""The step cache and INT8, under the WebUI's own samplers."""

import pytest

from tests.support.browser import Tab, open_page
from tests.webui.checks import TOLERANCE, assert_ran_on, assert_same
from tests.webui.jobs import LORA, PROMPT, SD1, SDXL, SMALL_PROFILE, SOURCE_PICTURE, hires, job, unit, units

pytestmark = pytest.mark.webui

ALTERNATE = {"sd_engines_step_cache": "custom", "sd_engines_schedule": '{"every": 2}'}
NEVER = ALTERNATE | {"sd_engines_schedule": '{"every": 1}'}

# The calls of four steps that reuse, and those that do not.
JOBS = {
    "Euler a": ({"sampler_name": "Euler a"}, 2, 2),
    "DDIM": ({"sampler_name": "DDIM"}, 1, 2),  # it stops one step short
    "Heun": ({"sampler_name": "Heun"}, 4, 3),
    "two batches": ({"n_iter": 2}, 4, 4),
    "AND": ({"prompt": "a lighthouse AND a cliff", "batch_size": 2}, 2, 2),
    "prompt editing": ({"prompt": f"[{PROMPT}:two gulls:2]"}, 1, 3),
    "hires fix": (hires(denoising_strength=1.0), 4, 4),
    "img2img": ({"init_images": [SOURCE_PICTURE], "denoising_strength": 0.99}, 2, 2),
}


@pytest.mark.parametrize("name", JOBS)
def test_every_second_step_reuses(webui, module_engine, name):
    fields, reusing, computing = JOBS[name]
    result = webui.generate(job(settings=ALTERNATE, steps=4, **fields))
    assert (result.fields["Step cache"], result.fallback) == ("custom", None)
    calls = result.counts["cache reused"], result.counts["cache computed"]
    assert calls[0] > 0
    assert calls[0] * computing == calls[1] * reusing  # a host may split each call


def test_with_no_step_reused_the_picture_is_the_webuis(webui, module_engine):
    assert_same(webui.generate(job(settings=NEVER, steps=4)), webui.reference(job(steps=4)))


@pytest.mark.parametrize(
    "settings",
    [
        {"sd_engines_step_cache": "fast"},
        ALTERNATE | {"sd_engines_schedule": '{"every": 2, "blocks": ["middle_block"]}'},
    ],
    ids=["fast", "the middle block"],
)
def test_a_reused_block_shows_in_the_picture(settings, webui, module_engine):
    """Otherwise a block that is stale by mistake would pass the other tests."""
    result = webui.generate(job(settings=settings, steps=18))
    assert result.counts["cache reused"]
    assert result.distance(webui.reference(job(steps=18))) > 2 * TOLERANCE


def test_split_guidance_calls_give_the_same_picture(webui, module_engine, only_on):
    only_on("a1111")
    joined = webui.generate(job(settings=ALTERNATE, steps=4, batch_size=2))
    split = webui.generate(job(settings=ALTERNATE | {"batch_cond_uncond": False}, steps=4, batch_size=2))
    assert split.counts["cache reused"] == 2 * joined.counts["cache reused"] > 0
    assert split.distance(joined) <= 1


def test_a_controlnet_still_steers(webui, module_engine, controlnet):
    plain, steered = (webui.generate(job(settings=ALTERNATE, steps=4, **x)) for x in ({}, units(unit())))
    assert steered.counts["cache computed"]
    assert steered.distance(plain) > 10


@pytest.mark.parametrize("checkpoint", [SD1, SDXL])
def test_int8(webui, checkpoint):
    engine = webui.export(checkpoint, profile=SMALL_PROFILE, precision="int8", weights="baked")
    assert engine["calibrated_on"] == "built-in prompts"
    result = webui.generate(job(checkpoint), unet=engine["label"])
    assert_ran_on(result, engine)
    assert 0 < abs(result.pixels - webui.reference(job(checkpoint)).pixels).mean() < 10


def test_the_tab_draws_every_mode(webui):
    webui.load(SD1)
    settings = webui.call("GET", "/sdapi/v1/options")
    with open_page(webui.server.url) as page:
        tab = Tab(page)
        tab.open()
        tab.unfold("Speed modes")
        tab.part("trial").locator("input, textarea").fill(f"{PROMPT} <lora:{LORA}:0.8>")
        tab.part("compare").click()
        tab.part("modes").get_by_text("More dB is nearer").or_(
            tab.part("modes").get_by_role("alert")
        ).wait_for(timeout=900_000)
        assert tab.part("modes").locator("img").count() == 7, tab.part("modes").inner_text()
    assert webui.call("GET", "/sdapi/v1/options") == settings
