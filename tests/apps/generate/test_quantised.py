"""`generate` and `bench` with 8-bit files, against diffusers on what comfy-kitchen dequantises them to."""

import json
from pathlib import Path

import pytest
import torch
from diffusers.loaders.single_file_utils import convert_sd3_transformer_checkpoint_to_diffusers
from safetensors.torch import load_file, save_file

from sd_engines._apps.bench.simulated_host import SimulatedHost
from sd_engines._apps.cli import main
from sd_engines._apps.generate import loading, pipeline
from sd_engines._graphs.device_weights import DeviceWeights
from sd_engines._models.loading import read_model
from sd_engines._models.loading.quantised_modules import quantised_module
from sd_engines._runtime.reference import library_module, library_reference
from sd_engines._store.store import Store
from tests.apps.generate.reference import QUICK, by_diffusers
from tests.hosts.diffusers import small
from tests.support import checkpoints, dits, models, quantised
from tests.support.flux_files import original_tensors, with_full_heads

pytestmark = pytest.mark.slow

CPU = torch.device("cpu")
SIZE = {"width": 64, "height": 32}
FLAGS = ("--config", "base", *QUICK, "--size", "64x32", "--json")


def flux_file(model):
    return original_tensors(model.state_dict())


FAMILIES = {
    "flux": (lambda: with_full_heads(1), flux_file),
    "flux2": (lambda: with_full_heads(2), flux_file),
    "z_image": (lambda: dits.z_image(n_layers=1, **dits.FULL_HEADS["z_image"]), dits.z_image_file),
    "anima": (lambda: dits.anima(num_layers=1, **dits.FULL_HEADS["anima"]), dits.anima_file),
    "wan": (lambda: dits.wan(num_layers=1, **dits.FULL_HEADS["wan"]), dits.wan_file),
}


def in_8_bits(tensors, form):
    """Quantises every matrix that the form can hold. Returns the file's tensors, and what they stand for."""
    from comfy_kitchen.tensor import QuantizedTensor

    file, floats = dict(tensors), dict(tensors)
    for name, x in tensors.items():
        if form == "plain fp8":
            file[name] = x.to(torch.float8_e4m3fn)
            floats[name] = file[name].float()
        elif x.ndim == 2 and name.endswith(".weight") and (form == "fp8" or x.shape[1] % 64 == 0):
            layout, options = quantised.LAYOUTS[form]
            weight = QuantizedTensor.from_float(x, layout, **options)
            settings = {"format": "float8_e4m3fn" if form == "fp8" else "int8_tensorwise", **options}
            file |= {name: weight._qdata.contiguous(), f"{name}_scale": weight._params.scale}
            file[f"{name.removesuffix('weight')}comfy_quant"] = quantised.as_json(settings)
            floats[name] = weight.dequantize()
    return file, floats


def saved(name, form):
    """Saves a pipeline and a quantised file. Returns the pipeline, with the file's weights in floats."""
    build, to_file = FAMILIES[name]
    pipe = getattr(small, name)(transformer=(model := build()))
    pipe.save_pretrained("base")
    file, floats = in_8_bits(to_file(model), form)
    save_file(file, "model.safetensors")
    model.load_state_dict(library_module(read_model(floats), CPU, torch.float32).state_dict())
    return pipe


@pytest.fixture
def drawn(run, monkeypatch):
    """Runs the command, and checks that an engine read all the 8-bit weights in the module's own memory."""
    seen, read, call_pipeline, tensors = [], {}, pipeline.call_pipeline, DeviceWeights.tensors

    def calling(pipe, *arguments):
        seen.append((pipe.transformer, call_pipeline(pipe, *arguments)))
        return seen[-1][1]

    def reading(self):
        given = tensors(self)
        read.update({x.data_ptr(): x for x in given.values() if x.element_size() == 1})
        return given

    monkeypatch.setattr(pipeline, "call_pipeline", calling)
    monkeypatch.setattr(pipeline, "require_extra", lambda *_: None)
    monkeypatch.setattr(DeviceWeights, "tensors", reading)

    def drawn(*arguments):
        read.clear()
        printed = run("model.safetensors", *FLAGS, *arguments)
        denoiser, (module, pixels) = printed["results"][0]["parts"]["denoiser"], seen[-1]
        assert denoiser["engines"]
        assert not denoiser["fallbacks"]
        in_file = load_file("model.safetensors").items()
        size_bytes = sum(x.nbytes for name, x in in_file if x.element_size() == 1 and is_matrix(name, x))
        held = [x for x in module.parameters() if x.element_size() == 1]
        assert sum(x.nbytes for x in held) == sum(x.nbytes for x in read.values()) == size_bytes
        assert {x.untyped_storage().data_ptr() for x in read.values()} == {x.data_ptr() for x in held}
        assert sum(x.nbytes for x in module.parameters() if x.ndim > 1) < 1.2 * size_bytes
        drawn.module = module
        return 255 * pixels, printed

    return drawn


def is_matrix(name, x):
    return x.ndim == 2 and name.endswith(".weight")


def engines_of(printed):
    return printed["results"][0]["parts"]["denoiser"]["engines"]


@pytest.mark.parametrize(("name", "form"), [*((name, "fp8") for name in FAMILIES), ("flux", "plain fp8")])
def test_fp8_stays_in_8_bits_and_is_exact(name, form, drawn):
    pipe, frames = saved(name, form), {"num_frames": 5} if name == "wan" else {}
    pixels, _ = drawn(*(["--frames", 5] if frames else []))
    assert small.distance(pixels, by_diffusers(pipe, **SIZE, **frames)) < 0.1


