"""Starts a local Ray or joins a cluster, with no usage statistics."""

import contextlib
import logging
import os
import re
import socket
from collections.abc import Iterator
from typing import Any
from unittest import mock

from ..._base.errors import EngineError, one_line, require_extra

LOCAL = "local"

_ADDRESS = re.compile(r"(?:ray://)?\[?([\w.:-]+?)\]?:([0-9]{1,5})")
_CONNECT_SECONDS = 10


def check_ray(given: str) -> str:
    """Returns the address that `--ray` stands for, and imports Ray with the settings for that address."""
    address = given or os.environ.get("RAY_ADDRESS") or LOCAL
    if address not in (LOCAL, "auto") and not _ADDRESS.fullmatch(address):
        raise EngineError(
            f"{address!r} is not the address of a Ray cluster.",
            remedy="Give --ray HOST:PORT, auto or nothing. A MODEL goes before --ray.",
        )
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if address == LOCAL:
        # On every system, this makes loopback the node's address, so Ray looks for no route to the internet.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    require_extra("ray", "ray", "--ray")
    return address


@contextlib.contextmanager
def connected(address: str) -> Iterator[Any]:
    """Yields the module `ray`. Afterwards the workers end, as does a Ray that was started here."""
    import ray

    try:
        try:
            if match := _ADDRESS.fullmatch(address):  # Ray itself would keep trying for many minutes
                socket.create_connection((match[1], int(match[2])), _CONNECT_SECONDS).close()
            with without_dashboard():
                ray.init(address, logging_level=logging.ERROR)
        except Exception as error:  # each of Ray's processes fails in its own way
            action = "start Ray" if address == LOCAL else f"join the Ray cluster at {address}"
            raise EngineError(
                f"Cannot {action} ({one_line(error)}).",
                remedy="Check a cluster with `ray status`, or leave out --ray.",
            ) from error
        yield ray
    finally:
        ray.shutdown()


def without_dashboard() -> contextlib.AbstractContextManager[object]:
    """Keeps a new Ray from starting the dashboard's process, for which Ray has no setting.

    That process asks the clouds' metadata addresses where it runs, even with the dashboard and the usage
    statistics switched off. The value is Ray's own for a dashboard that did not start.
    """
    return mock.patch("ray._private.services.start_api_server", return_value=(None, None))
