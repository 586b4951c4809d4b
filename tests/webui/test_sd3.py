"""AUTOMATIC1111 runs SD3's transformer on an engine."""

import pytest

from tests.webui.checks import assert_all_differ, assert_fell_back, assert_ran_on, generate_and_compare
from tests.webui.client import EXPORT
from tests.webui.jobs import SD3, SD3_OTHER, SMALL_PROFILE, job, prompt_of, with_loras

pytestmark = pytest.mark.webui


@pytest.fixture
def engine(only_on, webui):
    only_on("a1111")
    engine = webui.export(SD3)
    assert (engine["family"], engine["check"]["passed"]) == ("SD3", True)
    return engine


def test_prompts_loras_and_checkpoints(webui, engine):
    loras = (job(SD3, prompt=with_loras(f"sd3:{strength}")) for strength in (1, -0.5))
    results = generate_and_compare(
        webui, *loras, job(SD3), job(SD3_OTHER), job(SD3, prompt=prompt_of(SMALL_PROFILE["tokens"][2]))
    )
    assert_all_differ(*results)
    for result in results:
        assert_ran_on(result, engine)
        assert not result.counts["builds"]
        assert "VAE engine fallback" not in result.fields


def test_its_vae_and_what_falls_back(webui, engine):
    decoder = webui.export(model="vae", profile=SMALL_PROFILE)
    assert webui.request("POST", EXPORT, {"model": "controlnet"}).status_code == 400
    oblong, long, other_family = generate_and_compare(
        webui, job(SD3, width=176, batch_size=2), job(SD3, prompt=prompt_of(301)), job()
    )
    assert_ran_on(oblong, engine)
    assert (oblong.fields["VAE engine"], oblong.counts["vae"]) == (decoder["id"], 2)
    assert "no engine fits a prompt of up to 375 tokens" in long.fallback
    assert_fell_back(other_family, "for this SD 1.x model")
    assert not {"VAE engine", "VAE engine fallback"} & other_family.fields.keys()
