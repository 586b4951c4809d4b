"""What changes the PyTorch UNet behind an engine's back runs on PyTorch, says so, and leaves no trace."""

import pytest

from tests.webui.checks import assert_all_differ, assert_fell_back, assert_ran_on, generate_and_compare
from tests.webui.jobs import CONTROL_MODEL, HYPERNETWORK, LORA, PROMPT, SOURCE_PICTURE, hires, job

pytestmark = pytest.mark.webui

SIZE = {"width": 256, "height": 256}  # Hypertile leaves smaller pictures in one piece.


@pytest.fixture
def engine(module_engine):
    return module_engine


def with_lora(strength):
    return f"{PROMPT} <lora:{LORA}:{strength}>"


def check_fallback_between_plain_jobs(webui, engine, reason, **change):
    before, changed, after = generate_and_compare(webui, job(**SIZE), job(**SIZE, **change), job(**SIZE))
    assert_all_differ(before, changed)
    assert_ran_on(before, engine)
    assert_fell_back(changed, reason)
    assert_ran_on(after, engine)


CHANGES = {
    "LoRA": {"prompt": with_lora(1)},
    "hypernetwork": {"prompt": f"{PROMPT} <hypernet:{HYPERNETWORK}:1>"},
    "tiling": {"tiling": True},
    "token merging": {"settings": {"token_merging_ratio": 0.5}},
    "Hypertile": {"settings": {"hypertile_enable_unet": True}},
}


@pytest.mark.parametrize("reason", CHANGES)
def test_change_to_the_unet(webui, engine, reason):
    check_fallback_between_plain_jobs(webui, engine, reason, **CHANGES[reason])


def test_controlnet(installation, webui, engine):
    if not installation.controlnet_dir:
        pytest.skip("SD_WEBUI_CONTROLNET_DIR does not name sd-webui-controlnet")
    unit = {"enabled": True, "module": "canny", "model": CONTROL_MODEL, "image": SOURCE_PICTURE}
    scripts = {"ControlNet": {"args": [unit]}}
    check_fallback_between_plain_jobs(webui, engine, "ControlNet", alwayson_scripts=scripts)


def test_lora_at_one_strength_after_another(webui, engine):
    # With two numbers, the first is for the text encoder and the second for the UNet.
    requests = [job(prompt=with_lora(strength)) for strength in ("0.6", "1", "1:0.3")]
    *merged, plain = generate_and_compare(webui, *requests, job())
    assert_all_differ(*merged, plain)
    for result in merged:
        assert_fell_back(result, "LoRA")
    assert_ran_on(plain, engine)


def test_lora_in_the_hires_pass_only(webui, engine):
    mixed, plain = generate_and_compare(webui, job(**hires(hr_prompt=with_lora(1))), job(**hires()))
    assert_all_differ(mixed, plain)
    assert mixed.engines == {engine["id"]}
    assert "LoRA" in mixed.fallback
    assert_ran_on(plain, engine)
