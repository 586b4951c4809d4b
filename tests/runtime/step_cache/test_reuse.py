"""Which rows get which cached values. The reference is diffusers' module, with the values hooked in."""

import contextlib

import pytest
import torch
from torch.nn import functional

import sd_engines
from sd_engines import EngineError
from sd_engines._base.precision import Precision
from sd_engines._models.loading import read_model
from sd_engines._runtime.binding import Binding
from sd_engines._runtime.dispatch import Choice, Dispatcher
from sd_engines._runtime.on_demand import OnDemand
from sd_engines._runtime.step_cache.schedule import Schedule, Step
from tests.support import models, parts

ALTERNATE = {"every": 2, "first": 1}
TIMES = (900.0, 800.0, 650.0, 600.0)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("store")


@pytest.fixture
def unet(folder):
    return sd_engines.load_unet(models.shared().state_dict(), store=folder, step_cache=ALTERNATE)


def job(pictures=1):
    """Each step's latents, which drift as a sampler's do; and the contexts of a guided batch."""
    torch.manual_seed(0)
    start, heading = torch.randn(2, pictures, 4, 16, 16)
    latents = torch.stack([start + 0.2 * number * heading for number in range(len(TIMES))])
    contexts = torch.randn(2, 77, models.CONTEXT_WIDTH).repeat_interleave(pictures, 0)
    return latents.repeat(1, 2, 1, 1, 1), contexts


def step(unet, number, latents, context, rows=slice(None), **options):
    return unet(latents[number][rows], TIMES[number], context[rows], step=(number, len(TIMES)), **options)


@contextlib.contextmanager
def deep_features(module, replacement=None):
    """Those that enter the last output block beside its skip."""
    seen = []

    def hook(_, arguments):
        deep, skip = arguments[0].chunk(2, 1)
        seen.append(deep)
        return torch.cat([deep if replacement is None else replacement, skip], 1), *arguments[1:]

    with module.up_blocks[-1].resnets[-1].register_forward_pre_hook(hook):
        yield seen


def test_a_reused_step_has_the_features_of_the_last_and_then_their_trend(unet, reused):
    (latents, context), module = job(), models.shared()
    results = [step(unet, number, latents, context) for number in range(4)]
    assert reused == [(0, False), (1, True), (2, False), (3, True)]
    with deep_features(module) as seen:
        exact = [module(latents[number], TIMES[number], context).sample for number in range(4)]
    trend = seen[2] + (seen[2] - seen[0]) * (TIMES[3] - TIMES[2]) / (TIMES[2] - TIMES[0])
    for number, features in enumerate([None, seen[0], None, trend]):
        with deep_features(module, features):
            assert (
                models.error(results[number], module(latents[number], TIMES[number], context).sample) < 1e-4
            )
    assert models.error(results[1], exact[1]) > 1e-2


def test_the_trend_stops_where_the_latent_leaves_its_own(unet):
    (latents, context), module = job(), models.shared()
    latents[3] = latents[1]
    result = [step(unet, number, latents, context) for number in range(4)][-1]
    with deep_features(module) as seen:
        module(latents[2], TIMES[2], context)
    with deep_features(module, seen[0]):
        assert models.error(result, module(latents[3], TIMES[3], context).sample) < 1e-4


@pytest.mark.parametrize("swing", [0.0, 0.1, 0.6], ids=["straight", "bent", "swinging"])
def test_the_fitted_forecast_is_a_ridge_regression_on_the_last_four_latents(swing, folder, reused):
    module, times = models.shared(), [900.0, 850.0, 780.0, 700.0, 650.0, 600.0]
    schedule = {"first": 5, "every": 9, "forecast": "fitted"}
    unet = sd_engines.load_unet(module.state_dict(), store=folder, step_cache=schedule)
    torch.manual_seed(0)
    (start, heading, across), context = torch.randn(3, 1, 4, 16, 16), torch.randn(1, 77, models.CONTEXT_WIDTH)
    latents = torch.stack([start + 0.2 * n * heading + swing / 2 * (-1) ** n * across for n in range(6)])
    result = [unet(latents[n], times[n], context, step=(n, 8)) for n in range(6)][-1]
    assert reused == [(n, n == 5) for n in range(6)]

    *earlier, latest, new = functional.normalize(latents[1:].flatten(1).double(), dim=1)
    advance = 0.85 * torch.cosine_similarity(new - latest, latest - earlier[-1], 0).clamp(min=0)
    spans = (torch.tensor(times[1:4]).double() - times[4]) / (times[5] - times[4])
    prior = torch.tensor([0, 0, advance / spans[-1]]).double()
    ridge, length = 0.2**0.5 * torch.cat([torch.eye(3), torch.ones(1, 3)]).double(), (new - latest).norm()
    rows = torch.cat([(torch.stack(earlier) - latest).T / length, 3 * spans[None], ridge])
    wanted = torch.cat([(new - latest) / length, 3 * advance[None], ridge @ prior])
    weights = torch.linalg.lstsq(rows, wanted[:, None]).solution[:, 0].tolist()
    with deep_features(module) as seen:
        exact = [module(latents[n], times[n], context).sample for n in range(1, 6)][-1]
    forecast = seen[3] + sum(weight * (x - seen[3]) for weight, x in zip(weights, seen, strict=False))
    with deep_features(module, forecast):
        expected = module(latents[5], times[5], context).sample
    assert models.error(result, expected) < 1e-4 < 1e-2 < models.error(expected, exact)


