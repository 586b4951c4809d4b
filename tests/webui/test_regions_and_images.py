"""Forge's IP-Adapter and FreeU, Forge Couple, Regional Prompter and NegPiP run on engines.

Their engines are built on demand, so they share one server and its store.
"""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from sd_engines._models.architecture import Role
from sd_engines._store.store import Store
from tests.webui.checks import TOLERANCE, assert_all_differ, assert_same, generate_and_compare
from tests.webui.client import WebUI
from tests.webui.forge_adapters import write_adapters
from tests.webui.jobs import MASK, SD1, SDXL, SOURCE_PICTURE, hires, job, png, prompt_of, unit
from tests.webui.server import Server

pytestmark = pytest.mark.webui

REGIONAL_PROMPTER, NEGPIP, COUPLE = "sd-webui-regional-prompter", "sd-webui-negpip", "sd-forge-couple"

VARIANTS = {
    "a long prompt": {"prompt_end": f", {prompt_of(80)}"},
    "a long negative prompt": {"negative_prompt": prompt_of(80)},
    "CFG 1": {"cfg_scale": 1},
    "a batch at an odd size": {"batch_size": 2, "width": 136, "height": 104},
    "hires": hires(),
}


@pytest.fixture(scope="module")
def webui(installation, tmp_path_factory):
    names = [REGIONAL_PROMPTER, NEGPIP, *([COUPLE] if installation.host != "a1111" else [])]
    if not all(map(installation.has_extension, names)):
        pytest.skip(f"SD_WEBUI_EXTENSIONS_DIR does not name a folder with {', '.join(names)}")
    copies = tmp_path_factory.mktemp("extensions")  # Regional Prompter writes into its own folder.
    for name in names:
        shutil.copytree(installation.extensions_dir / name, copies / name, ignore=lambda *_: [".git"])
    data_dir = tmp_path_factory.mktemp("webui")
    replace(installation, extensions_dir=copies).prepare(data_dir, controlnet=True, extensions=names)
    (data_dir / "ui-config.json").write_text("{}")  # NegPiP cannot load without it.
    if installation.host == "forge":
        (data_dir / "extensions" / "image-encoder").symlink_to(Path(__file__).with_name("image_encoder"))
        models = data_dir / "models" / "ControlNet"
        shared = models.resolve()
        models.unlink()
        write_adapters(shutil.copytree(shared, models))
    with Server(installation, data_dir) as server:
        webui = WebUI(server)
        webui.export(SD1)
        webui.set_options(sd_engines_build_automatically=True)
        yield webui


@pytest.fixture(autouse=True)
def show_the_log(webui):
    logged_before = len(webui.server.log)
    yield
    print(webui.server.log[logged_before:])


def using(*scripts, checkpoint=SD1, prompt="a lighthouse", prompt_end="", **fields):
    arguments = {title: {"args": list(each)} for title, each in scripts}
    return job(checkpoint, prompt=prompt + prompt_end, alwayson_scripts=arguments, **fields)


def options_of(webui, result):
    """The graph options of each engine that ran the UNet."""
    engines = map(Store(webui.store).get, result.engines)
    return {" ".join(each.recipe.options) for each in engines if each.role is Role.DENOISER}


def check(webui, options, *requests, without=None):
    """Each job gives the host's picture on engines with these options, and none is like another.

    Nor are they like the first without its scripts, or like `without` if that is given.
    """
    results = generate_and_compare(webui, *requests)
    for result in results:
        assert (options_of(webui, result), result.fallback) == ({options}, None)
        assert result.counts["unet"]
    assert_all_differ(*results, webui.reference(without or requests[0] | {"alwayson_scripts": {}}))
    return results


def check_falls_back(webui, extension, request):
    (result,) = generate_and_compare(webui, request)
    assert extension in result.fallback.lower()


def freeu(b1=2, b2=2, s1=0.5, s2=0.2, start=0, end=1):
    return "FreeU Integrated (SD 1.x, SD 2.x, SDXL)", [True, b1, b2, s1, s2, start, end]


def image(model="ip-adapter", weight_type="original", **fields):
    return unit(model=model, module=f"small {weight_type}", **fields)


def images(*each):
    return "ControlNet", each or [image()]


def couple(mode="Basic", direction="Horizontal", background="None", mapping=None):
    arguments = [True, False, mode, "|", direction, background, 0.5, mapping, "off", False, True]
    return "Forge Couple", [*arguments, *[None] * 6]


