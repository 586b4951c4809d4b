"""Teaches AUTOMATIC1111 the sizes of `small_sd3.py`, in memory only, and spares it two downloads."""

import functools
import sys
from pathlib import Path
from types import SimpleNamespace

import transformers
from modules import paths

CLIP = {"hidden_size": 48, "intermediate_size": 48, "num_hidden_layers": 3, "num_attention_heads": 2}
VAE = {"ch": 32, "ch_mult": (1, 1, 2, 2), "num_res_blocks": 1}


def shrink():
    from modules.models.sd3 import other_impls, sd3_cond, sd3_impls

    sd3_cond.CLIPL_CONFIG.update(CLIP)
    sd3_cond.CLIPG_CONFIG.update(CLIP)
    for half in (sd3_impls.VAEEncoder, sd3_impls.VAEDecoder):
        half.__init__ = functools.partialmethod(half.__init__, **VAE)
    # T5 is off, so its tokenizer only has to exist.
    folder = Path(paths.models_path, "clip")
    local = SimpleNamespace(from_pretrained=lambda _name: transformers.CLIPTokenizer.from_pretrained(folder))
    for code in (other_impls, sd3_cond):
        code.CLIPTokenizer = code.T5TokenizerFast = local


if "modules_forge" not in sys.modules:
    shrink()
