"""`sd-engines generate` gives the images and videos that diffusers gives, on engines."""

import re
import statistics
import subprocess
import sys
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from sd_engines._apps import builtin_model
from sd_engines._apps.cli import main
from sd_engines._store.store import Store
from sd_engines.ort_backend._runner import OrtRunner
from tests.apps.generate.reference import QUICK, assert_on_engines, by_diffusers, pixels, single_file
from tests.hosts.diffusers import small
from tests.hosts.diffusers.test_loras import lora
from tests.support import models
from tests.webui.result import fields_of


def steps_in(engine_runs):
    return sum("timesteps" in inputs for inputs in engine_runs)


@pytest.mark.slow
def test_the_built_in_model_needs_no_prompt_and_is_compared_with_pytorch(run, engine_runs):
    text = run("--steps", 2, "--seed", 3, "--compare", "--out", "outputs")
    assert re.search(r"Speed-up +\d+\.\d\dx", text)
    assert re.search(r"Difference +at most [\d.e-]+ of 255", text)

    engine_runs.clear()
    answer = run("--steps", 2, "--seed", 3, "--compare", "--count", 2, "--json")
    assert steps_in(engine_runs) == 3 * 2  # a picture to warm up and two more, and none of PyTorch's
    pipe = diffusers.DiffusionPipeline.from_pretrained(builtin_model.FOLDER)
    for seed, result in enumerate(answer["results"], 3):
        assert result["prompt"] in [scene.prompt for scene in builtin_model.SCENES]
        expected = by_diffusers(pipe, seed, prompt=result["prompt"], guidance_scale=builtin_model.GUIDANCE)
        assert_on_engines(result, expected)
    figures = answer["comparison"]
    ratios = np.divide(figures["pytorch_seconds"], figures["engine_seconds"])
    assert len(ratios) == 2
    assert figures["speedup"] == pytest.approx(statistics.median(ratios))
    assert 0 < figures["difference"] < 2


@pytest.mark.slow
def test_the_comparison_shows_an_engine_that_is_off(run, folder, monkeypatch):
    run(folder, *QUICK)  # the self-checks pass first
    right = OrtRunner.run
    monkeypatch.setattr(OrtRunner, "run", lambda *call: [1.1 * x for x in right(*call)])
    assert run(folder, *QUICK, "--compare", "--json")["comparison"]["difference"] > 2


@pytest.mark.slow
def test_every_flag_reaches_the_image_and_its_parameters(run, folder, shared_store, engine_runs):
    flags = (*QUICK, "--negative-prompt", "blue", "--size", "96x64", "--guidance", 4.5, "--json")
    (result,) = run(folder, *flags, "--out", "new/fox.png")["results"]
    assert_on_engines(
        result, by_diffusers(small.sd(), negative_prompt="blue", width=96, height=64, guidance_scale=4.5)
    )
    with Image.open("new/fox.png") as image:
        assert image.info["parameters"] == result["parameters"]
    settings, engines = result["parameters"].split(", Engine: ")
    assert settings == (
        "a red fox\nNegative prompt: blue\n"
        "Steps: 2, Sampler: Euler, CFG scale: 4.5, Seed: 5, Size: 96x64, Model: my model"
    )
    roles = [Store(shared_store).get(name).role.value for name in engines.strip('"').split(", ")]
    assert roles == list(result["parts"])

    engine_runs.clear()
    run(folder, *flags)
    assert steps_in(engine_runs) == 2


@pytest.mark.slow
def test_the_parameters_name_every_lossy_mode_and_draw_the_image_again(run, folder, tmp_path, monkeypatch):
    monkeypatch.setattr("sd_engines._runtime.quantisation.calibration._MOST_RUNS", 2)

    def draw(*modes):
        (result,) = run(folder, *QUICK, "--steps", 4, "--store", tmp_path, *modes, "--json")["results"]
        with Image.open(result["path"]) as image:
            return fields_of(image.info["parameters"]), pixels(result["path"])

    fields, lossy = draw("--precision", "int8", "--step-cache", '{"every": 3}')
    assert (fields["Engine precision"], fields["Step cache"]) == ("int8", "custom")
    _, again = draw("--precision", fields["Engine precision"], "--step-cache", fields["Step cache schedule"])
    assert np.array_equal(again, lossy)
    fields, exact = draw()
    assert not {"Engine precision", "Step cache"} & set(fields)
    assert small.distance(exact, lossy) > 2


