"""The tab in a browser, on whichever Gradio is installed, around the stand-in WebUI."""

import pytest

from sd_engines._presets import BUILT_IN, all_presets
from tests import models
from tests.browser import Tab, open_page

gr = pytest.importorskip("gradio")


@pytest.fixture
def tab(host, unet):
    [[(blocks, title, _)]] = host.callbacks.fire("on_ui_tabs")
    with gr.Blocks(analytics_enabled=False) as demo, gr.Tabs():
        with gr.Tab("txt2img"):
            gr.Textbox()
        with gr.Tab(title):
            blocks.render()
    # As the WebUI does. Gradio 3 would otherwise run one event at a time, and an export would block the page.
    demo.queue(**{"concurrency_count": 64} if gr.__version__.startswith("3.") else {})
    _, url, _ = demo.launch(server_name="127.0.0.1", prevent_thread_lock=True, quiet=True)
    with open_page(url.rstrip("/")) as page:
        yield Tab(page)
    demo.close()


def test_a_user_saves_a_preset_cancels_exports_generates_and_deletes(tab, host, adapter, reference):
    tab.open()
    tab.wait_for("table", "No engines yet")
    tab.choose("preset", "Portrait 832x1216")
    tab.wait_for("serves", "832x1216")

    tab.set_static_ranges(60)
    tab.part("export").click()
    tab.wait_for("message", "Use multiples of 8")

    for axis in ("Width", "Height"):
        tab.page.get_by_label(f"{axis}, optimum").fill("64")
    tab.page.get_by_label("Name for these ranges").fill("<i>Mine</i>")
    tab.part("save").click()
    tab.wait_for("serves", "64x64, batch 1,")

    with host.queue_lock:
        tab.part("export").click()
        tab.wait_for("message", "Waiting for the WebUI")
        tab.page.reload()
        tab.open()
        tab.wait_for("message", "<i>Mine</i>: Waiting for the WebUI")
        tab.part("cancel").click()
        tab.wait_for("message", "was cancelled")
    assert adapter.store.entries() == []

    tab.choose("preset", "Mine")
    tab.wait_for("serves", "64x64")
    tab.part("export").click()
    tab.wait_for("table", "<i>Mine</i>")
    (engine,) = adapter.store.engines()
    tab.wait_for("table", f"{engine.check.speedup:.2f}x")

    tab.page.locator(".tab-nav button", has_text="txt2img").click()
    host.sample([models.example(reference)[0]])
    host.opts.sd_unet = "None"
    tab.open()
    tab.wait_for("status", f"The last picture ran on engine {engine.id}")
    tab.wait_for("status", "Engines are switched off")

    tab.choose("engine_to_delete", engine.id)
    tab.part("delete").click()
    tab.wait_for("table", "No engines yet")
    assert adapter.store.entries() == []

    tab.part("advanced").get_by_text("Advanced").click()
    tab.part("forget").click()
    tab.wait_for("serves", "256 to 4096")
    assert len(all_presets(adapter.store)) == len(BUILT_IN)
