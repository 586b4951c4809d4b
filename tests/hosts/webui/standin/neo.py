"""The least of Forge Neo's transformers that the adapter touches.

Each has the class's name, the signatures and the layers that Neo's has. Its maths is diffusers' model.
"""

from types import SimpleNamespace

import comfy_kitchen as ck
import torch
from comfy_kitchen.tensor import QuantizedTensor
from torch import nn
from torch.nn import functional

from tests.hosts.webui.standin.forge import Forge, Objects

OUTSIDE = SimpleNamespace(model=None, calls=0, dynamic_args={})
"""The model that computes, which must be none of the layers."""


class Layer(nn.Module):
    """A layer that only holds tensors and settings."""


def mixed_precision_ops():
    class MixedPrecisionOps:
        class Linear(nn.Module):
            weight_function = ()

            def forward(self, x):
                is_dequantised = isinstance(self.weight, QuantizedTensor) and self.weight_function
                return functional.linear(x, self.weight.dequantize() if is_dequantised else self.weight)

    return MixedPrecisionOps


class ForgeOperationsGGUF:
    class Linear(nn.Module): ...


def layer_at(root, path):
    for name in filter(None, path.split(".")):
        if name not in root._modules:
            root.add_module(name, Layer())
        root = root._modules[name]
    return root


class Transformer(nn.Module):
    def __init__(self, shapes, settings):
        super().__init__()
        for name, shape in shapes.items():
            path, _, kind = name.rpartition(".")
            if kind == "weight" and len(shape) == 2:
                parent, _, leaf = path.rpartition(".")
                layer_at(self, parent).add_module(leaf, nn.Linear(*shape[::-1], f"{path}.bias" in shapes))
            elif kind not in layer_at(self, path)._parameters:
                layer_at(self, path).register_parameter(kind, nn.Parameter(torch.empty(shape)))
        for name, value in settings.items():
            path, _, kind = name.rpartition(".")
            setattr(layer_at(self, path), kind, value)
        self.activation = nn.SiLU()

    def compute(self, *arguments, **options):
        OUTSIDE.calls += 1
        _ = ck.apply_rope, ck.rms_rope, ck.rms_rope_split_half, self.activation  # for the audit to meet
        return OUTSIDE.model(*arguments, **options).sample


def pad_to_patch_size(x, patch):
    padding = [
        each for side, step in zip(x.shape[:1:-1], patch[::-1], strict=True) for each in (0, -side % step)
    ]
    return functional.pad(x, padding, mode="circular")


def rotations(cos, sin):
    return torch.stack([torch.stack([cos, -sin], -1), torch.stack([sin, cos], -1)], -2)


def with_tables(rope, tables, run):
    hook = rope.register_forward_hook(lambda *_: tables)
    try:
        return run()
    finally:
        hook.remove()


class IntegratedFluxTransformer2DModel(Transformer):
    def forward(
        self, img, timestep, context, img_ids, txt_ids, y=None, guidance=None, control=None, **others
    ):
        options = others.get("transformer_options", {})
        return self.forward_orig(img, img_ids, context, txt_ids, timestep, y, guidance, control, options)

    def forward_orig(
        self, img, img_ids, txt, txt_ids, timesteps, y, guidance=None, control=None, transformer_options=None
    ):
        if transformer_options is not None:
            transformer_options |= {"total_blocks": 1, "block_type": "single", "block_index": 0}
        pooled = {} if y is None else {"pooled_projections": y}
        ids = {"img_ids": img_ids[0], "txt_ids": txt_ids[0]}
        return self.compute(img, txt, timestep=timesteps, guidance=guidance, **ids, **pooled)


class NextDiT(Transformer):
    def forward(self, x, timesteps, context, num_tokens=None, attention_mask=None, **others):
        images = self.compute(list(pad_to_patch_size(x, (2, 2))[:, :, None]), 1 - timesteps, list(context))
        return -torch.stack(images)[:, :, 0, : x.shape[2], : x.shape[3]]


class Positions(nn.Module):
    """Its frequencies are not the usual ones, so an engine must take its tables."""

    def forward(self, tokens, device):
        _, frames, rows, columns, _ = tokens.shape
        angles = torch.arange(frames * rows * columns, device=device)[:, None] / torch.arange(1, 9)
        return rotations(angles.cos(), angles.sin())


class Anima(Transformer):
    def __init__(self, shapes, settings):
        super().__init__(shapes, settings)
        self.pos_embedder = Positions()

    def forward(self, x, timesteps, context, padding_mask=None, **others):
        latent = pad_to_patch_size(x, (1, 2, 2))
        batch, _, frames, height, width = latent.shape
        mask = latent.new_zeros(batch, 1, height, width) if padding_mask is None else padding_mask
        matrices = self.pos_embedder(torch.empty(batch, frames, height // 2, width // 2, 1), device=x.device)
        tables = matrices[..., 0, 0].repeat(1, 2), matrices[..., 1, 0].repeat(1, 2)
        latent = torch.cat([latent, mask[:, None]], 1)
        result = with_tables(OUTSIDE.model.rope, tables, lambda: self.compute(latent, timesteps, context))
        return result[..., : x.shape[3], : x.shape[4]]


class WanModel(Transformer):
    def forward(self, x, timestep, context, clip_fea=None, transformer_options=None, **others):
        latent = pad_to_patch_size(x, (1, 2, 2))
        cos, sin = (table[..., ::2].expand(len(x), -1, -1, -1) for table in OUTSIDE.model.rope(latent))
        result = self.forward_orig(
            latent, timestep, context, clip_fea, rotations(cos, sin), transformer_options
        )
        return result[..., : x.shape[3], : x.shape[4]]

    def forward_orig(self, x, t, context, clip_fea=None, freqs=None, transformer_options=None, **others):
        tables = tuple(freqs[..., row, 0].repeat_interleave(2, -1) for row in (0, 1))
        return with_tables(OUTSIDE.model.rope, tables, lambda: self.compute(x, t, context))


CLASSES = {"flux": IntegratedFluxTransformer2DModel, "lumina": NextDiT, "anima": Anima, "wan": WanModel}


class Neo(Forge):
    def load_transformer(self, code, reference, tensors, settings):
        """`tensors` are those of `reference`, under their original names."""
        config = {"shapes": {name: tuple(x.shape) for name, x in tensors.items()}, "settings": settings}
        with torch.inference_mode():
            module = self.classes[code](**config)
            module.load_state_dict(tensors)
        module.config, OUTSIDE.model, OUTSIDE.calls = config, reference, 0
        self._select(module)
        loaded = self.model_data.sd_model
        loaded.model.computation_dtype = torch.float32
        patcher = self._patcher_class()
        patcher.model = loaded.model
        loaded.forge_objects = loaded.forge_objects_after_applying_lora = Objects(unet=patcher)
        return module

    def _webui_modules(self, folder):
        modules = super()._webui_modules(folder)
        OUTSIDE.dynamic_args = {"ref_latents": []}
        self._module("backend.args", dynamic_args=OUTSIDE.dynamic_args)
        self._module("backend.utils", pad_to_patch_size=pad_to_patch_size)
        self.classes = {}
        for code, base in CLASSES.items():  # new classes, since the adapter wraps their methods for good
            members = {name: x for name, x in vars(base).items() if name.startswith("forward")}
            self.classes[code] = type(base.__name__, (base,), members | {"__module__": f"backend.nn.{code}"})
            self._module(f"backend.nn.{code}", **{base.__name__: self.classes[code]}).__file__ = __file__
        return modules
