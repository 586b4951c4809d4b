"""Odd names stay text in the real page, and come back whole from the WebUI's own parser."""

import json
import re
from dataclasses import replace

import pytest

from sd_engines._store.store import Store
from tests.support.browser import Tab, open_page
from tests.support.names import ODD_NAME, PRINTABLE_NAME, SHOWN_NAME
from tests.webui.checks import assert_ran_on, generate_and_compare
from tests.webui.jobs import LORA, SD1, SMALL_PROFILE, job, trick, with_loras

pytestmark = pytest.mark.webui


def test_a_checkpoints_name_on_the_page_and_in_the_setting(webui):
    store = Store(webui.store)
    engine = store.get(webui.export(SD1, profile=SMALL_PROFILE, weights="baked")["id"])
    store.update(replace(engine, baked_from=ODD_NAME))  # the WebUI itself cannot list a file of that name
    (engine,) = (each for each in webui.engines() if each["id"] == engine.id)
    assert_ran_on(*generate_and_compare(webui, job(), unet=engine["label"]), engine)

    webui.reload_ui()  # the page is built with the choices of "SD Unet"
    with open_page(webui.server.url) as page:
        tab = Tab(page)
        tab.open()
        tab.wait_for("table", SHOWN_NAME)
        tab.delete(engine["id"])
        tab.wait_for("table", f"Deleted SD 1.x with {SHOWN_NAME}")
        assert not page.locator("[onerror][src=x]").count()


def test_a_rebuild_tells_a_checkpoints_name_from_its_loras(webui):
    store, lora = Store(webui.store), f"{LORA}:0.7"
    engine = webui.export(SD1, profile=SMALL_PROFILE, weights="baked", loras=f"<lora:{lora}>")
    store.update(replace(store.get(engine["id"]), baked_from=f"{ODD_NAME} <lora:{lora}>"))
    (webui.store / engine["id"] / "model.onnx").write_bytes(b"")

    with open_page(webui.server.url) as page:
        tab = Tab(page)
        tab.open()
        tab.row(engine["id"]).get_by_role("button", name="Rebuild").click()
        tab.wait_for("message", re.compile("Rebuilt|LoRAs"))
        assert f"Rebuilt SD 1.x with {PRINTABLE_NAME}" in tab.part("message").inner_text()
    assert_ran_on(*generate_and_compare(webui, job(prompt=with_loras(lora))), engine)


def test_the_webui_parses_a_reason_back_from_the_picture(webui, engine):
    request = job(**trick("hook", json.dumps(ODD_NAME)))
    request["override_settings"]["sd_unet"] = engine["label"]
    (image,) = webui.call("POST", "/sdapi/v1/txt2img", webui.for_host(request))["images"]
    fields = webui.call("POST", "/sdapi/v1/png-info", {"image": image})["parameters"]
    reason = f"the extension {SHOWN_NAME} changes the UNet in a way that engines do not reproduce"
    reason += "; if it is switched off, disable it on the Extensions tab and restart the WebUI"
    assert (fields["Engine fallback"], fields["Steps"]) == (reason, "2")
