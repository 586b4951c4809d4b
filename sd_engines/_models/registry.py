"""The registry of families. A new one is a module in this package, and its name in `_MODULES`."""

from collections.abc import Collection

from . import anima, clip, flux, flux2, kl_vae, ltx, ltx_vae, sd3, sd3_controlnet, t5, tiny_vae, wan, z_image
from .family import Family
from .unet import family as unet

_MODULES = (
    unet,
    sd3,
    sd3_controlnet,
    flux,
    flux2,
    z_image,
    anima,
    wan,
    ltx,
    clip,
    t5,
    kl_vae,
    tiny_vae,
    ltx_vae,
)

FAMILIES: list[Family] = [family for module in _MODULES for family in module.FAMILIES]
ARCHITECTURES = {name: each for family in FAMILIES for name, each in family.layouts.items()}
PIPELINE_TYPES = [each for family in FAMILIES for each in family.pipeline_types]
PIPELINE_TITLES = ", ".join(each.title for each in PIPELINE_TYPES)


def families_of(class_names: Collection[str]) -> list[Family]:
    return [family for family in FAMILIES if family.class_name in class_names]
