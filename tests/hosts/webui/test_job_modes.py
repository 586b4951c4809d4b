"""A job's own step cache and precision, and their record in its infotext, on a stand-in WebUI."""

import sys
from types import SimpleNamespace

import pytest
import torch

from sd_engines import EngineError
from sd_engines._base.errors import BuildFailed, NotFinite
from sd_engines._base.progress import Progress
from sd_engines._runtime.dispatch import Dispatcher
from sd_engines._runtime.request import Request
from sd_engines.ort_backend._backend import OrtBackend
from tests.hosts.webui.standin import Job
from tests.support import models
from tests.support.engines import SMALL

SETTINGS, SAME = "from settings", "same as first pass"
INT8 = {"Engine precision": "int8"}
VERSION = {"Step cache version": "2"}


def ours(name):
    return sys.modules[f"sd_engines.hosts._webui.{name}"]


def lossy(job):
    return {name: x for name, x in job.extra_generation_params.items() if name != "Engine"}


@pytest.fixture
def export(host, unet, service, monkeypatch):
    monkeypatch.setattr("sd_engines._runtime.quantisation.calibration._MOST_RUNS", 2)
    host.opts.sd_engines_build_automatically = True
    host.model_data.sd_model.get_learned_conditioning = lambda _: torch.randn(1, 77, models.CONTEXT_WIDTH)
    return lambda profile=SMALL, **options: service.export(
        Request.parse(service.store, profile=profile, **options), Progress()
    )


@pytest.fixture
def start(host):
    """Takes a job from the queue, and runs the script up to where the WebUI saves its parameters."""

    def start(*arguments, **attributes):
        job, script = Job(), ours("controls").SpeedModeControls()
        vars(job).update({"override_settings": {}} | attributes)
        host.state.time_start += 1
        script.setup(job, *arguments)
        script.process_batch(job, *arguments, batch_number=0)
        return job

    return start


@pytest.fixture
def sample(host, reference):
    """Runs a pass, and returns the error of its second step, which a cache reuses."""

    def sample(job, is_hires=False):
        job.is_hr_pass = is_hires
        (latent, _, context, y), _ = models.example(reference)
        calls = [(latent + 0.1 * step, torch.full([2], 900.0 - 100 * step), context, y) for step in range(4)]
        _, results = host.sample(calls, job=job, total=20)
        return models.error(results[1], reference(*calls[1][:3]).sample)

    return sample


@pytest.fixture
def paste(host, adapter):
    def paste(fields):
        fields = dict(fields)
        host.callbacks.fire("on_infotext_pasted", "", fields)
        return [fields.get(name) for name in ours("pasting").FIELDS]

    return paste


def test_a_jobs_step_cache_outranks_the_setting_and_ends_with_the_job(export, start, sample, host):
    export(step_cache="fast")
    assert sample(job := start("Fast")) > 1e-3
    assert lossy(job) == {"Step cache": "fast"} | VERSION
    assert sample(start()) < 1e-4
    host.opts.sd_engines_step_cache = "fast"
    assert sample(job := start("off")) < 1e-4
    assert lossy(job) == {}
    assert sample(start(None, None)) > 1e-3


def test_an_earlier_releases_infotext_runs_its_own_schedule(export, start, sample, paste, reused):
    export(step_cache="fast")
    fields = {"Step cache": "balanced"}
    for _ in range(2):
        reused.clear()
        sample(job := start(*paste(fields)))
        fields = job.extra_generation_params
        assert lossy(job) == {"Step cache": "balanced-v1"}
        assert reused == [(0, False), (1, True), (2, False), (3, True)]


def test_a_job_that_an_extension_starts_inside_the_users_takes_its_modes(export, start, sample, host):
    export(step_cache="fast")
    start("fast")
    assert sample(Job()) > 1e-3
    host.state.time_start += 1
    assert sample(Job()) < 1e-4


@pytest.mark.parametrize(("first", "hires"), [("off", "fast"), ("fast", "off")])
def test_the_hires_pass_has_its_own_step_cache(first, hires, export, start, sample, paste):
    export(step_cache="fast")
    job = start(first, SETTINGS, hires, enable_hr=True)
    expected = {"Step cache": first, "Hires step cache": hires} | VERSION
    assert job.extra_generation_params == expected  # the restore button's
    for _ in range(2):
        errors = sample(job), sample(job, is_hires=True)
        assert [error > 1e-3 for error in errors] == [first == "fast", hires == "fast"]
        assert lossy(job) == expected
        assert f"exactly in the {'first' if first == 'off' else 'hires'} pass" in "".join(job.comments)
        job = start(*paste(job.extra_generation_params), enable_hr=True)


