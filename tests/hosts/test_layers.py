"""The layerwise engine, in a small host whose UNet has patches that nothing recognises."""

import contextlib
import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from sd_engines._base.errors import EngineError, Fallback
from sd_engines._base.precision import Precision
from sd_engines._base.profiles import CallShape
from sd_engines._models.unet.blocks import ResBlock, Transformer, Upsample
from sd_engines._models.unet.diffusers_format import diffusers_layers
from sd_engines._models.unet.layerwise import layer_inputs
from sd_engines._models.unet.reading import read_with_config
from sd_engines._runtime.dispatch import Choice
from sd_engines._runtime.layerwise import LayerwiseRunner
from sd_engines._runtime.on_demand import OnDemand
from sd_engines._weights.lazy import Weights
from sd_engines.hosts._diffusers.audit import PipelineAudit
from sd_engines.hosts._server.layer_server import LayerCall, LayerServer, SeparableModule
from sd_engines.hosts._server.layer_watch import LayerWatch
from sd_engines.hosts._server.report import Report
from tests.ort import standin as ort_cuda
from tests.support import engines, models
from tests.support.standins import gpu

pytestmark = pytest.mark.slow

MIDDLE = "middle_block.1"


class Host(SeparableModule):
    """Finds a layer patched if any part of it has a hook or a `forward` of its own."""

    device = torch.device("cpu")

    def __init__(self, unet):
        super().__init__(unet)
        architecture = self.read().architecture
        theirs = {ours: name for name, ours in diffusers_layers(architecture).items()}
        self.layers = {layer.name: layer for layer in architecture.layers}
        self.paths = {
            name: next(path for ours, path in theirs.items() if ours.startswith(f"{name}.")).split(".")
            for name in self.layers
        }

    def choice(self, binding):
        return Choice(Precision.FP32)

    def watch_layers(self):
        return LayerWatch(self.module)

    def read(self):
        return read_with_config(Weights.of(dict(self.module.named_parameters())), dict(self.module.config))

    def reference(self, architecture):
        raise AssertionError("a patched module must not be run for a self-check")

    def layer(self, name):
        path = self.paths[name]
        return self.module.get_submodule(".".join(path[: 3 if path[0] == "mid_block" else 4]))

    def audit_layer(self, name):
        layer, *parts = self.layer(name).modules()
        if "forward" in vars(layer) or any(x._forward_hooks or "forward" in vars(x) for x in parts):
            raise Fallback("it is patched")

    def watch_layer(self, name):
        return PipelineAudit(self.module, "").watch(self.layer(name))

    def layer_call(self, name, args, kwargs):
        match layer := self.layers[name]:
            case ResBlock():
                return LayerCall(layer_inputs(layer, *args))
            case Transformer():
                return LayerCall(
                    layer_inputs(layer, *args, context=kwargs["encoder_hidden_states"]), lambda x: (x,)
                )
            case Upsample():
                return LayerCall(layer_inputs(layer, args[0], size=args[1]))
        return LayerCall(layer_inputs(layer, *args))


@pytest.fixture
def unet():
    return models.build(norm_num_groups=4)  # with a group for each channel, the norms cancel the timestep


@pytest.fixture
def server(unet, store):
    return LayerServer(Host(unet), store, OnDemand("ort"))


@pytest.fixture
def layer_runs(monkeypatch):
    runs, run = [], LayerwiseRunner.run_layer
    monkeypatch.setattr(
        LayerwiseRunner, "run_layer", lambda self, *args: runs.append(args[0]) or run(self, *args)
    )
    return runs


@torch.no_grad()
def serve(server, batch=2, height=8, width=8):
    """Returns the record of a pass whose result has matched that of PyTorch alone."""
    unet = server.live.module
    (latent, timesteps, context, _), alone = models.example(unet, batch, height, width)
    attributes = [dict(vars(layer)) for layer in unet.modules()]
    with server.serving(CallShape(batch, height, width, 77), Fallback("of a patch")) as record:
        result = unet(latent, timesteps, context).sample
    assert models.error(result, alone) < 1e-4
    assert [vars(layer).keys() for layer in unet.modules()] == [each.keys() for each in attributes]
    return record


def doubled(_layer, _args, result):
    return 2 * result


@pytest.mark.parametrize("place", ["ort cpu", "ort standin", "trt standin"])
def test_a_hook_in_one_layer_costs_that_layer_alone(place, unet, store, monkeypatch, layer_runs):
    if place != "ort cpu":
        (ort_cuda if place == "ort standin" else gpu).install(monkeypatch)
    server = LayerServer(Host(unet), store, OnDemand(place.split()[0]))
    _, plain = models.example(unet)
    unet.mid_block.attentions[0].transformer_blocks[0].attn1.register_forward_hook(doubled)
    assert models.error(models.example(unet)[1], plain) > 1e-3
    assert serve(server).engine.check.passed
    for size in ((2, 8, 8), (3, 9, 11), (37, 8, 8)):
        layer_runs.clear()
        record = serve(server, *size)
        assert record.on_pytorch == {MIDDLE: "it is patched"}
        assert record.on_engine == set(layer_runs) == server.live.layers.keys() - {MIDDLE}


