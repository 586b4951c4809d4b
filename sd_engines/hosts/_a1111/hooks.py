"""Connects the adapter to the WebUI.

The WebUI's own `sd_unet` slot is used for its dropdown alone. An `SdUnet` would park the UNet on the CPU,
where an engine on the GPU cannot share its weights; is not told which UNet was called; and is not always
put back after a change of checkpoint. So we wrap the UNet classes' `forward`.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from fastapi import FastAPI
from ldm.modules.diffusionmodules import openaimodel as ldm_unet
from modules import patches, script_callbacks, sd_models, sd_samplers_common, sd_unet, shared
from sgm.modules.diffusionmodules import openaimodel as sgm_unet

from ..._install import activate
from ..._routes import make_router
from . import dropdown
from .adapter import Adapter


def register() -> None:
    """Runs whenever the WebUI loads its scripts: at start, and again at each "Reload UI"."""
    activate()
    adapter = _patched_in_adapter()
    adapter.enable()
    script_callbacks.on_script_unloaded(adapter.disable)
    script_callbacks.on_model_loaded(lambda _model: adapter.release())
    script_callbacks.on_cfg_denoiser(lambda params: adapter.before_step(params.denoiser))
    script_callbacks.on_cfg_denoised(lambda _params: adapter.after_step())
    script_callbacks.on_list_unets(lambda options: options.extend(dropdown.options(adapter.store)))
    script_callbacks.on_ui_tabs(lambda: _tabs(adapter))
    script_callbacks.on_app_started(lambda _demo, app: _add_routes(app, adapter))


@functools.cache
def _patched_in_adapter() -> Adapter:
    """The patches go in once and stay: taking one out would drop any that an extension laid over it."""
    adapter = Adapter()

    def route(original: Callable[..., Any], unet: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        noise = adapter.forward(unet, *args, **kwargs)
        return original(unet, *args, **kwargs) if noise is None else noise

    def release_first(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        adapter.release()
        return original(*args, **kwargs)

    def end_pass(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        finally:
            adapter.after_pass()

    def hide_our_options(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        option = original(*args, **kwargs)
        return None if isinstance(option, dropdown.Option) else option

    _wrap(ldm_unet.UNetModel, "forward", route)
    _wrap(sgm_unet.UNetModel, "forward", route)
    _wrap(sd_models, "send_model_to_cpu", release_first)
    _wrap(sd_models, "send_model_to_trash", release_first)
    _wrap(sd_samplers_common.Sampler, "launch_sampling", end_pass)
    _wrap(sd_unet, "get_unet_option", hide_our_options)
    return adapter


def _wrap(owner: object, name: str, around: Callable[..., Any]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    patches.patch(__name__, owner, name, wrapper)


def _tabs(adapter: Adapter) -> list[tuple[object, str, str]]:
    from ...ui._tab import build_tab

    return [(build_tab(adapter, has_queue=not shared.cmd_opts.no_gradio_queue), "Engines", "sd_engines")]


def _add_routes(app: FastAPI, adapter: Adapter) -> None:
    """Only beside the WebUI's own API, and behind whatever guards that."""
    if shared.cmd_opts.api or shared.cmd_opts.nowebui:
        theirs: Any = next(route for route in app.routes if getattr(route, "path", "") == "/sdapi/v1/txt2img")
        app.include_router(make_router(adapter, theirs.dependencies))
