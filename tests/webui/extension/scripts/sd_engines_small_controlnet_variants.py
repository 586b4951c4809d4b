"""Gives the hosts' rarer control models the sizes of `small_models.py`."""

import sys
from types import SimpleNamespace

import torch
from modules import script_callbacks

WIDTH = 32
CHANNELS = [WIDTH, 2 * WIDTH, 4 * WIDTH, 4 * WIDTH]
SMALL_SDXL = {"model_channels": WIDTH, "num_head_channels": 32, "adm_in_channels": 304}


def shrink_union(code):
    original = code.ControlNet.__init__

    def init(self, *args, **kwargs):
        original(self, *args, **kwargs)
        if self.task_embedding is not None:
            self.task_embedding = torch.nn.Parameter(torch.empty(self.num_control_type, WIDTH))
            self.transformer_layes = torch.nn.Sequential(code.ResBlockUnionControlnet(WIDTH, 8))
            self.spatial_ch_projs = torch.nn.Linear(WIDTH, WIDTH)

    code.ControlNet.__init__ = init


def shrink_in_forge(loader, adapters):
    """Forge knows SDXL's small ControlNet only from a table of real widths."""
    detect, light = loader.model_config_from_unet, adapters.Adapter_light.__init__

    def config_of(tensors, prefix, *args):
        if any("transformer_blocks" in name for name in tensors):
            return detect(tensors, prefix, *args)
        layout = {"in_channels": 4, "out_channels": 4, "num_res_blocks": 2, "channel_mult": [1, 2, 4]}
        attention = {"transformer_depth": [0] * 6, "transformer_depth_middle": 0, "context_dim": 304}
        switches = {"use_spatial_transformer": True, "use_linear_in_transformer": True}
        return SimpleNamespace(
            unet_config=SMALL_SDXL | layout | attention | switches | {"num_classes": "sequential"}
        )

    loader.model_config_from_unet = config_of
    adapters.Adapter_light.__init__ = lambda self, **sizes: light(self, **sizes | {"channels": CHANNELS})


def shrink(*_):
    if guess := sys.modules.get("scripts.controlnet_model_guess"):
        guess.controlnet_sdxl_small_config.update(SMALL_SDXL)
        guess.t2i_adapter_light_config["channels"] = CHANNELS
        shrink_union(sys.modules["scripts.cldm"])
    if adapters := sys.modules.get("backend.nn.cnets.t2i_adapter"):
        shrink_in_forge(sys.modules["modules_forge.supported_controlnet"], adapters)


script_callbacks.on_app_started(shrink)
