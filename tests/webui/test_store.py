"""Exporting, listing and deleting engines through the API."""

import json

import pytest

from tests.webui.checks import assert_ran_on, generate_and_compare
from tests.webui.client import ENGINES, EXPORT
from tests.webui.jobs import LORA, SD1, SD1_IN_SUBFOLDER, SMALL_PROFILE, job

pytestmark = pytest.mark.webui


def test_empty_request_exports_the_default(webui):
    webui.load(SD1)
    engine = webui.call("POST", EXPORT, {})
    assert engine["preset"] == "Default"
    (result,) = generate_and_compare(webui, job(width=256, height=256))
    assert_ran_on(result, engine)


def test_export_is_checked_listed_and_stored(webui, engine):
    assert engine["check"]["error"] <= 1e-4
    assert engine["check"]["speedup"] > 0
    assert webui.engines() == [engine]
    assert webui.stored_folders() == {engine["id"]}
    assert json.loads((webui.store / engine["id"] / "manifest.json").read_text())
    assert 0 < (webui.store / engine["id"] / "model.onnx").stat().st_size <= engine["size_bytes"]


def test_export_while_a_lora_is_still_merged(webui):
    webui.reference(job())
    webui.generate(job(prompt=f"<lora:{LORA}:1>"), unet="None")
    engine = webui.export()
    (result,) = generate_and_compare(webui, job())
    assert_ran_on(result, engine)


def test_checkpoints_of_one_architecture_share_an_engine(webui, engine):
    assert webui.export(SD1_IN_SUBFOLDER)["id"] == engine["id"]
    assert webui.stored_folders() == {engine["id"]}


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"preset": "Enormous"}, "Enormous"),
        ({"backend": "abacus"}, "abacus"),
        ({"precision": "fp3"}, "fp3"),
        ({"profile": SMALL_PROFILE | {"height_px": [768, 128, 64]}}, "768"),
        ({"profile": SMALL_PROFILE | {"width_px": [64, 129, 768]}}, "129"),
    ],
)
def test_bad_request_names_its_cause_and_stores_nothing(webui, body, cause):
    response = webui.request("POST", EXPORT, body)
    assert response.status_code == 400
    assert cause in response.json()["detail"]
    assert webui.stored_folders() == set()


def test_deleted_engine_is_gone_even_if_it_was_in_use(webui, engine):
    (before,) = generate_and_compare(webui, job())
    assert_ran_on(before, engine)

    webui.delete(engine)

    assert webui.engines() == []
    assert webui.stored_folders() == set()
    assert webui.request("DELETE", f"{ENGINES}/{engine['id']}").status_code == 404
    (after,) = generate_and_compare(webui, job())
    assert not after.engines
