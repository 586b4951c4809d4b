import logging

import pytest

import sd_engines
from tests.hosts.diffusers import small
from tests.support.layers import LayersRun

OUTSIDE_THE_GRAPHS = (
    *("quant_conv", "post_quant_conv", "controlnet_cond_embedding"),
    *("encoder_hid_proj", "to_k_ip", "to_v_ip"),
)


@pytest.fixture
def warned(caplog):
    return lambda: [
        record.getMessage()
        for record in caplog.records
        if record.name.startswith("sd_engines") and record.levelno >= logging.WARNING
    ]


@pytest.fixture
def accelerate(store):
    return lambda pipe, backend="ort", **options: sd_engines.accelerate(pipe, backend, store.root, **options)


@pytest.fixture
def draw_on_engines(warned):
    """Proves that PyTorch ran no layer of any model, once the self-checks are done."""

    def draw(pipe, **options):
        first = small.draw(pipe, **options)
        with LayersRun() as layers:
            second = small.draw(pipe, **options)
        assert warned() == []
        for name, model in pipe.components.items():
            run = layers.of(model) if hasattr(model, "parameters") else ()
            assert [layer for layer in run if not any(word in layer for word in OUTSIDE_THE_GRAPHS)] == [], (
                name
            )
        assert small.distance(first, second) < 0.01
        return first

    return draw
