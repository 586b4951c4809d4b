import sys

import pytest

from tests import models
from tests.hosts.standin import Host

HOST_PACKAGES = ("sd_engines.hosts._a1111", "sd_engines.hosts._forge", "sd_engines.hosts._webui")


def forget_hosts():
    for name in [name for name in sys.modules if name.startswith(HOST_PACKAGES)]:
        del sys.modules[name]  # they hold this test's stand-in


@pytest.fixture
def host(tmp_path, monkeypatch):
    """A stand-in WebUI with the extension loaded."""
    yield Host(tmp_path, monkeypatch)
    forget_hosts()


@pytest.fixture
def adapter(host):
    from sd_engines.hosts._a1111.hooks import _patched_in_adapter

    return _patched_in_adapter()


@pytest.fixture
def service(adapter):
    from sd_engines.hosts._webui.service import WebUIService

    return WebUIService(adapter)


@pytest.fixture
def reference():
    return models.build()


@pytest.fixture
def unet(host, reference):
    return host.load(reference)
