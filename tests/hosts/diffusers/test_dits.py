"""The pipelines of Z-Image, Anima and Wan on engines, against the same pipelines on PyTorch."""

import diffusers
import pytest
import torch
from peft import LoraConfig

from tests.hosts.diffusers import small
from tests.hosts.diffusers.small import distance, draw
from tests.models.families.cases import CASES, alone, results
from tests.support import dits, models
from tests.support.layers import LayersRun

pytestmark = pytest.mark.slow

SIZE = {"height": 48, "width": 80}
VIDEO = {"height": 32, "width": 96, "num_frames": 5, "max_sequence_length": 12}
LONG_PROMPT = "a blue red fox " * 9
"""It fills 64 of Z-Image's tokens, where the other prompts fill 32."""
ALTERNATE = {"every": 2, "first": 1}


def experts(kind=diffusers.WanPipeline, **changes):
    first, second = (dits.wan(seed, **changes) for seed in (0, 1))
    return small.wan(kind, first, transformer_2=second, boundary_ratio=0.6)


PIPELINES = {
    "z-image": (small.z_image, SIZE | {"prompt": [LONG_PROMPT, "blue"]}),
    "anima": (small.anima, SIZE | {"prompt": [small.PROMPT, "blue"]}),
    "wan": (small.wan, VIDEO | {"prompt": [small.PROMPT, "blue"]}),
    "wan experts": (
        lambda: experts(diffusers.WanImageToVideoPipeline, in_channels=36),
        VIDEO | {"image": small.picture()},
    ),
    "wan 5b": (small.wan_5b, VIDEO | {"image": small.picture()}),
}


@pytest.fixture(autouse=True)
def _ftfy():
    dits.stand_in_for_ftfy()


def denoisers(pipe):
    return [x for name in ("transformer", "transformer_2") if (x := getattr(pipe, name, None))]


@pytest.mark.parametrize("name", PIPELINES)
def test_one_engine_runs_the_denoiser_and_its_loras(name, accelerate, store, warned):
    build, options = PIPELINES[name]
    pipe, twin = accelerate(build()), build()
    plain = draw(pipe, **options)
    assert distance(plain, draw(twin, **options)) < 0.1
    assert all("there are no engines for a" in message for message in warned())
    for model in (*denoisers(pipe), *denoisers(twin)):
        torch.manual_seed(2)
        # Wan's LoRAs for few steps also change the biases.
        model.add_adapter(
            LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, lora_bias="wan" in name)
        )
    with LayersRun() as layers:
        found = draw(pipe, **options)
    assert not any(map(layers.of, denoisers(pipe)))
    assert distance(found, draw(twin, **options)) < 0.1 < 1 < distance(found, plain)
    assert [engine.role.value for engine in store.engines()].count("denoiser") == 1


@pytest.mark.parametrize("name", ["z-image", "anima", "wan 5b"])
def test_the_step_cache_reuses_and_is_exact_when_it_does_not(name, accelerate, reused):
    build, options = PIPELINES[name]
    pipe, options = build(), options | {"num_inference_steps": 8}
    if name == "z-image":  # A trained model's embedding changes smoothly with time, and a random one jumps.
        pipe.transformer.t_embedder.mlp[0].weight *= 0.02
    expected = draw(pipe, **options)
    rounding = distance(draw(accelerate(pipe, step_cache={"every": 1}), **options), expected)
    assert rounding < 0.1
    reused.clear()
    assert 4 * rounding < distance(draw(accelerate(pipe, step_cache=ALTERNATE), **options), expected) < 30
    assert reused == [(step, bool(step % 2)) for step in range(8) for _ in range(2)]


def test_one_expert_never_reuses_the_features_of_the_other(accelerate, reused):
    pipe = accelerate(experts(), step_cache={"every": 8, "first": 1})
    draw(pipe, **VIDEO, num_inference_steps=8, guidance_scale=1)
    change = int((pipe.scheduler.timesteps >= 600).sum())
    assert 1 < change < 7
    assert reused == [(step, step not in (0, change)) for step in range(8)]


def test_changed_rope_tables_reach_the_engine(accelerate):
    pipe, twin = accelerate(small.wan()), small.wan()
    plain = draw(pipe, **VIDEO)
    for each in (pipe, twin):
        each.transformer.rope.freqs_sin.neg_()
    with LayersRun() as layers:
        found = draw(pipe, **VIDEO)
    assert not layers.of(pipe.transformer)
    assert distance(found, draw(twin, **VIDEO)) < 0.01 < 0.1 < distance(found, plain)


def test_wans_fused_projections_are_the_ones_that_count(accelerate):
    case = CASES["wan with clip"]
    model = case.build()
    model.fuse_qkv_projections()
    for path, weight in model.requires_grad_(False).named_parameters():
        weight *= -1 if "kv.weight" in path else 1
    expected = results(case, model)
    pipe = accelerate(alone(model))
    results(case, pipe.model)
    with LayersRun() as layers:
        assert max(map(models.error, results(case, model), expected)) < 1e-4
    assert not layers.of(model)


def other_theta(model):
    model.rope_embedder.theta = 2.0
    return [torch.randn(16, 1, 4, 4)], torch.rand(1), [torch.randn(3, dits.TEXT_WIDTH)]


def wan_call(length, *image):
    return torch.randn(1, 36, 1, 4, 4), torch.rand(1), torch.randn(1, length, 48), *image


@pytest.mark.parametrize(
    ("build", "arguments", "reason"),
    [
        (dits.z_image, other_theta, "has rope_embedder"),
        (
            lambda: dits.anima(concat_padding_mask=False),
            lambda _: (torch.randn(1, 16, 3, 4, 4), torch.rand(1), torch.randn(1, 3, dits.TEXT_WIDTH)),
            "take one frame, not 3",
        ),
        (dits.wan_with_clip, lambda _: wan_call(510, torch.randn(1, 5, dits.IMAGE_WIDTH)), "last 512 tokens"),
        (dits.wan_with_clip, lambda _: wan_call(520), "embedding is missing"),
    ],
)
@torch.no_grad()
def test_what_the_graph_lacks_runs_on_pytorch(build, arguments, reason, accelerate, warned):
    model = build()
    given = arguments(model)
    expected = model(*given).sample[0]
    pipe = accelerate(alone(model))
    assert models.error(pipe.model(*given).sample[0], expected) == 0
    assert reason in warned()[0]
