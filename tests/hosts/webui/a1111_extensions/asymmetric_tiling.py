"""Tiling by axis, put on the convolutions as the Asymmetric Tiling extension does."""

from types import MethodType

import torch
from modules import shared
from torch.nn import functional


def __replacementConv2DConvForward(layer, x, weight, bias):
    last_step = layer.paddingStopStep if layer.paddingStopStep >= 0 else float("inf")
    is_on = layer.paddingStartStep <= shared.state.sampling_step <= last_step
    for padding, mode in ((layer.paddingX, layer.padding_modeX), (layer.paddingY, layer.padding_modeY)):
        x = functional.pad(x, padding, mode if is_on else "constant")
    return functional.conv2d(x, weight, bias, layer.stride)


def switch_on(model, x_mode, y_mode, first_step=0, last_step=-1):
    for layer in model.modules():
        if isinstance(layer, torch.nn.Conv2d):
            height, width = layer.padding
            vars(layer).update(
                _conv_forward=MethodType(__replacementConv2DConvForward, layer),
                padding_modeX=x_mode,
                padding_modeY=y_mode,
                paddingX=(width, width, 0, 0),
                paddingY=(0, 0, height, height),
                paddingStartStep=first_step,
                paddingStopStep=last_step,
            )