def regional(ratios="1,1", split="Columns", tab="Matrix", base=False, common=False, options=(), **others):
    arguments = [True, False, tab, split, "Mask", "Prompt", ratios, "0.3", base, common, False]
    calculation, mask = others.get("calculation", "Attention"), others.get("mask")
    return "Regional Prompter", [
        *arguments,
        calculation,
        list(options),
        "0",
        "0",
        "0.4",
        mask,
        "0",
        "0",
        False,
    ]


NEGPIP_ON = "NegPiP", [True]
TWO, THREE = "a lighthouse | two gulls", "a storm | a lighthouse | two gulls"
TWO_BREAKS, THREE_BREAKS = (each.replace("|", "BREAK") for each in (TWO, THREE))
NEGATED = "a lighthouse, (red roof and green door:-1.8)"


class TestForge:
    @pytest.fixture(autouse=True)
    def only_forge(self, only_on):
        only_on("forge")

    def test_freeu_has_one_engine_for_all_factors_and_steps(self, webui):
        settings = [{}, {"b1": 0.6}, {"s2": 4}, {"start": 0.2}, {"end": 0.1}]
        results = check(webui, "freeu-v2", *(using(freeu(**each), steps=5) for each in settings))
        assert not any(each.counts["builds"] for each in results[1:])

    def test_freeu_filters_the_skip_tensors_with_a_controlnets_residuals(self, webui):
        canny = images(unit())
        check(webui, "freeu-v2", using(freeu(), canny), without=using(canny))

    def test_every_kind_of_ip_adapter_has_one_engine(self, webui):
        units = [image(), image("ip-adapter-plus"), image("ip-adapter-faceid")]
        units += [image(weight=0.6, weight_type=each) for each in ("original", "linear", "channel penalty")]
        units += [image(mask_image=MASK), image(guidance_start=0.2), image(guidance_end=0.1)]
        results = check(webui, "image-prompts-1", *(using(images(each), steps=4) for each in units))
        assert not any(each.counts["builds"] for each in results[1:])

    def test_several_ip_adapters(self, webui):
        first, second = image(guidance_end=0.4), image("ip-adapter-plus", mask_image=MASK, weight=1.4)
        both = using(images(first, second), steps=4)
        check(webui, "image-prompts-2", both, without=using(images(first), steps=4))

    def test_forge_couple(self, webui):
        boxes = [[0, 0.7, 0, 1, 1], [0.3, 1, 0, 1, 2]]
        masks = [{"mask": MASK, "weight": 2}]
        check(
            webui,
            "regions-2",
            using(couple(), prompt=TWO),
            using(couple(direction="Vertical"), prompt=TWO),
            using(couple("Advanced", mapping=boxes), prompt=TWO),
            using(couple("Mask", background="First Line", mapping=masks), prompt=TWO),
        )
        check(webui, "regions-3", using(couple(background="First Line"), prompt=THREE))

    @pytest.mark.parametrize("variant", VARIANTS)
    def test_alone_and_together(self, webui, variant):
        fields, masked = VARIANTS[variant] | {"prompt": THREE}, images(image(mask_image=MASK))
        check(webui, "freeu-v2", using(freeu(), **fields))
        check(webui, "image-prompts-1", using(masked, **fields))
        check(webui, "regions-3", using(couple(), **fields))
        together = using(freeu(), masked, couple(), **fields)
        check(
            webui, "freeu-v2 image-prompts-2 regions-3", together, without=using(freeu(), couple(), **fields)
        )

    def test_sdxl(self, webui):
        fields = {"checkpoint": SDXL, "prompt": TWO}
        adapter = images(image("ip-adapter-xl"))
        check(webui, "image-prompts-1", using(adapter, **fields))
        check(webui, "freeu-v2 regions-2", using(freeu(), couple(), **fields))

    def test_an_ip_adapter_beside_negpip_falls_back(self, webui):
        check_falls_back(webui, "negpip", using(images(), NEGPIP_ON, prompt=NEGATED))

    def test_freeu_beside_regional_prompter(self, webui):
        both, alone = (using(regional(), *each, prompt=TWO_BREAKS) for each in ([freeu()], []))
        check(webui, "freeu-v2 regions-2", both, without=alone)


