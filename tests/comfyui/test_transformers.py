"""The diffusion transformers, in floats and in ComfyUI's 8-bit forms."""

import pytest

from tests.comfyui.workflows import (
    STEPS,
    VISIBLE,
    Workflow,
    controlnet,
    engines,
    latent,
    lora,
    on_engines,
    on_pytorch,
    patch,
    same_picture,
    trick,
)

pytestmark = [pytest.mark.comfyui, pytest.mark.slow]


def on_prompts(kind, **inputs):
    def step(flow):
        given = {name: x(flow) for name, x in inputs.items()}
        flow.positive, flow.negative = (
            flow.add(kind, conditioning=each, **given) for each in (flow.positive, flow.negative)
        )

    return step


@pytest.mark.parametrize("family", ["sd3", "flux", "flux2", "z_image", "anima", "wan", "wan22"])
def test_a_family_with_a_lora(comfyui, family):
    on_engines(comfyui, family, engines(), lora())


@pytest.mark.parametrize(
    ("family", "shape"),
    [("flux", "2 16 33 37"), ("z_image", "2 16 33 37"), ("anima", "1 16 1 33 37"), ("wan", "1 16 2 33 37")],
)
def test_an_odd_size(comfyui, family, shape):
    on_engines(comfyui, family, engines(), latent(shape))


@pytest.mark.parametrize(("family", "shape"), [("flux", "1 16 20 24"), ("flux2", "1 128 28 32")])
def test_a_reference_image(comfyui, family, shape):
    reference = on_prompts(
        "ReferenceLatent", latent=lambda flow: flow.add("RandomLatent", shape=shape, seed=9)
    )
    on_engines(comfyui, family, engines(), reference)


def test_flux_takes_the_residuals_of_a_controlnet_that_pytorch_runs(comfyui):
    result = same_picture(comfyui, "flux", engines(), controlnet())
    assert result.engine_runs == STEPS
    assert result.fallbacks == ["for the ControlNet alone, there are no engines for this kind of ControlNet"]


def test_wan_from_an_image(comfyui):
    on_engines(comfyui, "wan_i2v", engines(), on_prompts("WithImageTokens"))


def test_wan_with_a_timestep_for_each_frame(comfyui):
    def keep_first_frame(flow):
        flow.latent = flow.add("KeepFirstFrame", samples=flow.latent)

    on_engines(comfyui, "wan22", engines(), keep_first_frame)


def test_skip_layer_guidance_leaves_its_own_calls_to_pytorch(comfyui):
    guidance = patch("SkipLayerGuidanceSD3", layers="1", scale=5, start_percent=0, end_percent=1)
    result = same_picture(comfyui, "sd3", engines(), guidance)
    assert result.engine_runs == STEPS
    assert result.fallbacks == [
        "skip-layer guidance changes the transformer in a way that engines do not reproduce"
    ]


@pytest.mark.parametrize(("name", "because"), [("theta", "has theta 3"), ("forward", "test-nodes changes")])
def test_a_changed_transformer(comfyui, name, because):
    on_pytorch(comfyui, "flux", engines(), trick(name), because=because)


def test_scaled_fp8_with_a_lora(comfyui):
    on_engines(comfyui, "flux-fp8", engines(), lora())


def test_weights_that_the_loader_casts_to_fp8(comfyui):
    def cast(flow):
        flow.nodes["1"]["inputs"]["weight_dtype"] = "fp8_e4m3fn"

    on_engines(comfyui, "flux", cast, engines(), lora())


@pytest.mark.parametrize("steps", [[], [lora()]], ids=["plain", "lora"])
def test_int8_with_convrot_is_as_near_to_the_floats_as_in_comfyui(comfyui, steps):
    """Both round each layer's input to INT8, and not to the same last bit."""
    floats, theirs = (comfyui.draw(Workflow(family, *steps)) for family in ("flux", "flux-int8"))
    ours = comfyui.draw(Workflow("flux-int8", engines(), *steps))
    print(ours.distance(theirs), ours.distance(floats), theirs.distance(floats), ours.text)
    assert (ours.fallbacks, ours.engine_runs) == ([], STEPS)
    assert " in int8" in ours.text
    our_error, their_error = (abs(each.pixels - floats.pixels).mean() for each in (ours, theirs))
    assert our_error < 1.25 * their_error
    assert ours.distance(theirs) < VISIBLE


def test_int8_weights_on_an_engine_in_floats(comfyui):
    result = comfyui.draw(Workflow("flux-int8", engines(precision="fp32")))
    assert (result.fallbacks, result.engine_runs) == ([], STEPS)
    assert "int8" not in result.text


def test_another_quantisation(comfyui):
    on_pytorch(comfyui, "flux-e5m2", engines(), because="quantised in a form that engines do not read")


@pytest.mark.parametrize("family", ["sd1", "sd3", "flux", "z_image", "anima", "wan"])
def test_a_model_that_computes_in_bf16_as_on_a_gpu(comfyui, family):
    """The engine is in fp16, which no other test exports, so that its self-check runs against this model."""
    in_bf16 = patch("ModelComputeDtype", dtype="bf16")
    # ComfyUI and the engine alike would round 3.5, times 1000, to 3504 in bf16.
    first = [on_prompts("FluxGuidance", guidance=lambda _: 4)] if family == "flux" else []
    exact, theirs, ours = (
        comfyui.draw(Workflow(family, *first, *steps, steps=1))
        for steps in ([], [in_bf16], [in_bf16, engines(precision="fp16")])
    )
    print("distance", ours.distance(exact), theirs.distance(exact), ours.text)
    assert (ours.fallbacks, ours.engine_runs) == ([], 1)
    assert "in its self-check" in ours.text
    assert "without the chosen precision" not in ours.text
    assert ours.distance(exact) <= max(2, theirs.distance(exact))
