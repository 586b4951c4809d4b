"""`generate --mask`, against diffusers' pipelines for inpainting."""

import inspect
from dataclasses import replace
from pathlib import Path

import diffusers
import numpy as np
import pytest
from PIL import ExifTags, Image, ImageFilter
from safetensors.torch import save_file

from sd_engines import EngineError
from sd_engines._apps.cli import main
from sd_engines._apps.generate.images import read_image, read_mask
from sd_engines._apps.generate.modes import Modes
from sd_engines._apps.generate.request import GenerationRequest
from sd_engines._apps.generate.source import PipelineSource
from sd_engines._base.progress import Progress
from tests.apps.generate.reference import QUICK, by_diffusers, pixels, single_file
from tests.apps.generate.test_ui import service_for
from tests.hosts.diffusers import small
from tests.support import models, parts
from tests.support.flux_files import original_tensors, with_full_heads

SIZE = {"width": 96, "height": 64}
GIVEN = ("--image", "in.png", "--mask", "mask.png")
FLAGS = (*QUICK, "--size", "96x64", "--json")
MARKED = np.zeros((64, 96), bool)
MARKED[8:40, :32] = True
FILL = {"in_channels": 2 * 16 + 256, "out_channels": 16}


def painted(marked, rest):
    return Image.fromarray(np.where(MARKED[..., None], marked, rest).astype(np.uint8).squeeze())


def with_palette(**info):
    image = painted([0], [1]).convert("P")
    image.putpalette([255, 255, 255, 0, 0, 0])
    image.info |= info
    return image


def erased():
    image = small.picture(96, 64)
    image.putalpha(painted([0], [255]))
    return image


def with_a_clear_edge(image):
    image.paste((255, 255, 255, 0), (95, 0, 96, 64))
    return image


def in_two_colours():
    image = painted([255, 0, 0, 255], [0] * 4)
    image.paste((0, 160, 0, 255), (0, 8, 32, 20))
    return image


@pytest.fixture
def given(run):
    """Saves an image and its mask, and returns them as diffusers' arguments."""
    (image := small.picture(96, 64)).save("in.png")
    (mask := painted([255], [0])).save("mask.png")
    return {"image": image, "mask_image": mask, **SIZE}


def assert_drawn(result, expected):
    assert result["parts"]["denoiser"]["engines"]
    assert not result["parts"]["denoiser"]["fallbacks"]
    assert small.distance(pixels(result["path"]), expected) < 1


def as_class(name, pipe):
    kind = getattr(diffusers, name)
    return kind(**{x: y for x, y in pipe.components.items() if x in inspect.signature(kind).parameters})


MASKS = {
    "grey.png": lambda: painted([255], [0]),
    "soft.png": lambda: painted([140], [110]),
    "bits.png": lambda: Image.fromarray(MARKED),
    "16 bits.png": lambda: Image.fromarray(np.where(MARKED, 60_000, 300).astype(np.uint16)),
    "rgb.jpg": lambda: painted([255] * 3, [0] * 3),
    "red.png": lambda: painted([255, 0, 0], [0] * 3),
    "palette.png": with_palette,
    "palette.gif": with_palette,
    "opaque.png": lambda: painted([255] * 4, [0, 0, 0, 255]),
    "strokes.png": lambda: painted([255] * 4, [255, 255, 255, 0]),
    "grey strokes.png": lambda: painted([255, 255], [0, 0]),
    "palette strokes.png": lambda: with_palette(transparency=1),
    "hole in black.png": lambda: painted([0] * 4, [0, 0, 0, 255]),
    "hole in the image.png": erased,
    "hole in white.png": lambda: painted([0] * 4, [255] * 4),
    "clear edge.png": lambda: with_a_clear_edge(painted([255] * 4, [0, 0, 0, 255])),
    "red with a clear edge.png": lambda: with_a_clear_edge(painted([255, 0, 0, 255], [0, 0, 0, 255])),
    "faint strokes.png": lambda: painted([255, 0, 0, 102], [0] * 4),
    "black strokes.png": lambda: painted([0, 0, 0, 255], [0] * 4),
    "two colours.png": in_two_colours,
}


