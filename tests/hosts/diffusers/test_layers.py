"""A patch that no graph reproduces costs only the layers that it touches."""

import diffusers
import pytest
import torch
from diffusers.models.attention_processor import AttnProcessor2_0
from peft import LoraConfig

from sd_engines.hosts._diffusers.pipeline import hooked_models
from tests.hosts.diffusers import ip_adapters, small
from tests.hosts.diffusers.small import distance, draw
from tests.hosts.diffusers.test_options import tile
from tests.support import models
from tests.support.layers import LayersRun

pytestmark = pytest.mark.slow

GROUPS = ("resnets", "attentions", "downsamplers", "upsamplers")


def layers_in(names):
    """The ResBlocks, transformers, downsamplers and upsamplers that hold these parameters."""
    parts = (name.split(".") for name in names)
    return {".".join(x[: n + 2]) for x in parts for n, word in enumerate(x) if word in GROUPS}


@pytest.fixture
def on_pytorch(accelerate):
    """Checks a job against PyTorch, and returns its image and the UNet's layers that PyTorch still runs."""

    def compare(pipe, **job):
        expected = draw(pipe, **job)
        assert distance(draw(accelerate(pipe), **job), expected) < 0.5
        with LayersRun() as layers:
            assert distance(draw(pipe, **job), expected) < 0.5
        return expected, layers_in(layers.of(pipe.unet))

    return compare


def test_pag_costs_one_transformer_and_nothing_once_it_is_off(on_pytorch, warned):
    pipe = small.sd(diffusers.StableDiffusionPAGPipeline)
    plain = draw(pipe, pag_scale=0, height=72, width=88)
    image, layers = on_pytorch(pipe, pag_scale=9, height=72, width=88)
    assert (layers, distance(image, plain) > 2) == ({"mid_block.attentions.0"}, True)
    (warning,) = warned()
    assert "layer by layer, and mid_block.attentions.0 on PyTorch" in warning
    (report,) = (each.report for each in hooked_models(pipe) if each.module is pipe.unet)
    assert "PyTorch ran mid_block.attentions.0, because engines do not reproduce" in report.summary()
    draw(pipe, pag_scale=0, height=72, width=88)
    with LayersRun() as run:
        assert distance(draw(pipe, pag_scale=0, height=72, width=88), plain) < 0.5
    assert not run.of(pipe.unet)


class Gated(torch.nn.Module):
    """A processor with a weight and an argument of its own."""

    def __init__(self):
        super().__init__()
        self.gate = torch.nn.Parameter(torch.tensor(3.0))

    def __call__(self, attn, hidden_states, encoder_hidden_states=None, attention_mask=None, gain=1):
        return gain * self.gate * AttnProcessor2_0()(attn, hidden_states, encoder_hidden_states)


def give_a_processor(unet):
    unet.up_blocks[1].attentions[1].transformer_blocks[0].attn2.set_processor(Gated())


def wrap_a_convolution(unet):
    block = unet.up_blocks[1].resnets[1]
    block.conv2 = torch.nn.Sequential(block.conv2, torch.nn.ReLU())


def negate(_layer, _inputs, result):
    return -result


@pytest.mark.parametrize(
    ("patch", "job", "expected"),
    [
        (give_a_processor, {"cross_attention_kwargs": {"gain": 4}}, {"up_blocks.1.attentions.1"}),
        (wrap_a_convolution, {}, {"up_blocks.1.resnets.1"}),
        (
            lambda x: x.up_blocks[1].resnets[0].conv2.register_forward_hook(negate),
            {},
            {"up_blocks.1.resnets.0"},
        ),
        (lambda x: x.up_blocks[1].resnets[0].register_forward_hook(negate), {}, set()),
    ],
    ids=["a processor", "a replaced layer", "a hook within a layer", "a hook around a layer"],
)
def test_an_unknown_patch(patch, job, expected, on_pytorch):
    pipe = small.sd()
    plain = draw(pipe)
    patch(pipe.unet)
    image, layers = on_pytorch(pipe, **job)
    assert (layers, distance(image, plain) > 2) == (expected, True)


