"""The Q/DQ graph: what it computes, by ONNX's own reference, and that the real builder takes it."""

import sys
from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
from onnx.reference import ReferenceEvaluator

from sd_engines import EngineError
from sd_engines._base.precision import Precision
from sd_engines._base.progress import Progress
from sd_engines._graphs.baking import write_baked
from sd_engines._graphs.ports import Ports
from sd_engines._models.architecture import GraphSpec, Upsampling
from sd_engines._models.denoiser import DenoiserCall
from sd_engines._models.loading import read_model
from sd_engines._models.model import random_model
from sd_engines._models.storages import storages_for
from sd_engines._runtime.binding import from_its_library
from sd_engines._runtime.export import export_for_gpu
from sd_engines._runtime.quantisation.smoothquant import Quantiser
from sd_engines._runtime.request import Request
from sd_engines.ort_backend._cuda_layers import CudaLayers
from tests.ort import operators
from tests.support import models, parts, quantised
from tests.support.engines import SMALL

pytest.importorskip("tensorrt_rtx_bindings")

from sd_engines.trt_backend._build_log import captured
from sd_engines.trt_backend._dynamic_layers import DynamicLayers
from sd_engines.trt_backend._kernels import read_kernels
from sd_engines.trt_backend._layers import TrtLayers
from sd_engines.trt_backend._quantised_layers import QuantisedLayers
from tests.trt import plans
from tests.trt.test_real_builder import build

needs_no_driver = pytest.mark.skipif(sys.platform == "win32", reason="on Windows it needs a driver")


@pytest.fixture(autouse=True)
def _short_calibration(monkeypatch):
    monkeypatch.setattr("sd_engines._runtime.quantisation.calibration._MOST_RUNS", 2)


@pytest.mark.parametrize(("precision", "limit"), [(Precision.INT8, 0.1), (Precision.FP8, 0.2)])
def test_the_graph_computes_the_model(precision, limit, tmp_path):
    arguments, expected = models.example(models.shared())
    call, model = DenoiserCall(*arguments), read_model(models.shared().state_dict())
    quantiser = Quantiser(model, torch.device("cpu"), from_its_library, None)
    rounded, _ = quantiser.quantised(precision, call.shape, call, Progress())
    graph = model.architecture.write(
        QuantisedLayers(rounded.weights.shapes, precision), GraphSpec(Upsampling.CROP_FIRST)
    )
    write_baked(graph, rounded.weights, tmp_path / "model.onnx", Progress())
    baked = onnx.load(tmp_path / "model.onnx")
    onnx.checker.check_model(baked, full_check=True)

    ports = Ports(baked)
    inputs = ports.completed(call.inputs())
    sizes = ports.sizes_of(inputs)
    feed = {
        name: inputs.get(name, torch.zeros(port.shape_in(sizes))).to(port.dtype).numpy()
        for name, port in ports.inputs.items()
    }
    (noise,) = ReferenceEvaluator(baked).run(None, feed)
    assert 5e-3 < np.linalg.norm(noise - expected.numpy()) / np.linalg.norm(expected) < limit


@pytest.mark.slow
@needs_no_driver
@pytest.mark.parametrize(
    ("kind", "precision"),
    [("unet", "int8"), ("unet", "fp8"), ("sd3", "int8"), ("sd3", "fp8"), ("ltx", "int8")],
)
def test_the_real_builder_runs_rounded_layers_in_8_bits_with_fp32_sums(kind, precision, store, tmp_path):
    module = {"unet": lambda: models.shallow("SD 1.x"), "sd3": lambda: parts.sd3("3.5"), "ltx": parts.ltx}[
        kind
    ]()
    module.save_pretrained(tmp_path / "model")
    with captured() as log:
        engine = build(store, tmp_path / "model", precision=precision, weights="baked", profile=SMALL)
    plans.assert_sound(log, engine, read_model(tmp_path / "model").architecture)
    assert [file.name for file in engine.files if file.name.endswith(".plan")] == [
        f"stage-{n}.plan" for n in range(3)
    ]

    # The builder may merge products, so weights are counted and not kernels.
    graphs = list(map(onnx.load, engine.folder.glob("*.onnx")))
    used = {name for graph in graphs for node in graph.graph.node for name in node.input}
    ports = [port for graph in graphs for port in Ports(graph).weights.values() if port.name in used]
    rounded_count = sum(port.size_bytes for port in ports if port.dtype.itemsize == 1)
    products = [
        (kernel, operands)
        for kernel in read_kernels(log.getvalue())
        if len(operands := [x for x in kernel.inputs if x.dtype.lower() == precision]) == 2
    ]
    assert (
        sum(x.size_bytes for _, operands in products for x in operands if -1 not in x.shape) == rounded_count
    )
    assert rounded_count > 0
    assert {x.dtype for kernel, _ in products for x in kernel.outputs} == {"Float"}


@needs_no_driver
def test_fp8_needs_a_gpu_that_has_it(store):
    with pytest.raises(EngineError, match="cannot compute in fp8 on sm86"):
        build(store, models.shared().state_dict(), gpu_arch=86, precision="fp8")