@pytest.mark.parametrize("name", MASKS)
def test_a_mask_is_read_however_it_was_saved(name, tmp_path):
    MASKS[name]().save(tmp_path / name)
    for image in (small.picture(96, 64), small.picture(96, 64, seed=1), Image.new("RGB", (96, 64), "white")):
        assert np.array_equal(read_mask(str(tmp_path / name), image).image, 255 * MARKED)


@pytest.mark.parametrize(("stroke", "layer"), [([255] * 4, [0] * 4), ([0, 0, 0, 255], [255, 255, 255, 0])])
def test_feathered_strokes_are_marked_up_to_half_their_opacity(stroke, layer, tmp_path):
    painted(stroke, layer).filter(ImageFilter.GaussianBlur(2)).save(path := tmp_path / "mask.png")
    assert np.mean(np.asarray(read_mask(str(path), None).image) != 255 * MARKED) < 0.005


def test_the_image_itself_may_be_black_and_white_and_mostly_erased(tmp_path):
    drawing = small.picture(96, 64).convert("1").convert("RGB")
    (copy := drawing.copy()).putalpha(painted([255], [0]))
    copy.save(path := tmp_path / "mask.png")
    mask = read_mask(str(path), drawing)
    assert np.array_equal(mask.image, 255 * ~MARKED)
    assert "83.3% of the image for repainting: its transparent part" in mask.summary


def test_the_command_says_how_it_read_the_mask(given, capsys):
    assert main(["generate", *GIVEN, "--seed", "-1"]) == 2
    assert "marks 16.7% of the image for repainting: its bright part." in capsys.readouterr().err


def test_an_image_in_16_bit_grey_keeps_its_levels(tmp_path):
    Image.fromarray(np.full((2, 2), 100 * 257, np.uint16)).save(tmp_path / "in.png")
    assert read_image(str(tmp_path / "in.png")).getpixel((0, 0)) == (100, 100, 100)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--mask", "mask.png"], "Give that image with --image"),
        ([*GIVEN, "--mask", "typo.png"], "Cannot read the mask typo.png"),
        ([*GIVEN, "--mask", "short.png"], "Cannot read the mask short.png"),
        ([*GIVEN, "--mask", "small.png"], "The mask is 48x32, and the image is 96x64"),
        ([*GIVEN, "--mask", "black.png"], "black.png marks nothing"),
        ([*GIVEN, "--mask", "clear.png"], "clear.png marks nothing"),
        ([*GIVEN, "--image", "turned.jpg"], "rotated as its EXIF data says"),
        ([*GIVEN, "--size", "32x128"], "marks nothing once the image is cropped"),
    ],
)
def test_a_bad_mask_is_refused_before_the_weights_load(flags, words, given, run, monkeypatch):
    monkeypatch.delattr("sd_engines._apps.generate.pipeline.load_pipeline")
    Path("short.png").write_bytes(Path("in.png").read_bytes()[:200])
    Image.new("L", (48, 32), 255).save("small.png")
    Image.new("L", (96, 64)).save("black.png")
    Image.new("RGBA", (96, 64), (255, 255, 255, 0)).save("clear.png")
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    given["image"].save("turned.jpg", exif=exif)
    assert words in run(*flags, status=2)


