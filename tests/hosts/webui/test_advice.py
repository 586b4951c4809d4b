"""Each fallback's remedy, followed as a user would, puts the job on an engine. Automatic builds are off."""

import re
from dataclasses import replace

import pytest
import torch

from sd_engines import EngineError
from sd_engines._base.progress import Progress
from sd_engines._runtime.request import Request
from sd_engines._store.engine import Unreadable
from tests.hosts.webui.standin.controlnet import units
from tests.support import models, parts
from tests.support.engines import SMALL, rewrite_check


class User:
    """Has a job, and knows no more about engines than what a fallback says."""

    def __init__(self, host, service, reference):
        self.host, self.service, self.reference = host, service, reference
        self.width, self.control, self.vae = 8, None, None

    def export(self, **fields):
        fields = fields if "preset" in fields else {"profile": SMALL} | fields
        return self.service.export(Request.parse(self.service.store, **fields), Progress())

    def generate(self):
        arguments, expected = models.example(self.reference, height=8, width=self.width, control=self.control)
        job, (noise,) = self.host.sample([arguments])
        assert models.error(noise, expected) < 1e-4
        if self.vae:
            with torch.no_grad():
                self.host.decoder(arguments[0])
        return job

    def follow(self, reason):
        model = re.search(r"with Model set to (\w+)", reason)
        fields = {"model": model[1].lower()} if model else {}
        if setting := re.search(r"choose '?([^']+)", reason):
            self.host.opts.sd_unet = setting[1]
        elif engine := re.search(r"engine (\w+) is stale.*rebuild it", reason):
            self.service.rebuild(engine[1], Progress())
        elif preset := re.search(r"export the preset '([^']+)'", reason):
            self.export(preset=preset[1], **fields)
        elif "export one with custom ranges" in reason:
            self.export(profile=SMALL | {"width_px": 8 * self.width}, **fields)
        else:
            assert "export" in reason, "the reason has no remedy"
            if engine := re.search(r"engine (\w+) .*delete it", reason):
                self.service.remove(engine[1])
            self.export(**fields)


@pytest.fixture
def user(host, unet, service, reference):
    return User(host, service, reference)


def republish(user, **changes):
    engine, store = user.export(), user.service.store
    with store.scratch() as scratch:
        folder = engine.folder.rename(scratch / "moved")
        store.publish(replace(engine, folder=folder, recipe=replace(engine.recipe, **changes)))


def too_wide(user):
    user.export()
    user.width = 24


def other_weights(user):
    user.export(weights="baked")
    with torch.no_grad():
        user.reference.conv_in.weight *= 2


def slower(user):
    rewrite_check(user.service.store, user.export(), engine_seconds=1e3)
    user.host.opts.sd_unet = "Automatic"


def damaged(user):
    engine = user.export()
    user.host.reload_ui()
    (engine.folder / "model.onnx").write_bytes(b"cut short")
    assert isinstance(user.service.store.get(engine.id), Unreadable)


def naming(user, engine):
    user.host.opts.sd_unet = engine.label
    return engine


def named_and_too_wide(user):
    naming(user, user.export())
    user.width = 24


def named_with_other_weights(user):
    other_weights(user)
    naming(user, *user.service.store.engines())


def vae_too_wide(user):
    user.vae = parts.vae(block_out_channels=(32, 32, 32, 64), norm_num_groups=32).decoder
    user.host.load_decoder(user.vae)
    user.export()
    user.export(model="vae", profile=SMALL | {"width_px": 32})


CASES = {
    "no engine has been exported": lambda user: None,
    "no engine fits": too_wide,
    "has other weights baked in": other_weights,
    "measured slower": slower,
    "failed its self-check": lambda user: rewrite_check(user.service.store, user.export(), error=0.5),
    "is damaged": damaged,
    "is stale": lambda user: republish(user, target="sm_75"),
    "for another device": lambda user: republish(user, device="cuda"),
    "no engine fits 192x64": named_and_too_wide,
    "other weights baked in": named_with_other_weights,
    "no engine fits 64x64": vae_too_wide,
}


def fallback_of(job):
    fields = job.extra_generation_params
    return fields.get("Engine fallback") or fields.get("VAE engine fallback")


@pytest.mark.slow
@pytest.mark.parametrize("cause", CASES)
def test_the_remedy_puts_the_job_on_an_engine(cause, user, engine_runs):
    CASES[cause](user)
    reason = fallback_of(user.generate())
    assert cause in reason
    user.follow(reason)
    engine_runs.clear()
    user.host.pytorch_calls = 0
    assert fallback_of(user.generate()) is None
    assert (len(engine_runs), user.host.pytorch_calls) == (2 if user.vae else 1, 0)


@pytest.mark.parametrize("cause", ["measured slower", "failed its self-check", "is damaged", "is stale"])
def test_the_note_names_the_engine_that_the_infotext_gives_by_its_id(cause, user):
    CASES[cause](user)
    job, store = user.generate(), user.service.store
    engine = store.described(store.scan()[0].id)
    assert f"engine {engine.id} {cause}" in fallback_of(job)
    for note in (*job.comments, user.service.last_picture()):
        assert f'engine "{engine.name}" {cause}' in note


def test_a_controlnet_without_an_engine_does_not_read_as_the_unets_fallback(user, host, unet):
    engine = user.export()
    model, hint = models.controlnet(), torch.rand(2, 3, 64, 64)
    user.control = models.example(model, controlnet_cond=hint)[1]
    unit = host.load_controlnet(model), hint, 1
    with units(unet, unit):
        job = user.generate()
    (note,) = job.comments
    assert note.startswith(
        f'SD Engines: ran on engine "{engine.name}". Its ControlNet ran on PyTorch, because'
    )
    assert fallback_of(job).startswith("for the ControlNet alone, no engine has been exported")

    user.follow(fallback_of(job))
    with units(unet, unit):
        assert fallback_of(user.generate()) is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "cause"),
    [(named_and_too_wide, "the chosen engine does not fit 192x64"), (named_with_other_weights, "baked in")],
)
def test_an_engine_that_fits_runs_in_place_of_the_chosen_one_and_says_so(change, cause, user, adapter):
    change(user)
    fitting = user.export(profile=SMALL | {"width_px": [32, 64, 256]})
    job = user.generate()
    assert job.extra_generation_params == {"Engine": fitting.id}
    assert re.search(f"Another engine than the chosen one ran, because .*{cause}", *job.comments)
    with pytest.raises(EngineError, match="nothing to compare"):
        adapter.reporter.infotext.report.require_engines_alone()
