"""The VAE decoder, on both stand-in WebUIs."""

import sys

import pytest
import torch

from sd_engines._base.errors import EngineError, OutOfMemory
from sd_engines._base.progress import Progress
from sd_engines._runtime.request import Request
from sd_engines.ort_backend._runner import OrtRunner
from tests.hosts.webui.standin import Host
from tests.hosts.webui.standin.forge import Forge
from tests.support import models, parts
from tests.support.engines import SMALL, rewrite_check

on_both = pytest.mark.parametrize("host_class", [Host, Forge])


@pytest.fixture
def vae(host, unet):
    vae = parts.vae(block_out_channels=(32, 32, 32, 64), norm_num_groups=32).decoder
    host.load_decoder(vae)
    return vae


@pytest.fixture
def export(vae, service):
    return lambda **fields: service.export(Request.parse(service.store, model="vae", **fields), Progress())


@pytest.fixture
def engine(export):
    return export(profile=SMALL)


@pytest.fixture
def picture(host, vae):
    """Samples and decodes, holds the result against diffusers, and returns the VAE's infotext fields."""

    def picture(decode=None, side=8):
        job, _ = host.sample([models.example(models.shared())[0]])
        latent = torch.randn(1, 4, 6, side).to(vae.conv_in.weight.dtype)
        host.pytorch_calls = 0
        with torch.no_grad():
            assert models.error((decode or host.decoder)(latent), vae(latent)) < 1e-4
        fields = dict(job.extra_generation_params)
        assert fields.pop("Engine fallback", None) == (
            None if host.opts.sd_unet == "None" else "no engine has been exported for this SD 1.x model yet"
        )
        assert (host.pytorch_calls == 0) == (set(fields) == {"VAE engine"})
        return fields

    return picture


@pytest.mark.slow
@on_both
def test_it_is_silent_until_an_export_and_then_decodes(export, picture, service, host, adapter):
    assert picture() == {}
    engine = export(profile=SMALL)
    assert (engine.check.passed, engine.check.reference) == (True, "the WebUI's VAE decoder")
    assert picture() == {"VAE engine": engine.id}
    assert adapter.reporter.status()["engines"] == [engine.id]
    assert service.last_picture().endswith(f'yet. Its VAE ran on engine "{engine.name}".')
    assert [option.label for option in host.options] == ["Engines (always)"]
    assert "no engine fits 256x48" in picture(side=32)["VAE engine fallback"]
    assert adapter.reporter.status()["fallbacks"][1].startswith("for the VAE alone, no engine fits")
    assert service.rebuild(engine.id, Progress()).id == engine.id


def test_an_engine_for_another_kind_of_vae_is_no_news(engine, host):
    host.load_decoder(parts.vae(block_out_channels=(32,) * 4, norm_num_groups=32).decoder)
    job, _ = host.sample([models.example(models.shared())[0]])
    with torch.no_grad():
        host.decoder(torch.randn(1, 4, 8, 8))
    assert list(job.extra_generation_params) == ["Engine fallback"]


def test_the_console_says_once_that_it_has_no_engine(picture, caplog):
    assert picture() == picture() == {}
    assert caplog.text.count("runs the VAE decoder on PyTorch, because no engine has been exported") == 1


@pytest.mark.slow
def test_a_damaged_engine_is_named_in_the_infotext_and_once_on_the_console(
    engine, picture, host, adapter, caplog
):
    adapter.release()
    (engine.folder / "model.onnx").write_bytes(b"cut short")
    reason = f"engine {engine.id} is damaged; export it again (with Model set to VAE decoder, under Advanced)"
    assert picture() == picture() == {"VAE engine fallback": reason}
    assert caplog.text.count(f"runs the VAE decoder on PyTorch, because {reason}") == 1
    (engine.folder / "manifest.json").write_text("{")
    with torch.no_grad():
        host.decoder(torch.randn(1, 4, 6, 8))
    assert f"exported for it (engine {engine.id} is unreadable)" in caplog.text


@pytest.mark.slow
def test_the_sd_unet_setting_and_the_measured_speed(engine, picture, host, adapter):
    host.opts.sd_unet = "None"
    assert picture() == {}
    host.opts.sd_unet = "Automatic"
    rewrite_check(adapter.store, engine, engine_seconds=1e3)
    assert "slower than PyTorch" in picture()["VAE engine fallback"]
    rewrite_check(adapter.store, engine, pytorch_seconds=1e3)
    assert picture() == {"VAE engine": engine.id}


@pytest.mark.slow
def test_it_follows_the_vaes_weights_and_precision(engine, picture, vae):
    picture()
    vae.load_state_dict({name: -x for name, x in vae.state_dict().items()})
    assert picture() == {"VAE engine": engine.id}
    vae.bfloat16()
    assert "or precision" in picture()["VAE engine fallback"]
    vae.float()
    assert picture() == {"VAE engine": engine.id}


def test_tiling_and_another_forward_run_on_pytorch(engine, picture, vae, host):
    vae.conv_in.padding_mode = "circular"
    assert "tiling is on" in picture()["VAE engine fallback"]
    vae.conv_in.padding_mode, own = "zeros", host.decoder.forward
    host.decoder.forward = lambda latent: own(latent)
    assert "changes the VAE decoder" in picture()["VAE engine fallback"]
    host.decoder.forward = own
    assert picture() == {"VAE engine": engine.id}


@pytest.mark.parametrize("host_class", [Forge])
def test_forges_tiles_run_on_pytorch(engine, picture):
    in_tiles = sys.modules["backend.patcher.vae"].VAE().decode_tiled_
    assert picture(in_tiles) == {"VAE engine fallback": "the WebUI decodes in tiles"}
    assert picture() == {"VAE engine": engine.id}


@pytest.mark.slow
@pytest.mark.parametrize("reason", ["NaN", "not enough memory"])
def test_pytorch_redoes_a_failure_so_that_the_host_sees_its_own(reason, engine, picture, monkeypatch):
    def fail(_self, inputs):
        if reason != "NaN":
            raise OutOfMemory("There is not enough memory.")
        return [inputs["sample"] * torch.nan]

    with monkeypatch.context() as patch:
        patch.setattr(OrtRunner, "run", fail)
        assert reason in picture()["VAE engine fallback"]
    assert picture() == {"VAE engine": engine.id}


def test_scratch_memory_is_given_back_and_previews_take_none(engine, picture, host, adapter, engine_runs):
    picture()
    assert adapter.servers[host.decoder].binding._runner._scratch_for is None
    with torch.no_grad():
        host.modules.sd_samplers_common.Sampler.launch_sampling(
            None, 1, lambda: host.decoder(torch.randn(1, 4, 8, 8))
        )
    assert len(engine_runs) == 1


def test_an_xl_checkpoint_gets_the_presets_xl_sizes(export, host, monkeypatch):
    monkeypatch.setattr("sd_engines._runtime.binding.Binding.checked", lambda _self, engine, *_: engine)
    host.model_data.sd_model.is_sdxl = True
    assert tuple(export().recipe.profile.width_px) == (256, 1024, 2048)


def test_what_cannot_be_exported(export, host):
    with pytest.raises(EngineError, match="serves every VAE"):
        export(weights="baked")
    host.decoder.tanh_out = True
    with pytest.raises(EngineError, match="sets tanh_out"):
        export(profile=SMALL)