def test_regional_prompters_matrix(webui):
    settings = [{}, {"ratios": "1,3"}, {"split": "Rows"}]
    requests = [using(regional(**each), prompt=TWO_BREAKS) for each in settings]
    requests += [using(regional(common=True), prompt=THREE_BREAKS)]
    requests += [using(regional(), prompt=TWO_BREAKS, negative_prompt="fog BREAK rain")]
    results = check(webui, "regions-2", *requests)
    assert not any(each.counts["builds"] for each in results[1:])
    grid = regional("1,1,2;1,1")
    check(webui, "regions-3", *(using(each, prompt=THREE_BREAKS) for each in (regional(base=True), grid)))


def test_a_regions_prompt_changes_between_steps(webui):
    edited, kept = (
        using(regional(), prompt=f"a lighthouse BREAK {each}", steps=8, cfg_scale=12)
        for each in (f"[two gulls:{prompt_of(70)}:1]", "two gulls")
    )
    check(webui, "regions-2", edited, without=kept)


def test_regional_prompters_masks(webui):
    colours = np.full((128, 128, 3), 255)
    colours[:40], colours[60:, 30:90] = (128, 64, 64), (64, 128, 128)
    painted = {"tab": "Mask", "mask": png(colours)}
    check(webui, "regions-2", using(regional(**painted), prompt=TWO_BREAKS))
    check(webui, "regions-3", using(regional(base=True, **painted), prompt=THREE_BREAKS))


@pytest.mark.parametrize("variant", VARIANTS)
def test_regional_prompter_in_other_jobs(webui, variant):
    request = using(regional(), prompt=TWO_BREAKS, **VARIANTS[variant])
    if variant != "a long negative prompt":
        check(webui, "regions-2", request)
    elif webui.server.host == "a1111":  # As long as the prompt, it makes the extension halve the heads.
        check_falls_back(webui, "regional prompter changes the unet", request)
    else:
        check(webui, "regions-3", request)


def test_regional_prompter_in_sdxl_and_img2img(webui):
    check(webui, "regions-2", using(regional(), prompt=TWO_BREAKS, checkpoint=SDXL))
    check(webui, "regions-2", using(regional(), prompt=TWO_BREAKS, init_images=[SOURCE_PICTURE], n_iter=2))


def test_regional_prompters_prompt_mode_falls_back(webui):
    by_words = using(regional(tab="Prompt"), prompt="a lighthouse and gulls BREAK white, gulls")
    check_falls_back(webui, "prompt mode reads attention maps", by_words)


def test_negpip(webui):
    negative = {"negative_prompt": "fog, (blue sky:-1.8)"}
    check(webui, "regions-2", using(NEGPIP_ON, prompt=NEGATED), using(NEGPIP_ON, prompt=NEGATED, **negative))


@pytest.mark.parametrize("variant", VARIANTS)
def test_negpip_in_other_jobs(webui, variant):
    """A call needs two regions only if it has both prompts, since the extension lengthens one of them."""
    apart = ["a long prompt", "a long negative prompt"] if webui.server.host == "a1111" else ["CFG 1"]
    check(
        webui,
        f"regions-{1 if variant in apart else 2}",
        using(NEGPIP_ON, prompt=NEGATED, **VARIANTS[variant]),
    )


def test_negpip_within_a_region(webui):
    prompt = f"{NEGATED} BREAK two gulls"
    both, alone = (using(regional(), *each, prompt=prompt) for each in ([NEGPIP_ON], []))
    check(webui, "regions-2", both, without=alone)


def test_with_the_step_cache(webui):
    jobs = [
        ("regions-2", using(regional(), prompt=TWO_BREAKS, steps=4)),
        ("regions-2", using(NEGPIP_ON, prompt=NEGATED, steps=4)),
    ]
    if webui.server.host == "forge":
        jobs += [
            ("freeu-v2 image-prompts-2 regions-2", using(freeu(), images(), couple(), prompt=TWO, steps=4))
        ]
    for options, request in jobs:
        never, alternate = (webui.generate(with_step_cache(request, every)) for every in (1, 2))
        assert_same(never, webui.reference(request))
        assert options_of(webui, alternate) == {options}
        assert (alternate.fields["Step cache"], alternate.fallback) == ("custom", None)
        assert alternate.counts["cache reused"] == alternate.counts["cache computed"] > 0
        assert alternate.distance(never) > TOLERANCE


def with_step_cache(request, every):
    settings = {"sd_engines_step_cache": "custom", "sd_engines_schedule": f'{{"every": {every}}}'}
    return request | {"override_settings": request["override_settings"] | settings}
