"""Drives the Engines tab in headless Chromium, on Gradio 3 and 4 alike."""

import contextlib
import shutil
import weakref

import pytest

_OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]
_TIMEOUT_MS = 90_000
_QUIET_MS = 500
_sockets = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def open_page(url, blocked=None):
    """No request leaves the page's own server. `blocked` collects the addresses of those that would."""
    playwright = pytest.importorskip("playwright.sync_api")
    chromium = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if chromium is None:
        pytest.skip("needs Chromium on the PATH")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium, args=_OFFLINE)
        page = browser.new_page(viewport={"width": 1280, "height": 800})
        page.set_default_timeout(_TIMEOUT_MS)

        def block(route):
            if blocked is not None:
                blocked.append(route.request.url)
            route.abort()

        page.route(lambda address: not address.startswith(url), block)
        sockets = _sockets[page] = []
        page.on("websocket", lambda socket: sockets.append(socket))
        page.goto(url)
        yield page
        finish_events(page)
        browser.close()


def finish_events(page):
    """Waits for the events that a page has in Gradio 3's queue, each of which has a WebSocket.

    Gradio 3 never ends its task for an event whose page has gone, and "Reload UI" waits for that task.
    """
    for _ in range(_TIMEOUT_MS // _QUIET_MS):
        if not _sockets[page]:
            return
        _sockets[page][:] = (socket for socket in _sockets[page] if not socket.is_closed())
        page.wait_for_timeout(_QUIET_MS)  # one event may start another


class Tab:
    def __init__(self, page):
        self.page = page

    def open(self):
        self.page.locator(".tab-nav button", has_text="Engines").first.click()
        self.wait_for("serves", "Serves")

    def part(self, name):
        return self.page.locator(f"#sd_engines_{name}").first

    def wait_for(self, name, text):
        self.part(name).filter(has_text=text).wait_for()

    def choose(self, name, text):
        self.part(name).locator("input").click()
        self.part(name).locator("li", has_text=text).first.click()

    def choices(self, name):
        self.part(name).locator("input").click()
        (items := self.part(name).locator("li")).first.wait_for()
        choices = [text.lstrip("✓").strip() for text in map(str.strip, items.all_text_contents())]
        self.part(name).locator("input").blur()
        return choices

    def row(self, engine_id):
        return self.part("table").locator(f'tr[data-engine="{engine_id}"]')

    def delete(self, engine_id, agree=True):
        """Clicks Delete in an engine's row, and returns the question that it asked."""
        questions = []

        def answer(dialog):
            questions.append(dialog.message)
            dialog.accept() if agree else dialog.dismiss()

        self.page.once("dialog", answer)
        self.row(engine_id).get_by_role("button", name="Delete").click()
        return questions[0]

    def unfold(self, title):
        self.part(title.lower().replace(" ", "_")).get_by_text(title, exact=True).first.click()

    def set_static_ranges(self, side_px):
        self.unfold("Advanced")
        self.part("static").locator("input").check()
        self.wait_for("serves", "Advanced")
        for axis in ("Width", "Height"):
            self.page.get_by_label(f"{axis}, optimum").fill(str(side_px))


def outcome_of(slot):
    """Waits for the task of one of the tab's slots, with no browser, and returns the HTML of its outcome."""
    slot._task.wait(None)
    return slot.poll()[0]
