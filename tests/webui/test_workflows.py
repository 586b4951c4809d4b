"""Whole workflows, in which one job's state could leak into the next."""

import pytest

from tests.webui.checks import assert_all_differ, assert_ran_on, assert_same, generate_and_compare
from tests.webui.client import ALWAYS
from tests.webui.jobs import (
    LORA,
    SD1,
    SD1_SAME_CONFIG,
    SMALL_PROFILE,
    SOURCE_PICTURE,
    job,
    trick,
    unit,
    units,
    with_loras,
)

pytestmark = pytest.mark.webui


def test_a_grid_of_checkpoints_by_loras_by_engines(webui, engine):
    axes = {
        "Checkpoint name": [SD1, SD1_SAME_CONFIG],
        "Prompt S/R": [f"{LORA}:1", "LoCon:1", "LoCon:0"],
        "[Engines] SD Unet": ["None", engine["id"]],
    }
    cells = webui.plot(job(prompt=with_loras(f"{LORA}:1")), axes)
    theirs, ours = cells[:6], cells[6:]
    assert_all_differ(*theirs)
    for cell, reference in zip(ours, theirs, strict=True):
        assert_same(cell, reference)
        assert_ran_on(cell, engine)
    assert webui.call("GET", "/sdapi/v1/options")["sd_unet"] == "Automatic"


@pytest.mark.usefixtures("controlnet")
def test_a_tiled_upscale_gives_each_tile_its_own_hint(webui, engine):
    own = webui.export(profile=SMALL_PROFILE, model="controlnet")
    fields = {"init_images": [SOURCE_PICTURE], "denoising_strength": 0.9, "steps": 3}
    fields |= {"script_name": "SD upscale", "script_args": ["", 16, "Lanczos", 1.5]}
    tiled, plain = generate_and_compare(
        webui, job(**fields, **units(unit(module="none", image=None))), job(**fields)
    )
    assert_all_differ(tiled, plain)
    assert_ran_on(tiled, engine, own)
    assert tiled.counts["hints encoded"] == 4
    assert (
        webui.generate(job(**fields, **units(unit(module="none", image=None))), ALWAYS).counts["binds"] == 0
    )


def test_a_detailer_that_drops_our_script_and_uses_another_lora(webui, engine):
    prompt = with_loras(f"{LORA}:1")
    requests = [
        job(prompt=prompt, **trick("detail", with_loras(*x))) for x in (["LoCon:1"], [f"{LORA}:1"], [])
    ]
    results = generate_and_compare(webui, *requests, job(prompt=prompt))
    assert_all_differ(*results)
    for result in results:
        assert_ran_on(result, engine)
    for result in results[:-1]:
        assert (result.fields["Detail Engine"], result.counts["unet"]) == (engine["id"], 4)
