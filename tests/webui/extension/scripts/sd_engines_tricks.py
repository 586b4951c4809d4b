"""Does what other extensions do to a job, when its `alwayson_scripts` ask for it."""

import copy
import json
import sys
import uuid
from pathlib import Path

import gradio as gr
import torch
from modules import paths, processing, script_callbacks, scripts, shared


class Motion(torch.nn.Module):
    """Mixes the pictures of a batch, as an animation's layers do."""

    def forward(self, x):
        return x + x.roll(1, 0) / 2


class Tricks(scripts.Script):
    def title(self):
        return "Tricks"

    def show(self, _is_img2img):
        return scripts.AlwaysVisible

    def ui(self, _is_img2img):
        return [gr.Textbox(visible=False), gr.Textbox(visible=False)]

    def process(self, _job, _trick, prompt):
        self.prompt = prompt

    def process_batch(self, _job, trick, _prompt, **_):
        self.undo = getattr(self, trick)() if trick and trick != "detail" else None

    def postprocess_batch(self, *_, **__):
        if self.undo:
            self.undo()

    def postprocess_image(self, job, result, trick, prompt):
        """Another pass over the picture, with no scripts and its own LoRAs. Its infotext joins the job's."""
        if trick != "detail":
            return
        detail = processing.StableDiffusionProcessingImg2Img(
            init_images=[result.image],
            **{
                name: getattr(job, name)
                for name in ("sampler_name", "scheduler", "steps", "seed", "width", "height")
            },
            prompt=prompt,
            denoising_strength=0.8,
            do_not_save_samples=True,
            do_not_save_grid=True,
        )
        detail.scripts, detail.script_args = scripts.ScriptRunner(), ()
        result.image = processing.process_images(detail).images[0]
        job.extra_generation_params |= {f"Detail {x}": y for x, y in detail.extra_generation_params.items()}

    def hook(self):
        """Does nothing, as an extension whose folder's name the prompt gives in JSON."""
        file = Path(paths.extensions_dir, json.loads(self.prompt), "script.py")

        def nothing(*_): ...

        nothing.__code__ = nothing.__code__.replace(co_filename=str(file))
        return unet().middle_block.register_forward_hook(nothing).remove

    def motion(self):
        block = unet().input_blocks[1]
        block.append(Motion())
        return lambda: block.pop(-1)

    def seamless(self):
        """Tiles along x alone, as the extensions for asymmetric tiling do."""

        def convolve(layer, x, weight, bias):
            x = torch.nn.functional.pad(x, (layer.padding[1],) * 2 + (0, 0), mode="circular")
            return torch.nn.functional.conv2d(x, weight, bias, layer.stride, (layer.padding[0], 0))

        def use(function):
            for layer in unet().modules():
                if isinstance(layer, torch.nn.Conv2d):
                    layer._conv_forward = function.__get__(layer)

        use(convolve)
        return lambda: use(torch.nn.Conv2d._conv_forward)

    def activation(self):
        """Puts another of torch's own layers in the place of one."""
        layers = unet().out
        old, layers[1] = layers[1], torch.nn.Tanh()
        return lambda: layers.__setitem__(1, old)

    def tune(self):
        """Edits a layer that no LoRA touches before the first step, as sd-webui-cd-tuner does."""
        weight = unet().out[0].weight
        with torch.inference_mode(weight.is_inference()):
            old = weight.data.clone()
            weight.data.mul_(1.5)

        def undo():
            with torch.inference_mode(weight.is_inference()):
                weight.data.copy_(old)

        return undo

    def skips(self):
        """Scales the skip tensors, as FreeU does."""
        joiner = sys.modules[type(unet()).__module__].th
        cat = joiner.cat
        joiner.cat = lambda tensors, **options: cat([tensors[0], tensors[1] / 2], **options)
        return lambda: delattr(joiner, "cat")

    def blocks(self):
        """Leaves a LoRA out of the input blocks."""
        loaded = sys.modules["networks"].loaded_networks
        lora = loaded[0] = copy.copy(loaded[0])
        lora.name += " by blocks"
        lora.modules = {name: module for name, module in lora.modules.items() if "input_blocks" not in name}

    def steps(self):
        """Turns a LoRA round after the first step."""

        def turn(step):
            sys.modules["networks"].loaded_networks[0].unet_multiplier = -1 if step.denoiser.step else 1

        script_callbacks.on_cfg_denoiser(turn)
        return lambda: script_callbacks.remove_callbacks_for_function(turn)


class ForgeTricks(Tricks):
    """The same tricks, on a copy of the host's patcher where it has a place for them."""

    def process_batch(self, *_, **__):
        self.undo = None

    def process_before_every_sampling(self, job, trick, _prompt, **_):
        if trick and trick != "detail":
            self.patcher = job.sd_model.forge_objects.unet = job.sd_model.forge_objects.unet.clone()
            self.undo = getattr(self, trick)()

    def skips(self):
        self.patcher.set_model_output_block_patch(lambda h, skip, _options: (h, skip / 2))

    def blocks(self):
        def kept(patches):
            return {name: patch for name, patch in patches.items() if "input_blocks" not in name}

        patcher = self.patcher
        if hasattr(patcher, "lora_patches"):
            patcher.lora_patches = {("blocks", *key[1:]): kept(x) for key, x in patcher.lora_patches.items()}
        else:
            patcher.patches, patcher.patches_uuid = kept(patcher.patches), uuid.uuid4()

    def steps(self):
        """Writes to weights in place after the first step, which in inference mode leaves no mark."""

        def turn():
            with torch.inference_mode():
                for name, weight in unet().named_parameters():
                    if name.endswith("to_v.weight"):
                        weight.neg_()

        def turn_once(step):
            if step.denoiser.step == 1:
                turn()

        script_callbacks.on_cfg_denoiser(turn_once)
        return lambda: (script_callbacks.remove_callbacks_for_function(turn_once), turn())

    def flux_activation(self):
        block = unet().single_blocks[0]
        old, block.mlp_act = block.mlp_act, torch.nn.Tanh()
        return lambda: setattr(block, "mlp_act", old)

    def flux_block(self):
        return unet().single_blocks[1].register_forward_hook(lambda _block, _inputs, x: x.roll(1, 1)).remove

    def flux_pass(self):
        """Replaces the class's own method, as the extensions for TeaCache do."""
        flux = type(unet())
        old = flux.inner_forward
        flux.inner_forward = lambda *arguments: old(*arguments) / 2
        return lambda: setattr(flux, "inner_forward", old)


def unet():
    patchers = getattr(shared.sd_model, "forge_objects", None)
    return (patchers.unet if patchers else shared.sd_model).model.diffusion_model


# The WebUI runs every script class that it finds here.
if "modules_forge" in sys.modules:
    del Tricks
else:
    del ForgeTricks
