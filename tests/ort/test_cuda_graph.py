"""The graph for CUDA. Its operators have no CPU kernels, so references stand in for them."""

import math
from collections import Counter

import onnxruntime
import pytest
import torch
from diffusers.models.upsampling import Upsample2D
from onnxruntime.capi import _pybind_state
from torch.nn import functional

from sd_engines._base.precision import Precision
from sd_engines._graphs.ports import Ports
from sd_engines._models.architecture import GraphSpec, Upsampling
from sd_engines._models.denoiser import DenoiserCall
from sd_engines._models.loading import read_model
from sd_engines._models.unet.detect import detect
from sd_engines._models.unet.diffusers_format import checkpoint_names, settings_from_config
from sd_engines._models.unet.layouts import LAYOUTS
from sd_engines._runtime.binding import MOST_COPIED
from sd_engines.ort_backend._cuda_layers import CudaLayers
from tests.models.families.cases import CASES
from tests.ort.operators import evaluator, without_rounding
from tests.support import models

FUSED = {
    *("NhwcConv", "GroupNorm", "SkipGroupNorm", "SkipLayerNormalization"),
    *("MultiHeadAttention", "BiasSplitGelu", "BiasAdd"),
}
NARROW = {"block_out_channels": (64, 128), "attention_head_dim": 4}


def write(architecture, precision=Precision.FP16, upsampling=Upsampling.CROP_FIRST):
    return architecture.write(CudaLayers(architecture.weight_shapes, precision), GraphSpec(upsampling))


def weights_of(unet):
    tensors = unet.state_dict()
    return {name: tensors[theirs] for name, theirs in checkpoint_names(tensors).items()}


def architecture_of(unet):
    shapes = {name: tuple(x.shape) for name, x in weights_of(unet).items()}
    return detect(shapes, settings_from_config(dict(unet.config)))


def error(graph, unet, control=(), **size):
    arguments, expected = models.example(
        unet, control=control, **{"height": 9, "width": 6, "length": 7} | size
    )
    ports, weights = Ports(graph), weights_of(unet)
    inputs = {name: torch.zeros(port.shape()) for name, port in ports.inputs.items()}
    inputs |= ports.completed(DenoiserCall(*arguments, tuple(control)).inputs())
    feeds = {name: x.to(ports.inputs[name].dtype) for name, x in inputs.items()}
    for weight, port in ports.weights.items():
        feeds[port.name] = weight.derive(weights).to(port.dtype)
        assert feeds[port.name].shape == port.shape()
    return models.error(evaluator(graph)(feeds)["noise"], expected)


def residuals(architecture, height=9, width=6):
    torch.manual_seed(0)
    return [
        torch.randn(2, channels, math.ceil(height / 2**level), math.ceil(width / 2**level))
        for channels, level in architecture.residuals
    ]


def operators(graph):
    return Counter(node.op_type for node in graph.graph.node)


def attention_operands(graph):
    """One is packed QKV, two is packed KV."""
    return Counter(len(node.input) for node in graph.graph.node if node.op_type == "MultiHeadAttention")


@pytest.mark.parametrize("family", models.FAMILIES)
def test_family_matches_diffusers(family):
    levels = len(models.CONFIGS[family]["block_out_channels"])
    unet = models.build(family, block_out_channels=(64, 64, 320, 64)[:levels], attention_head_dim=4)
    architecture = architecture_of(unet)
    graph = write(architecture)
    assert set(operators(graph)) >= FUSED
    assert attention_operands(graph)[1] == sum(each.depth for each in architecture.transformers)
    assert error(without_rounding(graph), unet, residuals(architecture)) < 1e-4


@pytest.mark.parametrize(("precision", "limit"), [(Precision.FP32, 1e-4), (Precision.FP16, 1e-2)])
@pytest.mark.parametrize("size", [{"height": 8, "width": 4}, {"batch": 1, "height": 1, "width": 3}])
def test_each_precision_without_control(precision, limit, size):
    unet = models.shared(**NARROW)
    graph = write(architecture_of(unet), precision)
    assert set(attention_operands(graph)) == ({1, 2} if precision is Precision.FP16 else {3})
    assert error(graph, unet, **size) < limit


