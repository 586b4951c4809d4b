"""ControlNet units run on engines, the UNet's and their own, and give the WebUI's own picture."""

import pytest

from tests.webui.checks import assert_all_differ, assert_fell_back, assert_ran_on, generate_and_compare
from tests.webui.jobs import (
    LORA,
    MASK,
    SD1,
    SD1_INPAINTING,
    SD2_V_PREDICTION,
    SDXL,
    SMALL_PROFILE,
    SOURCE_PICTURE,
    hires,
    job,
    unit,
    units,
    with_loras,
)

pytestmark = [pytest.mark.webui, pytest.mark.usefixtures("controlnet")]

CONTROLNET = {"profile": SMALL_PROFILE, "model": "controlnet"}


@pytest.fixture
def engines(webui):
    return webui.export(SD1), webui.export(**CONTROLNET)


def check_all_differ_on(engines, webui, *requests):
    """The last request has no ControlNet model."""
    *results, last = generate_and_compare(webui, *requests)
    assert_all_differ(*results, last)
    assert_ran_on(last, engines[0])
    for result in results:
        assert_ran_on(result, *engines)
        assert result.counts["controlnet"]
    return results


def test_weight_schedule_and_modes(webui, engines):
    settings = [{}, {"weight": 0.5}, {"guidance_end": 0.1}, {"guidance_start": 0.1}]
    if webui.server.host != "reforge":  # its own picture is the same in every mode
        settings += [{"control_mode": f"{what} is more important"} for what in ("My prompt", "ControlNet")]
    settings += [{"model": "other_sd15_shuffle"}]  # its residuals are averaged over the picture
    check_all_differ_on(engines, webui, *(job(steps=8, **units(unit(**x))) for x in settings), job(steps=8))


@pytest.mark.field_case("One ControlNet unit, or several, run on engines")
def test_a_hint_is_encoded_once_for_each_unit(webui, engines):
    several = units(unit(), unit(module="none", weight=0.5), unit(model="other_sd15", weight=0.7))
    requests = [job(steps=3, **units(unit())), job(steps=3, **several), job(steps=3)]
    one, three = check_all_differ_on(engines, webui, *requests)
    assert (one.counts["hints encoded"], one.counts["hints reused"]) == (1, 2)
    assert (three.counts["hints encoded"], three.counts["hints reused"]) == (3, 6)


def test_with_a_lora_odd_sizes_a_batch_and_hires(webui, engines):
    for fields in (
        {"width": 136, "height": 104, "batch_size": 2},
        hires(),
        {"prompt": with_loras(f"{LORA}:1")},
    ):
        check_all_differ_on(engines, webui, job(**fields, **units(unit())), job(**fields))


@pytest.mark.parametrize("checkpoint", [SD1, SD1_INPAINTING])
def test_inpainting(checkpoint, webui):
    engines = webui.export(checkpoint), webui.export(**CONTROLNET)
    fields = {"init_images": [SOURCE_PICTURE], "mask": MASK, "denoising_strength": 1}
    inpaint = units(unit(module="inpaint_only", image=None))
    check_all_differ_on(engines, webui, job(checkpoint, **fields, **inpaint), job(checkpoint, **fields))


@pytest.mark.parametrize(("checkpoint", "model"), [(SD2_V_PREDICTION, "canny_sd21"), (SDXL, "canny_xl")])
def test_other_families_from_before_their_export(checkpoint, model, webui):
    engine, request = webui.export(checkpoint), job(checkpoint, **units(unit(model=model)))
    (before,) = generate_and_compare(webui, request)
    assert before.engines == {engine["id"]}
    assert "no engine has been exported" in before.fallback
    own = webui.export(**CONTROLNET)
    assert (own["check"]["passed"], own["check"]["reference"]) == (True, "the WebUI's ControlNet")
    check_all_differ_on((engine, own), webui, request, job(checkpoint))


@pytest.mark.parametrize(("checkpoint", "suffix"), [(SD1, "sd15"), (SDXL, "xl")])
def test_a_t2i_adapter_alone_and_beside_a_controlnet(checkpoint, suffix, webui):
    engines = webui.export(checkpoint), webui.export(**CONTROLNET)
    adapter, canny = unit(model=f"adapter_{suffix}"), unit(model=f"canny_{suffix}")
    requests = [job(checkpoint, **units(*each)) for each in ([adapter, canny], [canny], [adapter])]
    check_all_differ_on(engines, webui, *requests)
    assert_all_differ(webui.reference(requests[-1]), webui.reference(job(checkpoint)))


def test_with_no_engine_that_fits_pytorch_takes_the_residuals(webui):
    webui.export(SD1, profile=SMALL_PROFILE | {"height_px": 64})
    request = job(width=136, **units(unit(), unit(model="adapter_sd15")))
    (result,) = generate_and_compare(webui, request)
    assert_fell_back(result, "no engine fits")


def test_a_reference_unit_runs_on_pytorch_and_leaves_no_trace(webui, engines):
    # At a lower weight, Forge leaves out layers as narrow as ours.
    request = job(**units(unit(module="reference_adain+attn", model="None", weight=2)))
    reference, after = generate_and_compare(webui, request, job())
    assert_all_differ(reference, after)
    assert_fell_back(reference, "a reference unit changes the UNet")
    assert_ran_on(after, engines[0])


def test_units_skip_the_steps_that_the_step_cache_reuses(webui):
    """SD 2's ControlNet has no engine at first, so PyTorch runs it whole at every step of the same jobs."""
    cache = {"sd_engines_step_cache": "custom", "sd_engines_schedule": '{"every": 2}'}
    first, second = (unit(model="canny_sd21", **x) for x in ({}, {"module": "none", "weight": 0.3}))
    before_step_3 = 0.3 if webui.server.host == "a1111" else 0.5
    each = [first, second], [first | {"guidance_end": before_step_3}, second]
    requests = [job(SD2_V_PREDICTION, settings=cache, steps=6, **units(*x)) for x in each]
    webui.export(SD2_V_PREDICTION)
    expected = [webui.generate(request) for request in requests]
    assert all("no engine has been exported" in result.fallback for result in expected)
    webui.export(**CONTROLNET)
    results = [webui.generate(request) for request in requests]
    # Both units run on steps 0, 2 and 4. Or both run on steps 0 and 2, and the second on steps 3 and 4.
    for result, whole, computed in zip(results, expected, (3, 4), strict=True):
        calls_in_a_step = result.counts["unet"] // 6
        assert result.counts["controlnet"] == 6 * calls_in_a_step > 0
        assert result.counts["cache computed"] == computed * calls_in_a_step
        assert (result.fallback, result.fields["Step cache"]) == (None, "custom")
        assert result.distance(whole) <= 1
    assert_all_differ(*results)
