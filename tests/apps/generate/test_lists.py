"""`generate --prompts` draws each line once, however often it is stopped and whatever is edited meanwhile."""

import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from sd_engines._apps.generate import list_folder, list_worker
from sd_engines._apps.generate.output import stem_for
from sd_engines._apps.generate.pipeline import AcceleratedPipeline
from sd_engines._apps.generate.prompt_list import ListItem, read_prompt_list
from sd_engines._base.errors import EngineError
from tests.apps.generate.reference import assert_on_engines, by_diffusers, pixels
from tests.hosts.diffusers import small
from tests.hosts.diffusers.test_loras import lora

LIST = "a red fox\n\nblue, café\n  a cat \n"
NAMES = ["00001-a-red-fox.png", "00003-blue-café.png", "00004-a-cat.png"]


def files():
    return {path.name: path.read_bytes() for path in sorted(Path("out").iterdir())}


def lines_of(results):
    return [result["line"] for result in results]


@pytest.fixture
def draw(run, folder):
    def draw(*flags, text=LIST, model=folder, seed=("--seed", 5), status=0):
        Path("list.txt").write_text(text, encoding="utf-8")
        usual = ("--prompts", "list.txt", "--steps", 2, *seed, "--out", "out", "--json")
        return run(model, *usual, *flags, status=status)

    return draw


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_a_list_is_read_however_it_was_saved(encoding, line_end, tmp_path):
    text = "a fox\n \t\n# 狐,\u2028\f1\n\ufeffa fox\u00a0\n\x1a".replace("\n", line_end)
    (file := tmp_path / "list.txt").write_bytes(text.encode(encoding))
    expected = [ListItem(1, "a fox", 0), ListItem(3, "# 狐,\u2028\f1", 0), ListItem(4, "a fox", 1)]
    assert read_prompt_list(str(file), 1) == expected


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "has no prompts"),
        (b"\xef\xbb\xbf\r\n \r\n", "has no prompts"),
        (
            "a fox\r\n\r\ncafé au lait".encode("cp1252"),
            "Line 3 of list.txt is not Unicode text. Save it as UTF-8",
        ),
        ("a fox\na cat".encode("utf-16")[:-1], "Line 2 of list.txt is not Unicode"),
        (b"a fox\n" + "a cat\n".encode("utf-16-le"), "is not plain text"),
        (None, "Cannot read list.txt"),
    ],
)
def test_a_file_that_is_no_list_is_refused(data, words, run):
    if data is not None:
        Path("list.txt").write_bytes(data)
    assert words in run("--prompts", "list.txt", "--out", "out", status=2)
    assert not Path("out").exists()


def test_a_name_has_only_letters_that_the_file_system_can_hold(monkeypatch):
    assert stem_for("Blue, café 狐") == "blue-café-狐"
    monkeypatch.setattr("sys.getfilesystemencoding", lambda: "ascii")
    assert (stem_for("Blue, café 狐"), stem_for("狐")) == ("blue-caf", "untitled")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--compare",), "does not go with --prompts"),
        (("--out", "one.png"), "A list needs a folder"),
        (("--out", "list.txt"), "Cannot write to list.txt"),
        (("--size", 100), "multiples of 8"),
        (("--backend", "none"), "none"),
    ],
)
def test_a_mistake_in_the_flags_leaves_nothing(flags, words, draw):
    assert words in draw(*flags, status=2)
    assert [path.name for path in Path().iterdir()] == ["list.txt"]


@pytest.mark.slow
def test_each_line_is_the_picture_of_diffusers_and_a_second_run_loads_nothing(draw, monkeypatch):
    answer = draw(text=f"{LIST}a red fox")
    assert list(files()) == [*NAMES, "00005-a-red-fox-2.png"]
    wanted = [(1, "a red fox", 5), (3, "blue, café", 5), (4, "a cat", 5), (5, "a red fox", 6)]
    assert [(x["line"], x["prompt"], x["seed"]) for x in answer["results"]] == wanted
    for result in answer["results"]:
        assert_on_engines(result, by_diffusers(small.sd(), result["seed"], prompt=result["prompt"]))

    before = files()
    monkeypatch.setattr(list_worker, "AcceleratedPipeline", None)
    again = draw(text=f"{LIST}a red fox")
    assert (again["results"], files()) == ([], before)
    assert again["skipped"] == [{"path": x["path"], "line": x["line"]} for x in answer["results"]]