def test_automatic1111_convolves_before_it_crops(monkeypatch):
    def convolve_then_resize(self, x, size=None, *_, **__):
        return functional.interpolate(self.conv(functional.interpolate(x, scale_factor=2.0)), size)

    monkeypatch.setattr(Upsample2D, "forward", convolve_then_resize)
    unet = models.shared(**NARROW)
    graphs = {order: write(architecture_of(unet), Precision.FP32, order) for order in Upsampling}
    assert error(graphs[Upsampling.CROP_LAST], unet) < 1e-4
    assert error(graphs[Upsampling.CROP_FIRST], unet) > 1e-2


def test_layers_outside_the_kernels_limits_are_written_plainly():
    unet = models.build(
        block_out_channels=(12, 105), norm_num_groups=3, norm_eps=0.1, attention_head_dim=(4, 5)
    )
    architecture = architecture_of(unet)
    graph = write(architecture)
    assert set(operators(graph)) >= {"ReduceMean", "GroupNorm", "Pad", "Gelu"}
    assert error(without_rounding(graph), unet, residuals(architecture)) < 1e-4


@pytest.mark.parametrize("layout", ["sd15", "sd21", "sdxl"])
def test_full_size_graphs_are_fused_throughout(layout):
    architecture = LAYOUTS[layout].architecture()
    graph, blocks = write(architecture), sum(each.depth for each in architecture.transformers)
    counts = operators(graph)
    assert not {"Conv", "Gemm", "ReduceMean", "Gelu", "Pad"} & set(counts)
    assert (counts["BiasSplitGelu"], counts["SkipLayerNormalization"]) == (blocks, 2 * blocks)
    # Only where tensors come and go.
    assert counts["Transpose"] == 2 + len(architecture.residuals) + len(architecture.adapter_sites)

    weights = Ports(graph).weights
    assert sorted(name for weight in weights for name in weight.sources) == sorted(architecture.weight_shapes)
    copied = sum(
        port.size_bytes for each, port in weights.items() if each.form or port.dtype != torch.float16
    )
    assert (copied / 2 < MOST_COPIED * architecture.parameter_count) == (layout == "sdxl")
    assert attention_operands(graph) == {1: blocks, 3 if layout == "sdxl" else 2: blocks}


def check_against_schemas(graph):
    """Loading checks every node's inputs, attributes, types and shapes. Kernels are looked for only later."""
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.strict_shape_type_inference", "1")
    _pybind_state.InferenceSession(options, graph.SerializeToString(), False, False)


@pytest.mark.parametrize("precision", [Precision.FP16, Precision.FP32])
@pytest.mark.parametrize("layout", ["sd15", "sd21", "sdxl"])
def test_every_node_fits_its_schema(layout, precision):
    graph = write(LAYOUTS[layout].architecture(), precision)
    check_against_schemas(graph)

    norm = next(node for node in graph.graph.node if node.op_type == "GroupNorm")
    norm.attribute[0].name = "misspelt"
    with pytest.raises(Exception, match="misspelt"):
        check_against_schemas(graph)


@pytest.mark.slow
@pytest.mark.parametrize("release", ["1.24.1", "1.26.0"])
@pytest.mark.parametrize(
    "name", [name for name, case in CASES.items() if "VAE" not in case.family and name != "ltx views"]
)
def test_every_node_of_a_transformer_takes_bf16(name, release, tmp_path, monkeypatch):
    monkeypatch.setattr(onnxruntime, "__version__", release)
    CASES[name].build().save_pretrained(tmp_path)
    graph = write(read_model(tmp_path).architecture, Precision.BF16)
    check_against_schemas(graph)
    assert ("MultiHeadAttention" if release == "1.26.0" else "Attention") not in operators(graph)
    assert "FastGelu" not in operators(graph)
