"""The UNet's graph options on every back end, against diffusers with the same patches."""

import copy
from dataclasses import replace

import pytest
import torch
from diffusers.utils import torch_utils

from sd_engines import EngineError
from sd_engines._base.precision import Precision
from sd_engines._base.progress import Progress
from sd_engines._models.architecture import Upsampling
from sd_engines._models.denoiser import DenoiserCall
from sd_engines._models.unet.diffusers_format import diffusers_layers
from sd_engines._models.unet.family import FAMILIES
from sd_engines._models.unet.options import (
    FreeU,
    ImagePrompt,
    Region,
    level_size,
    with_freeu,
    with_image_prompts,
    with_regions,
)
from sd_engines._runtime.binding import Binding
from sd_engines._runtime.dispatch import Choice, Dispatcher
from sd_engines._runtime.export import export
from sd_engines._runtime.request import Request
from sd_engines._runtime.step_cache.schedule import Schedule
from sd_engines._weights.lazy import Weights
from tests.ort import standin as ort_cuda
from tests.support import models
from tests.support.engines import SMALL
from tests.support.standins import gpu

CPU = torch.device("cpu")
UNET = models.build(
    block_out_channels=(32, 64),
    down_block_types=("CrossAttnDownBlock2D",) * 2,
    attention_head_dim=2,
    norm_num_groups=4,
)
MODEL = FAMILIES[0].read(Weights.of(UNET.state_dict()), dict(UNET.config))
ARCHITECTURE = MODEL.architecture


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def masks_for(call, rows):
    return {level: noise(rows, 1, *level_size(call, level)).sigmoid() for level in (0, 1)}


class Terms:
    """An attention processor that sums masked attentions, one row and one head at a time."""

    def __init__(self, place, regions, images):
        self.place, self.regions, self.images = place, regions, images

    def __call__(self, attn, x, encoder_hidden_states, attention_mask=None):
        sites = ARCHITECTURE.cross_attentions
        terms = [
            (attn.to_k(context), attn.to_v(context) * (1 if signs is None else signs[..., None]), masks)
            for context, masks, signs in self.regions or [Region(encoder_hidden_states)]
        ]
        for keys, values, masks in self.images:
            shares = (each.split([site.channels for site in sites], 2)[self.place] for each in (keys, values))
            terms.append((*shares, masks))
        total = 0
        for key, value, masks in terms:
            query, key, value = (
                attn.head_to_batch_dim(each.expand(len(x), -1, -1)) for each in (attn.to_q(x), key, value)
            )
            mixed = attn.batch_to_head_dim(attn.get_attention_scores(query, key) @ value)
            total = total + mixed * (masks[sites[self.place].level].flatten(1)[..., None] if masks else 1)
        return attn.to_out[0](total)


def attention_patch(call, regions=(), images=()):
    unet, theirs = copy.deepcopy(UNET), {ours: name for name, ours in diffusers_layers(ARCHITECTURE).items()}
    for place, site in enumerate(ARCHITECTURE.cross_attentions):
        layer = unet.get_submodule(theirs[f"{site.name}.to_q"].removesuffix(".to_q"))
        layer.set_processor(Terms(place, regions, images))
    call_with_terms = with_image_prompts(with_regions(call, ARCHITECTURE, regions), ARCHITECTURE, images)
    return call_with_terms, unet(call.latent, call.timesteps, call.context).sample


def image_prompts(call):
    channels, rows = sum(site.channels for site in ARCHITECTURE.cross_attentions), len(call.latent)
    return [
        ImagePrompt(noise(rows, 4, channels), noise(rows, 4, channels + 1)[..., 1:]),
        ImagePrompt(noise(1, 16, channels), noise(1, 16, channels + 1)[..., 1:], masks_for(call, 1)),
    ]


def regions(call):
    rows, width = len(call.latent), models.CONTEXT_WIDTH
    return [
        Region(noise(rows, 154, width), masks_for(call, rows)),
        Region(noise(1, 80, width), masks_for(call, 1), noise(1, 80).sign()),
    ]


def freeu_v1(call):
    unet = copy.deepcopy(UNET)
    unet.enable_freeu(s1=0.9, s2=0.2, b1=1.5, b2=1.2)
    blocks = [FreeU(1.5, 0.9)] * 2 + [FreeU(1.2, 0.2)] * 2
    return with_freeu(call, ARCHITECTURE, blocks, 1), unet(call.latent, call.timesteps, call.context).sample


