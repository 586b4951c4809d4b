"""`POST /ip-adapters` gives sd-webui-controlnet random IP-Adapters that fit the loaded checkpoint.

Their image projections are the extension's own classes. The image and face encoders, which it would download,
are replaced by noise that the picture seeds.
"""

import contextlib
import functools
import itertools
import sys
import zlib
from pathlib import Path

import torch
from modules import paths, script_callbacks, shared

CLIP_TOKENS, CLIP_WIDTH, FACE_WIDTH = 257, 1280, 512  # The extension has these built in.
POOLED_WIDTH = 16


def theirs(name):
    return sys.modules[f"scripts.{name}"]


def noise(picture, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(picture.tobytes())))


class ImageEncoder:
    def __call__(self, picture):
        states = noise(picture, 1, CLIP_TOKENS, CLIP_WIDTH)
        return {"image_embeds": noise(picture, 1, POOLED_WIDTH), "hidden_states": [states, states]}

    def unload_model(self): ...


class FaceEncoder:
    def get(self, picture):
        face = type("Face", (dict,), {"normed_embedding": noise(picture, FACE_WIDTH).numpy()})
        return [face(bbox=(0, 0, 1, 1))]


def projections(width):
    models = theirs("ipadapter.image_proj_models")
    return {
        "ip-adapter": models.ImageProjModel(width, POOLED_WIDTH, 4),
        "ip-adapter-plus": models.Resampler(width, 4, 64, 12, 16, CLIP_WIDTH, width),
        "ip-adapter-faceid": models.MLPProjModelFaceId(width, FACE_WIDTH, 4),
    }


def attention_weights(unet, version, width):
    """The extension numbers the real model's cross-attentions, of which a small SDXL has only some."""
    weights = {}
    for number, place in enumerate(itertools.chain(*version.transformer_ids)):
        blocks = theirs("ipadapter.plugable_ipadapter").get_block(unet, place.block_type.value)
        for name in ("to_k_ip", "to_v_ip"):
            shape = blocks[place.block_id][1].in_channels, width
            weights[f"{2 * number + 1}.{name}.weight"] = torch.randn(shape) / width**0.5
    return weights


@functools.cache
def shrink():
    from annotator import clipvision

    clipvision.ClipVisionDetector = lambda *_: ImageEncoder()
    theirs("preprocessor.legacy.processor").g_insight_face_model.model = FaceEncoder()

    plugable, model = (
        theirs("ipadapter.plugable_ipadapter"),
        theirs("ipadapter.ipadapter_model").IPAdapterModel,
    )
    load, patch = model.load, plugable.set_model_attn2_replace

    def load_by_name(weights, path):
        """The extension knows an adapter for SDXL by the real width of the prompt."""
        adapter = load(weights, path)
        adapter.is_sdxl = Path(path).stem.endswith("_xl")
        return adapter

    def patch_if_present(*arguments):
        with contextlib.suppress(IndexError):
            patch(*arguments)

    model.load, plugable.set_model_attn2_replace = staticmethod(load_by_name), patch_if_present


def write_adapters():
    shrink()
    state, unet = theirs("global_state"), shared.sd_model.model.diffusion_model
    width = unet.middle_block[1].transformer_blocks[0].attn2.to_k.in_features
    folder = Path(paths.data_path, "ip-adapters")
    folder.mkdir(exist_ok=True)
    torch.manual_seed(0)
    for kind, projection in projections(width).items():
        layers = attention_weights(unet, state.get_sd_version(), width)
        path = folder / f"{kind}_{'xl' if shared.sd_model.is_sdxl else 'sd15'}.pth"
        torch.save({"image_proj": dict(projection.state_dict()), "ip_adapter": layers}, path)
    shared.opts.data["control_net_models_path"] = str(folder)
    state.update_cn_models()


script_callbacks.on_app_started(
    lambda _, app: app.add_api_route("/ip-adapters", write_adapters, methods=["POST"])
)
