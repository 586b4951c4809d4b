"""A job's own speed modes, and the infotext that draws its image again, through the API and in a browser."""

import base64
import contextlib
import json

import pytest

from tests.support.browser import finish_events, open_page
from tests.webui.checks import TOLERANCE, assert_same
from tests.webui.client import ALWAYS
from tests.webui.jobs import LORA, SD1, SD1_IN_SUBFOLDER, SOURCE_PICTURE, hires, job, script, with_loras
from tests.webui.result import Result, fields_of

pytestmark = pytest.mark.webui

STEPS, CACHED_STEPS = 4, 18
FAST = {"Step cache": "fast", "Step cache version": "2"}
MAY_BUILD = {"sd_engines_build_automatically": True}


def modes(*arguments, steps=STEPS, **fields):
    return job(steps=steps, **script("SD Engines", *arguments), **fields)


def lossy_fields(fields):
    return {name: x for name, x in fields.items() if "step cache" in name.lower() or "precision" in name}


def redrawn(webui, infotext, **fields):
    """Forge's API fails on any infotext unless the request has `styles`."""
    return webui.generate({"infotext": infotext, "styles": [], "override_settings": {}} | fields, unet=None)


def saved_parameters(webui):
    """The fields that the restore button reads."""
    return fields_of((webui.server.data_dir / "params.txt").read_text(encoding="utf-8"))


def saved_settings(webui):
    """Forge's API does not list an extension's settings."""
    webui.set_options()
    return json.loads((webui.server.data_dir / "config.json").read_text(encoding="utf-8"))


@contextlib.contextmanager
def settings(webui, **options):
    before = saved_settings(webui)
    webui.set_options(**options)
    try:
        yield
    finally:
        webui.set_options(**{name: before[name] for name in options})


@pytest.fixture(scope="module")
def int8(shared_webui, module_engine):
    """The first INT8 image, whose job exports the engine."""
    before = shared_webui.stored_folders()
    yield shared_webui.generate(modes("off", "int8", settings=MAY_BUILD))
    for engine_id in shared_webui.stored_folders() - before:
        shared_webui.delete({"id": engine_id})


def test_the_first_int8_job_exports_its_engine_and_the_next_one_draws_the_same(int8, webui):
    (engine,) = (each for each in webui.engines() if each["id"] in int8.engines)
    assert (engine["precision"], engine["kind"]) == ("int8", "shared")
    assert (lossy_fields(int8.fields), int8.fallback) == ({"Engine precision": "int8"}, None)
    assert 0 < abs(int8.pixels - webui.reference(job(steps=STEPS)).pixels).mean() < 10
    again = webui.generate(modes("off", "int8", settings=MAY_BUILD))
    assert (again.counts["builds"], again.distance(int8)) == (0, 0)


def test_a_lora_runs_on_the_same_int8_engine(int8, webui):
    prompt = with_loras(f"{LORA}:0.8")
    result = webui.generate(modes("off", "int8", settings=MAY_BUILD, prompt=prompt))
    assert (result.engines, result.counts["builds"]) == (int8.engines, 0)
    with_lora, without = (webui.reference(job(steps=STEPS, **x)).pixels for x in ({"prompt": prompt}, {}))
    assert abs(result.pixels - with_lora).mean() < abs(result.pixels - without).mean() / 2


def test_a_refiner_runs_on_the_same_int8_engine(int8, webui):
    refiner = {"refiner_checkpoint": SD1_IN_SUBFOLDER, "refiner_switch_at": 0.2}
    result = webui.generate(modes("off", "int8", settings=MAY_BUILD, **refiner))
    assert (result.engines, result.counts["builds"]) == (int8.engines, 0)
    assert (lossy_fields(result.fields), result.fallback) == ({"Engine precision": "int8"}, None)
    refined, plain = (webui.reference(job(steps=STEPS, **x)).pixels for x in (refiner, {}))
    # INT8's rounding is as large as the refiner's effect, so the effects are compared and not the images.
    ours, theirs = result.pixels - int8.pixels, refined - plain
    assert abs(ours - theirs).mean() < abs(theirs).mean()


def test_the_hires_pass_has_its_own_modes_and_the_infotext_brings_them_back(int8, webui):
    second_pass = hires(1.5, denoising_strength=1.0) | {"hr_second_pass_steps": CACHED_STEPS}
    result = webui.generate(modes("off", "exact", "balanced", "int8", **second_pass))
    assert lossy_fields(result.fields) == {
        "Step cache": "off",
        "Hires step cache": "balanced",
        "Step cache version": "2",
        "Engine precision": "exact",
        "Hires engine precision": "int8",
    }
    assert result.counts["cache reused"] + result.counts["cache computed"] == CACHED_STEPS
    # The API cannot read the hires pass's "Use same sampler" and its like from an infotext.
    same = {"hr_sampler_name": "Euler", "hr_scheduler": "Automatic", "hr_checkpoint_name": None}
    with settings(webui, sd_unet=ALWAYS):
        assert redrawn(webui, result.infotext, **same).distance(result) == 0


def test_img2img_takes_the_same_arguments(int8, webui):
    source = {"init_images": [SOURCE_PICTURE], "denoising_strength": 0.99}
    result = webui.generate(modes("custom", "INT8", None, None, {"every": 2}, **source))
    assert lossy_fields(result.fields) == {
        "Step cache": "custom",
        "Step cache schedule": "{}",
        "Engine precision": "int8",
    }
    assert result.counts["cache reused"]


