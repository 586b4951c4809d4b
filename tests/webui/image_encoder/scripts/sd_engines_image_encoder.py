"""Gives Forge's IP-Adapter a small random image encoder and a stand-in for InsightFace.

There is a preprocessor for each weight type, since Forge's own ask only for "original".
"""

from types import SimpleNamespace

import numpy as np
import torch
from backend.patcher.clipvision import CLIP_VISION_H, ClipVisionModel
from modules_forge.shared import add_supported_preprocessor
from modules_forge.supported_preprocessor import Preprocessor
from modules_forge.utils import numpy_to_pytorch
from transformers import CLIPVisionConfig, CLIPVisionModelWithProjection

SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}


def image_encoder():
    config = CLIP_VISION_H | SMALL | {"patch_size": 56, "projection_dim": 32}
    torch.manual_seed(0)
    weights = CLIPVisionModelWithProjection(CLIPVisionConfig(**config)).state_dict()
    encoder = ClipVisionModel(config)
    encoder.load_sd(weights)
    return encoder


def faces_in(image):
    embedding = np.resize(image, 512).astype(np.float32) / 128 - 1
    return [SimpleNamespace(normed_embedding=embedding, kps=None)]


class SmallEncoder(Preprocessor):
    def __init__(self, weight_type):
        super().__init__()
        self.name, self.tags, self.weight_type = f"small {weight_type}", ["IP-Adapter"], weight_type

    def __call__(self, input_image, **_):
        from lib_ipadapter import IPAdapterPlus

        IPAdapterPlus.insightface_face_align = SimpleNamespace(norm_crop=lambda image, **_: image)
        return {
            "clip_vision": image_encoder(),
            "insightface": SimpleNamespace(det_model=SimpleNamespace(), get=faces_in),
            "image": numpy_to_pytorch(input_image),
            "weight_type": self.weight_type,
            "noise": 0.0,
        }


for each in ("original", "linear", "channel penalty"):
    add_supported_preprocessor(SmallEncoder(each))
