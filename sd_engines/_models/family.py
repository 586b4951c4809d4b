"""What a family's module declares, so that loading, bench, generate and the hosts need no table of theirs."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any

from .._base.errors import EngineError, one_line
from .._weights.configs import Config
from .._weights.lazy import Weights
from .architecture import Architecture, Role
from .denoiser import Conditioning
from .model import Model

ReadPrompt = Callable[[Any, Sequence[Any]], Conditioning]
"""Takes a pipeline and the result of its `encode_prompt`, and returns what the denoiser gets of that."""


@dataclass(frozen=True)
class PipelineType:
    """A diffusers pipeline around one of the family's denoisers, as the commands load and run it."""

    title: str
    pipelines: tuple[str, ...]
    """diffusers' classes: the one that starts from text, the one that starts from an image, then others
    whose models fit those two. A type with one class starts from no image."""
    mark: str
    """Part of a tensor's name in a single file of this type, and in none of a type registered earlier."""
    encoders: Mapping[str, str]
    """The pipeline's text encoders, and how their tensors' names start in a single file."""
    denoiser: str = "unet"
    multiple_px: int = 8
    is_video: bool = False
    is_xl: bool = False
    """Whether the pipeline takes the presets' sizes for images of 1024 pixels."""
    overflows_fp16: bool = False
    """Whether the pipeline's modules are loaded in bf16 on a GPU, unless the user names a precision."""
    frame_step: int = 8
    """A video has 1 frame more than a multiple of this."""
    fps: int = 25
    flag: str | None = None
    """An entry of the pipeline's index that is true for this type, and tells it from earlier ones."""
    packages: Mapping[str, str] = field(default_factory=dict)
    """Each package that diffusers needs for the pipeline and does not install, with our extra that has it."""
    inpainting: str | None = None
    """diffusers' class that repaints the masked area of an image, if there is one."""
    most_inpainted_px: float = math.inf
    """The area beyond which that class shrinks an image."""
    mask_channels: int | None = None
    """The inputs for the mask in a denoiser that was trained to inpaint, which also takes two latents."""
    channels: tuple[int, int] | None = None
    """The architecture's inputs and outputs, where they tell this type's files from others with its mark."""

    @property
    def needs_mask(self) -> bool:
        return self.inpainting == self.pipelines[0]

    @property
    def suffix(self) -> str:
        return ".mp4" if self.is_video else ".png"


@dataclass(frozen=True, eq=False)
class Family:
    """One class of module that has engines."""

    class_name: str
    """The class in diffusers or transformers, as a config names it."""
    role: Role
    reader: Callable[[Weights, Config], Model]
    part: str = ""
    """The submodule that the engine stands in for, if not the whole."""
    _: KW_ONLY
    layouts: Mapping[str, Architecture] = field(default_factory=dict)
    """Well-known architectures by name, which `bench` fills with random weights."""
    read_single_file: Callable[[Weights, Path | None, Architecture | None], Model | None] | None = None
    """Finds the model among a checkpoint's tensors, or returns None.

    The other arguments are the checkpoint's path, and an architecture that stands in for a missing config.
    """
    pipeline_types: Sequence[PipelineType] = ()
    read_prompt: ReadPrompt | None = None
    rescales_timestep: bool = False
    """Whether pipelines pass the model another number than the scheduler's timestep, as Flux's do."""

    def among(self, weights: Weights) -> Weights:
        """Returns those of the whole model's tensors that `read` takes."""
        return weights.under(f"{self.part}.") if self.part else weights

    def read(self, weights: Weights, config: Config) -> Model:
        """Reads the model from the tensors of its `part`, under their names within that submodule."""
        try:
            return self.reader(weights, config)
        except (ArithmeticError, LookupError, TypeError, ValueError) as error:
            raise EngineError(
                f"The config does not describe a {self.class_name} ({type(error).__name__}: "
                f"{one_line(error)}).",
                remedy="Restore its config.json.",
            ) from error
