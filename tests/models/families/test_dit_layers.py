"""The shared layers that Flux's own parity tests do not reach."""

import onnxruntime
import pytest
import torch
from diffusers.models.embeddings import apply_rotary_emb

from sd_engines._base.precision import Precision
from sd_engines._base.presets import BUILT_IN
from sd_engines._base.profiles import CallShape
from sd_engines._graphs.layers import Layers
from sd_engines._models.flux import Flux
from sd_engines.ort_backend._layers import FusedLayers

HEADS, HEAD_WIDTH = 3, 8
WIDTH = HEADS * HEAD_WIDTH
KINDS = {
    "standard": lambda: Layers({}, Precision.FP32),
    "cpu": lambda: FusedLayers({}, Precision.FP32, "cpu"),
}


def computed(nn, write, **tensors):
    result = write(*(nn.input(name, *x.shape) for name, x in tensors.items()))
    graph = nn.graph.finish({"out": (result, next(iter(tensors.values())).shape)}, Precision.FP32)
    session = onnxruntime.InferenceSession(graph.SerializeToString(), providers=["CPUExecutionProvider"])
    return torch.from_numpy(session.run(None, {name: x.numpy() for name, x in tensors.items()})[0])


def by_head(x):
    return x.unflatten(2, (HEADS, HEAD_WIDTH)).transpose(1, 2)


@pytest.mark.parametrize("kind", KINDS)
def test_rope_by_halves_has_a_table_for_each_row(kind):
    torch.manual_seed(0)
    nn, x, angles = KINDS[kind](), torch.randn(2, 5, WIDTH), torch.randn(2, 5, HEAD_WIDTH // 2)
    found = computed(
        nn,
        lambda *each: nn.rope_on_heads(*each, HEADS, HEAD_WIDTH, False),
        x=x,
        c=angles.cos(),
        s=angles.sin(),
    )
    for row, both in enumerate(angles.repeat(1, 1, 2)):
        expected = apply_rotary_emb(by_head(x)[[row]], (both.cos(), both.sin()), use_real_unbind_dim=-2)
        torch.testing.assert_close(by_head(found)[[row]], expected)


def test_an_engine_takes_exactly_the_numbers_of_tokens_that_it_was_built_for():
    limits = Flux().limits
    profiles = {preset.name: limits.profile_for(preset) for preset in BUILT_IN}

    def taken(profile, counts):
        return [count for count in counts if limits.largest_batch(profile, limits.shape_of_tokens(count))]

    assert taken(profiles["Static 1024"], range(3900, 4300)) == [4096]
    assert taken(profiles["Portrait 832x1216"], range(3800, 4100)) == [52 * 76]
    assert taken(profiles["Default"], range(1, 400)) == list(range(256, 400))
    assert limits.largest_batch(profiles["Landscape 1216x832"], CallShape(1, 152, 104, 512))
    for count in (1, 7, 251, 4093, 8167):
        assert taken(profiles["Static 1024"].widened(limits.shape_of_tokens(count)), [count])