@pytest.mark.slow
def test_int8_is_exported_once_with_the_sizes_of_the_users_engine(export, start, sample, service):
    exact = export()
    for _ in range(2):
        assert 1e-3 < sample(job := start("off", "int8")) < 0.2
        (engine,) = (each for each in service.store.engines() if each.id != exact.id)
        assert job.extra_generation_params == {"Engine": engine.id} | INT8
    assert (engine.recipe.profile, engine.recipe.kind) == (exact.recipe.profile, "shared")
    assert sample(job := start()) < 1e-4
    assert job.extra_generation_params == {"Engine": exact.id}


@pytest.mark.slow
def test_a_paste_draws_each_image_again_whatever_the_settings_are(export, start, sample, paste, host):
    export()
    named, other = export(precision="int8"), export(precision="int8", weights="baked")
    images = []
    for setting in ("Engines (always)", named.label, other.label):
        host.opts.sd_unet = setting
        error = sample(job := start())
        images.append((job.extra_generation_params, error))
    assert len({error for _, error in images}) == 3
    host.opts.sd_engines_step_cache = "fast"
    for fields, error in images:
        for infotext in (fields, {"Engine": fields["Engine"]}):  # an earlier release wrote only the id
            job = start(*paste(infotext))
            assert sample(job) == error
            assert job.extra_generation_params == fields


@pytest.mark.slow
def test_a_failed_int8_export_costs_no_image_and_is_not_repeated(export, start, sample, monkeypatch):
    export()
    builds = []

    def build(*_):
        builds.append(1)
        raise BuildFailed("The builder crashed.")

    with monkeypatch.context() as patch:
        patch.setattr(OrtBackend, "build", build)
        for _ in range(2):
            assert sample(job := start("off", "int8")) < 1e-4
            assert lossy(job) == {"Engine precision fallback": "the builder crashed"}
    assert builds == [1]
    export(precision="int8")
    assert sample(start("off", "int8")) > 1e-3


@pytest.mark.slow
def test_without_automatic_builds_int8_runs_exactly_until_the_advice_is_followed(export, start, sample, host):
    export()
    host.opts.sd_engines_build_automatically = False
    assert sample(job := start("off", "int8")) < 1e-4
    assert 'turn on "Build missing engines automatically"' in lossy(job)["Engine precision fallback"]
    host.opts.sd_engines_build_automatically = True
    assert sample(job := start("off", "int8")) > 1e-3
    assert lossy(job) == INT8


def test_an_exports_percentage_comes_before_the_text_that_the_progress_bar_cuts_off(host, adapter):
    from sd_engines.hosts._webui.quantised import _JobProgress

    _JobProgress("Exporting").report(0.49, "Calibrating")
    assert host.state.textinfo == "49% Exporting: Calibrating"


@pytest.mark.slow
def test_interrupt_cancels_the_int8_export_and_the_next_job_tries_again(export, start, sample, host, service):
    exact = export()
    host.state.interrupted = True
    assert sample(start("off", "int8")) < 1e-4
    assert ([each.id for each in service.store.engines()], host.state.textinfo) == ([exact.id], None)
    host.state.interrupted = False
    assert sample(start("off", "int8")) > 1e-3


@pytest.mark.slow
def test_an_int8_engine_that_fails_hands_over_to_the_exact_one(export, start, sample, monkeypatch):
    exact, quantised, run = export(), export(precision="int8"), Dispatcher.run

    def failing(self, call, choice, *args, **kwargs):
        if choice.engine_id == quantised.id:
            raise NotFinite("The engine gave NaN.")
        return run(self, call, choice, *args, **kwargs)

    monkeypatch.setattr(Dispatcher, "run", failing)
    assert sample(job := start("off", "int8")) < 1e-4
    expected = {"Engine": exact.id, "Engine precision fallback": "the engine gave NaN"}
    assert job.extra_generation_params == expected