def test_progress_is_shown_and_stays_out_of_standard_output(
    folder, shared_store, tmp_path, capsys, shown_stages
):
    flags = (folder, *QUICK, "--store", shared_store, "--backend", "ort", "--out", tmp_path)
    assert main(["generate", "--device", "cpu", *map(str, flags)]) == 0
    out = capsys.readouterr().out
    shown = "\n".join(f"{fraction:4.0%} {stage}" for fraction, stage in shown_stages)
    assert re.search(r" 33% .* Denoising.*\n 67% .* Decoding", shown)
    assert out.startswith(f"Saved {tmp_path / 'a-red-fox-5.png'} (seed 5)\nThe denoiser ran on engine")


def test_the_stages_of_an_export_show_as_progress(folder, store, tmp_path, shown_stages):
    flags = (folder, *QUICK, "--store", store.root, "--backend", "ort", "--out", tmp_path)
    assert main(["generate", "--device", "cpu", *map(str, flags)]) == 0
    assert any(stage.startswith("1 of 1: Exporting UNet2DConditionModel: ") for _, stage in shown_stages)


def test_no_file_is_written_over(run, folder):
    Path("a-red-fox-5.png").write_text("mine")
    Path("fox-2.png").write_text("mine")
    results = run(folder, *QUICK, "--count", 2, "--json")["results"]
    assert [Path(each["path"]).name for each in results] == ["a-red-fox-5-2.png", "a-red-fox-6.png"]
    assert "fox-2.png exists" in run(folder, *QUICK, "--out", "fox-2.png", status=2)
    assert "fox-2.png exists" in run(folder, *QUICK, "--out", "fox.png", "--count", 2, status=2)
    assert Path("a-red-fox-5.png").read_text() == Path("fox-2.png").read_text() == "mine"


@pytest.mark.slow
def test_loras_stack_at_their_strengths(run, folder, tmp_path):
    pipe = small.sd()
    for seed, name in enumerate("ab"):
        save_file(tensors := lora(small.sd, seed, ["unet", "text_encoder"]), f"{name}.safetensors")
        pipe.load_lora_weights(tensors, adapter_name=name)
    pipe.set_adapters(["a", "b"], [0.5, 1])
    flags = ("--lora", "a.safetensors:0.5", "--lora", tmp_path / "b.safetensors")
    (result,) = run(folder, *QUICK, *flags, "--json")["results"]
    assert_on_engines(result, by_diffusers(pipe))
    assert small.distance(pixels(result["path"]), by_diffusers(small.sd())) > 10
    assert result["parameters"].startswith("a red fox <lora:a:0.5> <lora:b:1>\n")


@pytest.mark.slow
def test_a_lora_as_webuis_have_them(run, folder):
    pipe, tensors = small.sd(), {}
    for prefix, model in (("lora_unet", pipe.unet), ("lora_te", pipe.text_encoder)):
        for name, layer in model.named_modules():
            if name.endswith(("to_q", "to_v", "q_proj", "k_proj", "v_proj", "out_proj")):
                up, down = 0.3 * torch.randn(layer.out_features, 4), 0.3 * torch.randn(4, layer.in_features)
                own = {"lora_up.weight": up, "lora_down.weight": down, "alpha": torch.tensor(2.0)}
                tensors |= {f"{prefix}_{name.replace('.', '_')}.{key}": x for key, x in own.items()}
                layer.weight += 0.7 * 2 / 4 * up @ down
    save_file(tensors, "style.safetensors")
    (result,) = run(folder, *QUICK, "--lora", "style.safetensors:0.7", "--json")["results"]
    assert_on_engines(result, by_diffusers(pipe))


