"""SD 1.x and SDXL with ComfyUI's own patches, wherever the node stands among them."""

import os

import pytest

from tests.comfyui.workflows import (
    STEPS,
    controlnet,
    engines,
    latent,
    lora,
    on_engines,
    patch,
    same_picture,
    trick,
)

pytestmark = [pytest.mark.comfyui, pytest.mark.slow]

FACTORS = {"b1": 1.5, "b2": 1.6, "s1": 0.5, "s2": 0.2}
PAG = patch("PerturbedAttentionGuidance", scale=8)


@pytest.mark.parametrize("family", ["sd1", "sdxl"])
def test_a_lora_and_a_controlnet(comfyui, family):
    result = on_engines(comfyui, family, lora(), engines(), controlnet(), runs=2 * STEPS)
    assert len(result.engines) == 2
    assert "x PyTorch's speed" in result.text


def test_other_loras_after_the_node_build_nothing(comfyui):
    on_engines(comfyui, "sd1", engines())
    stored = comfyui.stored()
    for strength in (1, -0.5):
        on_engines(comfyui, "sd1", engines(), lora(strength))
    assert comfyui.stored() == stored


def test_two_controlnets_of_which_one_ends_early(comfyui):
    on_engines(comfyui, "sd1", engines(), controlnet(0.5), controlnet(0.7, end=0.3), runs=2 * STEPS + 1)


@pytest.mark.parametrize("control_type", ["auto", "depth"])
def test_a_controlnet_union(comfyui, control_type):
    on_engines(comfyui, "sdxl", engines(), controlnet(union_type=control_type), runs=2 * STEPS)


def test_a_t2i_adapter(comfyui):
    on_engines(comfyui, "sd1", engines(), controlnet(name="adapter"))


def test_a_control_lora_runs_on_pytorch_beside_the_engine(comfyui):
    result = same_picture(comfyui, "sd1", engines(), controlnet(name="control_lora"))
    assert result.engine_runs == STEPS
    assert result.fallbacks == ["for the ControlNet alone, engines do not run Control-LoRAs in ComfyUI"]


def test_an_odd_size_and_a_batch(comfyui):
    on_engines(comfyui, "sd1", engines(), latent("2 4 33 37"))


@pytest.mark.parametrize("version", ["FreeU", "FreeU_V2"])
def test_freeu(comfyui, version):
    steps = [engines(), patch(version, **FACTORS)]
    on_engines(comfyui, "sd1", *(steps if version == "FreeU" else reversed(steps)))


def test_pag_leaves_only_its_own_layer_to_pytorch(comfyui):
    result = same_picture(comfyui, "sd1", engines(), PAG)
    (reason,) = result.fallbacks
    assert reason.startswith("for middle_block.1 alone, Perturbed-Attention Guidance")
    assert len(result.engines) == 2
    assert result.engine_runs > 20 * STEPS


def test_a_wrapper_that_comes_after_the_node_still_runs(comfyui):
    on_engines(comfyui, "sd1", engines(), trick("wrapper"))


@pytest.mark.parametrize("cache", ["EasyCache", "LazyCache"])
def test_comfyuis_own_caches_skip_engine_runs(comfyui, cache):
    inputs = {"reuse_threshold": 3, "start_percent": 0.1, "end_percent": 0.9, "verbose": False}
    result = same_picture(comfyui, "sd1", engines(), patch(cache, **inputs), steps=8)
    assert result.fallbacks == []
    assert 0 < result.engine_runs < 8


def ip_adapter(seed=1, masked=False, **inputs):
    def step(flow):
        given = {
            "weight": 1.5,
            "weight_type": "linear",
            "start_at": 0,
            "end_at": 1,
            "embeds_scaling": "V only",
        }
        given["ipadapter"] = flow.add("IPAdapterModelLoader", ipadapter_file=flow.file("ipadapter"))
        given["pos_embed"], given["neg_embed"] = (flow.add("RandomImageEmbeds", seed=x) for x in (seed, 0))
        if masked:
            given["attn_mask"] = flow.add("HalfMask", side=64)
        patch("IPAdapterEmbeds", **given | inputs)(flow)

    return step


@pytest.mark.skipif("COMFYUI_IPADAPTER_DIR" not in os.environ, reason="needs ComfyUI_IPAdapter_plus")
@pytest.mark.parametrize(
    "units",
    [
        [ip_adapter()],
        [ip_adapter(weight_type="ease in", embeds_scaling="K+V", masked=True)],
        [
            ip_adapter(weight_type="weak input", masked=True),
            ip_adapter(2, weight_type="style transfer", end_at=0.5),
        ],
    ],
    ids=["plain", "masked", "two"],
)
def test_ip_adapter(comfyui, units):
    on_engines(comfyui, "sd1", engines(), *units)
