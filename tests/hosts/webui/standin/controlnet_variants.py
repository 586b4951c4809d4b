"""Turns the stand-in for a ControlNet into a Union or a Control-LoRA, in sd-webui-controlnet's way."""

import torch
from torch.nn import functional

from tests.hosts.webui.standin.layers import mount

TASKS = 6


class TaskEmbedding(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.rows = torch.nn.Parameter(torch.randn(TASKS, width), requires_grad=False)

    def forward(self, tasks, _dtype, _device):
        return self.rows[tasks].sum(0, keepdim=True)


def make_union(model, reference):
    """`reference` is the diffusers ControlNet that runs its layers. PyTorch's pass ignores the tasks here."""
    time = reference.time_embedding
    model.time_embed = torch.nn.Sequential(time.linear_1, torch.nn.SiLU(), time.linear_2)
    model.control_add_embedding = TaskEmbedding(time.linear_2.out_features)
    model.task_embedding = torch.nn.Parameter(torch.randn(TASKS, time.linear_1.in_features), False)

    def merge(hints, tasks, _time, _context):
        return model.input_hint_block(hints[0], None, None) + model.task_embedding[tasks[0], :, None, None]

    time.forward = lambda sinusoids, _condition: model.time_embed(sinusoids)
    model.union_controlnet_merge = merge


class _LowRank(torch.nn.Module):
    def __init__(self, layer, lender, rank=2):
        super().__init__()
        self.weight, self.bias, self.weight_module = None, layer.bias, [lender]
        self.up = torch.nn.Parameter(torch.randn(len(layer.weight), rank) / 16, False)
        self.down = torch.nn.Parameter(torch.randn(rank, layer.weight[0].numel()) / 16, False)

    def sum(self):
        borrowed = self.weight_module[0].weight
        return borrowed + (self.up @ self.down).view_as(borrowed)


class LinearWithLoRA(_LowRank):
    def forward(self, x):
        return functional.linear(x, self.sum(), self.bias)


class Conv2dWithLoRA(_LowRank):
    def __init__(self, layer, lender):
        super().__init__(layer, lender)
        vars(self).update({name: vars(layer)[name] for name in ("stride", "padding", "dilation", "groups")})

    def forward(self, x):
        return functional.conv2d(x, self.sum(), self.bias, self.stride, self.padding)


def make_control_lora(model, reference, unet):
    """Replaces each layer that the UNet has too, here and in the diffusers ControlNet that runs them."""
    lenders, places = dict(unet.named_modules()), {x: name for name, x in reference.named_modules()}
    for name, layer in list(model.named_modules()):
        if name in lenders and isinstance(layer, torch.nn.Linear | torch.nn.Conv2d):
            kind = LinearWithLoRA if isinstance(layer, torch.nn.Linear) else Conv2dWithLoRA
            mount(model, name, low_rank := kind(layer, lenders[name]))
            mount(reference, places[layer], low_rank)