def test_pag_beside_an_ip_adapter_leaves_the_transformers_to_pytorch(on_pytorch, warned):
    pipe = ip_adapters.load(small.sd(diffusers.StableDiffusionPAGPipeline), "plain")
    _, layers = on_pytorch(pipe, pag_scale=3, **ip_adapters.embeds("plain"))
    assert {name.split(".")[-2] for name in layers} == {"attentions"}
    (warning,) = warned()
    assert "there is none: engines do not reproduce the attention processor PAG" in warning


def test_a_scaled_lora_stays_on_the_engine_until_a_patch_scales_it_again(on_pytorch):
    def amplify(block, _inputs):
        block.resnets[1].conv2.scale_layer(3)

    def put_back(block, _inputs, _result):
        block.resnets[1].conv2.unscale_layer(3)

    pipe, job = small.sd(), {"cross_attention_kwargs": {"scale": 0.7}}
    pipe.unet.add_adapter(LoraConfig(r=2, target_modules=["conv2", "to_v"], init_lora_weights=False))
    pipe.unet.conv_in.register_forward_hook(negate)
    unscaled = draw(pipe)
    scaled, layers = on_pytorch(pipe, **job)
    assert (layers, distance(scaled, unscaled) > 2) == (set(), True)
    pipe.unet.up_blocks[1].register_forward_pre_hook(amplify)
    pipe.unet.up_blocks[1].register_forward_hook(put_back)
    image, layers = on_pytorch(pipe, **job)
    assert (layers, distance(image, scaled) > 2) == ({"up_blocks.1.resnets.1"}, True)


def test_an_error_in_the_patch_reaches_the_caller_once_and_leaves_no_trace(accelerate):
    calls = []

    def fail(*_):
        calls.append(None)
        raise KeyError("the patch's own")

    pipe = accelerate(small.sd())
    pipe.unet.conv_out.register_forward_hook(fail)
    with pytest.raises(KeyError, match="own"):
        draw(pipe)
    assert len(calls) == 1
    assert [name for name, layer in pipe.unet.named_modules() if "forward" in vars(layer)] == [""]


def test_a_step_cache_says_that_it_needs_the_whole_call(accelerate, warned):
    pipe = small.sd(diffusers.StableDiffusionPAGPipeline)
    expected = draw(pipe, pag_scale=3, num_inference_steps=8)
    assert (
        distance(draw(accelerate(pipe, step_cache="fast"), pag_scale=3, num_inference_steps=8), expected)
        < 0.5
    )
    assert "without the step cache, because it needs an engine for the whole call" in warned()[1]


def test_animatediff_leaves_only_its_motion_modules_to_pytorch(on_pytorch, warned):
    parts = small.sd(
        unet=models.build(sample_size=8, norm_num_groups=8, attention_head_dim=(2, 4))
    ).components
    del parts["safety_checker"]
    motion = diffusers.MotionAdapter((32, 32), 1, motion_norm_num_groups=8, motion_num_attention_heads=2)
    pipe = diffusers.AnimateDiffPipeline(**parts, motion_adapter=motion)
    video, layers = on_pytorch(pipe, num_frames=3)
    assert (layers, video.shape[1]) == (set(), 3)
    (warning,) = warned()
    assert warning.endswith(
        "between its layers on PyTorch, because engines do not reproduce its motion modules."
    )


def test_an_ip_adapter_says_what_has_cost_it_the_whole_engine(on_pytorch, warned):
    pipe = ip_adapters.load(small.sd(), "plain")
    masks = {"cross_attention_kwargs": {"ip_adapter_masks": [torch.ones(1, 9, 8, 8)]}}
    on_pytorch(pipe, **masks, **ip_adapters.embeds("plain", images=9))
    (warning,) = warned()
    assert warning.endswith("there is none: the job has 9 image prompts, and engines take up to 8.")


def test_the_warning_says_why_no_layer_runs_on_an_engine(accelerate, warned):
    pipe = small.sd(diffusers.StableDiffusionPAGPipeline)
    tile(pipe.unet)
    expected = draw(pipe, pag_scale=3)
    assert distance(draw(accelerate(pipe), pag_scale=3), expected) < 0.5
    (warning,) = warned()
    assert "PAG" in warning
    assert warning.endswith("either, because too few of its layers are free of patches.")
