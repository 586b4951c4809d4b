"""The adapter for the Forge family, on a stand-in host and the stand-in GPU."""

import gc
import sys
import weakref
from types import SimpleNamespace

import pytest
import torch

from sd_engines._base.errors import EngineError
from sd_engines._base.precision import Precision
from sd_engines._base.progress import Progress
from sd_engines._runtime.request import Request
from tests.hosts.webui.standin.forge import Forge, Objects
from tests.support import models, parts
from tests.support.engines import SMALL, rewrite_check


@pytest.fixture
def host_class():
    return Forge


@pytest.fixture
def export(adapter, unet, service):
    def export(backend="ort", weights="inputs"):
        engine = service.export(
            Request.parse(adapter.store, None, SMALL, backend, "auto", weights), Progress()
        )
        return rewrite_check(adapter.store, engine, engine_seconds=1, pytorch_seconds=2)

    return export


def picture(host, reference, **extras):
    """The infotext of a step whose result is right."""
    arguments, expected = models.example(reference)
    fields, noise = host.step(arguments, **extras)
    assert models.error(noise, expected) < 1e-4
    return fields


def parked(adapter, unet):
    return sum(map(adapter.servers[unet]._parking.holds, unet.parameters()))


@pytest.mark.field_case("Forge exports before its first image")
@pytest.mark.field_case("Forge runs the engine that SD Unet names")
def test_an_export_before_any_picture_loads_the_model_and_its_label_selects_it(host, reference, service):
    sd_models, host.model_data.sd_model = host.modules.sd_models, SimpleNamespace()  # Forge's placeholder
    host.model_data.forge_loading_parameters = {"checkpoint_info": "selected"}
    sd_models.select_checkpoint, sd_models.forge_model_reload = (
        lambda: "selected",
        lambda: host.load(reference),
    )
    engine = service.export(Request.parse(service.store, profile=SMALL), Progress())
    host.opts.sd_unet, host.pytorch_calls = engine.label, 0
    assert (engine.check.passed, picture(host, reference), host.pytorch_calls) == (
        True,
        {"Engine": engine.id},
        0,
    )


@pytest.mark.field_case("Hypernetworks and ToMe give PyTorch's image, with a reason")
def test_only_options_known_to_be_harmless_reach_the_engine(host, reference, export):
    on_engine = {"Engine": export().id}
    plain = {"sigmas": torch.ones(1), "cond_or_uncond": [1, 0], "patches": {"attn1_patch": []}, "new": None}
    assert picture(host, reference, transformer_options=plain, control_model=object()) == on_engine

    patch = eval(compile("lambda h: h", str(host.extensions_dir / "glow" / "scripts" / "glow.py"), "eval"))
    for options, cause in (
        ({"patches": {"output_block_patch": [patch]}}, "the extension glow"),
        ({"patches_replace": {"attn1": {("middle", 0): patch}}}, "the extension glow"),
        ({"block_modifiers": [patch]}, "the extension glow"),
        ({"group_norm_wrapper": patch}, "the extension glow"),
        ({"new": 0}, "option 'new'"),
    ):
        assert cause in picture(host, reference, transformer_options=plain | options)["Engine fallback"]
    assert "frames" in picture(host, reference, frames=8)["Engine fallback"]
    assert picture(host, reference, transformer_options=plain) == on_engine


def test_residuals_are_taken_from_the_ends_of_their_lists_and_only_once(
    host, adapter, unet, reference, export
):
    engine, architecture = export(), adapter.servers[unet].binding.model.architecture
    residuals = [torch.randn(2, width, 8 >> level, 8 >> level) for width, level in architecture.residuals]
    arguments, expected = models.example(reference, control=residuals)
    for options, field, left in (({}, "Engine", 0), ({"new": 1}, "Engine fallback", len(residuals))):
        control = {"input": [], "middle": residuals[-1:], "output": residuals[:-1]}
        fields, noise = host.step(arguments, control=control, transformer_options=options)
        assert models.error(noise, expected) < 1e-4
        assert (list(fields), sum(map(len, control.values()))) == ([field], left)
    assert engine.check.passed


class ControlLoraOps:
    class Conv2d(torch.nn.Conv2d): ...


class NewOperations:
    class Conv2d(torch.nn.Conv2d): ...


