"""Whatever a checkpoint, a LoRA, a preset or an extension is called, its name is shown as text."""

import re
from html.parser import HTMLParser

import pytest

from sd_engines._apps.service import BackgroundTask
from sd_engines._base.profiles import Profile
from sd_engines._base.progress import Progress
from sd_engines._runtime.request import Request
from sd_engines._store.presets import save_preset
from sd_engines._store.store import Store
from tests.hosts.webui.test_routes import ENGINES, EXPORT, serve
from tests.support import models
from tests.support.engines import SMALL
from tests.support.names import ODD_NAME, PRINTABLE_NAME, SHOWN_NAME

pytest.importorskip("gradio")


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.text, self.tags = "", set()
        self.feed(html.encode().decode())

    def handle_starttag(self, tag, attributes):
        self.tags |= {tag, *dict(attributes)}

    def handle_data(self, data):
        self.text += data


def text_of(html):
    page = Page(html)
    assert not page.tags & {"img", "onerror"}
    return " ".join(page.text.split())


@pytest.fixture
def actions(service):
    from sd_engines.ui._actions import Actions

    return Actions(service)


@pytest.mark.slow
def test_a_checkpoint_and_a_preset_on_the_tab_and_in_the_routes(host, reference, service, actions):
    host.load(reference, ODD_NAME)
    save_preset(service.store, PRINTABLE_NAME, Profile.from_json(SMALL))
    client = serve(host)
    engine = client.post(EXPORT, json={"preset": PRINTABLE_NAME, "weights": "baked"}).json()
    assert client.get(ENGINES).json() == [engine]
    host.sample([models.example(reference)[0]])

    status, table, *_ = actions.overview()
    assert f"with {SHOWN_NAME} baked in" in text_of(status)
    assert f"with {SHOWN_NAME} baked in, 32 to 128 px{PRINTABLE_NAME}" in text_of(table)
    assert PRINTABLE_NAME in text_of(actions.remove_preset(PRINTABLE_NAME)[0])
    actions.table.delete(engine["id"])
    actions.table._deletions[engine["id"]][1].wait(None)
    assert f"Deleted SD 1.x with {SHOWN_NAME} baked in" in text_of(actions.overview()[1])


@pytest.mark.slow
def test_its_label_can_be_listed_and_chosen(host, reference, service):
    host.load(reference, ODD_NAME)
    engine = service.export(Request.parse(service.store, profile=SMALL, weights="baked"), Progress())
    listed = host.options[-1].label
    assert SHOWN_NAME in listed
    for host.opts.sd_unet in (listed, engine.label):
        job, _ = host.sample([models.example(reference)[0]])
        assert job.extra_generation_params == {"Engine": engine.id}


@pytest.mark.slow
def test_a_rebuild_does_not_take_it_for_a_lora(host, reference, service):
    host.load(reference, ODD_NAME)
    engine = service.export(Request.parse(service.store, profile=SMALL, weights="baked"), Progress())
    assert service.rebuild(engine.id, Progress()).id == engine.id


def test_a_store_in_a_folder_of_that_name(host, adapter, service, actions, monkeypatch):
    monkeypatch.setattr(Store, "find", lambda *_: None)  # not every file system would take it
    monkeypatch.setattr(adapter.store, "root", adapter.store.root / ODD_NAME)
    assert "There is no engine" in text_of(actions.rebuild("0")[0])
    assert serve(host).delete(f"{ENGINES}/0").status_code == 404


@pytest.mark.field_case("A slow build shows its stage and its time, and can be cancelled")
def test_progress_has_the_subject_the_stage_and_the_elapsed_time():
    from sd_engines.ui._html import progress

    job = BackgroundTask("export", ODD_NAME, lambda progress: progress.report(0.25, "Building"))
    job.wait(None)
    job._started -= 3600
    assert re.fullmatch(re.escape(f"{SHOWN_NAME}: Building... ") + r"36\d\d s", text_of(progress(job)))
    assert 'value="0.25"' in progress(job)


def test_a_reason_stays_one_field_of_the_infotext(host, unet, reference, service, actions):
    service.export(Request.parse(service.store, profile=SMALL), Progress())
    hook = eval("lambda *_: None")
    hook.__code__ = hook.__code__.replace(co_filename=str(host.extensions_dir / ODD_NAME / "script.py"))
    reference.conv_in.register_forward_hook(hook)
    job, _ = host.sample([models.example(reference)[0]])
    reason = f"the extension {SHOWN_NAME} changes the UNet in a way that engines do not reproduce"
    reason += "; if it is switched off, disable it on the Extensions tab and restart the WebUI"
    assert job.extra_generation_params == {"Engine fallback": reason}
    assert list(job.comments) == [f"SD Engines: ran on PyTorch, because {reason}."]
    assert reason in text_of(actions.overview()[0])
