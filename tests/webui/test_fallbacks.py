"""What changes the PyTorch UNet behind an engine's back runs on PyTorch, says so, and leaves no trace."""

import pytest

from tests.webui.checks import assert_all_differ, assert_fell_back, assert_ran_on, generate_and_compare
from tests.webui.jobs import HYPERNETWORK, PROMPT, job, trick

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
    "hypernetwork": {"prompt": f"{PROMPT} <hypernet:{HYPERNETWORK}:1>"},
    "tiling": {"tiling": True},
    "token merging": {"settings": {"token_merging_ratio": 0.5}},
    "Hypertile": {"settings": {"hypertile_enable_unet": True}},
}


@pytest.mark.parametrize("reason", CHANGES)
def test_change_to_the_unet(webui, engine, reason):
    check_fallback_between_plain_jobs(webui, engine, reason, **CHANGES[reason])


@pytest.mark.parametrize("name", ["motion", "skips"])
def test_a_patch_from_an_unknown_extension(webui, engine, name):
    check_fallback_between_plain_jobs(webui, engine, "the extension tests", **trick(name))
