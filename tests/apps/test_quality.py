"""What the speed modes do to the built-in model's pictures. `bench --quality 32` has the full figures."""

import json

import pytest
from PIL import Image

from sd_engines._apps.bench import samplers
from sd_engines._apps.cli import main


@pytest.mark.slow
def test_every_mode_stays_near_the_exact_picture_and_follows_the_prompt(tmp_path, capsys):
    flags = ["--no-samplers", "--device", "cpu", "--out", str(tmp_path), "--json"]
    assert main(["bench", "--quality", "4", *flags]) == 0
    result = json.loads(capsys.readouterr().out)
    modes = {each["title"]: each for each in result["modes"]}
    assert result["modes"][0]["psnr"] is None
    for title, least in {"balanced": 30, "fast": 25, "INT8": 30, "INT8 + fast": 25}.items():
        assert least <= modes[title]["psnr"] < 60
        assert modes[title]["followed"] >= 3
    assert result["samplers"] == []
    assert Image.open(result["path"]).width > 7 * 128


@pytest.mark.slow
def test_each_cache_beats_the_plain_steps_that_its_time_would_buy(tmp_path, capsys, monkeypatch):
    """Two of the table's eight rows, on few images."""
    monkeypatch.setattr(samplers, "SAMPLERS", samplers.SAMPLERS[2:3])
    assert main(["bench", "--quality", "2", "--device", "cpu", "--out", str(tmp_path), "--json"]) == 0
    usual, strong = json.loads(capsys.readouterr().out)["samplers"]
    assert (usual["sampler"], usual["guidance"], strong["guidance"]) == ("PNDM", 3, 7.5)
    psnr = usual["psnr"]
    assert list(psnr) == ["balanced", "exact, 12 steps", "fast", "exact, 10 steps"]
    assert 60 > psnr["balanced"] > psnr["exact, 12 steps"]
    assert 60 > psnr["fast"] > psnr["exact, 10 steps"]
    assert strong["psnr"] != psnr


def test_the_timing_flags_and_the_quality_flags_do_not_mix(capsys):
    assert main(["bench", "--quality", "1", "--controlnet"]) == main(["bench", "--prompt", "a fox"]) == 2
    assert capsys.readouterr().err.count("--quality") == 2