def test_int8_runs_in_int8_or_exactly_and_on_the_engine_that_export_makes(drawn, capsys, shared_store):
    expected = by_diffusers(saved("flux", "convrot-64"), **SIZE)
    assert main(["export", "model.safetensors", "--device", "cpu", "--store", str(shared_store), "--json",
                 "--backend", "ort", "--width", "64", "--height", "32"]) == 0  # fmt: skip
    exported = json.loads(capsys.readouterr().out)["id"]
    pixels, printed = drawn()
    assert "Engine precision: int8" in printed["results"][0]["parameters"]
    assert engines_of(printed) == [exported]
    assert 0.1 < small.distance(pixels, expected) < 10
    pixels, printed = drawn("--precision", "fp32", "--compare")
    assert max(small.distance(pixels, expected), printed["comparison"]["difference"]) < 0.1
    assert Store(shared_store).get(engines_of(printed)[0]).check.error < 1e-4


@pytest.mark.parametrize("form", ["fp8", "convrot-64"])
def test_loras_keep_the_weights_in_8_bits_and_need_no_export(form, drawn):
    pipe, noise = saved("flux", form), torch.Generator().manual_seed(0)
    before, without = drawn("--precision", "fp32")
    layer, attention = "lora_unet_double_blocks_0_img_attn_qkv", pipe.transformer.transformer_blocks[0].attn
    for file in ("a.safetensors", "b.safetensors"):
        up, down = torch.randn(384, 2, generator=noise), torch.randn(2, 128, generator=noise) / 16
        save_file({f"{layer}.lora_up.weight": up, f"{layer}.lora_down.weight": down}, file)
        for part, rows in zip("qkv", up.chunk(3), strict=True):
            getattr(attention, f"to_{part}").weight += 0.5 * rows @ down
    stored = Path("model.safetensors").read_bytes()
    pixels, printed = drawn(
        "--precision", "fp32", "--lora", "a.safetensors:0.5", "--lora", "b.safetensors:0.5"
    )
    for part in ("to_q", "to_k", "to_v"):
        merged = drawn.module.transformer_blocks[0].attn.get_submodule(part).quantised.dequantised()
        exact = attention.get_submodule(part).weight
        assert quantised.rms(merged, exact) < 1 / 16  # which is the least step of fp8, as a share of a value
        exact.copy_(merged)
    expected = by_diffusers(pipe, **SIZE)
    assert small.distance(pixels, expected) < 0.01 * small.distance(before, expected)
    assert engines_of(printed) == engines_of(without)
    assert Path("model.safetensors").read_bytes() == stored


def test_sd3_beside_its_vae_is_not_dequantised_even_in_a_temporary_file(drawn, monkeypatch):
    (pipe := small.sd3()).save_pretrained("base")
    file, floats = in_8_bits(checkpoints.sd3("3"), "fp8")
    save_file(file | checkpoints.vae(pipe.vae), "model.safetensors")
    pipe.transformer.load_state_dict(convert_sd3_transformer_checkpoint_to_diffusers(floats))
    copied = {}
    monkeypatch.setattr(loading, "save_file", lambda x, *rest: copied.update(x) or save_file(x, *rest))
    assert small.distance(drawn()[0], by_diffusers(pipe, **SIZE)) < 0.1
    assert not any(copied[name].numel() for name, x in file.items() if is_matrix(name, x))


@pytest.mark.parametrize("name", FAMILIES)
def test_pytorch_runs_such_a_module_in_bf16_as_on_a_gpu(name):
    build, to_file = FAMILIES[name]
    model, in_floats = map(read_model, in_8_bits(to_file(build()), "fp8"))
    architecture = model.architecture
    call = architecture.example(architecture.limits.call_shape(1, 2, 2)._replace(context_length=7), CPU)
    ours = library_reference(architecture, quantised_module(model, CPU, torch.bfloat16))
    theirs = library_reference(architecture, library_module(in_floats, CPU, torch.bfloat16))
    assert ours.dtype == torch.bfloat16
    torch.testing.assert_close(ours.run(call), theirs.run(call))


@pytest.mark.parametrize(("form", "contender"), [("fp8", "ort"), ("convrot-64", "ort-int8")])
def test_bench_gives_engines_the_weights_as_they_come(form, contender, tmp_path, capsys):
    file, floats = in_8_bits(flux_file(with_full_heads(1)), form)
    save_file(file, path := tmp_path / "model.safetensors")
    model = read_model(path)
    host = SimulatedHost(model, CPU, "ort", None)
    weights, held = host.binding.model.weights, {x.data_ptr() for x in host.reference.module.parameters()}
    assert weights.storages == model.weights.storages
    assert {weights.stored(name).values.untyped_storage().data_ptr() for name in weights.storages} <= held
    call = model.architecture.example(
        model.architecture.limits.call_shape(1, 2, 2)._replace(context_length=7), CPU
    )
    theirs = library_reference(model.architecture, library_module(read_model(floats), CPU, torch.float32))
    assert models.error(*host.reference.run(call), *theirs.run(call)) < 1e-5

    flags = ["--size", "64", "--device", "cpu", "--rounds", "1", "--contenders", contender, "--json"]
    assert main(["bench", str(path), *flags]) == 0
    assert json.loads(capsys.readouterr().out)["weight_bytes"] < 1.05 * path.stat().st_size