def test_an_infotext_of_an_earlier_release_draws_its_int8_image(int8, webui):
    released = int8.infotext.replace(", Engine precision: int8", "")
    assert released != int8.infotext
    with settings(webui, sd_unet=ALWAYS):  # so that both images are decoded alike, whichever is faster
        assert redrawn(webui, released).distance(int8) == 0


def test_override_settings_outrank_an_infotext(int8, webui):
    overriding = {"override_settings": {"sd_engines_step_cache": "fast"}, "steps": CACHED_STEPS}
    result = redrawn(webui, int8.infotext, **overriding)
    assert lossy_fields(result.fields) == FAST | {"Engine precision": "int8"}


def test_an_infotext_of_an_earlier_release_draws_its_cached_image(int8, webui):
    result = webui.generate(modes("custom", "int8", None, None, {"every": 2, "last": 1}))
    fields = ", ".join(each for each in result.infotext.split(", ") if not each.startswith("Step cache"))
    with settings(webui, sd_unet=ALWAYS):
        again = redrawn(webui, f"{fields}, Step cache: balanced")
    assert (again.fields["Step cache"], again.distance(result)) == ("balanced-v1", 0)


def test_a_short_job_runs_without_the_cache_and_says_why(webui, module_engine):
    result = webui.generate(modes("fast"))
    assert list(lossy_fields(result.fields)) == ["Step cache fallback"]
    assert_same(result, webui.reference(job(steps=STEPS)))


def test_the_restore_button_gets_no_mode_that_did_not_run(int8, webui):
    result = webui.generate(modes("off", "fp8", settings=MAY_BUILD))
    assert list(lossy_fields(result.fields)) == ["Engine precision fallback"]
    assert lossy_fields(saved_parameters(webui)) == lossy_fields(result.fields)
    assert_same(result, webui.reference(job(steps=STEPS)))


def test_the_axes(int8, webui):
    axes = {"[Engines] Step cache": ["off", "fast"], "[Engines] Precision": ["exact", "int8"]}
    cells = webui.plot(job(settings={"sd_unet": ALWAYS}, steps=CACHED_STEPS), axes | {"Nothing": [""]})
    quantised = {"Engine precision": "int8"}
    assert [lossy_fields(each.fields) for each in cells] == [{}, FAST, quantised, FAST | quantised]
    assert_same(cells[0], webui.reference(job(steps=CACHED_STEPS)))
    assert cells[2].distance(webui.generate(modes("off", "int8", steps=CACHED_STEPS))) == 0
    assert min(cells[1].distance(cells[0]), cells[3].distance(cells[2])) > TOLERANCE


class Txt2Img:
    def __init__(self, page):
        self.page, self.prompt = page, page.locator("#txt2img_prompt textarea")
        self.modes = page.locator("#txt2img_sd_engines_speed_modes")

    def paste(self, infotext, heading):
        """An empty text has the button restore the last job."""
        self.prompt.fill(infotext)
        self.page.locator("#tab_txt2img #paste").click()
        self.page.wait_for_function(
            "text => document.querySelector('#txt2img_prompt textarea').value != text", arg=infotext
        )
        self.modes.get_by_text(heading, exact=True).wait_for()

    def choose(self, control, value):
        self.page.locator(f"#txt2img_sd_engines_{control} input[value='{value}']").check()

    def generate(self):
        image = self.page.locator("#txt2img_gallery img").first
        before = image.get_attribute("src") if image.count() else None
        self.page.locator("#txt2img_generate").click()
        self.page.wait_for_function(
            "old => (document.querySelector('#txt2img_gallery img')?.getAttribute('src') ?? old) != old",
            arg=before,
        )
        data = base64.b64encode(self.page.request.get(image.get_attribute("src")).body())
        return Result.of([data], self.page.locator("#html_info_txt2img p").first.inner_text())


def test_paste_and_restore_in_a_browser(int8, webui):
    exact = webui.generate(job(steps=CACHED_STEPS))
    lossy = webui.generate(modes("balanced", "int8", steps=CACHED_STEPS))
    webui.load(SD1)
    with settings(webui, sd_unet=ALWAYS, sd_engines_step_cache="fast"), open_page(webui.server.url) as page:
        tab = Txt2Img(page)
        tab.paste(lossy.infotext, "Speed modes: balanced, int8")
        assert tab.generate().distance(lossy) == 0

        tab.paste(exact.infotext, "Speed modes")
        result = tab.generate()
        assert (result.distance(exact), lossy_fields(result.fields)) == (0, {})

        tab.modes.get_by_text("Speed modes", exact=True).click()
        tab.choose("step_cache", "from settings")
        tab.choose("precision", "int8")
        chosen = tab.generate()
        assert lossy_fields(chosen.fields) == FAST | {"Engine precision": "int8"}
        assert lossy_fields(saved_parameters(webui)) == lossy_fields(chosen.fields)

        webui.set_options(sd_engines_step_cache="off")
        finish_events(page)
        page.reload()
        tab.paste("", "Speed modes: fast, int8")
        assert tab.generate().distance(chosen) == 0


def test_settings_refuses_a_bad_schedule_and_says_why(webui):
    before = saved_settings(webui)["sd_engines_schedule"]
    with open_page(webui.server.url) as page:
        page.locator(".tab-nav button", has_text="Settings").first.click()
        page.locator("#settings .tab-nav button", has_text="Engines").click()
        page.locator("#setting_sd_engines_schedule textarea").fill('{"every": 0}')
        page.locator("#settings_submit").click()
        page.get_by_text('"Custom schedule" under Settings, Engines is not valid').wait_for()
    assert saved_settings(webui)["sd_engines_schedule"] == before
