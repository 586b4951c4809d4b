"""Teaches Forge and reForge the sizes of `small_models.py`.

Both pick a family from a table of real widths, and build the VAE and the text encoders at fixed sizes.
This changes those sizes in memory only. No file of the host changes; real checkpoints no longer load.
"""

import sys

import torch
import transformers

CLIP = {"hidden_size": 48, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
OPEN_CLIP = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 10, "num_attention_heads": 4}
VAE = {"ch": 32, "ch_mult": [1, 1, 1, 1], "num_res_blocks": 0}
SIZE_EMBEDDING_WIDTH = 8
T5 = {"d_model": 32, "d_ff": 32, "num_heads": 2, "num_layers": 2}
FLUX = {"vec_in_dim": 48, "context_in_dim": 32, "hidden_size": 256, "num_heads": 2}
FLUX |= {"depth": 2, "depth_single_blocks": 2}
FAMILIES = {  # class name: what to match, the width of a head
    "SD15": ({"context_dim": 48}, -1),
    "SD15_instructpix2pix": ({"context_dim": 48}, -1),
    "SD20": ({"context_dim": 256}, 16),
    "SDXL": ({"context_dim": 304, "adm_in_channels": 304, "transformer_depth": [0, 0, 1, 1, 2, 2]}, 32),
    "SDXLRefiner": (
        {"context_dim": 256, "adm_in_channels": 296, "transformer_depth": [0, 0, 1, 1, 1, 1, 0, 0]},
        32,
    ),
}


def shrink_families(table):
    for name, (match, head_width) in FAMILIES.items():
        family = getattr(table, name)
        family.unet_config = family.unet_config | match | {"model_channels": 32}
        family.unet_extra_config = family.unet_extra_config | {"num_head_channels": head_width}


def shrink_text_encoders():
    original = transformers.CLIPTextModel.__init__

    def init(self, config):
        if config.hidden_size >= 768:
            config.update(CLIP if config.hidden_size == 768 else OPEN_CLIP)
            config.projection_dim = config.hidden_size
        original(self, config)

    transformers.CLIPTextModel.__init__ = init


def shrink_vae(module):
    def shrink(original):
        def init(self, **layout):
            original(self, **layout | VAE)
            self.mid.attn_1 = torch.nn.Identity()

        return init

    for half in (module.Encoder, module.Decoder):
        half.__init__ = shrink(half.__init__)


def shrink_size_embedding(module):
    original = module.Timestep
    module.Timestep = lambda _: original(SIZE_EMBEDDING_WIDTH)


def shrink_flux(table):
    from backend.nn import t5

    original = t5.T5.__init__
    t5.T5.__init__ = lambda self, config: original(self, config | T5)
    table.Flux.unet_extra_config = FLUX


def shrink_all():
    if "backend" in sys.modules:
        from backend.diffusion_engine import sdxl
        from backend.nn import vae
        from huggingface_guess import model_list as table
    else:
        from ldm_patched.ldm.modules.diffusionmodules import model as vae
        from ldm_patched.modules import model_base as sdxl
        from ldm_patched.modules import supported_models as table

    if not hasattr(table, "shrunk"):  # "Reload UI" runs scripts again.
        table.shrunk = True
        shrink_families(table)
        shrink_text_encoders()
        shrink_vae(vae)
        shrink_size_embedding(sdxl)
        if "backend" in sys.modules:
            shrink_flux(table)


if "modules_forge" in sys.modules:
    shrink_all()
