import diffusers
import pytest
import torch

from tests.hosts.diffusers import small
from tests.hosts.diffusers.small import distance, draw, picture
from tests.models.families.cases import tiny_vae

pytestmark = pytest.mark.slow


@pytest.mark.field_case("AutoencoderTiny says why it runs on PyTorch")
def test_one_that_engines_do_not_compute_says_why(accelerate, warned):
    pipe = small.sd()
    pipe.vae = tiny_vae(upsample_fn="bilinear")
    expected = draw(pipe)
    assert distance(draw(accelerate(pipe)), expected) < 2
    (warning,) = warned()
    assert "upsample_fn to 'bilinear'" in warning


@pytest.mark.parametrize("padding", ["zeros", "circular"])
def test_one_put_in_after_accelerate_runs_on_engines(padding, accelerate, draw_on_engines, store):
    pipe, vae = small.sd(diffusers.StableDiffusionImg2ImgPipeline), tiny_vae()
    for layer in vae.modules():
        if isinstance(layer, torch.nn.Conv2d):
            layer.padding_mode = padding
    usual, pipe.vae = pipe.vae, vae
    expected = draw(pipe, image=picture(80))
    assert expected.std() > 10
    pipe.vae = usual
    accelerate(pipe).vae = vae
    assert distance(draw_on_engines(pipe, image=picture(80)), expected) < 2
    tiny = [engine for engine in store.engines() if engine.family.startswith("Tiny VAE")]
    assert [len(engine.recipe.options) for engine in tiny] == [2 * (padding == "circular")] * 2
