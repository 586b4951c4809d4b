"""Patches with the names and the manners of FreeU, IP-Adapter, Forge Couple and Regional Prompter.

The expected noise comes from diffusers' UNet with the same patches put in.
"""

import copy
import math
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional

from sd_engines._base.progress import Progress
from sd_engines._runtime.request import Request
from tests.hosts.webui.standin import Host
from tests.hosts.webui.standin.forge import Forge
from tests.support import models
from tests.support.engines import SMALL

pytestmark = pytest.mark.slow

WIDTH = 32
PLACES = {
    "down_blocks.0.attentions.0": ("input", 1),
    "mid_block.attentions.0": ("middle", 0),
    "up_blocks.1.attentions.0": ("output", 2),
    "up_blocks.1.attentions.1": ("output", 3),
}


def named(name):
    """Makes a function seem to come from an extension's file."""

    def rename(function):
        file, function.__qualname__ = name.split(":")
        function.__code__ = function.__code__.replace(co_filename=f"/extensions/theirs/{file}")
        return function

    return rename


def attention_function(q, k, v, heads):
    q, k, v = (x.unflatten(2, (heads, -1)).transpose(1, 2) for x in (q, k, v))
    return functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)


attention = SimpleNamespace(attention_function=attention_function)


def left_share(positions):
    """A mask for a square level, which falls from left to right."""
    side = math.isqrt(positions)
    return torch.linspace(1, 0, side).repeat(side).view(1, -1, 1)


def with_cross_attention(reference, attend):
    """A copy of the UNet in which `attend(place, layer, x, context)` stands for each cross-attention."""
    patched = copy.deepcopy(reference)
    for name, place in PLACES.items():
        real = patched.get_submodule(f"{name}.transformer_blocks.0.attn2")
        layer = SimpleNamespace(**dict(real.named_children()) | {"to_out": real.to_out[0]}, heads=real.heads)
        real.forward = lambda x, encoder_hidden_states, place=place, layer=layer, **_: attend(
            place, layer, x, encoder_hidden_states
        )
    return patched


def as_in_forge(reference, options):
    patches, replaced = options.get("patches", {}), options.get("patches_replace", {}).get("attn2", {})

    def attend(place, layer, x, context):
        for patch in patches.get("attn2_patch", ()):
            x, context, _ = patch(x, context, context, options)
        projected = layer.to_q(x), layer.to_k(context), layer.to_v(context)
        if place in replaced:
            x = layer.to_out(replaced[place](*projected, options | {"n_heads": layer.heads}))
        else:
            x = layer.to_out(attention_function(*projected, layer.heads))
        for patch in patches.get("attn2_output_patch", ()):
            x = patch(x, options)
        return x

    def join(_layer, arguments):
        (patch,), (joined, *rest) = patches["output_block_patch"], arguments
        return torch.cat(patch(*joined.split(WIDTH, 1), options), 1), *rest

    patched = with_cross_attention(reference, attend)
    for block in patched.up_blocks if "output_block_patch" in patches else ():
        for layer in block.resnets:
            layer.register_forward_pre_hook(join)
    return patched


class FreeUForForge:
    doFreeU = True


def freeu(gain, low, by_mean=True):
    scale_dict = {WIDTH: (gain, low)}

    @named("forge_freeu.py:patch_freeu_v2.<locals>.output_block_patch")
    def patch(backbone, skip, _options):
        if not FreeUForForge.doFreeU:
            return backbone, skip
        gain, low = scale_dict[backbone.shape[1]]
        mean = backbone.mean(1, keepdim=True)
        mean = mean - mean.amin((2, 3), keepdim=True)
        first, second = backbone.chunk(2, 1)
        first = first * (1 + (gain - 1) * (mean / mean.amax((2, 3), keepdim=True) if by_mean else 1))
        spectrum = torch.fft.fft2(skip)
        spectrum[..., [0, 0, -1, -1], [0, -1, 0, -1]] *= low
        return torch.cat([first, second], 1), torch.fft.ifft2(spectrum).real

    return {"output_block_patch": [patch]}