def test_a_latent_that_stands_still_gets_the_latest_features(folder):
    (latents, context), module = job(), models.shared()
    latents[:] = latents[0].clone()
    unet = sd_engines.load_unet(module.state_dict(), store=folder, step_cache={"forecast": "fitted"})
    result = [step(unet, number, latents, context) for number in range(4)][-1]
    with deep_features(module) as seen:
        module(latents[2], TIMES[2], context)
    with deep_features(module, seen[0]):
        assert models.error(result, module(latents[3], TIMES[3], context).sample) < 1e-4


def test_a_short_job_runs_exactly_and_says_why(folder, reused, caplog):
    (latents, context), module = job(), models.shared()
    unet = sd_engines.load_unet(module.state_dict(), store=folder, step_cache="fast")
    for number in range(4):
        expected = module(latents[number], TIMES[number], context).sample
        assert models.error(step(unet, number, latents, context), expected) < 1e-4
    assert reused == []
    assert caplog.text.count("is for 18 or more") == 1


def test_sd3_reuses_what_its_blocks_added_and_so_sees_the_new_latent(store, tmp_path, reused):
    module, seen = parts.sd3(), []
    module.save_pretrained(tmp_path / "transformer")
    unet = sd_engines.load_unet(tmp_path / "transformer", store=store.root, step_cache=ALTERNATE)
    first, context, y = torch.randn(2, 16, 8, 8), torch.randn(2, 20, parts.T5_WIDTH), torch.randn(2, 24)
    second = first + 0.5 * torch.randn_like(first)
    unet(first, 900, context, y, step=(0, 4))
    result = unet(second, 800, context, y, step=(1, 4))

    def hook(_, arguments, options):
        seen.append(options["hidden_states"])
        if len(seen) == 1:
            seen.append(options["encoder_hidden_states"])
            return None
        picture = seen[0] - module.pos_embed(first) + module.pos_embed(second)
        return arguments, options | {"hidden_states": picture, "encoder_hidden_states": seen[1]}

    module.transformer_blocks[-1].register_forward_pre_hook(hook, with_kwargs=True)
    module(first, context, y, torch.full([2], 900.0))
    assert reused[-1] == (1, True)
    assert models.error(result, module(second, context, y, torch.full([2], 800.0)).sample) < 1e-4


def test_ltx_video_reuses_what_its_blocks_added_and_so_sees_the_new_latent(store, tmp_path, reused):
    module, seen, schedule, same_job = parts.ltx(num_layers=3), [], Schedule(), object()
    module.save_pretrained(tmp_path / "transformer")
    model = read_model(tmp_path / "transformer")
    dispatcher, architecture = (
        Dispatcher(Binding(model, torch.device("cpu"), "ort"), store),
        model.architecture,
    )
    first = torch.randn(2, 12, parts.LTX_CHANNELS)
    second = first + 0.5 * torch.randn_like(first)
    fixed = {
        "encoder_hidden_states": torch.randn(2, 10, parts.T5_WIDTH),
        "encoder_attention_mask": torch.arange(10) < torch.tensor([[4], [9]]),
        "rope_interpolation_scale": (8 / 25, 32, 32),
    } | {"num_frames": 2, "height": 2, "width": 3}
    calls = [
        fixed | {"hidden_states": latent, "timestep": torch.full([2], timestep)}
        for latent, timestep in ((first, 900.0), (second, 800.0))
    ]
    for number, arguments in enumerate(calls):
        call = architecture.bridge.translate(module, **arguments).call
        choice = Choice(Precision.FP32, cut=schedule.cut(architecture.blocks))
        served = OnDemand("ort").run(dispatcher, call, choice, Step(schedule, same_job, number, 4))
    exact = module(**calls[1]).sample

    def hook(_, arguments, options):
        seen.append(options["hidden_states"])
        video = seen[0] + (len(seen) - 1) * (module.proj_in(second) - module.proj_in(first))
        return arguments, options | {"hidden_states": video}

    module.transformer_blocks[-1].register_forward_pre_hook(hook, with_kwargs=True)
    expected = [module(**arguments).sample for arguments in calls][-1]
    assert reused == [(0, False), (1, True)]
    assert models.error(served.noise[:, 0], expected) < 1e-4 < 1e-3 < models.error(expected, exact)


