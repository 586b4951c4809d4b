"""Carries out the plan and records the outcome, unless nothing has changed since the last launch."""

import os
import sys
import time
from pathlib import Path

from .._errors import EngineError, one_line
from .host import inspect_host
from .plan import FLAVOUR_VARIABLE, Package, Plan, make_plan
from .probe import find_fault
from .record import PRIVATE_FOLDER, Record, read_record, record_path, short_hash, write_record
from .wheels import folder_name, install_wheel

_RETRY_AFTER_S = 24 * 3600


def main() -> None:
    """Report a failure in a line and return, since the WebUI must start whatever happens here."""
    flavour = os.environ.get(FLAVOUR_VARIABLE, "").strip().lower() or "auto"
    try:
        failure = ensure(make_plan(inspect_host(), flavour)).failure
    except OSError as error:
        failure = f"{one_line(error)}. Make {PRIVATE_FOLDER.parent} writable and check the free disk space."
    if failure:
        _say(failure)


def ensure(plan: Plan) -> Record:
    record = read_record()
    fingerprint = _fingerprint(plan)
    if not _is_current(record, fingerprint):
        PRIVATE_FOLDER.mkdir(parents=True, exist_ok=True)
        record = _carry_out(plan, fingerprint)
        write_record(record)
    return record


def _fingerprint(plan: Plan) -> str:
    """Changes with the plan, the index, and any install of a package that the probe's answer rests on."""
    installs = sorted(
        (metadata.name, metadata.stat().st_mtime_ns)
        for entry in sys.path
        for metadata in Path(entry).glob("*.dist-info")
        if metadata.name.lower().startswith(("onnx", "numpy-", "protobuf-", "ml_dtypes-"))
    )
    return short_hash(repr((plan, os.environ.get("INDEX_URL", ""), installs)))


def _is_current(record: Record, fingerprint: str) -> bool:
    return (
        record.fingerprint == fingerprint
        and all((PRIVATE_FOLDER / name).is_dir() for name in [*record.modules.values(), *record.libraries])
        and (record.retry_at_s is None or time.time() < record.retry_at_s)
    )


def _carry_out(plan: Plan, fingerprint: str) -> Record:
    modules: dict[str, str] = {}
    libraries: list[str] = []
    try:
        for package in plan.packages:
            if find_fault(package):
                modules[package.module] = _private_package(package).name
        for library in plan.libraries:
            libraries.append(_private_wheel(library.requirement).name)
    except EngineError as error:
        failure = f"{error} The next try is in a day; to try now, delete {record_path()} and restart."
        return Record(fingerprint, modules, libraries, failure, time.time() + _RETRY_AFTER_S)
    return Record(fingerprint, modules, libraries, plan.problem)


def _private_package(package: Package) -> Path:
    folder = _private_wheel(package.requirement)
    if fault := find_fault(package, folder):
        raise EngineError(
            f"{package.requirement} is installed but does not work: {fault}. "
            f"Mend that or, if its files are damaged, delete {folder}."
        )
    return folder


def _private_wheel(requirement: str) -> Path:
    folder = PRIVATE_FOLDER / folder_name(requirement)
    if not folder.is_dir():
        install_wheel(requirement, folder)
        _say(f"installed {requirement}")
    return folder


def _say(message: str) -> None:
    # The launcher reads a pipe, which on Windows cannot encode every letter that a path may hold.
    print(f"SD Engines: {message}".encode("ascii", "backslashreplace").decode())
