"""sd-webui-freeu costs nothing while it is off, and runs on an engine while it is on.

`extension/scripts/sd_engines_small_freeu.py` moves its three stages to the small models' channels.
"""

import pytest

from tests.webui.checks import (
    assert_all_differ,
    assert_ran_with,
    check_step_cache_with,
    generate_and_compare,
)
from tests.webui.jobs import SD1, SDXL, SMALL_PROFILE, hires, job, script, scripts, unit, units

pytestmark = pytest.mark.webui

OPTIONS = {"1": "freeu", "2": "freeu-v2"}
STAGES = [{"backbone_factor": 1.5, "skip_factor": 0.6}, {"backbone_factor": 1.4, "skip_factor": 0.2}]
ODD_SIZES = {"width": 136, "height": 104}


@pytest.fixture(scope="module")
def shared_webui(installation, start_webui):
    if installation.host != "a1111":
        pytest.skip(f"{installation.host} has FreeU built in")
    with start_webui("sd-webui-freeu") as webui:
        yield webui


@pytest.fixture
def webui(automatic_builds):
    return automatic_builds


def freeu(stages=STAGES, **settings):
    return script("FreeU", {"enable": True, "stage_infos": stages, **settings})


def check(webui, version, *changes, **fields):
    """Runs a job with each change, and then one without, which must be back on a plain engine."""
    *results, after = generate_and_compare(webui, *(job(**fields, **x) for x in (*changes, {})))
    assert_all_differ(*results, after)
    for result in results:
        assert_ran_with(webui, result, OPTIONS[version])
    assert_ran_with(webui, after)
    return results


def test_switched_off_it_leaves_a_plain_job_on_the_plain_engine(webui):
    (exported,) = (engine for engine in webui.engines() if engine["preset"] == "Custom")
    assert exported["check"]["passed"]
    for result in generate_and_compare(webui, job(), job(**freeu(enable=False)), job(**freeu([]))):
        assert (result.engines, result.fallback) == ({exported["id"]}, None)


def test_an_export_after_its_job_is_plain_and_checked(webui):
    webui.generate(job(**freeu()))
    engine = webui.export(profile=SMALL_PROFILE | {"batch": [1, 1, 2]})
    webui.delete(engine)
    assert (engine["options"], engine["check"]["passed"]) == (None, True)


@pytest.mark.parametrize("version", OPTIONS)
def test_every_stage_and_factor_runs_on_one_engine(version, webui):
    settings = [
        {},
        {"stages": [{}, {}, {"backbone_factor": 1.5, "skip_factor": 0.5}]},
        {"stages": [{"backbone_factor": 1.5, "backbone_offset": 0.25, "backbone_width": 0.25}]},
        {"stages": [{"backbone_factor": 1.5, "backbone_offset": 0.8, "backbone_width": 0.6}]},
        {"stages": [{"skip_high_end_factor": 1.5}, {"skip_factor": 1.5, "skip_high_end_factor": 0.5}]},
    ]
    first, *others = check(webui, version, *(freeu(version=version, **x) for x in settings))
    assert len(first.engines) == 1
    assert all((result.engines, result.counts["builds"]) == (first.engines, 0) for result in others)


def test_the_schedule_keeps_one_engine(webui):
    schedules = [
        {"start_ratio": 0.2},
        {"stop_ratio": 0.2},
        {"stop_ratio": 0.5, "transition_smoothness": 1.0},
    ]
    results = check(webui, "1", *(freeu(**each) for each in schedules), steps=6)
    assert len(set().union(*(result.engines for result in results))) == 1


@pytest.mark.parametrize(
    ("version", "fields"),
    [("1", ODD_SIZES), ("1", {"checkpoint": SDXL}), ("2", hires(batch_size=2))],
    ids=["odd sizes", "SDXL", "hires"],
)
def test_other_jobs(version, fields, webui):
    check(webui, version, freeu(version=version), **fields)


@pytest.mark.parametrize("version", OPTIONS)
def test_beside_controlnet_units(version, webui, controlnet):
    patch, canny, adapter = freeu(version=version), units(unit()), units(unit(model="adapter_sd15"))
    steered, _ = check(webui, version, scripts(patch, canny), scripts(patch, adapter))
    (off,) = generate_and_compare(webui, job(**canny))
    assert_ran_with(webui, off)
    assert_all_differ(steered, off, webui.reference(job(**patch)))
    assert min(steered.counts["controlnet"], off.counts["controlnet"]) > 0


def test_with_an_ip_adapter_and_tiling(webui, controlnet):
    webui.load(SD1)
    webui.call("POST", "/ip-adapters")
    adapter = units(unit(module="ip-adapter_clip_h", model="ip-adapter_sd15"))
    (result,) = generate_and_compare(webui, job(tiling=True, **scripts(freeu(), adapter)))
    assert_all_differ(result, *(webui.reference(job(tiling=True, **each)) for each in (freeu(), adapter)))
    assert_ran_with(webui, result, "freeu", "image-prompts-1", "tiling-x", "tiling-y")


def test_the_step_cache(webui):
    check_step_cache_with(webui, **freeu())


def test_a_skip_cutoff_is_left_to_the_extension(webui, controlnet):
    wider = freeu([stage | {"skip_cutoff": 0.9} for stage in STAGES])
    results = generate_and_compare(webui, job(**wider), job(**scripts(wider, units(unit()))))
    assert_all_differ(*results, webui.reference(job(**freeu())))
    assert all("Skip Cutoff" in result.fallback for result in results)


def test_version_2_at_odd_sizes_is_left_to_the_extension(webui):
    (result,) = generate_and_compare(webui, job(**ODD_SIZES, **freeu(version="2")))
    assert_all_differ(result, webui.reference(job(**ODD_SIZES)))
    assert "multiples of 64" in result.fallback
