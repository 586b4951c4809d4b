"""Over 200 mixed generations on the stand-in WebUI, nothing piles up."""

import contextlib
import itertools
from collections import Counter
from unittest import mock

import pytest
import torch

from sd_engines._base.progress import Progress
from sd_engines._runtime.request import Request
from sd_engines.ort_backend._runner import OrtRunner
from tests.hosts.webui.census import census
from tests.hosts.webui.standin.controlnet import units
from tests.support import models
from tests.support.engines import SMALL

pytestmark = pytest.mark.slow

ROUNDS, WARM_UP_ROUNDS = 10, 2
SIDES = list(itertools.product(range(4, 17, 2), repeat=2))


class Interrupted(BaseException):
    """As the WebUI's own."""


class Session:
    """A user at work. No two jobs of a kind have the same size, prompt, strength or control picture."""

    def __init__(self, host):
        self._host, self._sides = host, itertools.cycle(SIDES)
        self.fields = Counter()
        self.switch_checkpoint(0)
        host.networks.available["style"] = {"diffusion_model.out.2": torch.randn(4, 32, 3, 3)}

    def switch_checkpoint(self, seed):
        self._reference = models.build(seed=seed)
        self._unet = self._host.load(self._reference)

    def play_round(self, number):
        host = self._host
        self.switch_checkpoint(number)
        for batch, length in itertools.product((1, 2, 6), (77, 154)):
            self._generate(batch=batch, length=length)
        for strength in (0.1 + number, 0.2 + number):
            host.networks.use(f"<lora:style:{strength}>")
            self._generate()
        host.networks.use("")
        controlnet = host.load_controlnet(models.controlnet(seed=number))
        for count in (1, 2):
            size = next(self._sides)
            hints = torch.rand(count, 2, 3, 8 * size[0], 8 * size[1])
            with units(self._unet, *((controlnet, hint, 0.5) for hint in hints)):
                self._generate(size)
        self._generate((18 + 2 * number, 4))
        self._generate(length=231)
        with mock.patch.object(self._reference.conv_in, "padding_mode", "circular"):
            self._generate()
        with mock.patch.object(OrtRunner, "run", lambda _, inputs: [inputs["latent"] * torch.nan]):
            self._generate()
        self._generate(is_interrupted=True)
        with mock.patch.object(host.opts, "sd_engines_step_cache", "balanced", create=True):
            self._generate(steps=5)
            self._generate(steps=3, is_interrupted=True)
        with mock.patch.object(host.opts, "sd_unet", "None"):
            self._generate()
        self._generate()
        self._generate((8, 8))

    def _generate(self, size=None, batch=2, length=77, steps=1, is_interrupted=False):
        latent = torch.randn(batch, 4, *(size or next(self._sides)))
        context = torch.randn(batch, length, models.CONTEXT_WIDTH)

        def calls():
            yield from ((latent, torch.full([batch], 900.0 - 99 * n), context, None) for n in range(steps))
            if is_interrupted:
                raise Interrupted

        self.fields["jobs"] += 1
        with contextlib.suppress(Interrupted):
            job, _ = self._host.sample(calls(), total=20)
            self.fields.update(job.extra_generation_params.keys())


def test_memory_stays_flat_over_200_mixed_generations(host, service):
    session = Session(host)
    for model in ("unet", "controlnet"):
        service.export(Request.parse(service.store, profile=SMALL, model=model), Progress())
    for number in range(ROUNDS):
        session.play_round(number)
        if number + 1 == WARM_UP_ROUNDS:
            early = census()
    late = census()

    cached = {"Step cache": 10, "Step cache version": 10}
    assert session.fields == {"jobs": 200, "Engine": 130, "Engine fallback": 40} | cached
    assert (early["sessions"] > 0, early["ModuleServer"]) == (True, 1)
    assert late - early == {}
