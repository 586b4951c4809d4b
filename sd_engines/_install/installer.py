"""Installs the selected wheels and records the outcome, unless nothing has changed since the last launch."""

import argparse
import os
import sys
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from packaging.specifiers import SpecifierSet

from .._base.errors import EngineError, one_line
from .child import MESSAGE_PREFIX, run_child
from .editions import TensorRT
from .environment import FLAVOUR_VARIABLE, TENSORRT_VARIABLE, inspect_environment, read_settings
from .record import PRIVATE_FOLDER, Record, read_record, record_path, short_hash, write_record
from .selection import Library, Package, WheelSelection, select_wheels
from .wheels import NotInstalled, folder_name, install_wheel, repair_command

_RETRY_AFTER_S = 24 * 3600
_RUNTIMES = ("onnx", "onnxruntime", "tensorrt")
_IMPORT_TIME_LIMIT_S = 120
_IMPORT_SCRIPT = """
import importlib, json, sys
prefix, name, *folders = sys.argv[1:]
sys.path[:0] = folders
module = importlib.import_module(name)
providers = getattr(module, "get_available_providers", list)()
print("\\n" + prefix + json.dumps({"version": module.__version__, "providers": providers}))
"""


def main(arguments: Sequence[str] = ()) -> int:
    """Runs the installer.

    At a launch a failure prints one line and returns 0, because the WebUI must start whatever happens here.
    """
    parser = argparse.ArgumentParser(description="Installs the runtimes of SD Engines into .runtime.")
    parser.add_argument(
        "--repair",
        nargs="*",
        choices=_RUNTIMES,
        help="try again now, with the settings of the last launch, and install the named runtimes afresh",
    )
    repair: list[str] | None = parser.parse_args(arguments).repair
    settings = read_settings({} if repair is None else read_record().settings)
    try:
        selection = select_wheels(
            inspect_environment(), settings[FLAVOUR_VARIABLE], settings[TENSORRT_VARIABLE]
        )
        failure = _ensure(selection, settings, repair).failure
    except OSError as error:
        failure = f"{one_line(error)}. Make {PRIVATE_FOLDER.parent} writable and check the free disk space."
    if failure:
        _print(failure)
    elif repair is not None:
        _print("everything is installed. Start the WebUI or ComfyUI.")
    return 1 if failure and repair is not None else 0


def _ensure(selection: WheelSelection, settings: dict[str, str], repair: Collection[str] | None) -> Record:
    record = read_record()
    fingerprint = _fingerprint(selection, settings)
    if repair is not None or not _is_current(record, fingerprint):
        PRIVATE_FOLDER.mkdir(parents=True, exist_ok=True)
        record = replace(_install_all(selection, repair or ()), fingerprint=fingerprint, settings=settings)
        write_record(record)
    return record


def _fingerprint(selection: WheelSelection, settings: dict[str, str]) -> str:
    """Returns a hash of the selection, the package index, and the installed packages that imports need."""
    installs = sorted(
        (metadata.name, metadata.stat().st_mtime_ns)
        for entry in sys.path
        for metadata in Path(entry).glob("*.dist-info")
        if metadata.name.lower().startswith(("onnx", "tensorrt", "numpy-", "protobuf-", "ml_dtypes-"))
    )
    return short_hash(repr((selection, settings, os.environ.get("INDEX_URL", ""), installs)))


def _is_current(record: Record, fingerprint: str) -> bool:
    return (
        record.fingerprint == fingerprint
        and all((PRIVATE_FOLDER / name).is_dir() for name in [*record.modules.values(), *record.libraries])
        and (record.retry_at_s is None or time.time() < record.retry_at_s)
    )


