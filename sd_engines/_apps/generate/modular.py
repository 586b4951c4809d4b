"""Runs Anima, which diffusers has only as a modular pipeline, in the way that its other pipelines are run."""

import itertools
from collections.abc import Callable
from typing import Any

import diffusers
import torch

from ..._base.errors import EngineError

_MODULAR = "AnimaModularPipeline"


def pipeline_class(name: str) -> Any:
    if not hasattr(diffusers, name):
        raise EngineError(f"This release of diffusers has no {name}.", remedy="Update diffusers.")
    return AnimaPipeline if name == _MODULAR else getattr(diffusers, name)


class AnimaPipeline(diffusers.DiffusionPipeline):  # type: ignore[misc]
    """Holds the models, and lends them to diffusers' blocks for each call."""

    vae_scale_factor = 8

    def __init__(
        self,
        scheduler: Any,
        vae: Any,
        text_encoder: Any,
        tokenizer: Any,
        t5_tokenizer: Any,
        text_conditioner: Any,
        transformer: Any,
    ) -> None:
        super().__init__()
        self.register_modules(
            scheduler=scheduler,
            vae=vae,
            text_encoder=text_encoder,
            tokenizer=tokenizer,
            t5_tokenizer=t5_tokenizer,
            text_conditioner=text_conditioner,
            transformer=transformer,
        )
        self.num_timesteps = 0

    def __call__(
        self,
        prompt: str,
        width: int,
        height: int,
        generator: torch.Generator,
        callback_on_step_end: Callable[..., object],
        output_type: str,
        negative_prompt: str | None = None,
        num_inference_steps: int = 30,
        guidance_scale: float = 4,
    ) -> tuple[Any]:
        blocks = diffusers.AnimaAutoBlocks()
        blocks.sub_blocks["denoise"].sub_blocks["denoise"].set_progress_bar_config(disable=True)
        modular, scheduler = blocks.init_pipeline(), self.components["scheduler"]
        modular.update_components(**self.components, guider=modular.guider.new(guidance_scale=guidance_scale))
        self.num_timesteps, own_step, indices = num_inference_steps, scheduler.step, itertools.count()

        def step(*args: Any, **kwargs: Any) -> Any:
            """The blocks take no callback."""
            result = own_step(*args, **kwargs)
            callback_on_step_end(self, next(indices), None, {})
            return result

        scheduler.step = step
        try:
            images = modular(
                prompt=prompt,
                negative_prompt=negative_prompt,
                width=width,
                height=height,
                generator=generator,
                num_inference_steps=num_inference_steps,
                output_type=output_type,
                output="images",
            )
        finally:
            del scheduler.step
        return (images,)
