"""An extension for the tests, which does to the VAE for one job what others do, or what fate does."""

import copy
import sys
from pathlib import Path

import gradio as gr
import torch
from modules import devices, paths, scripts, sd_vae_taesd, shared


def loaded_vae():
    model = shared.sd_model
    return (model.forge_objects.vae if hasattr(model, "forge_objects") else model).first_stage_model


class VaeTricks(scripts.Script):
    undo = None

    def title(self):
        return "VAE tricks"

    def show(self, _is_img2img):
        return scripts.AlwaysVisible

    def ui(self, _is_img2img):
        return [gr.Textbox(visible=False)]

    def process_batch(self, _job, trick, **_):
        self.undo = getattr(self, trick)() if trick else None

    def postprocess_batch(self, *_, **__):
        if self.undo:
            self.undo()

    def halves(self):
        """Takes the decoder's `forward` and later puts the bound method back, as Tiled VAE does."""
        decoder = loaded_vae().decoder
        whole = decoder.forward
        decoder.forward = lambda z: torch.cat([whole(half) for half in z.chunk(2, dim=3)], dim=3)
        return lambda: setattr(decoder, "forward", whole)

    def overflow(self):
        """NaN reaches the decoder until AUTOMATIC1111 changes the VAE's precision."""
        vae = loaded_vae()
        weights = copy.deepcopy(vae.state_dict())
        hook = vae.post_quant_conv.register_forward_hook(
            lambda _layer, _inputs, z: z * torch.nan if z.dtype == torch.float32 else z
        )

        def undo():
            hook.remove()
            devices.dtype_vae = torch.float32
            vae.float().load_state_dict(weights)

        return undo

    def random_taesd(self):
        """Writes the file that the WebUI would otherwise download."""
        path = Path(paths.models_path, "VAE-taesd", "taesd_decoder.pth")
        path.parent.mkdir(exist_ok=True)
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            decoder = sd_vae_taesd.decoder()
            image = decoder(10 * torch.randn(1, 4, 16, 16))
        weights = decoder.state_dict()
        gain = 0.12 / image.std((0, 2, 3))
        weights["19.weight"] *= gain.view(3, 1, 1, 1)
        weights["19.bias"] = 0.5 + gain * (weights["19.bias"] - image.mean((0, 2, 3)))
        torch.save(weights, path)

    def bilinear_taesd(self):
        upsample = sd_vae_taesd.decoder_model()[6]
        upsample.mode = "bilinear"
        return lambda: setattr(upsample, "mode", "nearest")

    def short_of_memory(self):
        """The first try fails, so the Forge family tries again in tiles."""

        def fail_once(*_):
            hook.remove()
            raise torch.cuda.OutOfMemoryError

        hook = loaded_vae().post_quant_conv.register_forward_pre_hook(fail_once)
        return hook.remove

    def always_tiled(self):
        """Forge's switch. reForge has one too, and decodes without looking at it."""
        memory = sys.modules["backend.memory_management"]
        memory.VAE_ALWAYS_TILED = True
        return lambda: setattr(memory, "VAE_ALWAYS_TILED", False)
