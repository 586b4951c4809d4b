"""`bench --picture` times whole images, proves what ran them, and compares with stable-diffusion.cpp."""

import importlib.util
import json
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from sd_engines._apps import builtin_model
from sd_engines._apps.bench.contenders import EAGER, SD_CPP, named
from sd_engines._apps.bench.picture import PARTS, Picture, Pictures, measure_pictures
from sd_engines._apps.bench.picture_pipelines import OnEngines
from sd_engines._apps.bench.random_pipeline import PIPELINE_LAYOUTS, PipelineLayout, random_pipeline
from sd_engines._apps.bench.sd_cpp import StableDiffusionCpp
from sd_engines._apps.cli import main
from sd_engines._apps.generate.request import GenerationParams
from sd_engines._base.errors import EngineError, Fallback
from sd_engines._base.progress import Progress
from sd_engines._models.architecture import Role
from sd_engines._models.loading import read_model
from sd_engines._models.unet.layouts import Layout
from sd_engines.hosts._diffusers.hooked import HookedModel

PARAMS = GenerationParams("a b", "", 128, 64, 3, 7.5, 0, None, None, None, None)
CLIP = replace(PIPELINE_LAYOUTS["small"].text_encoders[0], width=24, heads=2)
TINY = PipelineLayout(Layout((32, 32), (0, 1), 1, context_width=24), (CLIP,), (32, 32))
TINY_XL = PipelineLayout(
    Layout((32, 32), (0, 1), 1, context_width=48, label_width=16 + 6 * 8, head_width=16),
    (CLIP, replace(CLIP, activation="gelu", projection_width=16)),
    (32, 32),
)
STAND_IN = """
import json, pathlib, time
from PIL import Image
__version__ = "9.9"
time.perf_counter = lambda: clock
clock = 0

class StableDiffusion:
    def __init__(self, **options):
        global clock
        self.options, clock = options, 1000

    def generate_image(self, progress_callback, **job):
        global clock
        pathlib.Path(__file__).with_name("job.json").write_text(json.dumps(self.options | job))
        for step in range(job["sample_steps"] + 1):
            clock += 10 if step else 1
            progress_callback(step, job["sample_steps"], 0.0)
        clock += 5
        return [Image.new("RGB", (job["width"], job["height"]), (255, 0, 51))]
"""


@pytest.fixture
def bench(capsys, monkeypatch):
    monkeypatch.setitem(PIPELINE_LAYOUTS, "tiny", TINY)
    monkeypatch.setitem(PIPELINE_LAYOUTS, "tiny-xl", TINY_XL)

    def bench(*flags, status=0):
        usual = ("--picture", "--device", "cpu", "--size", "32", "--steps", "2", "--rounds", "1")
        assert main(["bench", *usual, *flags]) == status
        return capsys.readouterr()

    return bench


