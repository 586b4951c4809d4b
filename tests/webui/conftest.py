"""Fixtures for tests against a real AUTOMATIC1111, Forge or reForge. They skip unless SD_WEBUI_DIR is set.

SD_WEBUI_DIR             the WebUI's folder; this extension's `install.py` must have run in it
SD_WEBUI_PYTHON          its Python, if that is not in its `venv` folder
SD_WEBUI_CONTROLNET_DIR  for AUTOMATIC1111: a checkout of sd-webui-controlnet, or the ControlNet tests skip
SD_WEBUI_EXTENSIONS_DIR  a folder with checkouts of other extensions, or the tests that need them skip
SD_WEBUI_A1111_DIR       for Forge and reForge: an AUTOMATIC1111 with a `venv`, to write the test models once
"""

import os
from contextlib import contextmanager

import pytest

pytest.register_assert_rewrite("tests.webui.checks")

from tests.webui.client import WebUI  # noqa: E402
from tests.webui.installation import Installation  # noqa: E402
from tests.webui.jobs import SD1  # noqa: E402
from tests.webui.server import Server  # noqa: E402


@pytest.fixture(scope="session")
def installation():
    if not os.environ.get("SD_WEBUI_DIR"):
        pytest.skip("SD_WEBUI_DIR does not name a WebUI")
    return Installation.from_environment()


@pytest.fixture
def only_on(installation):
    """Skips a test of a feature that the other hosts lack."""

    def only_on(*hosts):
        if installation.host not in hosts:
            pytest.skip(f"{installation.host} lacks this feature")

    return only_on


@pytest.fixture(scope="session")
def start_webui(installation, tmp_path_factory):
    """Gives a context manager that runs a WebUI with ControlNet and the extensions that it is given by name.

    A module whose tests need such extensions overrides `shared_webui` with one that uses this.
    """

    @contextmanager
    def start_webui(*extensions):
        for name in extensions:
            if not installation.has_extension(name):
                pytest.skip(f"SD_WEBUI_EXTENSIONS_DIR does not name a folder with {name}")
        data_dir = tmp_path_factory.mktemp("webui")
        installation.prepare(data_dir, controlnet=True, extensions=extensions)
        with Server(installation, data_dir) as server:
            yield WebUI(server)

    return start_webui


@pytest.fixture(scope="session")
def shared_webui(start_webui):
    with start_webui() as webui:
        yield webui


@pytest.fixture
def webui(shared_webui):
    """The WebUI that most tests share. It deletes a test's engines, and shows its log if the test fails."""
    ids_before = shared_webui.stored_folders()
    logged_before = len(shared_webui.server.log)
    yield shared_webui
    print(shared_webui.server.log[logged_before:])
    for engine in shared_webui.engines():
        if engine["id"] not in ids_before:
            shared_webui.delete(engine)


@pytest.fixture
def controlnet(installation):
    if installation.host == "a1111" and not installation.controlnet_dir:
        pytest.skip("SD_WEBUI_CONTROLNET_DIR does not name sd-webui-controlnet")


@pytest.fixture
def engine(webui):
    """An engine for the SD 1.x checkpoints."""
    return webui.export(SD1)


@pytest.fixture(scope="module")
def module_engine(shared_webui):
    """The same, exported once for a module whose tests leave the store alone."""
    engine = shared_webui.export(SD1)
    yield engine
    shared_webui.delete(engine)


@pytest.fixture(scope="module")
def automatic_builds(shared_webui):
    """The WebUI, set to build the engines that a module's jobs need. They stay until its last test."""
    ids_before = shared_webui.stored_folders()
    shared_webui.export(SD1)
    shared_webui.set_options(sd_engines_build_automatically=True)
    yield shared_webui
    shared_webui.set_options(sd_engines_build_automatically=False)
    for engine in shared_webui.engines():
        if engine["id"] not in ids_before:
            shared_webui.delete(engine)
