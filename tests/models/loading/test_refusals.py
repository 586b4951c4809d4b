"""Each kind of bad file has its own message, ends with status 2, and leaves nothing behind."""

import json
import pickle
import zipfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import save

from sd_engines import EngineError
from sd_engines._weights import validation
from sd_engines._weights.files import open_file
from tests.support import checkpoints, models, parts

ONE = torch.ones(1)
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:6ce0\nsize 4265146304\n"


def pickled(content, **options):
    return checkpoints.save_as_trained(content, Path("model"), **options).read_bytes()


def zipped(entries):
    with zipfile.ZipFile("model", "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in entries.items():
            archive.writestr(name, data)
    return Path("model").read_bytes()


def with_header(header):
    return len(text := json.dumps(header).encode()).to_bytes(8, "little") + text


def whole_module(_tensors):
    torch.save(torch.nn.Linear(1, 1), "model")
    return Path("model").read_bytes()


EMPTY_TENSOR = {"dtype": "F32", "shape": [0], "data_offsets": [0, 0]}
FILES = {
    "is empty": lambda x: b"",
    "nothing but zeros": lambda x: bytes(10_000),
    "is a saved web page": lambda x: b"\xef\xbb\xbf\n<!DOCTYPE html><html>",
    "is a Git LFS pointer": lambda x: POINTER,
    "a server's error message": lambda x: b'{"error":"Unauthorized"}',
    "a GGUF file": lambda x: b"GGUF\x03\0\0\0",
    "neither a safetensors file nor a PyTorch checkpoint": lambda x: pickle.dumps(checkpoints.Callback()),
    "is cut short: it has 500,000 of its": lambda x: save(x)[:500_000],
    "after 100 bytes, within its header": lambda x: save(x)[:100],
    "before its table of contents": lambda x: pickled(x)[:500_000],
    "within a tensor": lambda x: pickled(x, _use_new_zipfile_serialization=False)[:500_000],
    "is damaged": lambda x: save(x) + b"more",
    "is a zip archive": lambda x: zipped({"models/model.safetensors": save(x)}),
    "a whole pickled model": whole_module,
    "is a LoRA, not a checkpoint": lambda x: save({"lora_unet_conv_in.lora_down.weight": ONE}),
    "is a VAE, not a checkpoint": lambda x: save(parts.vae().state_dict()),
    "is an embedding": lambda x: save({"emb_params": ONE}),
    "is a text encoder": lambda x: save({"text_model.final_layer_norm.bias": ONE}),
    "is a relative of Flux": lambda x: save({"double_blocks.0.img_attn.qkv.weight": ONE}),
    "Unknown architecture": lambda x: save({"body.0.rdb1.conv1.weight": ONE}),
    "over 67,108,864 bytes of header": lambda x: (2**40).to_bytes(8, "little") + b"{}",
    "67,108,864 bytes of header": lambda x: zipped(
        {"archive/data.pkl": bytes(validation.MAX_HEADER_BYTES + 1)}
    ),
    "over 50,000 tensors": lambda x: with_header(
        dict.fromkeys(range(validation.MAX_TENSORS + 1), EMPTY_TENSOR)
    ),
}


@pytest.mark.parametrize("words", FILES)
def test_a_bad_file(words, tensors, run):
    Path("model").write_bytes(FILES[words](tensors))
    for command in ("inspect", "export"):
        assert words in run(command, "model", status=2)


def test_what_is_not_there(run):
    Path("models").mkdir()
    assert "has no config.json" in run("export", "models", status=2)
    for name in ("missing.safetensors", "models/typo", "x" * 300):
        assert "Check the path" in run("export", name, status=2)


def test_a_flipped_bit_in_a_ckpt_is_noticed_when_it_is_read(tmp_path):
    path = checkpoints.save_as_trained({"x": torch.full([100], 0x55, dtype=torch.uint8)}, tmp_path / "model")
    path.write_bytes(path.read_bytes().replace(b"\x55" * 100, b"\x54" + b"\x55" * 99))
    with pytest.raises(EngineError, match=r"is damaged \(Bad CRC"):
        open_file(path)["x"]


def first_shard(index, places):
    return index.with_name(next(iter(places.values())))


def moved_to(place):
    return lambda index, places: places.update({"conv_in.bias": place})


def configured(**options):
    config = json.dumps({"_class_name": "LTXVideoTransformer3DModel", **options})
    return lambda index, _: index.with_name("config.json").write_text(config)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda *x: first_shard(*x).unlink(), "safetensors is missing"),
        (lambda *x: first_shard(*x).write_bytes(POINTER), "safetensors is a Git LFS pointer"),
        (lambda index, _: index.rename(index.with_name("other")), "no index of them"),
        (lambda index, _: index.with_name("config.json").write_text("<html>"), "json is a saved web page"),
        (lambda index, _: index.with_name("config.json").write_text("[" * 10**6), "Cannot read the config"),
        (lambda index, _: index.with_name("config.json").write_text(" " * 10**7), "over 8,388,608 bytes"),
        *(
            (moved_to(x), "outside its folder")
            for x in ("../x", "a\\..\\..\\x", "/x", "C:x", "\\\\a\\b", "", ".. /x")
        ),
        (moved_to("a\0b"), "is missing"),
        (moved_to(7), "does not name a file for each"),
        (lambda _, places: places.update(extra=places["conv_in.bias"]), "which lacks it"),
        (lambda _, places: places.pop("conv_in.bias"), "holds conv_in.bias, which"),
        (configured(num_layers="x"), "does not describe"),
        (configured(num_layers=10**9), "over 50,000 tensors"),
    ],
)
def test_a_spoiled_folder(spoil, words, run):
    models.shared().save_pretrained("model", max_shard_size="200KB")
    (index,) = Path("model").glob("*.index.json")
    places = json.loads(index.read_text())["weight_map"]
    spoil(index, places)
    if index.exists():
        index.write_text(json.dumps({"weight_map": places}))
    assert words in run("export", "model", status=2)


@pytest.mark.parametrize(("flag", "limit"), [("--batch", 1024), ("--width", 16_384), ("--tokens", 75_000)])
def test_a_profile_past_its_limit(flag, limit, run):
    models.save_checkpoint(models.shared(), "model")
    assert f"and {limit}" in run("export", "model", flag, limit + 8, status=2)
