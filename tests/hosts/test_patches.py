"""From a host's audit to an engine with graph options, through the server."""

import pytest
import torch

from sd_engines._base.errors import Fallback
from sd_engines._base.precision import Precision
from sd_engines._base.progress import Progress
from sd_engines._runtime.dispatch import Choice
from sd_engines._runtime.export import export
from sd_engines._runtime.on_demand import OnDemand
from sd_engines._runtime.reference import library_reference
from sd_engines._runtime.request import Request
from sd_engines._runtime.step_cache.schedule import Schedule, Step
from sd_engines.hosts._server.layer_watch import LayerWatch
from sd_engines.hosts._server.live_module import LiveModule, Patches
from sd_engines.hosts._server.server import ModuleServer
from tests.support import models, toy
from tests.support.engines import SMALL


class ToyHost(LiveModule):
    """Lists the names of its patches, as a WebUI's extensions do."""

    device = torch.device("cpu")

    def __init__(self, module):
        super().__init__(module)
        self.patches, self.audits = [], 0

    def patch(self, name="film", **inputs):
        self.patches[:], self.module.film = [name] if inputs else [], inputs

    def choice(self, binding):
        return Choice(Precision.FP32)

    def audit(self):
        self.audits += 1
        patches = Patches(extend=lambda call, _: call.with_options(self.patches, self.module.film))
        return patches if self.patches else None

    def watch_layers(self):
        return LayerWatch(self.module, [self.patches])

    def read(self):
        return toy.read(self.module)

    def reference(self, architecture):
        return library_reference(architecture, self.module)


@pytest.fixture
def host():
    module = toy.build()  # the host holds it only weakly
    yield ToyHost(module)
    del module


@pytest.fixture
def server(host, store):
    return ModuleServer(host, store, OnDemand("ort"))


def serve(server, *cache):
    """Returns the engine that ran, once its result has matched the host's patched module."""
    call, module = toy.call(), server.live.module
    arguments = call.latent, call.timesteps, call.context
    served = server.serve(lambda model: model.bridge.translate(module, *arguments).call, *cache)
    assert models.error(served.noise, module(*arguments)) < 1e-4
    return served.engine


def gain(value):
    return value * torch.linspace(0.5, 1.5, toy.WIDTH).view(1, -1, 1, 1)


@pytest.mark.slow
def test_a_patch_gets_an_engine_of_its_own_and_its_inputs_build_nothing(host, server, store, engine_runs):
    plain = serve(server)
    host.patch(gain=gain(1))
    patched = serve(server)
    assert (plain.recipe.options, patched.recipe.options, patched.check.passed) == ((), ("film",), True)

    audits = host.audits
    host.patch(gain=gain(3), shift=torch.randn(2, toy.WIDTH, 6, 9))
    assert (serve(server).id, host.audits) == (patched.id, audits)
    assert torch.equal(engine_runs[-1]["gain"], gain(3).expand(2, -1, -1, -1))

    host.patch()
    assert serve(server).id == plain.id
    assert len(store.engines()) == 2


def test_the_step_cache_computes_a_step_whose_patch_has_other_inputs(host, server, reused):
    schedule, job = Schedule(every=(9,)), object()
    for number, value in enumerate([1, 1, 2]):
        host.patch(gain=gain(value))
        engine = serve(server, schedule, Step(schedule, job, number, 3))
    assert (engine.recipe.options, engine.recipe.cut) == (("film",), (1, 3))
    assert reused == [(0, False), (1, True), (2, False)]


def test_a_patch_that_no_graph_has_falls_back_only_while_it_lasts(host, server):
    host.patch("tiling", gain=gain(1))
    with pytest.raises(Fallback, match="no option 'tiling'"):
        serve(server)
    host.patch()
    assert serve(server).recipe.options == ()


def test_an_input_for_another_batch_falls_back(host, server):
    host.patch(gain=gain(1).expand(3, -1, -1, -1))
    with pytest.raises(Fallback, match="the batch has 2 rows"):
        serve(server)


def test_a_plain_engine_is_not_checked_against_a_patched_module(host, server, store):
    host.patch(gain=gain(2))
    engine = export(server.binding, store, Request.parse(store, profile=SMALL), Progress())
    assert (engine.status, "other patches" in engine.unchecked_reason) == ("unchecked", True)
    host.patch()
    assert (serve(server).id, store.engines()[0].check.passed) == (engine.id, True)
