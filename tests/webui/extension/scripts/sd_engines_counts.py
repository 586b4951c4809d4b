"""Counts what the engines really did, for `GET /counts`: an infotext is only the extension's own word."""

import collections
import functools

from modules import script_callbacks

counts = collections.Counter()


def count(owner, name, key):
    original = getattr(owner, name)

    def counted(self, *args, **kwargs):
        result = original(self, *args, **kwargs)
        counts[key(result)] += 1
        return result

    setattr(owner, name, counted)


def is_new(encoded):
    mark = f"seen_by_{id(counts)}"  # after "Reload UI", the earlier copy of this script sees it first
    was_seen = hasattr(encoded, mark)
    setattr(encoded, mark, True)
    return "hints reused" if was_seen else "hints encoded"


def model_of(outputs):
    if outputs[0].ndim == 3:  # tokens, of which a transformer's result has 64 channels
        return "unet" if outputs[0].shape[2] == 64 and len(outputs) == 1 else "stage"
    if outputs[0].shape[1] > 16:
        return "controlnet" if len(outputs) > 1 else "stage"
    return "vae" if outputs[0].shape[1] == 3 else "unet"


@functools.cache
def inject():
    from sd_engines._runtime.step_cache.features import FeatureCache
    from sd_engines.hosts._server.control_images import EncodedHints
    from sd_engines.ort_backend._backend import OrtBackend
    from sd_engines.ort_backend._runner import OrtRunner

    count(OrtBackend, "build", lambda _: "builds")
    count(OrtRunner, "bind", lambda _: "binds")
    count(OrtRunner, "close", lambda _: "closes")
    count(OrtRunner, "run", model_of)
    count(FeatureCache, "recall", lambda values: "cache computed" if values is None else "cache reused")
    count(EncodedHints, "encode", is_new)


def add_route(_demo, app):
    app.add_api_route("/counts", lambda: dict(counts))
    inject()  # last, since it fails in a WebUI that has no runtime


script_callbacks.on_app_started(add_route)