@pytest.mark.slow
def test_fill_from_a_folder_and_from_a_file_beside_another_folder(given, run):
    (pipe := small.flux(diffusers.FluxFillPipeline, with_full_heads(1, **FILL))).save_pretrained("fill")
    (base := small.flux(transformer=with_full_heads(1))).save_pretrained("dev")
    save_file(original_tensors(pipe.transformer.state_dict()), "fill.safetensors")
    save_file(original_tensors(base.transformer.state_dict()), "dev.safetensors")

    (result,) = run("fill", *GIVEN, *FLAGS)["results"]
    assert_drawn(result, by_diffusers(pipe, **given))
    assert "CFG scale: 30," in result["parameters"]
    (result,) = run("fill.safetensors", "--config", "dev", *GIVEN, *FLAGS, "--strength", 0.5)["results"]
    assert_drawn(result, by_diffusers(pipe, **given, strength=0.5))
    (result,) = run("dev.safetensors", "--config", "fill", *FLAGS)["results"]
    assert_drawn(result, by_diffusers(base, **SIZE))
    for model in (["fill"], ["fill.safetensors"], ["fill", "--image", "in.png"]):
        assert "Flux.1 Fill repaints part of an image" in run(*model, *QUICK, status=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "class_name"),
    [
        (small.sd, "StableDiffusionInpaintPipeline"),
        (small.sdxl, "StableDiffusionXLInpaintPipeline"),
        (small.sd3, "StableDiffusion3InpaintPipeline"),
        (small.flux, "FluxInpaintPipeline"),
        (small.flux2, "Flux2KleinInpaintPipeline"),
        (small.z_image, "ZImageInpaintPipeline"),
    ],
)
def test_a_model_for_text_to_image_inpaints_too(build, class_name, given, run):
    (pipe := build()).save_pretrained("model")
    (result,) = run("model", *GIVEN, *FLAGS)["results"]
    guidance = inspect.signature(pipe.__call__).parameters["guidance_scale"].default
    assert_drawn(result, by_diffusers(as_class(class_name, pipe), **given, guidance_scale=guidance))


@pytest.mark.slow
def test_a_unet_that_was_trained_to_inpaint_needs_its_mask(given, run, store):
    pipe = small.sd(diffusers.StableDiffusionInpaintPipeline, models.build(sample_size=8, in_channels=9))
    pipe.save_pretrained("model")
    save_file(single_file(pipe), "model.safetensors")
    for model in (["model"], ["model.safetensors", "--config", "model"]):
        assert_drawn(run(*model, *GIVEN, *FLAGS)["results"][0], by_diffusers(pipe, **given))
        assert "inpainting repaints part of an image" in run(*model, *QUICK, status=2)
    with pytest.raises(EngineError, match="this page takes no files"):
        service_for("model", store).generate(GenerationRequest("a"), Modes("", "", ""), Progress())


@pytest.mark.slow
def test_a_list_crops_the_mask_with_its_image_and_notices_another_one(given, run, folder):
    Path("list.txt").write_text(small.PROMPT)
    flags = (folder, "--prompts", "list.txt", *GIVEN, *QUICK[2:], "--size", 64, "--out", "out", "--json")
    cropped = {name: given[name].crop((16, 0, 80, 64)) for name in ("image", "mask_image")}
    expected = by_diffusers(small.sd(diffusers.StableDiffusionInpaintPipeline), **cropped)
    assert_drawn(run(*flags)["results"][0], expected)
    painted([0], [255]).save("mask.png")
    assert "was drawn with --mask 96x64" in run(*flags, status=2)


@pytest.mark.slow
def test_kontext_edits_an_image_at_the_results_size_and_takes_no_mask(given, run):
    (pipe := small.flux(diffusers.FluxKontextPipeline, parts.flux())).save_pretrained("kontext")
    (result,) = run("kontext", "--image", "in.png", *FLAGS)["results"]
    assert_drawn(
        result, by_diffusers(pipe, image=given["image"], **SIZE, max_area=96 * 64, _auto_resize=False)
    )
    assert "Flux.1 Kontext takes no mask" in run("kontext", *GIVEN, *QUICK, status=2)


@pytest.mark.slow
def test_klein_is_never_asked_for_an_area_that_it_would_shrink(tmp_path):
    (pipe := small.flux2()).save_pretrained(tmp_path)
    pipe.default_sample_size = 1024 // pipe.vae_scale_factor
    source, photo = PipelineSource.find(str(tmp_path)), Image.new("RGB", (1280, 1024))
    request = GenerationRequest("a", image=photo, mask=Image.new("L", photo.size, 255))
    assert replace(request, mask=None).resolve(source, pipe)[0].image.size == (1152, 912)
    assert request.resolve(source, pipe)[0].image.size == (1136, 912)
    with pytest.raises(EngineError, match="larger area than 1024x1024"):
        replace(request, size=(1536, 1024)).check(source)
