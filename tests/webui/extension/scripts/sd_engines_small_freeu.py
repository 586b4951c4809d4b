"""sd-webui-freeu knows its stages by the real models' channels. This gives it those of `small_models.py`."""

import sys

from modules import script_callbacks

SMALL = (128, 64, 32)


def shrink(*_):
    if theirs := sys.modules.get("lib_free_u.unet"):
        from sd_engines.hosts._a1111 import freeu

        code = theirs.free_u_cat_hijack.__code__
        constants = list(code.co_consts)
        constants[constants.index(freeu.STAGE_CHANNELS)] = SMALL  # this fails unless both sides agree
        theirs.free_u_cat_hijack.__code__ = code.replace(co_consts=tuple(constants))
        freeu.STAGE_CHANNELS = SMALL


script_callbacks.on_app_started(shrink)
