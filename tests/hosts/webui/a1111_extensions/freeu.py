"""FreeU, wrapped around `th.cat` as sd-webui-freeu does. Its stages are at the test model's channels."""

import functools
from types import SimpleNamespace

import torch

CHANNELS = (64, 32, 16)
NEUTRAL = {"backbone_factor": 1, "backbone_offset": 0, "backbone_width": 0.5}
NEUTRAL |= {"skip_factor": 1, "skip_high_end_factor": 1, "skip_cutoff": 0}

global_state = SimpleNamespace(instance=SimpleNamespace(enable=False), strength=1.0)


def install(th):
    th.cat = functools.partial(free_u_cat_hijack, original_function=th.cat)


def switch_on(*stages, version="1"):
    infos = [SimpleNamespace(**NEUTRAL | stage) for stage in (*stages, {}, {}, {})[:3]]
    global_state.instance = SimpleNamespace(enable=True, version=version, stage_infos=infos)


def get_schedule_ratio():
    return global_state.strength


def lerp(factor):
    return factor * get_schedule_ratio() + 1 - get_schedule_ratio()


def ratio_to_region(width, offset, channels):
    """Returns the first and last channel of a range, and whether all the others are meant."""
    first, last = sorted(round(channels * (edge % 1)) for edge in (offset, offset + width))
    return first, last, offset + width > 1


def get_backbone_scale(backbone, factor):
    if global_state.instance.version == "1":
        return factor
    mean = backbone.mean(1, keepdim=True)
    above_least = mean - mean.amin((2, 3), keepdim=True)
    return 1 + (factor - 1) * above_least / above_least.amax((2, 3), keepdim=True)


def filter_skip(skip, low, high):
    rows, columns = (torch.isin(torch.arange(side), torch.tensor([0, side - 1])) for side in skip.shape[2:])
    return torch.fft.ifft2(torch.fft.fft2(skip) * torch.where(rows[:, None] & columns, low, high)).real


def free_u_cat_hijack(tensors, dim, original_function):
    backbone, skip = tensors
    if global_state.instance.enable and (channels := backbone.shape[1]) in CHANNELS:
        stage = global_state.instance.stage_infos[CHANNELS.index(channels)]
        first, last, is_inverted = ratio_to_region(stage.backbone_width, stage.backbone_offset, channels)
        is_chosen = torch.tensor([(first <= index <= last) != is_inverted for index in range(channels)])
        amplified = backbone * get_backbone_scale(backbone, lerp(stage.backbone_factor))
        backbone = torch.where(is_chosen[:, None, None], amplified, backbone)
        skip = filter_skip(skip, lerp(stage.skip_factor), lerp(stage.skip_high_end_factor))
    return original_function([backbone, skip], dim=dim)
