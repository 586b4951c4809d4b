"""The VAE decoder runs on an engine, and the picture is the WebUI's whatever is done to the VAE."""

import pytest

from tests.webui.checks import assert_all_differ, generate_and_compare
from tests.webui.client import WebUI
from tests.webui.jobs import (
    OTHER_VAE,
    SD1,
    SD1_IN_SUBFOLDER,
    SD2_V_PREDICTION,
    SDXL,
    SMALL_PROFILE,
    hires,
    job,
    script,
)
from tests.webui.server import Server

pytestmark = pytest.mark.webui


@pytest.fixture
def decoder(webui):
    engine = webui.export(SD1, model="vae", profile=SMALL_PROFILE)
    assert (engine["role"], engine["check"]["passed"]) == ("vae-decoder", True)
    return engine


def assert_decoded_on(result, engine):
    assert (result.fields["VAE engine"], result.fields.get("VAE engine fallback")) == (engine["id"], None)
    assert result.counts["vae"]


def test_one_engine_decodes_for_every_family_and_leaves_the_unets_fields_alone(webui, decoder):
    requests = job(batch_size=2, width=136), job(**hires()), job(SD2_V_PREDICTION), job(SDXL)
    for result in generate_and_compare(webui, *requests):
        assert_decoded_on(result, decoder)
        assert not result.engines
        assert "VAE" not in result.fallback
    own = webui.generate(job(), unet="None")
    assert not own.counts["vae"]
    assert "VAE engine" not in own.fields


def test_it_follows_the_vae_setting(webui, decoder):
    settings = {"sd_vae": OTHER_VAE}
    if webui.server.host == "forge":
        settings = {"forge_additional_modules": [OTHER_VAE]}
    # reForge may keep the other VAE, with or without an engine, until it loads another checkpoint.
    reload = [job(SD1_IN_SUBFOLDER, prompt="a reload")] if webui.server.host == "reforge" else []
    results = generate_and_compare(webui, job(), job(settings=settings), *reload, job())
    for result in results:
        assert_decoded_on(result, decoder)
    assert_all_differ(*results[:2])


@pytest.mark.parametrize(
    ("hosts", "change", "reason"),
    [
        (("a1111", "forge", "reforge"), script("VAE tricks", "halves"), "tests changes the VAE decoder"),
        (("forge",), script("VAE tricks", "always_tiled") | {"prompt": "a cat"}, "in tiles"),
        (("forge", "reforge"), script("VAE tricks", "short_of_memory") | {"prompt": "a cat"}, "in tiles"),
        (
            ("a1111",),
            script("VAE tricks", "overflow") | {"settings": {"auto_vae_precision_bfloat16": True}},
            "gave NaN",
        ),
    ],
    ids=["another forward", "always tiled", "short of memory", "overflow"],
)
def test_it_stands_aside(hosts, change, reason, only_on, webui, decoder):
    only_on(*hosts)
    before, changed, after = generate_and_compare(webui, job(), job(**change), job())
    assert changed.distance(before) > 0
    assert_decoded_on(before, decoder)
    assert_decoded_on(after, decoder)
    assert reason in changed.fields["VAE engine fallback"]
    assert "VAE engine" not in changed.fields


def test_medvram(only_on, installation, tmp_path):
    only_on("a1111")
    with Server(installation, installation.prepare(tmp_path), "--medvram", "--nowebui") as server:
        webui = WebUI(server)
        unet, decoder = webui.export(), webui.export(model="vae", profile=SMALL_PROFILE)
        for result in generate_and_compare(webui, job(batch_size=2), job(seed=2)):
            assert_decoded_on(result, decoder)
            assert (result.engines, result.fallback) == ({unet["id"]}, None)


def test_taesd(automatic_builds):
    webui, tiny = automatic_builds, {"settings": {"sd_vae_decode_method": "TAESD"}}
    plain = job(width=136, **tiny, **script("VAE tricks", "random_taesd"))
    before, changed, after = generate_and_compare(
        webui, plain, job(width=136, **tiny, **script("VAE tricks", "bilinear_taesd")), plain
    )
    (engine,) = (each for each in webui.engines() if each["family"] == "Tiny VAE decoder")
    assert engine["check"]["passed"]
    assert_decoded_on(before, engine)
    assert_decoded_on(after, engine)
    assert "mode bilinear" in changed.fields["VAE engine fallback"]
    assert_all_differ(before, webui.reference(job(width=136)))