@pytest.mark.slow
def test_a_stopped_list_goes_on_and_ends_with_the_same_pictures(draw, monkeypatch):
    draw("--out", "whole")
    move = list_folder.move

    def stop_at_line_3(draft, path):
        if path.name == NAMES[1]:
            raise KeyboardInterrupt
        move(draft, path)

    with monkeypatch.context() as killed:  # a killed process leaves its draft
        killed.setattr(list_folder, "move", stop_at_line_3)
        killed.setattr(list_folder, "erase", lambda _: None)
        draw(status=130)
    assert list(files()) == [".00003.png.part", NAMES[0]]
    answer = draw()
    assert (lines_of(answer["skipped"]), lines_of(answer["results"])) == ([1], [3, 4])
    assert list(files()) == NAMES
    assert all((pixels(f"out/{name}") == pixels(f"whole/{name}")).all() for name in NAMES)


@pytest.mark.slow
def test_a_damaged_picture_is_drawn_again_and_another_programs_is_kept(draw):
    draw()
    before = files()
    Path("out", NAMES[0]).write_bytes(before[NAMES[0]][:-100])
    Path("out", NAMES[1]).write_bytes(b"")
    Image.new("RGB", (8, 8)).save(Path("out", NAMES[2]))
    Path("out/00009-notes.png").write_bytes(b"not ours")
    kept = {name: data for name, data in files().items() if name not in NAMES[:2]}
    assert lines_of(draw()["results"]) == [1, 3, 4]
    redrawn = {name: before[name] for name in NAMES[:2]} | {"00004-a-cat-2.png": before[NAMES[2]]}
    assert files() == kept | redrawn
    assert draw()["results"] == []


@pytest.mark.slow
def test_after_an_edit_only_new_prompts_are_drawn_even_with_random_seeds(draw, caplog):
    draw(seed=())
    fox, blue, cat = files().values()
    answer = draw(text="a dog\na red fox\nblue; café\na cat", seed=())
    assert [x["prompt"] for x in answer["results"]] == ["a dog", "blue; café"]
    after = files()
    assert after.pop("00001-a-dog.png") != after.pop("00003-blue-café-2.png") != blue
    assert after == {"00002-a-red-fox.png": fox, NAMES[1]: blue, NAMES[2]: cat}
    assert "no line asks for are left as they are: 1" in caplog.text
    more = draw("--count", 2, text="a dog", seed=())
    assert [Path(x["path"]).name for x in more["results"]] == ["00001-a-dog-2.png"]


@pytest.mark.slow
def test_other_settings_are_refused_and_change_nothing(draw, folder):
    model = shutil.copytree(folder, Path(folder.name))
    save_file(lora(small.sd, 1, ["unet"]), "ink.safetensors")
    draw("--lora", "ink.safetensors", text="a red fox")
    before = files()

    def refusal(*flags, lora="ink.safetensors", **options):
        return draw("--lora", lora, *flags, text=f"a dog\n{LIST}", status=2, **options)

    assert "with --steps 2, and this run has --steps 3. Use the same settings" in refusal("--steps", 3)
    assert "with --seed 5, and this run has no --seed" in refusal(seed=())
    assert "this run has --step-cache fast" in refusal("--step-cache", "fast")
    assert "this run has --lora ink:0.5" in refusal(lora="ink.safetensors:0.5")
    assert draw("--lora", "ink.safetensors", text="a red fox", model=model)["results"] == []
    weights = model / "unet/diffusion_pytorch_model.safetensors"
    save_file({name: x + torch.tensor(1e-3) for name, x in load_file(weights).items()}, weights)
    assert "this run has MODEL my model [" in refusal(model=model)
    save_file(lora(small.sd, 2, ["unet"]), "ink.safetensors")
    assert "this run has --lora ink:1 [" in refusal()
    assert files() == before


@pytest.mark.slow
def test_a_failure_names_its_line_and_keeps_the_earlier_pictures(draw, monkeypatch):
    generate = AcceleratedPipeline.generate

    def failing(self, params, progress):
        if params.prompt == "a cat":
            raise EngineError("The image came out as NaN.")
        return generate(self, params, progress)

    monkeypatch.setattr(AcceleratedPipeline, "generate", failing)
    assert "Stopped at line 4. The image came out as NaN." in draw(status=2)
    assert list(files()) == NAMES[:2]


@pytest.mark.slow
def test_a_list_of_videos_goes_on_too(draw, video_folder):
    pytest.importorskip("av")
    flags, options = ("--size", "64x32", "--frames", 9), {"text": "a red fox\nblue", "model": video_folder}
    draw(*flags, **options)
    second = Path("out/00002-blue.mp4")
    second.write_bytes(second.read_bytes()[: second.stat().st_size // 2])
    answer = draw(*flags, **options)
    assert (lines_of(answer["skipped"]), lines_of(answer["results"])) == ([1], [2])
    assert list(files()) == ["00001-a-red-fox.mp4", second.name]
