"""Has the WebUI generate an image for the comparison of speed modes."""

import contextlib

import numpy as np
from modules import call_queue, processing, sd_models, shared

from ..._apps.bench.quality import Sample, SpeedMode
from ..._base.errors import Cancelled, EngineError, one_line
from ..._runtime.step_cache.schedule import OFF
from ..._store.engine import Engine
from .adapter import Adapter
from .step_cache import SETTING


def generate(adapter: Adapter, engine: Engine, mode: SpeedMode, prompt: str, seed: int) -> Sample:
    """Generates one image with Euler, at the engine's optimal size. Nothing is saved."""
    settings = {"sd_unet": engine.label, SETTING: mode.schedule.name if mode.schedule else OFF}
    for name in settings:  # or else the WebUI would not put the user's back
        shared.opts.data.setdefault(name, getattr(shared.opts, name))
    profile = engine.recipe.profile
    job = processing.StableDiffusionProcessingTxt2Img(
        sd_model=sd_models.model_data.sd_model,
        prompt=prompt,
        seed=seed,
        steps=mode.steps,
        sampler_name="Euler",
        scheduler="Automatic",
        width=profile.width_px.opt,
        height=profile.height_px.opt,
        override_settings=settings,
        do_not_save_samples=True,
        do_not_save_grid=True,
    )
    with call_queue.queue_lock, contextlib.closing(job):
        shared.state.begin(job="SD Engines")
        try:
            images = processing.process_images(job).images
        except Exception as error:
            raise EngineError(
                f"The WebUI could not draw ({one_line(error)}).", remedy="Check that it generates."
            ) from error
        finally:
            was_stopped = shared.state.interrupted or shared.state.skipped
            shared.state.end()
            shared.total_tqdm.clear()
        if was_stopped:
            raise Cancelled
        assert adapter.reporter.infotext is not None
        adapter.reporter.infotext.report.require_engines_alone()
        return Sample((np.asarray(images[0].convert("RGB")) / 255).astype(np.float32), adapter.pass_seconds)
