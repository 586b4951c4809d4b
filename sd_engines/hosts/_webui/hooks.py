"""Connects an adapter to what every WebUI has: its callbacks, samplers, tabs, routes and settings."""

import contextlib
import importlib
import time
from collections.abc import Callable
from typing import Any

import torch
from fastapi import FastAPI
from modules import script_callbacks, sd_samplers_common, sd_unet, shared

from ..._apps.build_routes import add_build_routes
from ..._apps.routes import make_router
from ..._base.profiles import CallShape
from .._server.wrapping import wrap
from . import automatic, dropdown, step_cache, taesd
from .adapter import Adapter
from .axes import add_axes
from .controls import SpeedModeControls
from .layers import CheckOptions
from .pasting import pasted_values
from .service import WebUIService


def register_callbacks(adapter: Adapter) -> None:
    """Runs whenever the WebUI loads its scripts: at start, and again at each "Reload UI"."""
    service = WebUIService(adapter)
    adapter.enable()
    SpeedModeControls.adapter = adapter
    dropdown.add_axis(adapter.store)
    dropdown.follow_the_store(adapter.store)
    add_axes()
    script_callbacks.on_infotext_pasted(lambda _, fields: fields.update(pasted_values(fields, adapter.store)))
    script_callbacks.on_script_unloaded(adapter.disable)
    script_callbacks.on_model_loaded(lambda _model: adapter.release())
    script_callbacks.on_cfg_denoiser(lambda params: adapter.before_step(params.denoiser))
    script_callbacks.on_list_unets(lambda options: options.extend(dropdown.options(adapter.store)))
    script_callbacks.on_ui_settings(step_cache.add_settings)
    script_callbacks.on_ui_settings(lambda: automatic.add_setting(adapter.builds))
    script_callbacks.on_ui_tabs(lambda: _tabs(service))
    script_callbacks.on_app_started(lambda _demo, app: _add_routes(app, adapter, service))
    script_callbacks.on_app_started(lambda _demo, _app: print(service.greeting()))


def patch_in(adapter: Adapter) -> None:
    """Wraps the sampler's methods and the look-up of "SD Unet". It must run only once."""

    def run_pass(original: Callable[..., Any], sampler: Any, steps: int, *args: Any, **kwargs: Any) -> Any:
        total = step_cache.steps_taken(sampler, steps)
        outer, adapter.sampling, began = adapter.sampling, step_cache.Pass(total), time.perf_counter()
        try:
            return original(sampler, steps, *args, **kwargs)
        finally:
            adapter.sampling, adapter.pass_seconds = outer, time.perf_counter() - began
            adapter.after_pass()

    def note_step(original: Callable[..., Any], sampler: Any, state: dict[str, Any]) -> Any:
        if adapter.sampling is not None:
            adapter.sampling.reported = state["i"] + 1
        return original(sampler, state)

    def hide_our_options(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        option = original(*args, **kwargs)
        return None if isinstance(option, dropdown.Option) else option

    wrap(sd_samplers_common.Sampler, "launch_sampling", run_pass)
    wrap(sd_samplers_common.Sampler, "callback_state", note_step)
    wrap(sd_unet, "get_unet_option", hide_our_options)


def serve_decoders(adapter: Adapter, *class_names: str) -> None:
    def forward(original: Callable[..., Any], decoder: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        is_plain = len(args) == 1 and not kwargs
        image = adapter.decode(decoder, *args) if is_plain else None
        return original(decoder, *args, **kwargs) if image is None else image

    for name in class_names:
        wrap_if_present(f"{name}.forward", forward)
    _serve_taesd(adapter)


def _serve_taesd(adapter: Adapter) -> None:
    def build(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        layers = original(*args, **kwargs)
        return taesd.TinyDecoder(*layers) if type(layers) is torch.nn.Sequential else layers

    def forward(original: Callable[..., Any], decoder: torch.nn.Module, latent: torch.Tensor) -> Any:
        image = adapter.decode(decoder, latent) if taesd.is_chosen() else None
        return original(decoder, latent) if image is None else (image + 1) / 2

    wrap(taesd.TinyDecoder, "forward", forward)
    with contextlib.suppress(ImportError, AttributeError):
        wrap(importlib.import_module(taesd.CODE), "decoder", build)


def serve_layers(
    adapter: Adapter, unet_class: type, method: str = "forward", check_options: CheckOptions | None = None
) -> None:
    """Has an engine run a patched UNet's layers. Call it before the hook for whole calls is set."""

    def forward(original: Callable[..., Any], unet: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        if getattr(torch.compiler, "is_compiling", bool)():
            return original(unet, *args, **kwargs)
        given = dict(zip(("x", "timesteps", "context"), args, strict=False)) | kwargs
        match [getattr(given.get(name), "shape", None) for name in ("x", "context")]:
            case [(batch, _, height, width), (_, length, _)] if unet is adapter.webui.loaded_unet():
                with adapter.by_layer(unet, CallShape(batch, height, width, length), check_options):
                    return original(unet, *args, **kwargs)
        return original(unet, *args, **kwargs)

    def call(original: Callable[..., Any], unet: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        if "forward" in vars(unet):  # an extension's, which may call the blocks by itself
            return forward(original, unet, *args, **kwargs)
        return original(unet, *args, **kwargs)

    wrap(unet_class, method, forward)
    wrap(unet_class, "__call__", call)


def wrap_if_present(method: str, around: Callable[..., Any]) -> None:
    """Wraps a method, given by its dotted name, that some releases of a WebUI lack."""
    module_name, class_name, name = method.rsplit(".", 2)
    with contextlib.suppress(ImportError, AttributeError):
        wrap(getattr(importlib.import_module(module_name), class_name), name, around)


def release_before(adapter: Adapter, owner: object, name: str) -> None:
    def release_first(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        adapter.release()
        return original(*args, **kwargs)

    wrap(owner, name, release_first)


def _tabs(service: WebUIService) -> list[tuple[object, str, str]]:
    from ...ui._tab import build_tab

    return [(build_tab(service, builds=service.builds), "Engines", "sd_engines")]


def _add_routes(app: FastAPI, adapter: Adapter, service: WebUIService) -> None:
    """Adds our routes only if the WebUI's own API is on, and behind the same authentication."""
    if shared.cmd_opts.api or shared.cmd_opts.nowebui:
        theirs: Any = next(route for route in app.routes if getattr(route, "path", "") == "/sdapi/v1/txt2img")
        router = make_router(service, theirs.dependencies)
        add_build_routes(router, service.builds)
        router.add_api_route("/status", adapter.reporter.status, methods=["GET"])
        app.include_router(router)