@pytest.fixture
def rival(tmp_path):
    pipe = random_pipeline(TINY, torch.device("cpu"), torch.float32)
    return StableDiffusionCpp(pipe, None, tmp_path)


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts a module of the given source in the place of stable-diffusion-cpp-python."""

    def install(source):
        (tmp_path / "stable_diffusion_cpp.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)

    return install


def fall_back(monkeypatch, role):
    serve = HookedModel._serve

    def refusing(self, *arguments):
        if self.role is role:
            raise Fallback("the test says so")
        return serve(self, *arguments)

    monkeypatch.setattr(HookedModel, "_serve", refusing)


@pytest.mark.slow
@pytest.mark.parametrize(("layout", "encoders"), [("tiny", 1), ("tiny-xl", 2)])
def test_every_part_of_a_layout_runs_on_an_engine_and_gives_pytorchs_pixels(bench, layout, encoders):
    eager, engine = json.loads(bench("--layout", layout, "--json").out)["pictures"]
    assert (eager["name"], eager["engines"], engine["name"]) == ("eager", None, "ort")
    assert [len(engine["engines"][part]) for part in PARTS] == [encoders, 1, 1]
    assert 0 < engine["mean_difference"] < engine["largest_difference"] < 0.1
    for each in (eager, engine):
        assert [sum(each[part]["seconds"][0] for part in PARTS)] == pytest.approx(each["whole"]["seconds"])


@pytest.mark.slow
def test_a_timed_image_runs_each_engine_as_often_as_a_pipeline_does(bench, engine_runs, monkeypatch):
    """An export after the warm-up would add the runs of its self-check."""
    counts, generate = [], OnEngines.generate

    def counted(*arguments):
        before, picture = len(engine_runs), generate(*arguments)
        counts.append(len(engine_runs) - before)
        return picture

    monkeypatch.setattr(OnEngines, "generate", counted)
    text = bench(str(builtin_model.FOLDER), "--steps", "5", "--rounds", "2").out
    assert counts[1:] == [2 + 5 + 1] * 2
    assert "32x32, 5 steps of Euler, guidance 7.5" in text
    assert 'The VAE decoder ran on engine "' in text


@pytest.mark.slow
def test_a_step_cache_and_int8_are_timed_beside_the_exact_engine(bench):
    flags = ("--steps", "20", "--precision", "int8", "--step-cache", "fast", "--json")
    _, exact, *lossy = json.loads(bench(str(builtin_model.FOLDER), *flags).out)["pictures"]
    assert [each["name"] for each in lossy] == ["ort-int8", "ort+fast", "ort-int8+fast"]
    assert exact["largest_difference"] < 0.1 < min(each["largest_difference"] for each in lossy)
    assert 'in int8 with the step cache "fast"' in lossy[-1]["notes"][1]


@pytest.mark.slow
def test_a_part_on_pytorch_is_named_and_a_missing_rival_has_a_remedy(bench, monkeypatch):
    fall_back(monkeypatch, Role.VAE_DECODER)
    monkeypatch.setitem(sys.modules, "stable_diffusion_cpp", None)
    text = bench("--layout", "tiny", "--contenders", "ort,sd-cpp").out
    assert "The VAE decoder ran on PyTorch, because the test says so." in text
    assert "stable-diffusion.cpp did not run. It needs a package that is missing. Run `pip install" in text


@pytest.mark.slow
def test_a_denoiser_on_pytorch_is_never_timed_as_an_engine(bench, monkeypatch):
    fall_back(monkeypatch, Role.DENOISER)
    out, err = bench("--layout", "tiny", status=2)
    assert out == ""
    assert "There is no engine to time" in err
    assert "the test says so" in err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--controlnet",), "one plain image"),
        (("--steps", "4", "--step-cache", "fast"), "Give --steps 18 or more"),
        (("--batch", "4"), "one plain image"),
        (("--layout", "vae-decoder"), "no whole pipeline"),
        (("--contenders", "ort,compile"), "does not time the contender 'compile'"),
        (("--contenders", "sd-cpp"), "None of the contenders is an engine"),
        (("--prompt", "a cat"), "go with a MODEL"),
        (("--size", "100"), "multiples of 8"),
    ],
)
def test_what_cannot_be_timed_is_refused(bench, flags, message):
    assert message in bench(*flags, status=2).err


def test_the_rival_is_refused_without_picture(capsys):
    assert main(["bench", "--contenders", "ort,sd-cpp"]) == 2
    assert "Add --picture" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["small", "sd15", "sd21", "sdxl"])
def test_a_layouts_text_encoders_fit_its_unet(name):
    layout = PIPELINE_LAYOUTS[name]
    assert sum(each.width for each in layout.text_encoders) == layout.unet.context_width


def test_contenders_take_turns_in_both_orders_and_one_that_fails_is_left_out():
    turns = []

    class Generator:
        def __init__(self, contender):
            self.contender = contender

        def warm_up(self, *_):
            pass

        def generate(self, *_):
            turns.append(self.contender.name)
            if turns.count("sd-cpp") == 2 and self.contender == SD_CPP:
                raise EngineError("It broke.")

    generators = list(map(Generator, (EAGER, *named(["ort"]), SD_CPP)))
    measured, skipped = measure_pictures(generators, PARAMS, 3, Progress())
    assert turns == ["eager", "ort", "sd-cpp", "sd-cpp", "ort", "eager", "eager", "ort"]
    assert [(each.contender.name, len(each.rounds)) for each in measured] == [("eager", 3), ("ort", 3)]
    assert [(each.contender, each.reason) for each in skipped] == [(SD_CPP, "It broke.")]


def test_each_part_has_its_own_ratio():
    theirs = Pictures(EAGER, [Picture(np.zeros(4), (10, 11, 19, 22))])
    ours = Pictures(SD_CPP, [Picture(np.array([0, 0, 0, 0.4]), (0, 2, 4, 6))])
    assert [ours.speedup(theirs, part) for part in ("whole", *PARTS)] == [2, 0.5, 4, 1.5]
    assert ours.difference(theirs) == pytest.approx((102, 25.5))


def test_the_rival_gets_the_same_job_and_weights_and_its_loading_is_not_timed(rival, install, tmp_path):
    install(STAND_IN)
    rival.warm_up(PARAMS, Progress())
    picture = rival.generate(PARAMS, Progress())
    assert [picture.seconds(part) for part in PARTS] == [1, 30, 5]
    assert picture.pixels.shape == (64, 128, 3)
    assert picture.pixels[0, 0] == pytest.approx([1, 0, 0.2])

    job = SimpleNamespace(**json.loads((tmp_path / "job.json").read_bytes()))
    assert (job.prompt, job.cfg_scale, job.seed, job.n_threads) == ("a b", 7.5, 0, torch.get_num_threads())
    pipe = rival._pipe
    assert torch.equal(read_model(job.model_path).weights["out.2.weight"], pipe.unet.conv_out.weight)
    assert len(load_file(job.model_path)) == sum(
        len(each.state_dict()) for each in (pipe.text_encoder, pipe.unet, pipe.vae)
    )


def test_no_checkpoint_is_written_for_the_rival_from_sdxl(install, tmp_path):
    install(STAND_IN)
    pipe = random_pipeline(TINY_XL, torch.device("cpu"), torch.float32)
    with pytest.raises(EngineError, match="Give the model as a single file"):
        StableDiffusionCpp(pipe, None, tmp_path).warm_up(PARAMS, Progress())


def test_a_rival_that_dies_is_reported_with_its_last_words(rival, install):
    install("import os; print('GGML_ASSERT failed', flush=True); os._exit(7)")
    with pytest.raises(EngineError, match=r"status 7 \(GGML_ASSERT failed\)"):
        rival.warm_up(PARAMS, Progress())
    with pytest.raises(EngineError, match="multiples of 64"):
        rival.warm_up(replace(PARAMS, width_px=72), Progress())


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("stable_diffusion_cpp"), reason="needs the rival")
def test_the_real_rival_draws_the_same_image_from_the_full_size_layout(bench):
    """It takes no smaller model."""
    result = json.loads(bench("--size", "64", "--contenders", "ort,sd-cpp", "--json").out)
    assert result["skipped"] == []
    assert 0 < result["pictures"][-1]["mean_difference"] < 2
