"""Describes a model to the LoRA reader: the names of its layers, their shapes, and its family."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace

from ..._weights.lazy import Shape
from ..dit import DiT, LayerMap
from .deltas import LayerDelta
from .keys import LINEAR1_QKV, flat

_OPTIONAL_PREFIX = re.compile(r"^((lora_)?transformer_(?!blocks_)|text_model_)")
_TRANSFORMER_FAMILIES = {
    "Flux": re.compile(r"(double|single|single_transformer)_blocks_\d"),
    "SD3": re.compile(r"joint_blocks_\d"),
    # diffusers gives the joint blocks of all of these the same names.
    "SD3, Flux or another transformer model": re.compile(r"^(lora_)?transformer_"),
}
_LOOKALIKES = {
    "Flux.1": {
        "Flux.2": r"_stream_modulation|to_qkv_mlp_proj|_ff(_context)?_linear_(in|out)",
        "a larger model, such as Qwen-Image": r"(?<!single_)transformer_blocks_(19|[2-9]\d)_",
    },
    "Flux.2": {
        "Flux.1": r"processor_(qkv|proj)_lora"  # XLabs' names
        r"|blocks_\d+_((img|txt)_mod_lin|modulation_lin|norm1?(_context)?_linear|proj_mlp|ff(_context)?_net)"
        r"|single_transformer_blocks_\d+_attn_to_[qkv]_|(double|(?<!single_)transformer)_blocks_([89]|1\d)_"
    },
}
"""For a family, the others whose attention layers have its names and shapes, with the keys only they have."""
_UNET_LATENT_CHANNELS = 4
_BY_CONTEXT_WIDTH = {768: "SD 1.x", 1024: "SD 2.x", 1280: "SDXL refiner", 2048: "SDXL"}
_BY_KOHYA_VERSION = {"sd_v1": "SD 1.x", "sd_v2": "SD 2.x", "sdxl_": "SDXL"}
_READS_CONTEXT = re.compile(r"attn2_to_[kv]$")
_IN_A_LATER_BLOCK = re.compile(r"transformer_blocks_[1-9]")
_IN_TOP_LEVEL_ATTENTION = re.compile(r"down_blocks_0_attentions|input_blocks_[12]_1_")


@dataclass(frozen=True)
class Target:
    """A model that a LoRA can be merged into."""

    title: str
    shapes: Mapping[str, Shape]
    layers: Mapping[str, str]
    """The model's own name for a layer, under each flat spelling that a LoRA file may use."""
    fused: LayerMap = field(default_factory=dict)
    """The model's layers that make up the rows of each fused one. `shapes` and `layers` have those too."""
    tables: Mapping[str, str] = field(default_factory=dict)
    """The model's own name for a tensor that is no layer's weight or bias, under each flat spelling."""

    @classmethod
    def of(cls, title: str, shapes: Mapping[str, Shape], aliases: Mapping[str, str]) -> "Target":
        """Makes a target. `aliases` maps a checkpoint's or diffusers' layer names to the model's own."""
        own = [name.removesuffix(".weight") for name in shapes if name.endswith(".weight")]
        # `parse_key` takes every "to_out" for the list that most attention layers have under that name.
        lists = {f"{layer}.0": layer for layer in own if layer.endswith(".to_out")}
        names = {layer: layer for layer in own} | lists | dict(aliases)
        return cls(title, shapes, {_spelling(name): layer for name, layer in names.items()})

    @classmethod
    def with_fused(cls, title: str, shapes: Mapping[str, Shape], others: LayerMap) -> "Target":
        """Makes a target whose layers a LoRA may also know under the `others` names, singly or fused."""
        others = {name: layers for name, layers in others.items() if f"{layers[0]}.weight" in shapes}
        fused, wholes = {name: layers for name, layers in others.items() if len(layers) > 1}, {}
        for name, layers in fused.items():
            rows = sum(shapes[f"{layer}.weight"][0] for layer in layers)
            for kind in ("weight", "bias"):
                if first := shapes.get(f"{layers[0]}.{kind}"):
                    wholes[f"{name}.{kind}"] = (rows, *first[1:])
        aliases = {name: layers[0] for name, layers in others.items() if name not in fused}
        return replace(cls.of(title, {**shapes, **wholes}, aliases), fused=fused)

    @classmethod
    def of_dit(cls, model: DiT) -> "Target":
        # A name that starts with "transformer.blocks" keeps that prefix, since it reads like SD3's blocks.
        own = (name.removesuffix(".weight") for name in model.weight_shapes if name.startswith("blocks."))
        prefixed = {f"transformer.{name}": [name] for name in own}
        others = {**prefixed, **model.library_layers, **model.original_layers}
        for name in [name for name in others if name.endswith(".linear1")]:
            others[name.removesuffix("linear1") + LINEAR1_QKV] = others[name][:3]
        target = cls.with_fused(model.family, model.weight_shapes, others)
        tables = {name: name for name in model.original_tables.values()} | dict(model.original_tables)
        return replace(target, tables={_spelling(x): y for x, y in tables.items() if y in target.shapes})

    def parts(self, layer: str) -> Iterator[tuple[str, slice | None]]:
        """Yields each of the model's layers that a layer stands for, with its rows if that one is fused."""
        if layer not in self.fused:
            yield layer, None
        start = 0
        for part in self.fused.get(layer, ()):
            yield part, slice(start, start := start + self.shapes[f"{part}.weight"][0])

    @property
    def is_unet(self) -> bool:
        return "conv_in" in self.layers

    def latent_channels(self, layer: str) -> int | None:
        """For a first layer, the inputs that are the latent. Those of a mask or an image come after them."""
        if layer == self.find("conv_in"):
            return _UNET_LATENT_CHANNELS
        return self.shapes["proj_out.weight"][0] if layer == "x_embedder" else None

    def find(self, layer: str) -> str | None:
        return self.layers.get(_spelling(layer))

    def find_table(self, name: str) -> str | None:
        return self.tables.get(_spelling(name))

    def contains(self, layer: str) -> bool:
        """Whether a name is that of a layer, or of something that an unknown adapter hangs inside one."""
        steps = layer.split(".")
        return any(self.find(".".join(steps[: count + 1])) for count in range(len(steps)))

    def lookalike_family(self, keys: Collection[str]) -> str | None:
        """Returns the family that a LoRA's keys show, if it is another one whose layers would fit."""
        signs = _LOOKALIKES.get(self.title, {}).items()
        return next((family for family, x in signs if any(re.search(x, flat(key)) for key in keys)), None)

    def other_unet_family(self, deltas: Mapping[str, LayerDelta], metadata: Mapping[str, str]) -> str | None:
        """Returns the family that a UNet's LoRA was trained for, if that is not this UNet's.

        The families share most names of layers and some shapes, so the surest sign in the LoRA decides.
        """
        shapes = {name: self.shapes[f"{layer}.weight"] for name, layer in self.layers.items()}
        context_widths = {shape[1] for name, shape in shapes.items() if _READS_CONTEXT.search(name)}
        deltas = {flat(layer): delta for layer, delta in deltas.items()}
        for layer, delta in deltas.items():
            if _READS_CONTEXT.search(layer) and (width := delta.shape[1]) in _BY_CONTEXT_WIDTH:
                return None if width in context_widths else _BY_CONTEXT_WIDTH[width]

        if "label_emb_0_0" in shapes and not any(x.startswith("down_blocks_0_attentions") for x in shapes):
            ours = "SDXL"
        else:
            is_linear = any(len(shape) == 2 for name, shape in shapes.items() if name.endswith("proj_in"))
            ours = "SD 2.x" if is_linear else "SD 1.x"
        possible = _possible_families(deltas, metadata)
        return None if ours in possible else " or ".join(possible)


