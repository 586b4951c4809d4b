"""sd-webui-controlnet builds a ControlNet at the real sizes. This gives it those of `small_models.py`."""

import sys

from modules import script_callbacks


def shrink(*_):
    if guess := sys.modules.get("scripts.controlnet_model_guess"):
        guess.controlnet_default_config["model_channels"] = 32
        guess.controlnet_sdxl_mid_config.update(
            model_channels=32,
            attention_resolutions=[2, 4],
            transformer_depth=[0, 1, 2],
            transformer_depth_middle=2,
            num_head_channels=32,
            context_dim=304,
            adm_in_channels=304,
        )


script_callbacks.on_app_started(shrink)
