"""ControlNet's way through a WebUI, on stand-ins. `tests/webui` runs the real extension."""

from types import SimpleNamespace

import pytest
import torch

from sd_engines._base.progress import Progress
from sd_engines._models.loading import read_model
from sd_engines._runtime.request import Request
from sd_engines._runtime.step_cache.deferred import estimated
from sd_engines.hosts._a1111.controlnet import _StandIn
from sd_engines.hosts._server.control_images import EncodedHints
from tests.hosts.webui.standin.controlnet import units
from tests.support import models
from tests.support.engines import SMALL


@pytest.mark.field_case("One ControlNet unit, or several, run on engines")
@pytest.mark.parametrize("weights", [[1], [0.5, 0.8]], ids=["one", "two"])
def test_units_run_on_engines(weights, host, unet, reference, service):
    engines = [
        service.export(Request.parse(service.store, profile=SMALL, model=model), Progress())
        for model in ("unet", "controlnet")
    ]
    hints = torch.rand(len(weights), 2, 3, 64, 64)
    each, weighted = [], []
    for seed, (hint, weight) in enumerate(zip(hints, weights, strict=True)):
        model = models.controlnet(seed=seed)
        weighted.append([weight * x for x in models.example(model, controlnet_cond=hint)[1]])
        each.append((host.load_controlnet(model), hint, weight))
    arguments, expected = models.example(reference, control=list(map(sum, zip(*weighted, strict=True))))
    assert models.error(models.example(reference)[1], expected) > 0.02
    with units(unet, *each):
        job, (noise,) = host.sample([arguments])
    assert models.error(noise, expected) < 1e-4
    assert job.extra_generation_params == {"Engine": f"{engines[1].id}, {engines[0].id}"}


def test_the_stand_in_collects_each_residual_exactly():
    architecture = read_model(models.shared().state_dict()).architecture
    (latent, timesteps, context, _), _ = models.example(models.shared(), height=9)
    sizes = [(9, 8), (5, 4)]
    control = [torch.randn(2, channels, *sizes[level]) for channels, level in architecture.residuals]
    features = {1: torch.randn(2, 32, *sizes[0]), 3: torch.randn(2, 32, *sizes[1])}
    unet = SimpleNamespace(model_channels=32, input_blocks=range(4), output_blocks=range(4))
    stand_in = _StandIn(unet, architecture, timesteps, lambda _unet, make_call: [make_call(architecture)])

    h, skips, time = latent, [], stand_in.time_embed(None)
    for site, block in enumerate(stand_in.input_blocks):
        h = block(h, time, context)
        skips.append(h := h + features[site] if site in features else h)
    h = stand_in.middle_block(h, time, context) + control[-1]
    for block, skip, residual in zip(stand_in.output_blocks, skips[::-1], control[-2::-1], strict=True):
        h = block(torch.cat([h, skip + residual], dim=1), time, context)
    call = stand_in.out(h)

    found, expected = (call.latent, *call.control, *call.adapter), (latent, *control, *features.values())
    assert all(torch.equal(x, y) for x, y in zip(found, expected, strict=True))


def test_hints_are_encoded_once_and_told_apart_by_their_values():
    encoded = []

    def encoder(hint):
        encoded.append(hint)
        return 2 * hint

    hints, tiles, buffer = EncodedHints(), torch.rand(3, 1, 3, 8, 8), torch.empty(1, 3, 8, 8)
    for tile in (*tiles, *tiles, *reversed(tiles)):
        assert torch.equal(hints.encode(encoder, buffer.copy_(tile), like=buffer), 2 * tile)
    assert len(encoded) == len(tiles)


@pytest.mark.parametrize("ends_at", [None, 3], ids=["throughout", "one ends"])
def test_two_units_of_one_model_skip_the_reused_steps(ends_at, host, unet, reference, service, engine_runs):
    """The expected noise is that of the same cached pass, while the ControlNet has no engine."""
    host.opts.sd_engines_step_cache, host.opts.sd_engines_schedule = "custom", '{"every": 2}'
    model, hints = host.load_controlnet(models.controlnet()), torch.rand(2, 2, 3, 64, 64)
    (latent, _, context, y), _ = models.example(reference)
    calls = [(latent + 0.01 * step, torch.full([2], 900.0 - step), context, y) for step in range(6)]

    def sample():
        def steps():
            for step, call in enumerate(calls):
                if step == ends_at:
                    del active[0]
                yield call

        with units(unet, (model, hints[0], 1.0), (model, hints[1], 0.5)) as active:
            return host.sample(steps(), total=len(calls))

    service.export(Request.parse(service.store, profile=SMALL), Progress())
    job, expected = sample()
    assert "no engine has been exported" in job.extra_generation_params["Engine fallback"]
    service.export(Request.parse(service.store, profile=SMALL, model="controlnet"), Progress())
    sample()  # the engine's self-check
    engine_runs.clear()
    job, results = sample()
    assert set(job.extra_generation_params) == {"Engine", "Step cache", "Step cache schedule"}
    steps = [900 - int(inputs["timesteps"][0]) for inputs in engine_runs if "hint" in inputs]
    assert steps == ([0, 0, 2, 2, 3, 4] if ends_at else [0, 0, 2, 2, 4, 4])
    assert max(map(models.error, results, expected)) < 1e-4


def test_units_of_one_model_keep_their_cached_residuals_apart(host, unet, reference, service):
    host.opts.sd_engines_step_cache, host.opts.sd_engines_schedule = "custom", '{"every": 2}'
    for name in ("unet", "controlnet"):
        service.export(Request.parse(service.store, profile=SMALL, model=name), Progress())
    model, hints = host.load_controlnet(models.controlnet()), 9 * torch.randn(2, 2, 3, 64, 64)
    (latent, _, context, y), _ = models.example(reference)
    calls = [(latent + 0.01 * step, torch.full([2], 900.0 - step), context, y) for step in range(2)]
    deepest = []

    def noting(run):
        return lambda *arguments: deepest.append((residuals := run(*arguments))[-1]) or residuals

    with units(unet, *((model, hint, 1.0) for hint in hints)) as active:
        for unit in active:
            unit.run = noting(unit.run)
        host.sample(calls)
    first, second, *reused = deepest
    assert not torch.equal(first, second)
    assert all(torch.equal(estimated(x), own) for x, own in zip(reused, (first, second), strict=True))