def test_with_no_step_reused_the_result_is_the_exact_engines(store):
    (latents, context), weights = job(), models.shared().state_dict()
    exact = sd_engines.load_unet(weights, store=store.root)
    expected = [step(exact, number, latents, context) for number in range(4)]
    cached = sd_engines.load_unet(weights, store=store.root, step_cache={"every": 1})
    for number in range(4):
        assert models.error(step(cached, number, latents, context), expected[number]) < 1e-6
    assert sorted(len(engine.recipe.cut) for engine in store.engines()) == [0, 2]


def test_calls_may_be_split_and_ordered_anew_at_every_step(unet, reused):
    """Three pictures share each prompt, so neither a row's place nor its prompt tells which it is."""
    latents, context = job(pictures=3)
    whole = [step(unet, number, latents, context) for number in range(4)]
    reused.clear()
    for number, calls in enumerate(
        [[[0, 1, 2], [3, 4, 5]], [[5], [4, 0], [2, 1, 3]], [[1], [0], [2], [5, 3, 4]], [[3, 0, 4, 1, 5, 2]]]
    ):
        for rows in calls:
            assert models.error(step(unet, number, latents, context, rows), whole[number][rows]) < 1e-5
    assert all(was_reused == number % 2 for number, was_reused in reused)


def test_a_second_evaluation_of_a_step_follows_that_step(unet, reused):
    latents, context = job()
    for number in range(4):
        step(unet, number, latents, context)
        unet(latents[number] * 0.99, TIMES[number] - 20, context, step=(number, 4))
    assert reused == [(number, bool(number % 2)) for number in range(4) for _ in range(2)]


@pytest.mark.parametrize("change", ["prompt", "seed", "size", "weights", "control", "job"])
def test_what_the_cache_was_not_made_for_is_computed(change, unet, reused):
    (latents, context), module, total, control = job(), models.shared(), 4, None
    step(unet, 0, latents, context)
    latent = latents[1]
    if change == "prompt":
        context[1, 40, 3] += 0.001
    elif change == "seed":
        latent = torch.randn_like(latent)
    elif change == "size":
        latent = latent.reshape(2, 4, 8, 32)
    elif change == "weights":
        unet.set_weights((module := models.shared(seed=1)).state_dict())
    elif change == "control":
        control = [torch.randn(2, 32, side, side) for side in (16, 16, 8, 8, 8)]
    else:
        total = 5
    result = unet(latent, TIMES[1], context, control=control, step=(1, total))
    residuals = control and {
        "down_block_additional_residuals": control[:-1],
        "mid_block_additional_residual": control[-1],
    }
    assert reused[-1] == (1, False)
    assert models.error(result, module(latent, TIMES[1], context, **residuals or {}).sample) < 1e-4


def test_a_reused_step_takes_this_steps_residuals_and_tells_rows_apart_by_them(unet, reused):
    """As in guess mode with no prompt: the two rows differ only in their residuals."""
    (latents, context), module = job(), models.shared()
    context[1] = context[0]
    first = [
        torch.randn(2, 32, side, side) * torch.tensor([0, 1]).view(2, 1, 1, 1) for side in (16, 16, 8, 8, 8)
    ]
    second = [x.flip(2) for x in first]

    def on_pytorch(number, control):
        residuals = {
            "down_block_additional_residuals": control[:-1],
            "mid_block_additional_residual": control[-1],
        }
        return module(latents[number], TIMES[number], context, **residuals).sample

    step(unet, 0, latents, context, control=first)
    result = step(unet, 1, latents, context, control=second)
    with deep_features(module) as seen:
        on_pytorch(0, first)
    with deep_features(module, seen[0]):
        assert models.error(result, on_pytorch(1, second)) < 1e-4
    assert reused[-1] == (1, True)


def test_a_branch_that_missed_the_last_computed_step_gets_nothing_older(unet, reused):
    latents, context = job()
    for number, rows in enumerate([[0, 1], [0, 1], [1], [0, 1]]):
        step(unet, number, latents, context, rows)
    assert reused[-1] == (3, False)


def test_alike_pictures_in_separate_calls_never_share_when_their_prompt_changes(unet, reused):
    latents, context = job()
    neighbours = latents + 0.1 * torch.randn_like(latents[0])
    for number, prompts in enumerate([context, context + 1]):
        step(unet, number, latents, prompts), step(unet, number, neighbours, prompts)
    assert reused[2:] == [(1, False), (1, False)]


def test_a_sampler_that_goes_back_up_in_noise_gets_nothing_from_below(unet, reused):
    latents, context = job()
    step(unet, 0, latents, context)
    unet(latents[1], TIMES[0] + 50, context, step=(1, 4))
    assert reused[-1] == (1, False)


def test_a_call_without_a_step_is_exact_and_a_wrong_step_is_explained(unet, reused):
    arguments, expected = models.example(models.shared())
    assert models.error(unet(*arguments), expected) < 1e-4
    assert reused == []
    for wrong in (3, (4, 4), (0.5, 4)):
        with pytest.raises(EngineError, match="Pass the step and their total"):
            unet(*arguments, step=wrong)
