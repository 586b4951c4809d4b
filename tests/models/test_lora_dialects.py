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


@pytest.mark.parametrize(
    ("version", "layer", "family"),
    [
        (2, "double_blocks.0.processor.proj_lora1.{}.weight", "Flux.1"),
        (2, "lora_unet_double_blocks_18_img_attn_proj.lora_{}.weight", "Flux.1"),
        (2, "lora_unet_double_blocks_0_img_mod_lin.lora_{}.weight", "Flux.1"),
        (2, "transformer.single_transformer_blocks.0.attn.to_q.lora.{}.weight", "Flux.1"),
        (2, "transformer.transformer_blocks.0.ff.net.2.lora.{}.weight", "Flux.1"),
        (1, "transformer.single_transformer_blocks.0.attn.to_qkv_mlp_proj.lora.{}.weight", "Flux.2"),
        (1, "transformer.transformer_blocks.59.attn.to_q.lora.{}.weight", "a larger model"),
    ],
)
def test_a_lora_whose_attention_layers_fit_may_be_for_another_family(version, layer, family):
    model = read_model(original_tensors(with_full_heads(version).state_dict()))
    shared = "lora_unet_double_blocks_0_txt_attn_proj.lora_{}.weight"
    fitting, telling = (factors(map(x.format, ("up", "down")), WIDTH, WIDTH) for x in (shared, layer))
    assert with_loras(model, [(fitting, 1)]) is not model
    with pytest.raises(EngineError, match=f"is for {family}.* and the model is Flux.{version}"):
        with_loras(model, [(fitting | telling, 1)])


@pytest.mark.parametrize("version", [1, 2])
def test_a_lora_may_change_every_layer_of_a_flux_file(version, caplog):
    tensors, lora = original_tensors(with_full_heads(version).state_dict()), {}
    for name, x in tensors.items():
        if x.ndim == 2 and "final_layer" not in name:
            layer = "lora_unet_" + name.removesuffix(".weight").replace(".", "_")
            lora |= factors((f"{layer}.lora_up.weight", f"{layer}.lora_down.weight"), *x.shape)
    with_loras(read_model(tensors), [(lora, 1)])
    assert not caplog.text


@pytest.mark.parametrize(("trained_on", "used_on"), [(16, 36), (36, 16), (36, 36)])
def test_low_rank_factors_of_wans_first_layer_need_the_same_inputs(trained_on, used_on, caplog):
    tensors = dits.wan_file(dits.wan(num_layers=1, in_channels=used_on, **dits.FULL_HEADS["wan"]))
    block = factors([f"lora_unet__blocks_0_cross_attn_k.lora_{x}.weight" for x in ("up", "down")], 256, 256)
    up, down = torch.randn(256, RANK, 1, 1, 1), torch.randn(RANK, trained_on, 1, 2, 2)
    first = {"lora_up.weight": up, "lora_down.weight": down, "alpha": torch.tensor(float(RANK))}
    lora = block | {f"lora_unet__patch_embedding.{name}": x for name, x in first.items()}
    merged = with_loras(read_model(tensors), [(lora, 1)]).weights
    change = torch.tensordot(up.flatten(1), down, 1) if trained_on == used_on else 0
    torch.testing.assert_close(merged["patch_embedding.weight"], tensors["patch_embedding.weight"] + change)
    expected = tensors["blocks.0.cross_attn.k.weight"] + torch.mm(*block.values())
    torch.testing.assert_close(merged["blocks.0.attn2.to_k.weight"], expected)
    assert ("3 tensors that match no layer" in caplog.text) == (trained_on != used_on)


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