def transformer_family(layers: Collection[str]) -> str | None:
    """Returns the family of a LoRA whose layers are those of a diffusion transformer."""
    names = list(map(flat, layers))
    return next((family for family, x in _TRANSFORMER_FAMILIES.items() if any(map(x.search, names))), None)


def _spelling(layer: str) -> str:
    return _OPTIONAL_PREFIX.sub("", flat(layer))


def _possible_families(deltas: Mapping[str, LayerDelta], metadata: Mapping[str, str]) -> list[str]:
    # Only SDXL stacks transformer blocks. It has most of its layers there, so a stray key is no sign.
    if 4 * sum(bool(_IN_A_LATER_BLOCK.search(layer)) for layer in deltas) > len(deltas):
        return ["SDXL"]
    if family := _BY_KOHYA_VERSION.get(metadata.get("ss_base_model_version", "")[:5]):
        return [family]
    possible = ["SD 1.x", "SD 2.x", "SDXL"]
    if any(map(_IN_TOP_LEVEL_ATTENTION.match, deltas)):
        possible.remove("SDXL")
    for layer, delta in deltas.items():
        if layer.endswith("proj_in") and "down" in delta.factors:
            return possible[:1] if len(delta.factors.shapes["down"]) == 4 else possible[1:]
    return possible
