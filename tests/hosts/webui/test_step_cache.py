"""The step cache and INT8, on a stand-in WebUI."""

import pytest
import torch

from sd_engines import EngineError
from sd_engines._base.progress import Progress
from sd_engines._runtime.request import Request
from tests.hosts.webui.standin import Job
from tests.store.faults import full_disk
from tests.support import models
from tests.support.engines import SMALL


@pytest.fixture
def export(adapter, unet, service):
    return lambda **options: service.export(
        Request.parse(adapter.store, profile=SMALL, **options), Progress()
    )


@pytest.fixture
def generate(host, reference):
    """The infotext's fields, and the error of the second step, which a cache reuses."""

    def generate(job=None, steps=6, total=20):
        (latent, _, context, y), _ = models.example(reference)
        calls = [
            (latent + 0.1 * step, torch.full([2], 900.0 - 100 * step), context, y) for step in range(steps)
        ]
        job, results = host.sample(calls, job=job, total=total)
        return job.extra_generation_params, models.error(results[1], reference(*calls[1][:3]).sample)

    return generate


@pytest.mark.slow
def test_the_first_job_cuts_a_twin_of_the_users_engine(export, generate, host, service, reused):
    plain = export()
    host.opts.sd_engines_step_cache = "fast"
    for setting in ("Engines (always)", plain.label):
        host.opts.sd_unet = setting
        reused.clear()
        fields, error = generate()
        (twin,) = (engine for engine in service.store.engines() if engine.id != plain.id)
        assert fields == {"Engine": twin.id, "Step cache": "fast", "Step cache version": "2"}
        assert reused == [(0, False), (1, True), (2, False), (3, False), (4, True), (5, False)]
        assert error > 1e-3
    host.opts.sd_engines_step_cache = "off"
    fields, error = generate()
    assert (fields, error < 1e-4) == ({"Engine": plain.id}, True)


@pytest.mark.slow
def test_after_a_full_disk_an_export_and_a_step_cache_work_once_there_is_room(export, generate, host):
    with full_disk(), pytest.raises(EngineError, match="Make room"):
        export()
    plain = export()
    host.opts.sd_unet, host.opts.sd_engines_step_cache = "Engines (always)", "balanced"
    with full_disk():
        fields, error = generate()
    assert (fields["Engine"], error < 1e-4) == (plain.id, True)
    assert "Make room" in fields["Step cache fallback"]
    assert generate()[0]["Step cache"] == "balanced"


def test_a_second_pass_starts_afresh(export, generate, host, reused):
    host.opts.sd_engines_step_cache, host.opts.sd_engines_schedule = "custom", '{"every": 9}'
    assert export().recipe.cut
    fields, _ = generate(job := Job(), steps=3)
    job.is_hr_pass = True
    generate(job, steps=3)
    assert reused == [(0, False), (1, True), (2, True)] * 2
    assert (fields["Step cache"], fields["Step cache schedule"]) == ("custom", '{"every": [9]}')


def test_a_short_job_runs_exactly_and_says_why(export, generate, host, reused):
    host.opts.sd_engines_step_cache = "fast"
    engine = export()
    fields, error = generate(total=8)
    assert (fields.pop("Engine"), error < 1e-4, reused) == (engine.id, True, [])
    assert list(fields) == ["Step cache fallback"]
    assert '8 steps, and "fast" is for 18 or more' in fields["Step cache fallback"]


def test_a_wrong_schedule_costs_no_picture(export, generate, host):
    engine = export()
    host.opts.sd_engines_step_cache, host.opts.sd_engines_schedule = "custom", '{"blocks": ["mid"]}'
    fields, error = generate()
    assert (fields["Engine"], error < 1e-4) == (engine.id, True)
    assert "'mid' fits no block" in fields["Step cache fallback"]
    assert "Step cache" not in fields


def test_a_cache_that_is_dropped_with_its_engine_is_reported(export, generate, host, reference, caplog):
    export()
    host.opts.sd_engines_step_cache = "fast"
    reference.conv_in.padding_mode = "circular"
    for _ in range(2):
        fields, error = generate()
        assert (list(fields), error < 1e-4) == (["Engine fallback", "Step cache fallback"], True)
    assert caplog.text.count("runs the denoiser on PyTorch, because tiling is on") == 1
    assert caplog.text.count("runs without the step cache, because it needs an engine") == 1


@pytest.mark.slow
def test_int8_runs_only_when_it_is_chosen_by_name(export, generate, host, monkeypatch):
    monkeypatch.setattr("sd_engines._runtime.quantisation.calibration._MOST_RUNS", 2)
    prompts = []

    def encode(batch):
        prompts.extend(batch)
        return torch.randn(1, 77, models.CONTEXT_WIDTH)

    host.model_data.sd_model.get_learned_conditioning = encode
    engine = export(precision="int8", weights="baked")
    assert (engine.calibrated_on, prompts[0]) == ("built-in prompts", "")
    assert set(generate()[0]) == {"Engine fallback"}
    host.opts.sd_unet = engine.label
    fields, error = generate()
    assert (fields, 1e-3 < error < 0.2) == ({"Engine": engine.id, "Engine precision": "int8"}, True)
