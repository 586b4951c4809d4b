"""Reads from an infotext the speed modes that draw its image again."""

from collections.abc import Mapping
from typing import Any

from modules import shared

from ..._runtime.step_cache.schedule import OFF, VERSION_1
from ..._store.store import Store
from .._server import report
from . import step_cache
from .speed_modes import (
    FROM_SETTINGS,
    PRECISIONS,
    SAME,
    listed_ids,
    precision_in_settings,
    quantised_precision_of,
)

FIELDS = (
    report.STEP_CACHE_FIELD,
    report.PRECISION_FIELD,
    report.HIRES_STEP_CACHE_FIELD,
    report.HIRES_PRECISION_FIELD,
    report.SCHEDULE_FIELD,
    report.ENGINE_FIELD,
)
"""The infotext's field for each of the script's arguments, in their order."""


def pasted_values(infotext: Mapping[str, Any], store: Store) -> dict[str, str]:
    """Returns a value for each of `FIELDS` that the user has not told the WebUI to leave out of a paste.

    An image that names no lossy mode was exact. Its controls go back to "from settings" if that is exact too.
    """
    cache, precision, hires_cache, hires_precision, schedule, ids = (
        str(infotext.get(name, "")) for name in FIELDS
    )
    if not precision:  # earlier releases wrote only the id of a quantised engine
        quantised = (quantised_precision_of(each, store) for each in listed_ids(ids))
        precision = str(next(filter(None, quantised), report.EXACT))
    if report.CACHE_VERSION_FIELD not in infotext:
        cache, hires_cache = (VERSION_1[x].name if x in VERSION_1 else x for x in (cache, hires_cache))
    if cache == OFF or cache not in step_cache.NAMES:
        cache = FROM_SETTINGS if step_cache.name_in_settings() == OFF else OFF
    if precision == report.EXACT or precision not in PRECISIONS:
        precision = report.EXACT if precision_in_settings(store) else FROM_SETTINGS
    hires_cache = hires_cache if hires_cache in step_cache.NAMES else SAME
    hires_precision = hires_precision if hires_precision in PRECISIONS else SAME
    values = cache, precision, hires_cache, hires_precision, schedule, ids
    skipped = getattr(shared.opts, "infotext_skip_pasting", ())
    return {name: value for name, value in zip(FIELDS, values, strict=True) if name not in skipped}