def evaluated(model, precision, call, layers=None):
    """ONNX's own reference runs the graph of a shared engine."""
    layers = layers or DynamicLayers(model.weights.shapes, precision, Precision.FP16)
    layers.take_quantised(storages_for(model, precision))
    graph = model.architecture.write(layers, GraphSpec(Upsampling.CROP_FIRST))
    onnx.checker.check_model(graph, full_check=True)
    ports = Ports(graph)
    inputs = ports.completed(call.inputs())
    sizes = ports.sizes_of(inputs)
    feed = {
        name: inputs.get(name, torch.zeros(port.shape_in(sizes))).to(port.dtype).numpy()
        for name, port in ports.inputs.items()
    }
    fp8 = onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.FLOAT8E4M3FN)
    for weight, port in ports.weights.items():
        plain = replace(weight, form="") if weight.form == "channels_last" else weight  # a format, not axes
        x = (
            plain.derive({name: model.weights.stored(name) for name in weight.sources})
            .to(port.dtype)
            .reshape(port.shape())
        )
        feed[port.name] = (
            x.view(torch.uint8).numpy().view(fp8) if x.dtype == torch.float8_e4m3fn else x.numpy()
        )
    return torch.from_numpy(
        ReferenceEvaluator(graph, new_ops=operators._OPERATORS).run(None, feed)[0]
    ).float()


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "limit"), [(Precision.INT8, 0.1), (Precision.FP8, 0.2)])
def test_a_shared_engines_graph_computes_a_unet(precision, limit):
    arguments, expected = models.example(models.shared())
    noise = evaluated(read_model(models.shared().state_dict()), precision, DenoiserCall(*arguments))
    assert 5e-3 < quantised.rms(noise, expected) < limit


@pytest.mark.slow
@pytest.mark.parametrize(("form", "precision", "limit"), [("convrot", "int8", 0.01), ("fp8", "fp8", 0.03)])
def test_a_shared_engines_graph_computes_a_quantised_transformer(form, precision, limit, tmp_path):
    module, arguments = quantised.transformer(), quantised.arguments()
    model = read_model(quantised.save(tmp_path, module, *quantised.quantise(module, form)))
    noise = evaluated(model, Precision(precision), DenoiserCall(*arguments))
    assert quantised.rms(noise, quantised.answer(module, *arguments)) < limit


@pytest.mark.slow
@needs_no_driver
@pytest.mark.parametrize(("kind", "precision"), [("unet", "int8"), ("sd3", "int8"), ("sd3", "fp8")])
def test_the_real_builder_multiplies_in_8_bits_with_weights_as_inputs(kind, precision, store, tmp_path):
    if kind == "sd3":
        model, request = random_model(replace(quantised.ARCHITECTURE, table_side=64)), {}
    else:
        models.shallow("SD 1.x").save_pretrained(tmp_path / "unet")
        model, request = read_model(tmp_path / "unet"), {"profile": SMALL}
    with captured() as log:
        engine = export_for_gpu(
            model, 89, store, Request.parse(store, precision=precision, **request), Progress()
        )
    plans.assert_sound(log, engine, model.architecture)
    products = [
        operands
        for kernel in read_kernels(log.getvalue())
        if len(operands := [x for x in kernel.inputs if x.dtype.lower() == precision]) == 2
    ]
    graph = onnx.load(engine.folder / "model.onnx")
    used = {name for node in graph.graph.node for name in node.input}
    ports = [port for port in Ports(graph).weights.values() if port.name in used]
    expected = sum(port.size_bytes for port in ports if port.dtype.itemsize == 1)
    assert sum(x.size_bytes for operands in products for x in operands if -1 not in x.shape) == expected > 0


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["TensorRT", "TensorRT without fp8", "CUDA"])
def test_a_gpus_exact_graph_takes_fp8_weights_as_they_are(kind, tmp_path):
    module, arguments = quantised.transformer(), quantised.arguments()
    model = read_model(quantised.save(tmp_path, module, *quantised.quantise(module, "fp8")))
    shapes = model.weights.shapes
    layers = CudaLayers(shapes, Precision.FP32) if kind == "CUDA" else TrtLayers(shapes, Precision.FP32, True)
    layers.has_fp8 = kind != "TensorRT without fp8"
    noise = evaluated(model, Precision.FP32, DenoiserCall(*arguments), layers)
    assert models.error(noise, quantised.answer(module, *arguments)) < 1e-4
    ports = Ports(layers.graph.finish({}, Precision.FP32)).weights
    assert {each.sources[0] for each, port in ports.items() if port.dtype.itemsize == 1} == set(
        model.weights.storages
    )


@pytest.mark.slow
@needs_no_driver
def test_an_fp8_model_builds_for_a_gpu_without_that_type(store, tmp_path):
    module = quantised.transformer()
    engine = build(
        store, quantised.save(tmp_path, module, *quantised.quantise(module, "fp8")), 86, profile=SMALL
    )
    assert "for 8-bit weights" in engine.recipe.traits


@pytest.mark.slow
@needs_no_driver
@pytest.mark.parametrize(("gpu_arch", "precision"), [(89, Precision.INT8), (75, Precision.FP16)])
def test_an_int8_model_builds_in_int8_for_a_gpu_that_has_it(gpu_arch, precision, store, tmp_path):
    module = quantised.transformer()
    folder = quantised.save(tmp_path, module, *quantised.quantise(module, "convrot"))
    assert build(store, folder, gpu_arch, profile=SMALL).recipe.precision is precision
