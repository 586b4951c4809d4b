"""Union, Control-LoRA, SDXL's small ControlNet and the light T2I-Adapter give the WebUI's own picture."""

import json

import pytest

from tests.webui import control_models
from tests.webui.checks import assert_all_differ, assert_ran_on, assert_same, generate_and_compare
from tests.webui.client import WebUI
from tests.webui.jobs import (
    LORA,
    SD1,
    SD1_SAME_CONFIG,
    SDXL,
    SMALL_PROFILE,
    hires,
    job,
    unit,
    units,
    with_loras,
)
from tests.webui.server import Server

pytestmark = [pytest.mark.webui, pytest.mark.usefixtures("controlnet")]

CONTROLNET = {"profile": SMALL_PROFILE, "model": "controlnet"}


@pytest.fixture(scope="module")
def shared_webui(installation, tmp_path_factory):
    data_dir = installation.prepare(tmp_path_factory.mktemp("webui"), controlnet=True)
    control_models.write(data_dir / "models", data_dir / "control")
    config = data_dir / "config.json"
    settings = json.loads(config.read_text()) | {"control_net_models_path": str(data_dir / "control")}
    config.write_text(json.dumps(settings))
    with Server(installation, data_dir) as server:
        yield WebUI(server)


def engines_for(webui, checkpoint, request):
    """The tab exports for the ControlNet that has run."""
    engine = webui.export(checkpoint)
    webui.generate(request)
    return engine, webui.export(**CONTROLNET)


def assert_all_ran_on(engines, *results):
    for result in results:
        assert_ran_on(result, *engines)
        assert result.counts["controlnet"]


def test_a_union_follows_its_control_type(webui):
    """Forge loads none of a Union's own layers, and runs it as an ordinary ControlNet."""
    is_union = webui.server.host == "a1111"
    each = [[unit(model="union_xl")]]
    if is_union:
        depth, tile = (unit(model="union_xl", union_control_type=name) for name in ("Depth", "Tile"))
        each += [[depth], [tile], [depth, tile]]
    requests = [job(SDXL, **units(*chosen)) for chosen in each]
    engines = engines_for(webui, SDXL, requests[0])
    assert (engines[1]["family"], engines[1]["check"]["passed"]) == (
        f"SDXL ControlNet{' Union' * is_union}",
        True,
    )
    results = generate_and_compare(webui, *requests)
    assert_all_ran_on(engines, *results)
    assert_all_differ(*results, webui.reference(job(SDXL)))


def test_sdxls_small_controlnet_takes_a_prompt_of_any_length(webui):
    requests = [job(SDXL, prompt=text, **units(unit(model="small_xl"))) for text in ("a fox", "a fox, " * 40)]
    engines = engines_for(webui, SDXL, requests[0])
    assert (engines[1]["family"], engines[1]["check"]["passed"]) == ("SDXL small ControlNet", True)
    results = generate_and_compare(webui, *requests)
    assert_all_ran_on(engines, *results)
    assert_all_differ(*results, webui.reference(job(SDXL, prompt="a fox")))


def test_a_control_lora_follows_the_unets_loras_and_checkpoint(webui):
    """In AUTOMATIC1111 a picture depends on the job before it, so both series start from the same one."""
    control, lora = units(unit(model="control_lora_sd15")), with_loras(f"{LORA}:1")
    requests = [
        job(**control),
        job(**control, prompt=lora),
        job(**control, prompt=lora),
        job(**control, **hires()),
        job(SD1_SAME_CONFIG, **control),
    ]
    engines = engines_for(webui, SD1, requests[0])
    assert engines[1]["family"] == "SD 1.x ControlNet"
    series = []
    for unet in ("None", "Engines (always)"):
        webui.generate(job(), unet)
        series.append([webui.generate(request, unet) for request in requests])
    for reference, result in zip(*series, strict=True):
        assert_same(result, reference)
    plain, changed, settled, _, other = series[1]
    assert_all_ran_on(engines, *series[1])
    assert_all_differ(plain, settled, other, webui.reference(job()))
    if webui.server.host == "a1111":
        assert_all_differ(changed, settled)
    assert next(each for each in webui.engines() if each["id"] == engines[1]["id"])["check"]["passed"]


def test_the_light_t2i_adapter(webui, engine):
    (result,) = generate_and_compare(webui, job(**units(unit(model="light_sd15"))))
    assert_ran_on(result, engine)
    assert_all_differ(result, webui.reference(job()))
