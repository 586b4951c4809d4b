"""Real plans for every family, from the real TensorRT-RTX."""

import sys
from dataclasses import replace

import pytest
import torch

from sd_engines._base.progress import Progress
from sd_engines._models.architecture import Role
from sd_engines._models.loading import read_components
from sd_engines._runtime.export import export_for_gpu
from sd_engines._runtime.request import Request
from sd_engines.trt_backend._build_log import captured
from tests.models.families.cases import sd3_controlnet, tiny_vae
from tests.models.families.multi_view import MultiView
from tests.support import dits, parts
from tests.support.flux_files import with_full_heads
from tests.trt import plans

pytest.importorskip("tensorrt_rtx_bindings")
pytestmark = pytest.mark.skipif(
    sys.platform == "win32" and not torch.cuda.is_available(), reason="on Windows it needs a driver"
)

BUILDS = {
    "SD3": (lambda: parts.sd3(pos_embed_max_size=192), Role.DENOISER, "fp16"),
    "SD3.5": (lambda: parts.sd3("3.5"), Role.DENOISER, "bf16"),
    "SD3 ControlNet": (sd3_controlnet, Role.CONTROLNET, "fp16"),
    "SD3.5 ControlNet": (lambda: sd3_controlnet(joint_attention_dim=None), Role.CONTROLNET, "bf16"),
    "Z-Image": (lambda: dits.z_image(n_layers=2, **dits.FULL_HEADS["z_image"]), Role.DENOISER, "fp16"),
    "Anima": (lambda: dits.anima(num_layers=1, attention_head_dim=128), Role.DENOISER, "fp16"),
    "Wan": (lambda: dits.wan_with_clip(num_layers=1, attention_head_dim=128), Role.DENOISER, "bf16"),
    "Flux.1": (lambda: with_full_heads(1, num_single_layers=1), Role.DENOISER, "bf16"),
    "Flux.2": (lambda: with_full_heads(2, num_single_layers=1), Role.DENOISER, "fp16"),
    "LTX-Video": (lambda: parts.ltx(num_layers=1), Role.DENOISER, "bf16"),
    "LTX-Video multi-view": (lambda: parts.ltx(kind=MultiView), Role.DENOISER, "fp16"),
    "CLIP text encoder": (parts.clip, Role.TEXT_ENCODER, "fp16"),
    "OpenCLIP text encoder": (
        lambda: parts.clip(projection=16, hidden_act="gelu"),
        Role.TEXT_ENCODER,
        "fp16",
    ),
    "T5 text encoder": (parts.t5, Role.TEXT_ENCODER, "fp16"),
    "VAE encoder": (parts.vae, Role.VAE_ENCODER, "fp16"),
    "VAE decoder": (parts.vae, Role.VAE_DECODER, "fp32"),
    "Tiny VAE encoder": (tiny_vae, Role.VAE_ENCODER, "fp16"),
    "Tiny VAE decoder": (tiny_vae, Role.VAE_DECODER, "fp16"),
    "LTX-Video VAE encoder": (lambda: parts.ltx_vae("0.9.5"), Role.VAE_ENCODER, "bf16"),
    "LTX-Video VAE decoder": (lambda: parts.ltx_vae("0.9.1"), Role.VAE_DECODER, "fp16"),
}


@pytest.mark.slow
@pytest.mark.parametrize("family", BUILDS)
def test_it_builds_with_the_default_preset(family, store, tmp_path):
    build, role, precision = BUILDS[family]
    build().save_pretrained(folder := tmp_path / "model")
    config = folder / "config.json"
    config.write_text(config.read_text().replace("MultiView", "LTXVideoTransformer3DModel"))
    (model,) = read_components(folder, [role])
    with captured() as log:
        engine = export_for_gpu(model, 89, store, Request.parse(store, precision=precision), Progress())
    assert (engine.family, engine.role, engine.preset) == (family, role, "Default")
    check = plans.assert_sound if role.runs_every_step else plans.assert_bounded
    check(log, engine, model.architecture)


@pytest.mark.slow
def test_sd3_builds_with_residuals_and_skipped_layers(store, tmp_path):
    parts.sd3("3.5", pos_embed_max_size=192).save_pretrained(tmp_path / "model")
    (model,) = read_components(tmp_path / "model", [Role.DENOISER])
    request = replace(Request.parse(store), options=tuple(model.architecture.options))
    with captured() as log:
        engine = export_for_gpu(model, 89, store, request, Progress())
    assert engine.recipe.options == ("control", "skip-layers")
    plans.assert_sound(log, engine, model.architecture)
