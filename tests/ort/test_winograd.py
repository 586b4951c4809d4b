import onnx
import onnxruntime
import pytest
import torch
from torch.nn import functional

import sd_engines
from sd_engines._base.precision import Precision
from sd_engines._graphs.builder import GraphBuilder
from sd_engines._models.unet.layouts import LAYOUTS
from sd_engines.ort_backend._winograd import Transforms, plan_tiles, winograd_conv
from tests.support import models


@pytest.mark.parametrize("in_parts", [False, True], ids=["whole", "in parts"])
@pytest.mark.parametrize("tile", [2, 4, "doubling"])
def test_it_is_a_convolution_at_every_remainder(tile, in_parts, monkeypatch):
    if in_parts:
        monkeypatch.setattr("sd_engines.ort_backend._winograd._LARGEST_FILTER", 7 * 5 * 7)
    transforms = Transforms.for_doubling() if tile == "doubling" else Transforms.for_tile(tile)
    graph = GraphBuilder()
    inputs = (
        graph.input("x", Precision.FP32, ["b", 5, "h", "w"]),
        graph.input("w", Precision.FP32, [7, 5, 3, 3]),
    )
    model = graph.finish({"y": (winograd_conv(graph, *inputs, 7, 5, transforms), [None] * 4)}, Precision.FP32)
    assert ([node.op_type for node in model.graph.node].count("Gemm") > 1) == in_parts
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])

    torch.manual_seed(0)
    weight = torch.randn(7, 5, 3, 3)
    for batch, height, width in ((1, 1, 1), (2, 8, 5), (3, 6, 11)):
        image = torch.randn(batch, 5, height, width)
        (result,) = session.run(None, {"x": image.numpy(), "w": weight.numpy()})
        large = functional.interpolate(image, scale_factor=2) if tile == "doubling" else image
        expected = functional.conv2d(large, weight, padding=1)
        cropped = torch.from_numpy(result)[..., : large.shape[2], : large.shape[3]]
        assert models.error(cropped, expected) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("size", [(9, 6), (32, 40), (2, 1)])
def test_a_unet_wide_enough_for_it_and_for_runs_of_rows_matches_diffusers(size, store):
    reference = models.shared(block_out_channels=(256, 256))
    arguments, expected = models.example(reference, 2, *size)
    assert (
        models.error(sd_engines.load_unet(reference.state_dict(), store=store.root)(*arguments), expected)
        < 1e-4
    )
    graph = onnx.load(store.engines()[0].folder / "model.onnx").graph
    assert {"DepthToSpace", "FusedMatMul", "BiasGelu"} <= {node.op_type for node in graph.node}


def test_all_but_the_innermost_level_get_it_and_the_widest_filters_get_small_tiles():
    shapes = LAYOUTS["sd15"].architecture().weight_shapes
    tiles = plan_tiles(shapes)
    assert {(shapes[name][0], tile) for name, tile in tiles.items()} >= {(320, 4), (640, 4), (1280, 2)}
    assert not any(name.startswith("middle_block") for name in tiles)
    assert tiles["output_blocks.3.0.in_layers.2.weight"] == 2
