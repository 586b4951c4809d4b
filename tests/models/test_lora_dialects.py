"""LoRAs whose names or first layer differ from the model's, against diffusers' own loader."""

import copy

import diffusers
import pytest
import torch

from sd_engines import EngineError
from sd_engines._apps.generate.loras import merge_loras
from sd_engines._models.loading import read_model
from sd_engines._models.lora import with_loras
from sd_engines._models.lora.files import open_lora
from tests.apps.generate.test_loras import family_of
from tests.hosts.diffusers import small
from tests.models.families.cases import CASES
from tests.support import dits
from tests.support.flux_files import original_tensors, with_full_heads

WIDTH, RANK = 128, 2


def factors(names, outputs, inputs):
    return dict(zip(names, (torch.randn(outputs, RANK), torch.randn(RANK, inputs)), strict=True))


def assert_merged_as_by_diffusers(pipe, lora, caplog):
    theirs, before = copy.deepcopy(pipe), copy.deepcopy(original_tensors(pipe.transformer.state_dict()))
    theirs.load_lora_weights(dict(lora))
    theirs.fuse_lora(lora_scale=0.5)
    theirs.unload_lora_weights()
    expected = original_tensors(theirs.transformer.state_dict())
    assert sum(not torch.equal(x, expected[name]) for name, x in before.items()) == len(lora) // 2

    caplog.clear()
    merged = with_loras(read_model(before), [(lora, 0.5)])
    torch.testing.assert_close(dict(merged.weights), dict(read_model(expected).weights))
    merge_loras(pipe, family_of(pipe), [open_lora(lora, 0.5)])
    torch.testing.assert_close(original_tensors(pipe.transformer.state_dict()), expected)
    assert not caplog.text


@pytest.mark.slow
def test_xlabs_loras_for_flux(caplog):
    layers = {f"double_blocks.0.processor.qkv_lora{side}": (3 * WIDTH, WIDTH) for side in "12"}
    layers |= {f"double_blocks.0.processor.proj_lora{side}": (WIDTH, WIDTH) for side in "12"}
    layers["single_blocks.1.processor.qkv_lora"] = 3 * WIDTH, WIDTH
    layers["single_blocks.1.processor.proj_lora"] = WIDTH, 5 * WIDTH
    lora = {}
    for layer, shape in layers.items():
        lora |= factors((f"{layer}.up.weight", f"{layer}.down.weight"), *shape)
    assert_merged_as_by_diffusers(small.flux(transformer=with_full_heads(1)), lora, caplog)


@pytest.mark.slow
def test_a_lora_for_flux_dev_changes_only_the_latents_inputs_of_fill(caplog):
    pipe = small.flux(diffusers.FluxFillPipeline, with_full_heads(1, in_channels=288, out_channels=16))
    names = [f"transformer.x_embedder.lora_{x}.weight" for x in "BA"]
    assert_merged_as_by_diffusers(pipe, factors(names, WIDTH, 16), caplog)
    with pytest.raises(EngineError, match="does not fit"):
        merge_loras(pipe, family_of(pipe), [open_lora(factors(names, WIDTH, 32), 1)])


def test_wan_funs_loras_have_two_underscores():
    tensors = dits.wan_file(dits.wan(num_layers=1, **dits.FULL_HEADS["wan"]))
    lora = factors([f"lora_unet__blocks_0_cross_attn_k.lora_{x}.weight" for x in ("up", "down")], 256, 256)
    merged = with_loras(read_model(tensors), [(lora, 1)]).weights["blocks.0.attn2.to_k.weight"]
    torch.testing.assert_close(merged, tensors["blocks.0.cross_attn.k.weight"] + torch.mm(*lora.values()))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["z-image", "anima", "wan", "flux dev", "flux2 klein", "sd3.5", "ltx"])
def test_a_lora_may_change_every_linear_layer(name, tmp_path):
    module = CASES[name].build()
    module.save_pretrained(tmp_path / "plain")
    layers = {name: x for name, x in module.named_modules() if isinstance(x, torch.nn.Linear)}
    lora = {}
    for layer_name, layer in layers.items():
        up, down = (f"transformer.{layer_name}.lora_{x}.weight" for x in "BA")
        lora |= factors((up, down), *layer.weight.shape)
        layer.weight = torch.nn.Parameter(layer.weight + lora[up] @ lora[down], requires_grad=False)
    module.save_pretrained(tmp_path / "merged")
    merged = with_loras(read_model(tmp_path / "plain"), [(lora, 1)])
    torch.testing.assert_close(dict(merged.weights), dict(read_model(tmp_path / "merged").weights))
