"""Validates a user's request, and fills in the pipeline's defaults to give the parameters of each image."""

import inspect
import math
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from PIL import Image, ImageOps

from ..._base.errors import EngineError
from ..._models.family import PipelineType
from .. import builtin_model
from .images import fitted_mask
from .source import PipelineSource

_T = TypeVar("_T")

_RANDOM_SEEDS = 2**32
_MAX_SEED = 2**53  # above it, JSON's readers and a page's number box round
_MAX_STEPS = 999
_MAX_PX = 8192
_MAX_FPS = 240
_FRAMES, _STRENGTH = 49, 0.75


@dataclass(frozen=True)
class GenerationParams:
    """The parameters of one image or video. Fields that do not apply to it are None."""

    prompt: str
    negative_prompt: str
    width_px: int
    height_px: int
    steps: int
    guidance: float
    seed: int
    image: Image.Image | None
    strength: float | None
    frames: int | None
    fps: int | None
    mask: Image.Image | None = None


@dataclass(frozen=True)
class GenerationRequest:
    """The parameters that a user gives. None means the model's default, or a random seed."""

    prompt: str | None = None
    negative_prompt: str = ""
    size: tuple[int, int] | None = None
    steps: int | None = None
    guidance: float | None = None
    seed: int | None = None
    image: Image.Image | None = None
    strength: float | None = None
    frames: int | None = None
    fps: int | None = None
    mask: Image.Image | None = None
    """White where the image is to be repainted, and else black."""

    def check(self, source: PipelineSource) -> None:
        """Validates the request without any weights, so that a mistake is found before they load."""
        if self.prompt is None and not source.is_built_in:
            raise EngineError(f"{source.name} needs a prompt.", remedy="Give one with --prompt.")
        for subject, value, least, most in (
            ("The number of steps", self.steps, 1, _MAX_STEPS),
            ("The guidance", self.guidance, 0, 100),
            ("The seed", self.seed, 0, _MAX_SEED),
            ("The strength", self.strength, 0, 1),
            ("The frame rate", self.fps, 1, _MAX_FPS),
        ):
            if value is not None and not least <= value <= most:
                raise EngineError(f"{subject} is {value}.", remedy=f"Give a number from {least} to {most}.")
        self._check_for(source.type)

    def resolve(self, source: PipelineSource, pipe: Any, count: int = 1) -> list[GenerationParams]:
        """Returns parameters with consecutive seeds. With no prompt, each seed picks a built-in one."""
        self.check(source)
        defaults = default_params(source, pipe)
        most_px = source.type.most_inpainted_px if self.mask else math.inf
        width_px, height_px = self.size or _size_for(self.image, defaults, source.type.multiple_px, most_px)
        steps = self.steps or defaults.steps
        strength = self._strength_for(source.type)
        if strength is not None and steps * strength < 1:
            raise EngineError(
                f"A strength of {strength:g} leaves none of the {steps} steps.", remedy="Raise either."
            )
        params = GenerationParams(
            prompt="",
            negative_prompt=self.negative_prompt,
            width_px=width_px,
            height_px=height_px,
            steps=steps,
            guidance=_or_default(self.guidance, defaults.guidance),
            seed=_or_default(self.seed, secrets.randbelow(_RANDOM_SEEDS)),
            image=self.image and ImageOps.fit(self.image, (width_px, height_px), Image.Resampling.LANCZOS),
            strength=strength,
            frames=self.frames or defaults.frames,
            fps=self.fps or defaults.fps,
            mask=self.mask and fitted_mask(self.mask, (width_px, height_px)),
        )
        return [
            replace(
                params, seed=seed, prompt=_or_default(self.prompt, builtin_model.prompts(1, seed)[0].prompt)
            )
            for seed in range(params.seed, params.seed + count)
        ]

    def _strength_for(self, pipeline_type: PipelineType) -> float | None:
        if self.mask:
            return _or_default(self.strength, _arguments(str(pipeline_type.inpainting))["strength"].default)
        if self.image and not pipeline_type.is_video and _takes(pipeline_type.pipelines[1], "strength"):
            return _or_default(self.strength, _STRENGTH)
        return None

    def _check_mask(self, pipeline_type: PipelineType) -> None:
        if pipeline_type.needs_mask and not (self.image and self.mask):
            raise EngineError(
                f"{pipeline_type.title} repaints part of an image, so it needs the image and a mask.",
                remedy="Give --image, and --mask with white where it should repaint.",
            )
        if not self.mask:
            return
        if not pipeline_type.inpainting:
            raise EngineError(f"{pipeline_type.title} takes no mask.", remedy="Leave out --mask.")
        if not self.image:
            raise EngineError("--mask marks part of an image.", remedy="Give that image with --image.")
        _arguments(pipeline_type.inpainting)  # An older diffusers may lack the class.
        if self.mask.size != self.image.size:
            is_turned = self.mask.size == self.image.size[::-1]
            raise EngineError(
                f"The mask is {self.mask.width}x{self.mask.height}, and the image is "
                f"{self.image.width}x{self.image.height}.",
                remedy="A photo is first rotated as its EXIF data says, so rotate the mask in the same way."
                if is_turned
                else "Give a mask of the image's size.",
            )
        if self.size and math.prod(self.size) > pipeline_type.most_inpainted_px:
            side = math.isqrt(int(pipeline_type.most_inpainted_px))
            raise EngineError(
                f"{pipeline_type.title} repaints no image with a larger area than {side}x{side}.",
                remedy="Give a smaller --size, or none.",
            )
        if self.size:
            fitted_mask(self.mask, self.size)

    def _check_for(self, pipeline_type: PipelineType) -> None:
        if self.size and any(
            side % pipeline_type.multiple_px or not 0 < side <= _MAX_PX for side in self.size
        ):
            raise EngineError(
                f"{pipeline_type.title} cannot generate {self.size[0]}x{self.size[1]}.",
                remedy=f"Use multiples of {pipeline_type.multiple_px}, up to {_MAX_PX}.",
            )
        self._check_mask(pipeline_type)
        if self.strength is not None and (self.image is None or pipeline_type.is_video):
            raise EngineError("--strength goes with --image, for an image.", remedy="Leave it out.")
        from_text, *others = pipeline_type.pipelines
        if self.image and not others:
            raise EngineError(f"{pipeline_type.title} starts from no image.", remedy="Leave out --image.")
        if not self.image and needs_image(pipeline_type):
            raise EngineError(f"{pipeline_type.title} needs a first frame.", remedy="Give one with --image.")
        if self.strength is not None and not self.mask and not _takes(others[0], "strength"):
            raise EngineError(
                f"{pipeline_type.title} takes the image as a reference, which has no strength.",
                remedy="Leave out --strength.",
            )
        # Flux.1 reads one only with a second guidance scale, which doubles the work.
        if self.negative_prompt and (
            _takes(from_text, "true_cfg_scale") or not _takes(from_text, "negative_prompt")
        ):
            raise EngineError(f"{pipeline_type.title} takes no negative prompt.", remedy="Leave it out.")
        if not pipeline_type.is_video and (self.frames or self.fps):
            raise EngineError(
                f"{pipeline_type.title} makes no video.", remedy="Leave out --frames and --fps."
            )
        step = pipeline_type.frame_step
        if self.frames is not None and (self.frames < 1 or self.frames % step != 1):
            below = max(1, self.frames - (self.frames - 1) % step)
            raise EngineError(
                f"{pipeline_type.title} cannot make {self.frames} frames, only 1 more than a multiple of "
                f"{step}.",
                remedy=f"Use {below} or {below + step}.",
            )