class Quantised(torch.nn.Parameter): ...


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda layer: setattr(layer, "forge_online_loras", {"weight": [1]}), "as each layer runs"),
        (lambda layer: layer.weight_function.append(abs), "as each layer runs"),
        (lambda layer: setattr(layer, "scale_weight", torch.ones(())), "scaled"),
        (lambda layer: setattr(layer, "weight", Quantised(layer.weight.data, False)), "quantised"),
        (lambda layer: setattr(layer, "__class__", NewOperations.Conv2d), "quantised"),
        (lambda layer: setattr(layer, "__class__", ControlLoraOps.Conv2d), "Control-LoRA"),
    ],
)
def test_a_layer_that_computes_with_other_weights_than_its_own(change, cause, host, unet, reference, export):
    layer = unet.get_submodule("out.2")
    layer.weight_function = []
    assert export().id == picture(host, reference)["Engine"]
    with torch.inference_mode():
        change(layer)
    assert cause in picture(host, reference)["Engine fallback"]


def test_a_list_of_patches_that_is_emptied_in_place(host, unet, reference, export):
    engine = export()
    patches = unet.get_submodule("out.2").bias_function = [abs]
    assert "Engine fallback" in picture(host, reference)
    patches.clear()
    assert picture(host, reference) == {"Engine": engine.id}


def test_the_precision_is_the_one_that_the_host_computes_in(host, adapter, unet):
    host.patcher.model.computation_dtype = torch.bfloat16
    assert adapter.webui.precision() is Precision.BF16


@pytest.mark.slow
def test_a_write_in_inference_mode_is_seen_between_steps(gpu, host, unet, reference, export):
    engine = export("trt", "refit")
    other = models.build()
    other.conv_out.bias += 1
    arguments, expected = models.example(other)

    def steps():
        yield arguments
        with torch.inference_mode():
            unet.get_parameter("out.2.bias").add_(1)
        yield arguments

    job, (_, second) = host.sample(steps())
    assert models.error(second, expected) < 1e-4
    assert job.extra_generation_params == {"Engine": engine.id}


@pytest.mark.slow
@pytest.mark.parametrize("weights", ["inputs", "refit"])
def test_old_weights_are_free_while_the_host_merges(weights, gpu, host, adapter, unet, export):
    on_engine = {"Engine": export("trt", weights).id}
    other = models.build()  # running `reference` would take the weights back: it shares the UNet's layers
    assert picture(host, other) == on_engine
    other.conv_out.weight *= 2

    def merge():
        old = weakref.ref(unet.get_parameter("out.2.weight"))
        host.replace("out.2.weight", old() * 2)
        gc.collect()
        assert (old(), parked(adapter, unet)) == (None, 0)

    host.loader.refresh({"lora": merge})
    assert picture(host, other) == on_engine
    loads, model = gpu.loads, adapter.servers[unet].binding.model
    host.loader.refresh({"lora": merge})
    assert picture(host, other) == on_engine
    assert (gpu.loads, adapter.servers[unet].binding.model) == (loads, model)


@pytest.mark.slow
@pytest.mark.parametrize(
    "move",
    [
        lambda host: host.patcher.forge_patch_model(torch.device("cpu")),
        lambda host: host.patcher.forge_unpatch_model(torch.device("cpu")),
        lambda _host: sys.modules["backend.memory_management"].unload_all_models(),
    ],
)
def test_parked_weights_are_back_before_the_host_moves_them(
    move, gpu, host, adapter, unet, reference, export
):
    on_engine = {"Engine": export("trt", "baked").id}
    assert picture(host, reference) == on_engine
    parking = adapter.servers[unet]._parking
    assert all(map(parking.holds, unet.parameters()))
    move(host)  # outside inference mode, as from a route
    assert (any(map(parking.holds, unet.parameters())), len(gpu.engines)) == (False, 0)
    assert picture(host, reference) == on_engine


def test_sd3_runs_on_pytorch_and_says_why(host, unet, service):
    denoiser = host.model_data.sd_model.model
    denoiser.diffusion_model = host.load_sd3(parts.sd3())
    host.model_data.sd_model.forge_objects = objects = Objects(unet=host.patcher)
    host.model_data.sd_model.forge_objects_after_applying_lora = objects
    arguments = torch.randn(1, 16, 4, 4), torch.ones(1), torch.randn(1, 24), torch.randn(1, 9, parts.T5_WIDTH)
    fields, _ = host.step(arguments)
    assert "run SD3 in AUTOMATIC1111" in fields["Engine fallback"]
    with pytest.raises(EngineError, match="run SD3 in AUTOMATIC1111"):
        service.export(Request(), Progress())