def freeu_v2(call):
    """The first level alone, with a factor for every channel and one for the high frequencies."""
    factors, unet = 1 + noise(64) / 4, copy.deepcopy(UNET)

    def second_version(index, backbone, skip, **_):
        if index:
            return backbone, skip
        mean = backbone.mean(1, keepdim=True)
        mean = torch.stack([(row - row.min()) / (row.max() - row.min()) for row in mean])
        skip = 0.8 * torch_utils.fourier_filter(skip, 1, 0.3 / 0.8)
        return backbone * (1 + (factors[:, None, None] - 1) * mean), skip

    unet.enable_freeu(1, 1, 1, 1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("diffusers.models.unets.unet_2d_blocks.apply_freeu", second_version)
        expected = unet(call.latent, call.timesteps, call.context).sample
    return with_freeu(call, ARCHITECTURE, [FreeU(factors, 0.3, 0.8)] * 2 + [None] * 2, 2), expected


PATCHES = {
    "image prompts": lambda call: attention_patch(call, images=image_prompts(call)),
    "regions and image prompts": lambda call: attention_patch(call, regions(call), image_prompts(call)),
    "FreeU": freeu_v1,
    "FreeU 2": freeu_v2,
}


def patched(name, batch=2, height=8, width=8):
    arguments, plain = models.example(UNET, batch, height, width)
    call, expected = PATCHES[name](DenoiserCall(*arguments))
    assert models.error(plain, expected) > 1e-2
    return call, expected


def dispatcher_with(store, options, backend="ort", precision="fp32", **changes):
    dispatcher = Dispatcher(Binding(MODEL, CPU, backend), store)
    request = replace(Request.parse(store, profile=SMALL, precision=precision), options=options, **changes)
    engine = export(dispatcher.binding, store, request, Progress())
    assert engine.check.passed
    return dispatcher


@pytest.mark.parametrize("name", PATCHES)
def test_the_plain_pytorch_unet_matches_diffusers(name):
    module = ARCHITECTURE.eager_module(MODEL.weights, Upsampling.CROP_FIRST)
    for size in ((8, 8), (7, 5), (2, 9)):
        call, expected = patched(name, 3, *size)
        assert models.error(module(call, torch.float32)[0], expected) < 1e-5


@pytest.mark.parametrize("name", PATCHES)
def test_the_plain_pytorch_unet_takes_the_inputs_of_options_from_another_device(name):
    """Calibration runs a job's own call, whose FreeU factors stay on the CPU. "meta" stands for a GPU."""
    call, _ = patched(name)
    call = replace(call.map(lambda x: x.to("meta")), extra=call.extra)
    weights = {name: x.to("meta") for name, x in MODEL.weights.items()}
    (result,) = ARCHITECTURE.eager_module(weights, Upsampling.CROP_FIRST)(call, torch.float32)
    assert (result.shape, result.device.type) == (call.latent.shape, "meta")


@pytest.mark.slow
@pytest.mark.parametrize("place", ["ort cpu", "ort standin", "trt standin"])
@pytest.mark.parametrize("name", PATCHES)
def test_an_engine_matches_diffusers(name, place, store, monkeypatch):
    if place == "ort standin":
        ort_cuda.install(monkeypatch)
    elif place == "trt standin":
        gpu.install(monkeypatch)
    dispatcher = dispatcher_with(store, patched(name)[0].options, place.split()[0])
    for size in ((2, 8, 8), (3, 9, 11)):
        call, expected = patched(name, *size)
        assert models.error(dispatcher.run(call, Choice(Precision.FP32)).noise, expected) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "limit"), [("fp32", 1e-4), ("int8", 0.1)])
def test_all_options_together_work_cut_for_the_step_cache_and_in_int8(precision, limit, store):
    call, _ = patched("regions and image prompts")
    call = with_freeu(call, ARCHITECTURE, [FreeU(1.3, 0.5)] * 4, 2)
    dispatcher = dispatcher_with(store, call.options, precision=precision, schedule=Schedule(), job=call)
    served = dispatcher.run(call, Choice(Precision(precision)))
    (expected,) = ARCHITECTURE.eager_module(MODEL.weights, Upsampling.CROP_FIRST)(call, torch.float32)
    assert served.engine.recipe.cut
    assert models.error(served.noise, expected) < limit


@pytest.mark.parametrize(
    ("terms", "reason"),
    [
        ([Region(noise(1, 77, models.CONTEXT_WIDTH))] * 27, "27 regions, and engines take up to 26"),
        ([Region(noise(1, 2000, models.CONTEXT_WIDTH))], "2000 tokens"),
        ([Region(noise(1, 77, models.CONTEXT_WIDTH), {0: noise(1, 1, 8, 8)})], "level 1 is missing"),
        ([Region(noise(3, 77, models.CONTEXT_WIDTH))], "the batch has 2 rows"),
    ],
)
def test_terms_that_no_engine_takes_are_refused(terms, reason):
    with pytest.raises(EngineError, match=reason):
        with_regions(DenoiserCall(*models.example(UNET)[0]), ARCHITECTURE, terms)
