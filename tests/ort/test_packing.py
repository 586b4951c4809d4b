import math

import pytest
import torch

from sd_engines._engine import Upsampling
from sd_engines._precision import Precision
from sd_engines._unet.graph import write_unet
from sd_engines._unet.layouts import LAYOUTS
from sd_engines.ort_backend._layers import FusedLayers
from sd_engines.ort_backend._packing import checksum, worth_packing


@pytest.mark.parametrize(("layout", "most"), [("sd15", 0.35), ("sdxl", 0.14)])
def test_a_small_share_is_packed_and_no_layer_of_a_plain_lora(layout, most):
    architecture = LAYOUTS[layout].architecture()
    layers = FusedLayers(architecture.weight_shapes, Precision.FP32, "cpu")
    ports = worth_packing(write_unet(architecture, layers, Upsampling.CROP_FIRST)).values()
    assert 0.1 < sum(math.prod(port.axes) for port in ports) / architecture.parameter_count < most
    assert not any("transformer_blocks" in port.name or "proj_" in port.name for port in ports)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_the_checksum_sees_one_bit_and_any_reordering_and_no_layout(dtype):
    x = torch.randn(8, 8, 3, 3).to(dtype)
    nudged = x.clone()
    nudged.view(torch.uint8)[1, 2, 0, 0] ^= 1
    others = (x, nudged, -x, x.flip(0), x.flip(1), x.flip(3))
    assert len({checksum({"w": each}) for each in others}) == len(others)
    assert checksum({"w": x.to(memory_format=torch.channels_last)}) == checksum({"w": x})
