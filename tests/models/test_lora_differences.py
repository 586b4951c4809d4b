"""LoRA files with full differences, against the same sums made in the tensors of a single file."""

import copy
import math

import pytest
import torch
from safetensors.torch import save_file

from sd_engines import EngineError
from sd_engines._apps.generate.loras import merge_loras
from sd_engines._models.loading import read_model
from sd_engines._models.lora import with_loras
from sd_engines._models.lora.files import open_lora
from tests.apps.generate.test_loras import family_of
from tests.hosts.diffusers import small
from tests.models.test_loras import merge, our_name, pair
from tests.support import dits, models

STRENGTH = 0.5
QUERY = "diffusion_model.blocks.0.self_attn.q"


def wan(**changes):
    return dits.wan(num_layers=1, **dits.FULL_HEADS["wan"], **changes)


def few_step_lora(tensors, table_ending):
    """Returns a LoRA that changes every tensor of a Wan file, and the tensors that merging it should give."""
    noise, lora, expected = torch.Generator().manual_seed(0), {}, {}
    for name, x in tensors.items():
        layer, _, kind = f"diffusion_model.{name}".rpartition(".")
        change = torch.randn(x.shape, generator=noise)
        if x.ndim == 2 and "head" not in name:
            rank = 2 if "ffn" in name else 4
            up, down = change[:, :rank].clone(), change[:rank].clone()
            lora |= {f"{layer}.lora_up.weight": up, f"{layer}.lora_down.weight": down}
            if "attn" in name:  # An alpha scales the product, and not the bias beside it.
                lora[f"{layer}.alpha"] = torch.tensor(1.0)
            change = up @ down / (rank if "attn" in name else 1)
        else:
            lora[layer + {"weight": ".diff", "bias": ".diff_b", "modulation": table_ending}[kind]] = change
        expected[name] = x + STRENGTH * change
    return lora, expected


@pytest.mark.parametrize("table_ending", [".diff_m", ".modulation.diff"])
def test_export_and_generate_merge_all_of_a_few_step_lora_for_wan(table_ending, tmp_path, caplog):
    tensors = copy.deepcopy(dits.wan_file(module := wan()))
    lora, expected = few_step_lora(tensors, table_ending)
    save_file(lora, path := tmp_path / "steps.safetensors")

    merged = with_loras(read_model(tensors), [(path, STRENGTH)])
    torch.testing.assert_close(dict(merged.weights), dict(read_model(expected).weights))
    pipe = small.wan(transformer=module)
    merge_loras(pipe, family_of(pipe), [open_lora(path, STRENGTH)])
    torch.testing.assert_close(dits.wan_file(module), expected)
    assert not caplog.text


@pytest.mark.parametrize("factors", [("w_norm", "b_norm"), ("diff", "diff_b")])
def test_a_file_of_differences_alone_changes_a_unets_norm(factors):
    unet, layer = models.shared(), "down_blocks.0.resnets.0.norm1"
    lora = {f"{layer}.{factor}": torch.randn(32) for factor in factors}
    weights, name = merge(unet, (lora, -2)).weights, our_name(unet, layer).removesuffix("weight")
    for kind, change in zip(("weight", "bias"), lora.values(), strict=True):
        torch.testing.assert_close(weights[name + kind], unet.get_parameter(f"{layer}.{kind}") - 2 * change)


def test_a_difference_for_a_layer_that_the_model_lacks_is_left_out(caplog):
    strays = {"blocks.0.cross_attn.k_img.diff_b": torch.ones(256), "blocks.7.diff_m": torch.ones(1, 6, 256)}
    with_loras(read_model(dits.wan_file(wan())), [(pair(QUERY, 256, 256) | strays, 1)])
    assert "2 tensors that match no layer" in caplog.text


@pytest.mark.parametrize(("trained_on", "used_on"), [(16, 36), (36, 16)])
def test_wans_first_layer_is_left_out_between_text_and_image_to_video(trained_on, used_on, caplog):
    source, tensors = (dits.wan_file(wan(in_channels=each)) for each in (trained_on, used_on))
    lora, _ = few_step_lora(source, ".diff_m")
    merged = with_loras(read_model(tensors), [(lora, STRENGTH)]).weights
    assert "are left out: diffusion_model.patch_embedding.diff." in caplog.text
    assert torch.equal(merged["patch_embedding.weight"], tensors["patch_embedding.weight"])
    for ours, theirs in (("patch_embedding",) * 2, ("blocks.0.attn1.to_q", "blocks.0.self_attn.q")):
        expected = tensors[f"{theirs}.bias"] + STRENGTH * lora[f"diffusion_model.{theirs}.diff_b"]
        torch.testing.assert_close(merged[f"{ours}.bias"], expected)


@pytest.mark.parametrize(
    ("lora", "message"),
    [
        ({f"{QUERY}.diff_b": torch.ones(1)}, r"does not fit.*q.diff_b is \[1\], and the model has \[256\]"),
        ({"patch_embedding.diff": torch.ones(128, 36, 1, 2, 2)}, r"does not fit.*\[256, 16, 1, 2, 2\]"),
        ({"blocks.0.self_attn.norm_q.diff_b": torch.ones(256)}, "does not fit.*no such bias"),
        ({f"{QUERY}.diff_b": torch.full([256], math.inf)}, "damaged.*infinity"),
        ({f"{QUERY}.diff_b": torch.ones(256, dtype=torch.int8)}, "holds integers"),
        (pair(QUERY, 256, 256) | {f"{QUERY}.diff": torch.ones(256, 256)}, "twice.*lora_down.*q.diff"),
        ({f"{QUERY}.diff_b": torch.ones(256), "blocks.0.attn1.to_q.diff_b": torch.ones(256)}, "twice"),
    ],
)
def test_differences_that_are_refused(lora, message):
    with pytest.raises(EngineError, match=message):
        with_loras(read_model(dits.wan_file(wan())), [(lora, 1)])
