"""AnimateDiff's UNet, which is an image UNet with a motion module after each of its layers.

No graph computes it whole. Its other layers take the frames as a batch, and run on a layerwise engine.
"""

from ..._models.architecture import Role
from ..._models.family import Family
from ..._models.model import Model
from ..._models.unet.reading import read_with_config
from ..._weights.configs import Config
from ..._weights.lazy import Weights


def _read_image_unet(weights: Weights, config: Config) -> Model:
    sides = "down_block_types", "up_block_types"
    blocks = {side: [name.replace("BlockMotion", "Block2D") for name in config[side]] for side in sides}
    return read_with_config(weights.only(lambda name: ".motion_modules." not in name), {**config, **blocks})


MOTION_UNET = Family("UNetMotionModel", Role.DENOISER, _read_image_unet)
