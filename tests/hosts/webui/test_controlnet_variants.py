"""Union ControlNets and Control-LoRAs on the stand-in WebUI. `tests/webui` runs the real extension."""

import pytest
import torch

from sd_engines._base.progress import Progress
from sd_engines._runtime.request import Request
from tests.hosts.webui.standin.controlnet import units
from tests.hosts.webui.standin.controlnet_variants import make_control_lora, make_union
from tests.support import models
from tests.support.engines import SMALL

pytestmark = pytest.mark.slow

LIMIT = 1e-4
HINT = torch.rand(2, 3, 64, 64, generator=torch.Generator().manual_seed(0))
CONV_IN = "input_blocks.0.0"


@pytest.fixture
def export(host, unet, reference, service):
    """Exports for the UNet, and for a ControlNet that it first runs."""

    def export(*unit):
        engines = [service.export(Request.parse(service.store, profile=SMALL), Progress())]
        with units(unet, unit):
            host.sample([models.example(reference)[0]])
            request = Request.parse(service.store, profile=SMALL, model="controlnet")
            engines.insert(0, service.export(request, Progress()))
        assert engines[0].check.passed
        return {"Engine": ", ".join(engine.id for engine in engines)}

    return export


def test_units_that_share_a_union_and_a_picture_keep_their_own_tasks(host, unet, reference, export):
    inner, by_hand = (models.controlnet(norm_num_groups=4) for _ in range(2))
    union = host.load_controlnet(inner)
    make_union(union, inner)
    fields = export(union, HINT, 1, [0])

    def residuals(task):
        offset, embedding = union.task_embedding[task, :, None, None], union.control_add_embedding.rows[task]
        with (
            by_hand.controlnet_cond_embedding.register_forward_hook(lambda *given: given[-1] + offset),
            by_hand.time_embedding.register_forward_hook(lambda *given: given[-1] + embedding),
        ):
            return models.example(by_hand, controlnet_cond=HINT)[1]

    first, second = residuals(1), residuals(4)
    arguments, expected = models.example(reference, control=list(map(torch.add, first, second)))
    assert models.error(models.example(reference, control=[2 * x for x in first])[1], expected) > 100 * LIMIT
    with units(unet, (union, HINT, 1, [1]), (union, HINT, 1, [4])):
        job, (noise,) = host.sample([arguments])
    assert job.extra_generation_params == fields
    assert models.error(noise, expected) < LIMIT


@pytest.fixture
def control_lora(host, unet):
    inner = models.controlnet()
    model = host.load_controlnet(inner)
    make_control_lora(model, inner, unet)
    return model


def test_a_control_lora_sees_a_new_lora_from_the_second_step(host, unet, reference, control_lora, export):
    fields, (arguments, _) = export(control_lora, HINT, 1), models.example(reference)

    def residuals():
        latent, timesteps, context, _ = arguments
        return control_lora.run(latent, control_lora.input_hint_block(HINT, None, None), timesteps, context)

    change = torch.randn_like(unet.get_submodule(CONV_IN).weight) / 4
    host.networks.available["style"] = {f"diffusion_model.{CONV_IN}": change}
    old = residuals()
    host.networks.use("<lora:style:1>")
    with units(unet, (control_lora, HINT, 1)):
        job, noises = host.sample([arguments] * 2)
    expected = [models.example(reference, control=control)[1] for control in (old, residuals())]
    assert job.extra_generation_params == fields
    assert models.error(*expected) > 100 * LIMIT
    assert max(map(models.error, noises, expected)) < LIMIT


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda layer: setattr(layer, "dilation", 2), "dilation"),
        (lambda layer: layer.register_forward_hook(lambda *given: 2 * given[-1]), "changes the ControlNet"),
    ],
)
def test_a_control_loras_layers_are_audited(change, cause, host, unet, reference, control_lora, service):
    service.export(Request.parse(service.store, profile=SMALL), Progress())
    change(control_lora.get_submodule(CONV_IN))
    with units(unet, (control_lora, HINT, 1)):
        job, _ = host.sample([models.example(reference)[0]])
    assert cause in str(job.extra_generation_params) + str(job.comments)
