"""Requests that arrive in the middle of a picture."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.webui.checks import assert_same
from tests.webui.client import TIMEOUT_S
from tests.webui.jobs import SD1, job

pytestmark = pytest.mark.webui


def wait_until(webui, state, unless):
    deadline = time.monotonic() + TIMEOUT_S
    while not webui.call("GET", "/paused")[state]:
        assert not unless.done(), f"it ended with nothing {state}: {unless.result()}"
        assert time.monotonic() < deadline
        time.sleep(0.05)


@contextlib.contextmanager
def paused_job(webui):
    """A job that stands between its two steps, and a pool for more requests. All have ended at the exit."""
    file = webui.server.data_dir / "pause"
    file.touch()
    with ThreadPoolExecutor() as pool:
        try:
            picture = pool.submit(webui.generate, job())
            wait_until(webui, "held", unless=picture)
            yield picture, pool
        finally:
            file.unlink()


def test_an_export_waits_for_the_picture(webui):
    webui.load(SD1)
    reference = webui.reference(job())
    with paused_job(webui) as (picture, pool):
        export = pool.submit(webui.export)
        wait_until(webui, "waiting", unless=export)
        assert webui.engines() == []
    assert_same(picture.result(), reference)
    assert webui.engines() == [export.result()]


def test_delete_leaves_the_picture_whole(webui, engine):
    reference = webui.reference(job())
    with paused_job(webui) as (picture, _):
        webui.delete(engine)
        assert webui.stored_folders() == set()
    assert_same(picture.result(), reference)
    assert (picture.result().engines, picture.result().counts["unet"]) == ({engine["id"]}, 1)
