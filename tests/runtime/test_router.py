from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sd_engines._base.precision import Precision
from sd_engines._base.presets import BUILT_IN
from sd_engines._base.profiles import CallShape, Profile, Range
from sd_engines._models.architecture import Upsampling
from sd_engines._models.unet.layouts import LAYOUTS
from sd_engines._runtime.router import Demand, NoRoute, Route, route
from sd_engines._store.engine import GRAPH_VERSION, Check, Engine, Recipe

SD15, SDXL = LAYOUTS["sd15"].architecture(), LAYOUTS["sdxl"].architecture()
PRESETS = {preset.name: preset.profile for preset in BUILT_IN}
DEMAND = Demand(SD15, Upsampling.CROP_LAST, {("ort", "cuda"), ("trt", "cuda")}, Precision.FP16, True, True)
AT_512 = CallShape(2, 64, 64, 77)
FAST = Check("here", "test", AT_512, 1e-6, 1e-4, engine_seconds=1, pytorch_seconds=2)
SLOW, WRONG = replace(FAST, engine_seconds=4), replace(FAST, error=0.5)


def engine(profile="Default", check=FAST, **changes):
    profile = PRESETS.get(profile, profile)
    recipe = Recipe(SD15.key, "shared", profile, "ort", "cuda", Precision.FP16, Upsampling.CROP_LAST, 1)
    return Engine(Path(), replace(recipe, **changes), "SD 1.x", "test", "1", (), check)


def ranges(values):
    return st.lists(values, min_size=3, max_size=3).map(lambda three: Range(*sorted(three)))


def mostly(usual, other):
    return st.sampled_from([usual] * 5 + [other])


LATENTS = st.sampled_from([1, 32, 49, 64, 65, 96, 128, 512, 1024])
PIXELS = ranges(LATENTS.map(lambda latent: 8 * latent))
ENGINES = st.builds(
    engine,
    st.builds(Profile, ranges(st.integers(1, 16)), PIXELS, PIXELS, ranges(st.integers(0, 750)))
    | st.sampled_from(list(PRESETS)),
    st.sampled_from([FAST, FAST, None, SLOW, WRONG]),
    architecture=mostly(SD15.key, SDXL.key),
    device=mostly("cuda", "cpu"),
    precision=mostly(Precision.FP16, Precision.FP32),
    upsampling=mostly(Upsampling.CROP_LAST, Upsampling.CROP_FIRST),
)
SHAPES = st.builds(
    CallShape, st.integers(1, 70), LATENTS, LATENTS, st.sampled_from([10, 77, 154, 231, 462, 847]), st.just(0)
)


def can_serve(engine, demand, shape):
    """The rules once more, by brute force and in the user's units."""
    recipe, profile = engine.recipe, engine.recipe.profile
    contexts = range(77 * max(1, -(-profile.tokens.min // 75)), 77 * max(1, -(-profile.tokens.max // 75)) + 1)
    return (
        (recipe.architecture, recipe.device) == (SD15.key, "cuda")
        and (demand.any_precision or recipe.precision is Precision.FP16)
        and engine.check is not WRONG
        and not (demand.only_faster and engine.check is SLOW)
        and profile.height_px.min <= 8 * shape.latent_height <= profile.height_px.max
        and profile.width_px.min <= 8 * shape.latent_width <= profile.width_px.max
        and any(length % shape.context_length == 0 for length in contexts)
        and (recipe.upsampling is demand.upsampling or shape.latent_height % 8 == shape.latent_width % 8 == 0)
        and profile.batch.min * 2560 * shape.latent_height * shape.latent_width < 2**31
    )


@pytest.mark.slow
@settings(max_examples=600, deadline=None, derandomize=True)
@given(st.lists(ENGINES, max_size=6), SHAPES, st.booleans(), st.booleans())
def test_a_pick_always_fits_and_a_refusal_is_never_needless(engines, shape, any_precision, only_faster):
    demand = replace(DEMAND, any_precision=any_precision, only_faster=only_faster)
    outcome = route(engines, demand, shape)
    if isinstance(outcome, NoRoute):
        assert len(outcome.reason.split()) > 5
        assert not any(can_serve(each, demand, shape) for each in engines)
        return
    assert can_serve(outcome.engine, demand, shape)
    piece = outcome.first_piece(shape)
    assert all(
        axis.holds(size) for axis, size in zip(outcome.engine.recipe.profile.bounds, piece, strict=True)
    )
    assert outcome.max_batch * 2560 * shape.latent_height * shape.latent_width < 2**31
    assert route(engines[::-1], demand, shape).engine.id == outcome.engine.id


def test_the_order_of_preference():
    best_first = [
        engine(kind="baked"),
        engine(backend="trt"),
        engine("Static 512"),
        engine("Default"),
        engine("Hires 1.5x"),
        engine("Static 512", precision=Precision.FP32),
    ]
    for start, expected in enumerate(best_first):
        assert route(best_first[start:][::-1], DEMAND, AT_512).engine is expected


@pytest.mark.field_case("A tensor of over 2^31 elements runs in pieces, or a limit that works is named")
def test_the_far_corner_of_default_runs_in_pieces_below_two_to_the_31():
    assert route([engine()], DEMAND, CallShape(32, 512, 512, 77)).max_batch == 2


@pytest.mark.parametrize(
    ("engines", "shape", "reason"),
    [
        ([], AT_512, "no engine has been exported for this SD 1.x model"),
        ([engine("Static 512")], CallShape(2, 128, 128, 77), "1024x1024; export the preset 'Static 1024'"),
        ([engine("Static 512")], CallShape(1, 64, 64, 154), "150 tokens; export the preset 'Default'"),
        ([engine()], CallShape(2, 8, 8, 77), "64x64; export one with custom ranges"),
        ([engine(upsampling=Upsampling.CROP_FIRST)], CallShape(2, 49, 65, 77), "only multiples of 64"),
        ([engine(device="cpu")], AT_512, "another device"),
        ([engine(check=WRONG)], AT_512, "failed its self-check"),
        ([engine(check=SLOW)], AT_512, "slower than PyTorch (0.50x)"),
    ],
)
def test_a_refusal_says_what_to_do(engines, shape, reason):
    assert reason in route(engines, DEMAND, shape).reason


def test_a_chosen_engine_gives_way_to_a_newer_graph_only_if_it_lacks_the_cut():
    whole, cut, newer = engine(), engine(cut=(1, 24)), engine(cut=(1, 24), graph_version=GRAPH_VERSION)
    for chosen, expected in ((cut, cut), (whole, newer)):
        demand = replace(DEMAND, engine_id=chosen.id, cut=(1, 24))
        assert route([whole, cut, newer], demand, AT_512).engine == expected


def test_a_chosen_engine_is_used_or_explained():
    slow, other = engine(check=SLOW), engine(architecture=SDXL.key)
    engines = [engine("Static 512"), slow, other]

    def choose(engine_id):
        return route(engines, replace(DEMAND, only_faster=False, engine_id=engine_id), AT_512)

    assert choose(slow.id) == Route(slow, 1, 32, 1)
    assert "another architecture" in choose(other.id).reason
    assert "is gone" in choose("0" * 12).reason
