"""Flux from single files and LoRA files, and the call that hosts make without diffusers."""

import copy
import json

import pytest
import torch
from diffusers.loaders import single_file_utils
from safetensors.torch import save_file

import sd_engines
from sd_engines import EngineError
from sd_engines._apps.cli import main
from sd_engines._models import flux
from sd_engines._models.loading import read_model
from sd_engines._models.lora import with_loras
from sd_engines._models.registry import ARCHITECTURES
from sd_engines._weights.lazy import Weights
from tests.models.families.cases import flux_arguments
from tests.support import parts
from tests.support.flux_files import original_tensors, with_full_heads

VERSIONS = pytest.mark.parametrize("version", [1, 2])


def assert_holds(model, expected, **tolerances):
    found = model.architecture.to_library(model.weights)
    torch.testing.assert_close(found, dict(expected), **tolerances or {"atol": 0, "rtol": 0})


@pytest.mark.parametrize(
    ("layout", "convert"), [("flux1-short", "flux"), ("flux2-klein-4b-short", "flux2")], ids=["1", "2"]
)
def test_the_tests_names_are_those_that_diffusers_converts(layout, convert):
    """Its converter knows only the released width, and looks only at rows."""
    model, convert = (
        ARCHITECTURES[layout],
        getattr(single_file_utils, f"convert_{convert}_transformer_checkpoint_to_diffusers"),
    )
    tensors = model.to_library({name: torch.randn(shape[0]) for name, shape in model.weight_shapes.items()})
    torch.testing.assert_close(convert(original_tensors(tensors)), tensors, atol=0, rtol=0)


@VERSIONS
@pytest.mark.parametrize(("prefix", "norm"), [("", "scale"), ("model.diffusion_model.", "weight")])
def test_a_single_file_is_read_in_place_and_shares_its_folders_engines(version, prefix, norm, tmp_path):
    module = with_full_heads(version)
    module.save_pretrained(tmp_path)
    tensors = original_tensors(module.state_dict())
    tensors = {prefix + name.replace("_norm.scale", f"_norm.{norm}"): x for name, x in tensors.items()}
    model = read_model(tensors)
    assert model.architecture == read_model(tmp_path).architecture
    assert_holds(model, module.state_dict())
    storages = {x.untyped_storage().data_ptr() for x in tensors.values()}
    assert {x.untyped_storage().data_ptr() for x in model.weights.values()} == storages


def test_the_layouts_have_the_released_sizes():
    counts = {
        name: ARCHITECTURES[name].parameter_count for name in ("flux1", "flux2-klein-4b", "flux2-klein-9b")
    }
    assert [round(count / 1e9, 1) for count in counts.values()] == [11.9, 3.9, 9.1]


@VERSIONS
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x.pop("single_blocks.1.linear1.weight"), "missing .*single_blocks.1.linear1.weight"),
        (lambda x: x.pop("img_in.weight"), "missing or misshapen"),
        (lambda x: x.update({"txt_norm.scale": torch.ones(3)}), "unexpected .*txt_norm.scale"),
        (
            lambda x: x.update({"single_blocks.0.linear1.weight": torch.ones(7, 128)}),
            "single_blocks.0.linear1",
        ),
    ],
)
def test_a_damaged_file_is_refused(version, change, message):
    change(tensors := original_tensors(with_full_heads(version).state_dict()))
    with pytest.raises(EngineError, match=message):
        read_model(tensors)


def test_other_heads_need_their_rope_axes():
    weights = Weights.of(original_tensors(parts.flux().state_dict()))
    with pytest.raises(EngineError, match="heads have 16 channels"):
        flux.read_checkpoint(weights)
    assert flux.read_checkpoint(weights, flux.Flux(rope_widths=(4, 6, 6))).architecture.heads == 2