def _install_all(selection: WheelSelection, afresh: Collection[str]) -> Record:
    """Installs each runtime separately, so that the failure of one does not cost the other."""
    installation = _Installation(afresh)
    steps: list[Callable[[], None]] = [partial(installation.add_package, each) for each in selection.packages]
    steps.append(partial(installation.add_libraries, selection.libraries))
    if selection.tensorrt:
        steps.append(partial(installation.add_tensorrt, selection.tensorrt))
    faults: list[str] = []
    missed: dict[str, list[str]] = {}  # grouped by reason, since offline every wheel has the same
    for step in steps:
        try:
            step()
        except NotInstalled as error:
            missed.setdefault(error.reason, []).extend(error.requirements)
        except EngineError as error:
            faults.append(str(error))
    failures = [
        *(str(NotInstalled(wheels, reason)) for reason, wheels in missed.items()),
        *dict.fromkeys(faults),
    ]
    record = Record(modules=installation.modules, libraries=installation.libraries, failure=selection.problem)
    if not failures:
        return record
    retry = f"The next try is in a day; to try now, delete {record_path()} and restart."
    failure = " ".join(filter(None, [selection.problem, *failures, retry]))
    return replace(record, failure=failure, retry_at_s=time.time() + _RETRY_AFTER_S)


@dataclass
class _Installation:
    afresh: Collection[str]  # the runtimes to download again, whatever the WebUI or the private folder has
    modules: dict[str, str] = field(default_factory=dict)
    libraries: list[str] = field(default_factory=list)

    def add_package(self, package: Package) -> None:
        if package.module in self.afresh or _find_fault(package):
            folder = self._wheel(package.module, package.requirement)
            _require_working(package.module, package, folder)
            self.modules[package.module] = folder.name

    def add_libraries(self, libraries: Sequence[Library]) -> None:
        for library in libraries:
            self.libraries.append(self._wheel("onnxruntime", library.requirement).name)

    def add_tensorrt(self, tensorrt: TensorRT) -> None:
        edition = tensorrt.edition
        front, bindings, libs = edition.module, f"{edition.module}_bindings", f"{edition.module}_libs"
        package = Package(front, tensorrt.requirement("bindings"), edition.accepts)
        in_webui = edition.importable_name()
        if in_webui and "tensorrt" not in self.afresh and not _find_fault(replace(package, module=in_webui)):
            return
        libs_folder = self._wheel("tensorrt", tensorrt.requirement("libs"), edition.has_libs_wheel)
        folder = self._wheel("tensorrt", package.requirement)
        # NVIDIA's front package has no wheel. Ours also hides a copy in the WebUI that does not fit.
        (folder / f"{front}.py").write_text(f"import sys, {bindings}\nsys.modules[__name__] = {bindings}\n")
        _require_working("tensorrt", package, folder, libs_folder)
        self.modules |= {front: folder.name, bindings: folder.name, libs: libs_folder.name}

    def _wheel(self, runtime: str, requirement: str, binary_only: bool = True) -> Path:
        folder = PRIVATE_FOLDER / folder_name(requirement)
        if runtime in self.afresh or not folder.is_dir():
            install_wheel(requirement, folder, binary_only=binary_only, replace=runtime in self.afresh)
            _print(f"installed {requirement}")
        return folder


def _require_working(runtime: str, package: Package, *folders: Path) -> None:
    if fault := _find_fault(package, *folders):
        raise EngineError(
            f"{package.requirement} is installed but does not work: {fault}.",
            remedy="Fix that or, if its files are damaged, stop the WebUI and run "
            f"`{repair_command(runtime)}`.",
        )


def _find_fault(package: Package, *folders: Path) -> str | None:
    """Returns why the copy in `folders`, or else the WebUI's, does not work. None means that it works.

    The package is imported in a child process, because metadata cannot tell. The wheels of ONNX Runtime
    overwrite each other's files and keep their own metadata, and whether onnx imports depends on the protobuf
    beside it.
    """
    command = [sys.executable, "-u", "-c", _IMPORT_SCRIPT, MESSAGE_PREFIX, package.module, *map(str, folders)]
    child = run_child(command, time_limit_s=_IMPORT_TIME_LIMIT_S)
    if child.status is None:
        return f"its import takes more than {_IMPORT_TIME_LIMIT_S} s"
    if child.status or not child.values:
        lines = child.output or [f"its import crashes with status {child.status}"]
        return one_line(Exception(lines[-1]))
    version, providers = child.values["version"], child.values["providers"]
    if not SpecifierSet(package.accepts).contains(version, prereleases=True):
        return f"its version is {version}, not {package.accepts}"
    if package.provider and package.provider not in providers:
        return f"it has no {package.provider}"
    return None


def _print(message: str) -> None:
    # The launcher reads a pipe, which on Windows cannot encode every letter that a path may hold.
    print(f"SD Engines: {message}".encode("ascii", "backslashreplace").decode())