def needs_image(pipeline_type: PipelineType) -> bool:
    return pipeline_type.needs_mask or (
        pipeline_type.is_video and _takes(pipeline_type.pipelines[0], "image")
    )


def default_params(source: PipelineSource, pipe: Any) -> GenerationParams:
    """Returns the pipeline's own defaults, except that a video is shorter."""
    defaults = {name: each.default for name, each in inspect.signature(pipe.__call__).parameters.items()}
    steps, guidance = defaults["num_inference_steps"], float(defaults["guidance_scale"])
    if source.type.is_video:
        return GenerationParams(
            "",
            "",
            defaults["width"],
            defaults["height"],
            steps,
            guidance,
            0,
            None,
            None,
            _FRAMES,
            source.type.fps,
        )
    prompt = ""
    if source.is_built_in:
        prompt, steps, guidance = builtin_model.SCENES[0].prompt, builtin_model.STEPS, builtin_model.GUIDANCE
    own_size = getattr(pipe, source.type.denoiser).config.get("sample_size")
    cells = own_size or getattr(pipe, "default_sample_size", None) or (128 if source.type.is_xl else 64)
    height, width = (
        side * pipe.vae_scale_factor for side in ([cells] * 2 if isinstance(cells, int) else cells)
    )
    return GenerationParams(prompt, "", width, height, steps, guidance, 0, None, None, None, None)


def _size_for(
    image: Image.Image | None, defaults: GenerationParams, multiple_px: int, most_px: float
) -> tuple[int, int]:
    """Returns the model's area in the start image's proportions. A photo's own size would not fit in VRAM."""
    if image is None:
        return defaults.width_px, defaults.height_px
    scale = math.sqrt(min(defaults.width_px * defaults.height_px, most_px) / (image.width * image.height))
    multiples = [side * scale / multiple_px for side in image.size]
    has_room = math.prod(map(round, multiples)) * multiple_px**2 <= most_px
    width, height = (max(1, round(x) if has_room else math.floor(x)) * multiple_px for x in multiples)
    return width, height


def _takes(class_name: str, argument: str) -> bool:
    return argument in _arguments(class_name)


def _arguments(class_name: str) -> Mapping[str, inspect.Parameter]:
    from .modular import pipeline_class  # which imports diffusers

    return inspect.signature(pipeline_class(class_name).__call__).parameters


def _or_default(value: _T | None, otherwise: _T) -> _T:
    return otherwise if value is None else value