def test_one_engine_serves_every_patch_and_the_report_names_what_pytorch_ran(server, unet, store):
    def told():
        report = Report()
        report.add(serve(server))
        return report.infotext()["Engine fallback"], report.summary().partition(". ")[2]

    unet.enable_freeu(0.9, 0.2, 1.5, 1.6)
    assert told() == (
        "for the code between its layers alone, of a patch",
        "PyTorch ran the code between its layers, because of a patch",
    )
    unet.mid_block.resnets[1].conv1.register_forward_hook(doubled)
    assert told()[0] == "for middle_block.2 alone, it is patched"
    for name, layer in unet.named_modules():
        if name.endswith("attn2"):
            layer.register_forward_hook(doubled)
    assert told()[0] == "for every Transformer2DModel and middle_block.2 alone, it is patched"
    assert len(store.engines()) == 1


def test_a_patch_that_shrinks_the_image_between_layers_leaves_every_layer_on_the_engine(server, unet):
    def resized(factor):
        return lambda _, args: (torch.nn.functional.interpolate(args[0], scale_factor=factor), *args[1:])

    unet.mid_block.resnets[0].register_forward_pre_hook(resized(0.5))
    unet.mid_block.resnets[1].register_forward_pre_hook(resized(2))
    assert serve(server).on_engine == server.live.layers.keys()


@pytest.mark.parametrize("change", ["hook", "weights", "forward"])
def test_a_layer_that_a_patch_changes_within_the_pass_runs_on_pytorch(change, server, unet):
    layer, undo = unet.mid_block.resnets[0], contextlib.ExitStack()

    def begin(*_):
        if change == "hook":
            undo.enter_context(layer.conv1.register_forward_hook(doubled))
        elif change == "weights":
            layer.conv1.weight.neg_()
            undo.callback(layer.conv1.weight.neg_)
        else:
            own, inner = vars(layer).get("forward"), layer.forward
            layer.forward = lambda *args: 2 * inner(*args)
            undo.callback(
                functools.partial(setattr, layer, "forward", own)
                if own
                else lambda: delattr(layer, "forward")
            )

    unet.conv_in.register_forward_pre_hook(begin)
    unet.conv_out.register_forward_pre_hook(lambda *_: undo.close())
    assert server.live.layers.keys() - serve(server).on_engine == {"middle_block.0"}


def test_another_thread_that_shares_the_module_stays_on_pytorch(server, unet, layer_runs):
    (latent, timesteps, context, _), expected = models.example(unet)
    with torch.no_grad(), server.serving(CallShape(2, 8, 8, 77), Fallback("of a patch")):
        layer_runs.clear()
        with ThreadPoolExecutor() as pool:
            result = pool.submit(torch.no_grad()(unet), latent, timesteps, context).result().sample
    assert (torch.equal(result, expected), layer_runs) == (True, [])


def test_new_weights_reach_the_layers(server, unet):
    serve(server)
    unet.load_state_dict(models.build(seed=1, norm_num_groups=4).state_dict(), assign=True)
    assert not serve(server).on_pytorch


@pytest.mark.parametrize(("fault", "reason"), [("error", "broke"), ("nan", "gave NaN")])
def test_pytorch_runs_a_layer_that_the_engine_fails_on(fault, reason, server, monkeypatch):
    serve(server)
    run = LayerwiseRunner.run_layer

    def failing(self, layer, inputs):
        if layer == MIDDLE and fault == "error":
            raise EngineError("It broke.")
        return run(self, layer, inputs) * (torch.nan if layer == MIDDLE else 1)

    monkeypatch.setattr(LayerwiseRunner, "run_layer", failing)
    ((layer, told),) = serve(server).on_pytorch.items()
    assert (layer, reason in told) == (MIDDLE, True)


def test_no_engine_is_built_for_a_model_that_is_patched_nearly_everywhere(server, unet, store):
    for layer in unet.modules():
        if isinstance(layer, torch.nn.GroupNorm):
            layer.register_forward_hook(doubled)
    with pytest.raises(Fallback, match="too few of its layers"):
        serve(server)
    assert not store.engines()


def test_an_engine_that_measured_slower_is_not_used_unless_asked_for(server, monkeypatch):
    monkeypatch.setattr("sd_engines._store.engine.Check.speedup", 0.9)
    serve(server)
    server.begin_job()
    monkeypatch.setattr(Host, "choice", lambda *_: Choice(Precision.FP32, only_faster=True))
    with pytest.raises(Fallback, match="measured slower"):
        serve(server)


def test_automatic_leaves_the_layers_to_pytorch_if_only_a_patched_one_measured_faster(server, unet, store):
    serve(server)
    (engine,) = store.engines()
    saved = engine.check.seconds_saved
    assert saved.keys() == server.live.layers.keys()
    saved = dict.fromkeys(saved, -0.001) | {MIDDLE: 1.0}
    engines.rewrite_check(store, engine, seconds_saved=saved, engine_seconds=1.0, pytorch_seconds=2.0)
    server.close()
    server.live.choice = lambda _: Choice(Precision.FP32, only_faster=True)
    assert serve(server).on_engine == serve(server).on_engine == saved.keys()

    hook = unet.mid_block.attentions[0].proj_in.register_forward_hook(doubled)
    serve(server)
    with pytest.raises(Fallback, match="measured no faster"):
        serve(server)
    hook.remove()
    server.begin_job()
    assert serve(server).on_engine == saved.keys()
