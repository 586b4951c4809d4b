"""sd-webui-controlnet's way: its own `forward` on the UNet, which adds residuals between the blocks."""

import contextlib
from types import FunctionType, MethodType, SimpleNamespace

import torch


class HintEncoder(torch.nn.Sequential):
    def forward(self, hint, _time, _context):
        return super().forward(hint)


class ControlNet(torch.nn.Module):
    def forward(self, x, hint, timesteps, context, y=None, control_type=None):
        return self.run(x, self.input_hint_block(hint, None, None), timesteps, context)


def finish(model, reference):
    """Takes the hint's encoder out of a diffusers ControlNet, whose other layers `model` has."""
    del model.controlnet_cond_embedding
    encoder = reference.controlnet_cond_embedding
    inner = (layer for conv in (encoder.conv_in, *encoder.blocks) for layer in (conv, torch.nn.SiLU()))
    model.input_hint_block = HintEncoder(*inner, encoder.conv_out)
    reference.controlnet_cond_embedding = torch.nn.Identity()

    def run(x, encoded, timesteps, context):
        skips, middle = reference(x, timesteps, context, encoded).to_tuple()
        return [*skips, middle]

    model.run = run
    return model


def _unit(model, hint, weight, control_type=None):
    def run(x, timesteps, context):
        return [weight * each for each in model(x, hint, timesteps, context, control_type=control_type)]

    plugged = SimpleNamespace(
        control_model=model, is_control_lora=hasattr(model.get_submodule("time_embed.0"), "up")
    )
    return SimpleNamespace(control_model=plugged, run=run)


@contextlib.contextmanager
def units(unet, *each):
    """A unit is a ControlNet, its control picture, its weight, and for a Union its control types.

    It yields the list of the active units.
    """
    outer = SimpleNamespace(control_params=[_unit(*fields) for fields in each])

    def forward_webui(unet, x, timesteps, context, y):
        weighted = [unit.run(x, timesteps, context) for unit in outer.control_params]
        *control, middle = map(sum, zip(*weighted, strict=True))
        if isinstance(unet, torch.nn.Module):  # the stand-in's blocks only hold layers
            residuals = {"down_block_additional_residuals": control, "mid_block_additional_residual": middle}
            return unet.run(x, timesteps, context, **residuals)
        h, skips, time = x, [], unet.time_embed(None)
        for block in unet.input_blocks:
            skips.append(h := block(h, time, context))
        h = unet.middle_block(h, time, context) + middle
        for block in unet.output_blocks:
            h = block(torch.cat([h, skips.pop() + control.pop()], dim=1), time, context)
        return unet.out(h)

    def aligned_adding(base, x):
        return base + x

    module = {"__name__": "scripts.hook", "torch": torch}
    module["aligned_adding"] = FunctionType(aligned_adding.__code__, module)
    module["th"] = SimpleNamespace(cat=FunctionType(aligned_adding.__code__.replace(co_name="cat"), module))
    forward = FunctionType(forward_webui.__code__, module, closure=forward_webui.__closure__)
    unet.forward = MethodType(forward, unet)
    try:
        yield outer.control_params
    finally:
        del unet.forward