class ImageAttention:
    """Two units. The second has a mask, and ends at a sigma of 2."""

    def __init__(self, weight, finish, query):
        self.query = query
        self.weights, self.sigma_start, self.sigma_end = [weight, 0.7], [99.0, 99.0], [0.0, 2.0]
        self.images, self.finish = [torch.randn(2, 2, tokens, WIDTH) for tokens in (4, 16)], finish

    @named("IPAdapterPlus.py:CrossAttentionPatch.__call__")
    def __call__(self, q, k, v, options):
        sides = torch.tensor(options["cond_or_uncond"])
        sides = sides.repeat_interleave(len(q) // len(sides))
        total = attention.attention_function(q, k, v, options["n_heads"])
        for unit, (keys, values) in enumerate(self.images):
            if self.sigma_end[unit] <= options["sigmas"][0] <= self.sigma_start[unit]:
                term = attention.attention_function(
                    self.query(q), keys[sides], values[sides], options["n_heads"]
                )
                total = total + self.finish(term) * self.weights[unit] * left_share(q.shape[1]) ** unit
        return total


def ip_adapter(weight, finish=lambda x: x, query=lambda x: x):
    """It leaves the last layer alone."""
    return {"attn2": {place: ImageAttention(weight, finish, query) for place in list(PLACES.values())[:-1]}}


def couple():
    """For one image with guidance. The prompt's row becomes three, of which the last two have regions."""
    contexts = torch.randn(3, 77, models.CONTEXT_WIDTH)

    @named("attention_couple.py:AttentionCouple.patch_unet.<locals>.attn2_patch")
    def split(x, context, _values, _options):
        spread = torch.cat([context[:1], contexts])
        return x[[0, 1, 1, 1]], spread, spread

    @named("attention_couple.py:AttentionCouple.patch_unet.<locals>.attn2_output_patch")
    def merge(x, _options):
        left = left_share(x.shape[1])
        return torch.cat([x[:1], x[1:2] / 2 + (x[2:3] * left + x[3:] * (1 - left)) / 2])

    return {"attn2_patch": [split], "attn2_output_patch": [merge]}


def regional_forward(self, module):
    """Every second call is the prompt's, which has two regions. The second has its last tokens negated."""

    @named("attention.py:hook_forward.<locals>.forward")
    def forward(x, context=None):
        def attend(x, context, negated=0):
            values = module.to_v(context)
            values[:, context.shape[1] - negated :] *= -1
            heads = module.heads // self.divisor
            return module.to_out(attention_function(module.to_q(x), module.to_k(context), values, heads))

        is_prompt, self.count = self.count < len(PLACES), (self.count + 1) % (2 * len(PLACES))
        if not is_prompt:
            return attend(x, context)
        first, second = context.chunk(2, 1)
        left, second = left_share(x.shape[1]), torch.cat([second, self.added.expand(len(x), -1, -1)], 1)
        return attend(x, first) * left + attend(x, second, self.added.shape[1]) * (1 - left)

    return forward


@pytest.fixture(autouse=True)
def first_export(host, unet, service):
    host.opts.sd_engines_build_automatically = True
    return service.export(Request.parse(service.store, profile=SMALL), Progress())


@pytest.fixture
def options_in(service):
    def options_in(fields):
        assert "Engine fallback" not in fields
        return " ".join(service.store.get(fields["Engine"]).recipe.options)

    return options_in


class TestForge:
    @pytest.fixture
    def host_class(self):
        return Forge

    @pytest.fixture
    def step(self, host, reference, options_in):
        """Checks a step's noise, and returns its engine's options."""

        def step(sigma=5.0, moves=True, **patches):
            options = {"cond_or_uncond": [1, 0], "sigmas": torch.tensor([sigma]), **patches}
            arguments, expected = models.example(as_in_forge(reference, options))
            fields, noise = host.step(arguments, transformer_options=options)
            assert models.error(noise, expected) < 1e-4
            assert (models.error(noise, models.example(reference)[1]) > 1e-2) == moves
            return options_in(fields)

        return step

    @pytest.fixture
    def reason(self, host, reference):
        def reason(**patches):
            options = {"cond_or_uncond": [1, 0], "sigmas": torch.tensor([5.0]), **patches}
            return host.step(models.example(reference)[0], transformer_options=options)[0]["Engine fallback"]

        return reason

    def test_freeu_keeps_its_engine_outside_its_steps(self, step, monkeypatch):
        assert step(patches=freeu(1.6, 0.2)) == step(patches=freeu(0.5, 2)) == "freeu-v2"
        monkeypatch.setattr(FreeUForForge, "doFreeU", False)
        assert step(patches=freeu(1.6, 0.2), moves=False) == "freeu-v2"

    def test_ip_adapter_units_keep_their_engine_outside_their_steps(self, step):
        units = ip_adapter(1.5)
        assert step(patches_replace=units) == step(1.0, patches_replace=units) == "image-prompts-2"

    def test_forge_couple_alone_and_with_the_others(self, step):
        assert step(patches=couple()) == "regions-3"
        together = step(patches=couple() | freeu(1.6, 0.2), patches_replace=ip_adapter(1.5))
        assert together == "freeu-v2 image-prompts-4 regions-3"

    def test_a_known_name_is_not_enough(self, reason):
        assert "FreeU changes the UNet" in reason(patches=freeu(1.6, 0.2, by_mean=False))
        assert "IP-Adapter changes the UNet" in reason(patches_replace=ip_adapter(1.5, torch.tanh))
        assert "IP-Adapter changes the UNet" in reason(patches_replace=ip_adapter(1.5, query=lambda x: 2 * x))
        twice = {name: 2 * patches for name, patches in freeu(1.6, 0.2).items()}
        assert "FreeU changes the UNet" in reason(patches=twice)

    def test_an_ip_adapter_passes_over_a_replaced_forward(self, unet, reason):
        hook(unet)
        assert "do not combine IP-Adapter" in reason(patches_replace=ip_adapter(1.5))


def hook(unet, **changes):
    added = torch.randn(1, 40, models.CONTEXT_WIDTH)
    script = SimpleNamespace(**{"mode": "Horizontal", "count": 0, "divisor": 1, "added": added} | changes)
    for name, layer in unet.named_modules():
        if name.endswith("attn2"):
            layer.forward = regional_forward(script, layer)
    return script


@pytest.mark.parametrize("host_class", [Host, Forge])
def test_regions_follow_the_extensions_count_of_layers(host, unet, reference, options_in):
    script = hook(unet)
    twin = copy.copy(script)
    patched = with_cross_attention(reference, lambda _, layer, *x: regional_forward(twin, layer)(*x))
    calls, expected = zip(*(models.example(patched, length=154) for _ in range(3)), strict=True)
    host.pytorch_calls = 0
    job, noises = host.sample(calls)
    assert max(map(models.error, noises, expected)) < 1e-4
    assert models.error(*noises[:2]) > 1e-2
    assert (options_in(job.extra_generation_params), host.pytorch_calls) == ("regions-2", 0)
    assert script.count == twin.count == len(PLACES)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"mode": "Prompt"}, "prompt mode"),
        ({"divisor": 2}, "Regional Prompter changes the UNet"),
        ({"count": 1}, "Regional Prompter changes the UNet"),  # so that the layers of one call differ
    ],
)
def test_other_attention_falls_back_and_leaves_the_count_alone(change, cause, host, unet, reference):
    script = hook(unet, **change)
    job, _ = host.sample([models.example(reference, length=154)[0]])
    assert cause in job.extra_generation_params["Engine fallback"]
    assert script.count == change.get("count", 0)