@pytest.mark.slow
def test_image_to_image(run, folder):
    small.picture().save("start.png")
    (result,) = run(folder, *QUICK, "--image", "start.png", "--strength", 0.5, "--json")["results"]
    pipe = small.sd(diffusers.StableDiffusionImg2ImgPipeline)
    assert_on_engines(result, by_diffusers(pipe, image=small.picture(), strength=0.5))
    assert "vae-encoder" in result["parts"]


@pytest.mark.slow
def test_image_to_image_gets_the_step_cache_and_the_precision(run, folder, tmp_path):
    small.picture().save("start.png")
    flags = ("--image", "start.png", "--steps", 8, "--count", 2, "--store", tmp_path, "--json")
    for result in run(folder, *QUICK, *flags, "--precision", "int8", "--step-cache", '{"every": 3}')[
        "results"
    ]:
        fields = fields_of(result["parameters"])
        assert (fields["Engine precision"], fields["Step cache"]) == ("int8", "custom")


@pytest.mark.slow
def test_a_new_process_tells_of_a_lost_step_cache_once_and_of_no_deprecation(folder, shared_store, tmp_path):
    save_file(single_file(small.sd()), file := tmp_path / "model.safetensors")
    flags = (file, "--config", folder, *QUICK, "--step-cache", "fast", "--count", 2, "--out", tmp_path)
    flags += ("--store", shared_store, "--device", "cpu", "--backend", "ort")
    command = [sys.executable, "-m", "sd_engines", "generate", *map(str, flags)]
    printed = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=True
    ).stdout
    assert printed.count("without the step cache") == 1
    assert printed.index("without the step cache") < printed.rindex("Saved")
    assert not re.search("Warning|deprecated", printed)


@pytest.mark.slow
def test_a_fall_back_is_told_and_is_not_compared(run):
    pipe = small.sd(unet=models.build(sample_size=8, act_fn="gelu"))
    pipe.save_pretrained("odd")
    (result,) = run("odd", *QUICK, "--json")["results"]
    assert small.distance(pixels(result["path"]), by_diffusers(pipe)) < 1
    assert re.search("Engine fallback: .*act_fn", result["parameters"])
    assert re.search("nothing to compare.*act_fn", run("odd", *QUICK, "--compare", status=2))


@pytest.mark.slow
def test_a_video_is_an_mp4_of_the_frames_that_diffusers_draws(run, video_folder, monkeypatch):
    av = pytest.importorskip("av")
    monkeypatch.setattr("sd_engines._apps.generate.output._QUALITY", "0")  # the small model draws noise
    flags = (video_folder, *QUICK, "--size", "64x32", "--frames", 9, "--fps", 12, "--json")
    (result,) = run(*flags, "--out", "fox.mp4")["results"]
    assert_on_engines(result)
    with av.open("fox.mp4") as container:
        assert container.metadata["comment"] == result["parameters"]
        assert container.streams.video[0].average_rate == 12
        frames = np.stack([frame.to_ndarray(format="gray") for frame in container.decode()])

    pipe = small.ltx(version="0.9.1")
    options = {"width": 64, "height": 32, "num_frames": 9, "frame_rate": 12, "num_inference_steps": 2}
    options |= {"decode_timestep": 0.05, "decode_noise_scale": 0.025, "output_type": "np"}
    torch.manual_seed(5)
    expected = pipe(small.PROMPT, generator=torch.Generator().manual_seed(5), **options).frames[0]
    assert small.distance(frames, 255 * expected @ [0.299, 0.587, 0.114]) < 3  # MP4 keeps less of the colour

    small.picture().save("start.png")
    (result,) = run(*flags, "--image", "start.png")["results"]
    assert_on_engines(result)
    assert "vae-encoder" in result["parts"]
