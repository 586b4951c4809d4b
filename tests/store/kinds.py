"""Small engines of each kind that differs on disk, and ways to look at a store."""

import json
import os

import sd_engines
from sd_engines._base.progress import Progress
from sd_engines._runtime.export import export
from sd_engines._runtime.request import Request
from tests.support import models
from tests.support.engines import SMALL, bind

KINDS = {
    "shared": {},
    "baked": {"weights": "baked"},
    "cut": {"step_cache": {"every": 2, "last": 1}},
    "int8": {"precision": "int8", "weights": "baked"},
}
_ROUNDING_ERROR = 0.2


def export_kind(store, kind="shared", binding=None, **ranges):
    request = Request.parse(store, profile=SMALL | ranges, **KINDS[kind])
    return export(binding or bind(), store, request, Progress())


def load(store, kind="shared"):
    options = {name: value for name, value in KINDS[kind].items() if name != "weights"}
    return sd_engines.load_unet(models.shared().state_dict(), store=store.root, **options)


def assert_runs(unet, kind="shared", reference=None, **options):
    arguments, expected = models.example(reference or models.shared())
    assert models.error(unet(*arguments, **options), expected) < (_ROUNDING_ERROR if kind == "int8" else 1e-4)


def contents(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def assert_holds_only(store, *engines):
    """They are whole, and there is no other file."""
    assert sorted(contents(store.root)) == sorted(
        path.relative_to(store.root)
        for engine in engines
        for home in [store.root / engine.id]
        for path in (home, home / "manifest.json", *(home / file.name for file in engine.files))
    )
    assert [entry for entry in store.entries() if entry.status == "unreadable"] == []


def edit_manifest(engine, **changes):
    path = engine.folder / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def largest_file(engine):
    return engine.folder / max(engine.files, key=lambda file: file.size_bytes).name


def cut_short(path):
    os.truncate(path, 40)


def garble(path):
    path.write_bytes(path.read_bytes()[::-1])
