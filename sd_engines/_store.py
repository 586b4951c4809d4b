"""The store: one folder for each engine, with no index, and safe for several processes at once."""

import contextlib
import functools
import json
import math
import os
import re
import shutil
import sys
import time
import uuid
from collections.abc import Hashable, Iterator
from dataclasses import replace
from pathlib import Path

from filelock import FileLock, Timeout

from ._engine import FORMAT, ID_LENGTH, Engine, File, Unreadable
from ._errors import EngineError, UnknownEngine, one_line

_MANIFEST = "manifest.json"
_ID = re.compile(f"[0-9a-f]{{{ID_LENGTH}}}")
_SCRATCH = ".scratch-"
_SECONDS_TO_TAKE_A_LOCK = 60
_LARGEST_READ_TO_LIST_BYTES = 200_000_000
_CLOCK_STEP_SECONDS = 2  # the coarsest of any file system
_PAUSES_SECONDS = (0.05, 0.2, 0.75)


class Store:
    def __init__(self, root: str | os.PathLike[str] | None = None) -> None:
        self.root = Path(root or _default_root()).expanduser().absolute()

    def entries(self) -> list[Engine | Unreadable]:
        """For people: everything in the store, with each engine's smaller files read through."""
        return [
            _damaged(entry.folder, "a file has changed")
            if isinstance(entry, Engine) and not is_intact(entry, _LARGEST_READ_TO_LIST_BYTES)
            else entry
            for entry in self._scan()
        ]

    def engines(self) -> list[Engine]:
        """For the router: the engines whose files have the right sizes."""
        return [entry for entry in self._scan() if isinstance(entry, Engine)]

    def _scan(self) -> list[Engine | Unreadable]:
        try:
            folders = sorted(path for path in self.root.iterdir() if _ID.fullmatch(path.name))
        except FileNotFoundError:
            return []
        except OSError as error:
            raise EngineError(
                f"Cannot read the engine store {self.root}: {error.strerror}. Choose a readable folder."
            ) from error
        return [_read(folder) for folder in folders if folder.is_dir()]

    def find(self, engine_id: str) -> Engine | Unreadable | None:
        folder = self.root / engine_id
        return _read(folder) if _ID.fullmatch(engine_id) and folder.is_dir() else None

    def get(self, engine_id: str) -> Engine | Unreadable:
        if (entry := self.find(engine_id)) is None:
            raise UnknownEngine(f"There is no engine {engine_id!r} in {self.root}. Take an id from the list.")
        return entry

    def remove(self, engine_id: str) -> None:
        entry = self.get(engine_id)
        with self.scratch() as trash, contextlib.suppress(FileNotFoundError):
            _move(entry.folder, trash / engine_id)  # one step, so that no reader sees half an engine

    def publish(self, engine: Engine) -> Engine:
        """Moves an engine from a scratch folder into its place."""
        write_json(engine.folder / _MANIFEST, engine.manifest())
        home = self.root / engine.id
        try:
            _move(engine.folder, home)
        except OSError:
            if not isinstance(twin := self.find(engine.id), Engine):
                raise
            return twin  # another process built the same recipe first
        return replace(engine, folder=home)

    def update(self, engine: Engine) -> None:
        with self.writing():
            write_json(engine.folder / _MANIFEST, engine.manifest())

    @contextlib.contextmanager
    def scratch(self) -> Iterator[Path]:
        """A folder on the store's own disk. It goes when the block ends, or else at a later export."""
        with self.writing():
            self._clear_leftovers()
            folder = self.root / f"{_SCRATCH}{uuid.uuid4().hex[:8]}"
            folder.mkdir(parents=True)
            try:
                with FileLock(folder / "lock"):
                    yield folder
            finally:
                shutil.rmtree(folder, ignore_errors=True)

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Makes the store's folder, takes it back if it stays empty, and explains a disk's errors."""
        new_folders = [folder for folder in (self.root, *self.root.parents) if not os.path.lexists(folder)]
        try:
            self.root.mkdir(parents=True, exist_ok=True)
            yield
        except OSError as error:
            raise EngineError(
                f"Cannot write to the engine store {self.root}: {error.strerror or one_line(error)}. "
                "Check that it is a folder that you may write to, on a disk with room."
            ) from error
        finally:
            for folder in new_folders:
                with contextlib.suppress(OSError):
                    folder.rmdir()

    def _clear_leftovers(self) -> None:
        """A scratch folder whose lock is free belongs to a process that died."""
        for folder in self.root.glob(f"{_SCRATCH}*"):
            with contextlib.suppress(OSError, Timeout):
                if time.time() - folder.stat().st_mtime > _SECONDS_TO_TAKE_A_LOCK:
                    with FileLock(folder / "lock", timeout=0):
                        pass
                    shutil.rmtree(folder)


def write_json(path: Path, data: object) -> None:
    write_whole(path, f"{json.dumps(data, indent=2)}\n".encode())


def write_whole(path: Path, data: bytes | memoryview) -> None:
    """Readers see the old file or the new one, never a part."""
    draft = path.with_name(f".{uuid.uuid4().hex[:8]}.tmp")
    try:
        draft.write_bytes(data)
        _move(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def is_intact(engine: Engine, largest_read_bytes: float = math.inf) -> bool:
    try:
        files = (file for file in engine.files if file.size_bytes <= largest_read_bytes)
        return all(_as_it_is(engine.folder / file.name) == file for file in files)
    except OSError:
        return False


def _as_it_is(path: Path) -> File:
    """A plan may take seconds to read. It is read again only if it may have changed."""
    status = path.stat()
    if time.time() - status.st_mtime < _CLOCK_STEP_SECONDS:
        return File.of(path)
    return _read_once(path, (status.st_size, status.st_mtime_ns, status.st_ctime_ns))


@functools.lru_cache(maxsize=256)
def _read_once(path: Path, _status: Hashable) -> File:
    return File.of(path)


def _move(source: Path, target: Path) -> None:
    """Windows refuses for as long as a reader or a virus scanner has a file open."""
    for pause in _PAUSES_SECONDS if sys.platform == "win32" else ():
        with contextlib.suppress(PermissionError):
            source.replace(target)
            return
        time.sleep(pause)
    source.replace(target)


def _read(folder: Path) -> Engine | Unreadable:
    try:
        manifest = json.loads((folder / _MANIFEST).read_bytes())
        if manifest["format"] > FORMAT:
            problem = "A later release of SD Engines made it. Update SD Engines, or delete it."
            return Unreadable(folder, problem, from_later_release=True)
        engine = Engine.from_manifest(folder, manifest)
        if engine.id != folder.name:
            raise ValueError("its manifest belongs to another engine")
        for file in engine.files:
            if (folder / file.name).stat().st_size != file.size_bytes:
                raise ValueError(f"{file.name} has the wrong size")
    except (KeyError, TypeError, OverflowError):
        return _damaged(folder, "its manifest lacks a field, or has one of the wrong type")
    except (OSError, ValueError, EngineError) as error:
        return _damaged(folder, one_line(error))
    return engine


def _damaged(folder: Path, cause: str) -> Unreadable:
    return Unreadable(folder, f"It is damaged ({cause}). Export it again, or delete it.")


def _default_root() -> Path:
    if chosen := os.environ.get("SD_ENGINES_STORE"):
        return Path(chosen)
    if sys.platform == "win32":
        cache = os.environ.get("LOCALAPPDATA") or "~/AppData/Local"
    elif sys.platform == "darwin":
        cache = "~/Library/Caches"
    else:
        cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(cache, "sd-engines")
