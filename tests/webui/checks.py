"""Assertions on pictures, and on which of engine and PyTorch made them."""

from itertools import combinations

import numpy as np

from tests.webui.client import ALWAYS
from tests.webui.jobs import EVERY_SECOND_STEP, EVERY_STEP, job

TOLERANCE = 2  # Out of 255, for any pixel.


def generate_and_compare(webui, *requests, unet=ALWAYS):
    """Run the jobs in a row, check each against the WebUI's own picture, and return the results.

    The references all come first. One made between two jobs would put the engine away, and so hide whatever
    the first job left behind.
    """
    references = [webui.reference(request) for request in requests]
    results = [webui.generate(request, unet) for request in requests]
    for result, reference in zip(results, references, strict=True):
        assert_same(result, reference)
    return results


def assert_same(result, reference):
    assert (reference.engines, reference.fallback) == (set(), None), '"None" must leave the infotext alone'
    assert reference.pixels.std(axis=(1, 2)).min() > 10, "a flat picture would match anything"
    assert np.isin(reference.pixels, (0, 255)).mean() < 0.1, "a saturated picture would match anything"
    assert result.distance(reference) <= TOLERANCE


def assert_all_differ(*results):
    for first, second in combinations(results, 2):
        assert first.distance(second) > 5 * TOLERANCE


def assert_ran_on(result, *engines):
    assert (result.engines, result.fallback) == ({engine["id"] for engine in engines}, None)
    assert result.counts is None or bool(result.counts["unet"]) == bool(engines)


def assert_ran_with(webui, result, *options):
    """Engines ran every step, and the denoiser's have just these graph options and passed their checks."""
    assert result.fallback is None
    assert result.counts["unet"]
    used = [each for each in webui.engines() if each["id"] in result.engines and each["role"] == "denoiser"]
    assert {tuple(engine["options"] or ()) for engine in used} == {options}
    assert all(engine["check"]["passed"] for engine in used)


def assert_fell_back(result, reason):
    assert not result.engines
    assert reason in (result.fallback or "")


def check_step_cache_with(webui, job=job, **patch):
    """The patched engine is exact when cut into stages, and stays near its picture when it reuses steps."""
    patched, plain = (webui.reference(job(steps=4, **fields)) for fields in (patch, {}))
    staged, cached = (
        webui.generate(job(settings=x, steps=4, **patch)) for x in (EVERY_STEP, EVERY_SECOND_STEP)
    )
    assert_same(staged, patched)
    assert (staged.fallback, staged.counts["cache reused"], staged.counts["cache computed"]) == (None, 0, 4)
    assert (cached.fallback, cached.counts["cache reused"], cached.counts["cache computed"]) == (None, 2, 2)
    assert abs(cached.pixels - patched.pixels).mean() < abs(cached.pixels - plain.pixels).mean()
