"""Works out a UNet's architecture from the names and shapes of its tensors."""

from collections import Counter
from collections.abc import Mapping

from ..._base.errors import EngineError
from ..._weights.lazy import Shape
from .architecture import UNetArchitecture
from .blocks import Block, Downsample, Layer, ResBlock, Transformer, UNetSettings, Upsample

_USUAL_CHANNELS = 4
_USUAL_HEADS = 8
_USUAL_HEAD_WIDTH = 64
_GUIDANCE = "time_embed.cond_proj"


def detect(shapes: Mapping[str, Shape], settings: UNetSettings) -> UNetArchitecture:
    """Returns the architecture that the shapes suggest. The caller checks whether every tensor fits it."""
    architecture = _Walk(shapes, settings).architecture()
    norm_widths = {layer.channels for layer in architecture.layers} | {architecture.width}
    if architecture.width % 2 or any(channels % settings.norm_groups for channels in norm_widths):
        raise EngineError(
            f"This UNet's channel widths {sorted(norm_widths)} do not divide into "
            f"{settings.norm_groups} norm groups.",
            remedy="Load it from its diffusers folder, whose config gives the number of groups.",
        )
    return architecture


class _Walk:
    """Follows a tensor through the blocks in running order, keeping its channels and level."""

    def __init__(self, shapes: Mapping[str, Shape], settings: UNetSettings) -> None:
        self.shapes = shapes
        self.settings = settings
        paths = [name.split(".") for name in shapes]
        self.modules = {".".join(path[:end]) for path in paths for end in range(1, len(path))}
        self.is_controlnet = "zero_convs" in self.modules
        self.channels = 0
        self.level = 0

    def architecture(self) -> UNetArchitecture:
        self.channels = width = self.size(*_outputs("input_blocks.0.0"), ("time_embed.0.weight", 1))
        encoder, skips = [], [width]
        for name in self.children("input_blocks", start=1):
            encoder.append(self.block(name))
            skips.append(self.channels)
        middle = self.block("middle_block")
        decoder = []
        for index, skip in enumerate(() if self.is_controlnet else reversed(skips)):
            self.channels += skip
            decoder.append(self.block(f"output_blocks.{index}"))

        transformers = (x for block in (*encoder, middle) for x in block if isinstance(x, Transformer))
        keys = [
            (f"{transformer.name}.transformer_blocks.0.attn2.to_{part}.weight", 1)
            for transformer in transformers
            if transformer.depth
            for part in "kv"
        ]
        if decoder and (not keys or self.level != 0):
            raise _not_a_unet("its two halves do not match" if keys else "it has no text attention")
        return UNetArchitecture(
            in_channels=self.size(("input_blocks.0.0.weight", 1), usual=_USUAL_CHANNELS),
            out_channels=0 if self.is_controlnet else self.size(*_outputs("out.2"), usual=_USUAL_CHANNELS),
            width=width,
            time_width=self.size(*_outputs("time_embed.0", "time_embed.2")),
            context_width=self.size(*keys) if keys else 0,
            label_width=self.size(("label_emb.0.0.weight", 1)) if "label_emb.0" in self.modules else None,
            encoder=tuple(encoder),
            middle=middle,
            decoder=tuple(decoder),
            norm_groups=self.settings.norm_groups,
            norm_eps=self.settings.norm_eps,
            guidance_width=self.size((f"{_GUIDANCE}.weight", 1)) if _GUIDANCE in self.modules else None,
        )

    def block(self, name: str) -> Block:
        layers = tuple(self.layer(child) for child in self.children(name))
        if not layers:
            raise _not_a_unet(f"the tensors of {name} are missing")
        return layers

    def layer(self, name: str) -> Layer:
        if f"{name}.op" in self.modules:
            self.level += 1
            return Downsample(name, self.channels)
        if f"{name}.conv" in self.modules:
            self.level -= 1
            return Upsample(name, self.channels)
        depth = len(self.children(f"{name}.transformer_blocks"))
        if depth or (self.is_controlnet and f"{name}.proj_in" in self.modules):
            return self.transformer(name, depth)
        witnesses = _outputs(*(f"{name}.{part}" for part in ("in_layers.2", "emb_layers.1", "out_layers.3")))
        in_channels, self.channels = self.channels, self.size(*witnesses)
        return ResBlock(name, in_channels, self.channels)

    def transformer(self, name: str, depth: int) -> Transformer:
        linear = any(len(self.shapes.get(f"{name}.proj_{end}.weight", ())) == 2 for end in ("in", "out"))
        if not depth:
            return Transformer(name, self.channels, 0, 1, linear)
        only_cross = not name.startswith("middle_block") and self.settings.only_cross_attention(self.level)
        return Transformer(name, self.channels, depth, self.heads(name, linear), linear, only_cross)

    def heads(self, name: str, linear: bool) -> int:
        if self.settings.heads:
            heads = self.settings.heads(name, self.channels, self.level)
        elif linear:
            heads = 0 if self.channels % _USUAL_HEAD_WIDTH else self.channels // _USUAL_HEAD_WIDTH
        else:
            heads = _USUAL_HEADS
        if heads < 1 or self.channels % heads:
            raise EngineError(
                f"Cannot tell how the {self.channels} channels of {name} divide into attention heads.",
                remedy="Give their number in a .yaml config beside the checkpoint, or load its diffusers "
                "folder.",
            )
        return heads

    def children(self, parent: str, start: int = 0) -> list[str]:
        names: list[str] = []
        while (name := f"{parent}.{start + len(names)}") in self.modules:
            names.append(name)
        return names

    def size(self, *witnesses: tuple[str, int], usual: int | None = None) -> int:
        """Returns the length that most of these axes have, so that only a misshapen tensor is reported."""
        votes = Counter(
            size for name, axis in witnesses for size in self.shapes.get(name, ())[axis:][:1] if size
        )
        if not (votes or usual):
            name, _ = witnesses[0]
            raise _not_a_unet(
                f"its tensor {name} is {list(self.shapes[name]) if name in self.shapes else 'missing'}"
            )
        return max(votes, key=lambda size: (votes[size], size == usual), default=usual or 0)


def _outputs(*layers: str) -> list[tuple[str, int]]:
    return [(f"{layer}.{kind}", 0) for layer in layers for kind in ("weight", "bias")]


def _not_a_unet(cause: str) -> EngineError:
    return EngineError(
        f"Unknown architecture: {cause}.",
        remedy="Use a complete SD 1.x, SD 2.x, SDXL, SSD-1B or Vega checkpoint.",
    )
