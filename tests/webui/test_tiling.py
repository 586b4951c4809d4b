"""The WebUI's Tiling, and the Asymmetric Tiling extension, run on engines in the UNet and the VAE decoder."""

import pytest

from tests.webui.checks import (
    assert_all_differ,
    assert_ran_with,
    check_step_cache_with,
    generate_and_compare,
)
from tests.webui.jobs import SDXL, hires, job, script, unit, units

pytestmark = pytest.mark.webui

BOTH = ("tiling-x", "tiling-y")


@pytest.fixture(scope="module")
def shared_webui(installation, start_webui):
    if installation.host == "forge":
        pytest.skip("Forge's convolutions do not tile")
    with start_webui(*filter(installation.has_extension, ["asymmetric-tiling-sd-webui"])) as webui:
        yield webui


@pytest.fixture
def webui(automatic_builds):
    return automatic_builds


@pytest.fixture
def asymmetric(installation):
    if installation.host != "a1111" or not installation.has_extension("asymmetric-tiling-sd-webui"):
        pytest.skip("This needs AUTOMATIC1111, and asymmetric-tiling-sd-webui in SD_WEBUI_EXTENSIONS_DIR")
    return lambda x, y, first_step=0, last_step=-1: script(
        "Asymmetric tiling", True, x, y, first_step, last_step
    )


def options_of(webui, engine_ids):
    return {tuple(engine["options"] or ()) for engine in webui.engines() if engine["id"] in engine_ids}


def check(webui, changes, **fields):
    """`changes` has a job's fields for each set of options. A plain job follows them."""
    changes = changes | {(): {}}
    results = generate_and_compare(webui, *(job(**fields, **change) for change in changes.values()))
    assert_all_differ(*results)
    for options, result in zip(changes, results, strict=True):
        assert_ran_with(webui, result, *options)
        assert (result.fields.get("VAE engine fallback"), bool(result.counts["vae"])) == (None, True)
        assert options_of(webui, result.fields["VAE engine"]) == {options}


@pytest.mark.parametrize(
    "fields",
    [{}, hires(), {"width": 136, "height": 104, "batch_size": 2}, {"checkpoint": SDXL}],
    ids=["plain", "hires", "odd sizes", "SDXL"],
)
def test_the_webuis_own_switch(fields, webui):
    check(webui, {BOTH: {"tiling": True}}, **fields)


def test_beside_a_controlnet(webui, controlnet):
    check(webui, {BOTH: {"tiling": True}}, **units(unit()))


def test_the_step_cache(webui):
    check_step_cache_with(webui, tiling=True)


@pytest.mark.parametrize("fields", [{}, hires(width=136, height=104)], ids=["plain", "hires at odd sizes"])
def test_by_axis(fields, webui, asymmetric):
    axes = {BOTH[:1]: (True, False), BOTH[1:]: (False, True), BOTH: (True, True)}
    check(webui, {options: asymmetric(*each) for options, each in axes.items()}, **fields)


def test_the_extension_overrides_the_webuis_switch(webui, asymmetric):
    check(webui, {BOTH[:1]: asymmetric(True, False) | {"tiling": True}})
    (result,) = generate_and_compare(webui, job(tiling=True, **asymmetric(False, False)))
    assert_ran_with(webui, result)


def test_between_two_steps(webui, asymmetric):
    steps = [(1, -1), (0, 0)]
    results = generate_and_compare(webui, *(job(steps=8, **asymmetric(True, False, *x)) for x in steps))
    assert_all_differ(*results, webui.reference(job(steps=8)))
    for result in results:
        assert result.fallback is None
        assert options_of(webui, result.engines) == {(), BOTH[:1]}
        assert "asymmetric-tiling" in result.fields["VAE engine fallback"]
