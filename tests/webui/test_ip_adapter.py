"""sd-webui-controlnet's IP-Adapter units run on an engine, and give the WebUI's own picture."""

import numpy as np
import pytest

from tests.webui.checks import (
    assert_all_differ,
    assert_ran_with,
    check_step_cache_with,
    generate_and_compare,
)
from tests.webui.jobs import LORA, MASK, SD1, SDXL, hires, job, png, prompt_of, unit, units, with_loras

pytestmark = pytest.mark.webui

LEFT_HALF = png(np.tile(255 * (np.arange(128)[:, None] < 64), (128, 1, 3)))


@pytest.fixture(scope="module")
def webui(installation, request):
    if installation.host != "a1111" or not installation.controlnet_dir:
        pytest.skip("This needs AUTOMATIC1111 and SD_WEBUI_CONTROLNET_DIR")
    webui = request.getfixturevalue("automatic_builds")
    for checkpoint in (SDXL, SD1):
        webui.load(checkpoint)
        webui.call("POST", "/ip-adapters")
    return webui


def plain(**fields):
    return unit(module="ip-adapter_clip_h", model="ip-adapter_sd15") | fields


def plus(**fields):
    return plain(model="ip-adapter-plus_sd15") | fields


def face_id(**fields):
    return plain(module="ip-adapter_face_id", model="ip-adapter-faceid_sd15") | fields


def check(webui, *jobs_units, count=1, **fields):
    """Runs a job with each list of units, and then one with none, which must be back on a plain engine."""
    requests = [job(**fields, **units(*each)) for each in jobs_units]
    *results, after = generate_and_compare(webui, *requests, job(**fields))
    assert_all_differ(*results, after)
    for result in results:
        assert_ran_with(webui, result, f"image-prompts-{count}")
    assert_ran_with(webui, after)
    return results


def test_every_kind_runs_on_one_engine(webui):
    first, *others = check(webui, [plain()], [plus()], [face_id()], [plain(image=MASK)])
    assert all((result.engines, result.counts["builds"]) == (first.engines, 0) for result in others)


def test_weights_and_masks_build_nothing(webui):
    by_layer = [2.0, 0.0, 0.5, 1.0] * 4
    settings = [
        {},
        {"weight": 0.5},
        {"advanced_weighting": by_layer},
        {"advanced_weighting": by_layer[::-1]},
        {"weight": 2, "effective_region_mask": LEFT_HALF},
    ]
    first, *others = check(webui, *([plain(**each)] for each in settings))
    assert len(first.engines) == 1
    assert all((result.engines, result.counts["builds"]) == (first.engines, 0) for result in others)


def test_start_and_end_keep_one_engine(webui):
    schedules = [{}, {"guidance_start": 0.1}, {"guidance_end": 0.1}]
    results = check(webui, *([plain(weight=2, **each)] for each in schedules), steps=8)
    assert len(set().union(*(result.engines for result in results))) == 1


def test_several_units_at_once(webui):
    masked = plus(effective_region_mask=LEFT_HALF)
    same_adapter = [plain(), plain(image=MASK, weight=0.5), masked]
    check(webui, [plain(), face_id(guidance_end=0.1), masked], same_adapter, count=3, steps=4)


@pytest.mark.parametrize(
    "fields",
    [
        hires(),
        {"width": 136, "height": 104, "batch_size": 2},
        {"prompt": with_loras(f"{LORA}:1")},
        {"prompt": prompt_of(80)},
        {"settings": {"skip_early_cond": 0.5}, "steps": 4},
        {"s_min_uncond": 20, "steps": 4},
    ],
    ids=["hires", "odd sizes", "FaceID's LoRA", "split guidance", "guidance starts late", "guidance pauses"],
)
def test_other_jobs(fields, webui):
    check(webui, [face_id(weight=2)], **fields)


def test_a_mask_follows_the_hires_pass(webui):
    check(webui, [plain(weight=2, effective_region_mask=LEFT_HALF)], [plain(weight=2)], **hires(width=192))


def test_beside_a_controlnet_and_a_t2i_adapter(webui):
    others = [unit(), unit(model="adapter_sd15")]
    results = check(webui, [plain(), *others], [*others, plus()])
    assert all(result.counts["controlnet"] for result in results)
    assert_all_differ(*results, webui.reference(job(**units(*others))))


def test_sdxl(webui):
    settings = [
        {},
        {"advanced_weighting": [2.0, 0.0, 1.0] * 3 + [0.0, 2.0]},
        {"effective_region_mask": LEFT_HALF},
    ]
    check(webui, *([plain(model="ip-adapter_xl", weight=2, **each)] for each in settings), checkpoint=SDXL)


def test_the_step_cache(webui):
    check_step_cache_with(webui, **units(plain(weight=2)))