@VERSIONS
@pytest.mark.parametrize("naming", ["kohya", "comfy", "diffusers", "onetrainer", "lokr"])
def test_a_lora_file_changes_every_layer_that_it_names(version, naming, caplog):
    module, is_original = with_full_heads(version), naming in ("kohya", "comfy", "lokr")
    tensors, lora = original_tensors(module.state_dict()), {}
    changed = copy.deepcopy(tensors if is_original else module.state_dict())
    torch.manual_seed(0)
    for name, weight in changed.items():
        if weight.ndim == 2:
            layer, (rows, columns) = name.removesuffix(".weight"), weight.shape
            up, down, flat = torch.randn(rows, 2), torch.randn(2, columns), layer.replace(".", "_")
            if naming == "lokr":
                left, right = torch.randn(2, 2), torch.randn(rows // 2, columns // 2)
                lora |= {f"lycoris_{flat}.lokr_w1": left, f"lycoris_{flat}.lokr_w2": right}
            elif naming in ("kohya", "onetrainer"):
                key = f"lora_{'unet' if is_original else 'transformer'}_{flat}"
                lora |= {f"{key}.lora_up.weight": 2 * up, f"{key}.lora_down.weight": down}
                lora[f"{key}.alpha"] = torch.tensor(1.0)
            else:
                key = f"{'diffusion_model' if is_original else 'transformer'}.{layer}"
                lora |= {f"{key}.lora_B.weight": up, f"{key}.lora_A.weight": down}
            weight += 0.5 * (torch.kron(left, right) if naming == "lokr" else up @ down)
    merged = with_loras(read_model(tensors), [(lora, 0.5)])
    found = merged.architecture.to_library(merged.weights)
    torch.testing.assert_close(original_tensors(found) if is_original else found, dict(changed))
    assert not caplog.text


def test_loras_that_cannot_be_split_or_name_a_layer_twice_are_refused():
    model, fused = (
        read_model(original_tensors(with_full_heads(1).state_dict())),
        "double_blocks.0.img_attn.qkv",
    )
    lora = {f"{fused}.lora_B.weight": torch.ones(384, 1), f"{fused}.lora_A.weight": torch.ones(1, 128)}
    with pytest.raises(EngineError, match="DoRA on the columns"):
        with_loras(model, [(lora | {f"{fused}.dora_scale": torch.ones(1, 128)}, 1)])
    part = "transformer_blocks.0.attn.to_k"
    again = {f"{part}.lora_B.weight": torch.ones(128, 1), f"{part}.lora_A.weight": torch.ones(1, 128)}
    with pytest.raises(EngineError, match="one layer twice"):
        with_loras(model, [(lora | again, 1)])


def hosts_call(**changes):
    module = parts.flux()
    model, given = flux.read(Weights.of(module.state_dict()), module.config), flux_arguments(module, 2, 6, 5)
    names = "hidden_states", "img_ids", "encoder_hidden_states", "txt_ids", "timestep", "pooled_projections"
    return model.architecture.call_at(*((given | changes)[name] for name in (*names, "guidance")))


def test_each_row_may_have_its_own_positions():
    ids = torch.rand(2, 6, 3) * 50
    torch.manual_seed(0)
    both = hosts_call(img_ids=ids).rope
    for row in range(2):
        torch.testing.assert_close([x[row] for x in both], [x[0] for x in hosts_call(img_ids=ids[row]).rope])
    assert not torch.equal(*both[0])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"img_ids": torch.zeros(7, 3)}, "image's position ids do not fit its 6 tokens"),
        ({"txt_ids": torch.zeros(5, 4)}, "text's position ids"),
        ({"guidance": None}, "guidance scale is missing"),
        ({"pooled_projections": None}, "pooled prompt is missing"),
        ({"timestep": torch.zeros(3)}, "timestep is of shape"),
    ],
)
def test_a_call_that_does_not_fit_is_refused(change, message):
    with pytest.raises(EngineError, match=message):
        hosts_call(**change)


def test_a_call_is_made_without_reading_a_tensor():
    """Tensors on the meta device have no values to read."""
    with torch.device("meta"):
        ids, context, ones = torch.zeros(4096, 3), torch.zeros(1, 512, 4096), torch.ones(1)
        call = flux.Flux().call_at(
            torch.zeros(1, 4096, 64), ids, context, ids[:512], ones, torch.zeros(1, 768), ones
        )
    assert (call.shape.size, call.rope[0].shape) == ("1024x1024", (1, 4608, 64))


@pytest.mark.slow
@VERSIONS
def test_a_single_file_is_exported_checked_and_inspected(version, store, tmp_path, capsys):
    def run(*arguments):
        assert main([*map(str, arguments), "--json", "--store", str(store.root)]) == 0
        return json.loads(capsys.readouterr().out)

    save_file(original_tensors(with_full_heads(version).state_dict()), path := tmp_path / "flux.safetensors")
    engine = run("export", path, "--height", 48, "--width", 80)
    assert (engine["family"], engine["check"]["passed"]) == (f"Flux.{version}", True)
    assert run("inspect", path)["engines"] == [engine["id"]]
    with pytest.raises(EngineError, match=r"pass it to sd_engines\.accelerate"):
        sd_engines.load_unet(path)