def test_a_choice_that_cannot_run_is_explained_and_the_image_is_exact(export, start, sample):
    export()
    for arguments, field, words in [
        (["fastest"], "Step cache fallback", "no step cache 'fastest'. Use one of off, balanced"),
        (["custom", None, None, None, "{"], "Step cache fallback", '"Custom schedule" under Speed modes'),
        (["off", "int4"], "Engine precision fallback", "no precision 'int4'. Use one of exact, int8"),
        (["off", "fp8"], "Engine precision fallback", "cannot compute in fp8"),
    ]:
        assert sample(job := start(*arguments)) < 1e-4
        assert list(lossy(job)) == [field]
        assert words in lossy(job)[field]
        assert words in "".join(job.comments)


def test_a_lossy_mode_with_engines_switched_off_is_explained(unet, start, sample, host):
    host.opts.sd_unet, host.opts.sd_engines_step_cache = "None", "fast"
    assert sample(job := start()) < 1e-4
    assert job.extra_generation_params == {}
    assert sample(job := start("off", "int8")) < 1e-4
    assert list(lossy(job)) == ["Engine fallback", "Engine precision fallback"]
    assert "choose Automatic" in lossy(job)["Engine fallback"]


def test_the_saved_parameters_name_the_step_cache_of_the_settings(start, host):
    host.opts.sd_engines_step_cache, host.opts.sd_engines_schedule = "custom", '{"every": 3}'
    assert start().extra_generation_params == {
        "Step cache": "custom",
        "Step cache schedule": '{"every": [3]}',
    }


def test_a_requests_override_settings_outrank_its_infotext(start, host):
    host.opts.sd_engines_step_cache = "balanced"
    job = start("fast", override_settings={"sd_engines_step_cache": "balanced"})
    assert job.extra_generation_params == {"Step cache": "balanced"} | VERSION


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, [SETTINGS, SETTINGS, SAME, SAME, "", ""]),
        ({"Step cache": "custom", "Step cache schedule": "{}"}, ["custom", SETTINGS, SAME, SAME, "{}", ""]),
        ({"Step cache": "fast"} | VERSION, ["fast", SETTINGS, SAME, SAME, "", ""]),
        (
            {"Step cache": "balanced", "Hires step cache": "fast"},
            ["balanced-v1", SETTINGS, "fast-v1", SAME, "", ""],
        ),
        ({"Engine": "0123456789ab"} | INT8, [SETTINGS, "int8", SAME, SAME, "", "0123456789ab"]),
        (
            {"Step cache": "TeaCache", "Engine precision": "fp16", "Hires step cache": "?", "Engine": "../x"},
            [SETTINGS, SETTINGS, SAME, SAME, "", "../x"],
        ),
    ],
)
def test_a_paste_gives_every_control_one_of_its_choices(fields, expected, paste):
    assert paste(fields) == expected


def test_a_paste_leaves_out_the_fields_that_the_user_skips(paste, host):
    host.opts.infotext_skip_pasting = ["Step cache"]
    assert paste({})[:2] == [None, SETTINGS]


@pytest.mark.parametrize("schedule", ["every 2", '{"every": 0}', '{"blocks": ["mid"]}'])
def test_an_export_names_the_setting_whose_schedule_stops_it(schedule, export, host):
    host.opts.sd_engines_step_cache, host.opts.sd_engines_schedule = "custom", schedule
    with pytest.raises(EngineError, match='"Custom schedule" under Settings, Engines is not valid'):
        export()


def test_the_axes_change_one_cell_and_refuse_unknown_values(start, host):
    def option(label, _type, apply, **others):
        return SimpleNamespace(label=label, apply=apply, **others)

    plot = SimpleNamespace(axis_options=[], AxisOption=option, AxisOptionTxt2Img=option)
    host.modules.scripts.scripts_data.append(SimpleNamespace(path="scripts/xyz_grid.py", module=plot))
    for _ in range(2):
        host.reload_ui()
    (axis,) = (each for each in plot.axis_options if each.label == "[Engines] Hires precision")
    job = start("fast", enable_hr=True)
    cell = SimpleNamespace(**vars(job))
    axis.apply(cell, "INT8", [])
    modes = [ours("speed_modes").modes_of(each).of_pass(is_hires=True) for each in (job, cell)]
    assert [(each.step_cache, each.precision) for each in modes] == [("fast", SETTINGS), ("fast", "int8")]
    with pytest.raises(ValueError, match="Use one of: exact, int8, fp8"):
        axis.confirm(job, ["int4"])
