"""Connects an adapter to Forge, reForge or Forge Neo.

They list `sd_unet` options and never call one. A patch from a script would miss the passes that drop
scripts, as ADetailer's do. So we wrap the `forward` of each denoiser's class, the ControlNet's and the
VAE decoder's.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any
from weakref import WeakKeyDictionary

import torch

from ..._models.denoiser import Denoiser, DenoiserCall
from ..._models.unet.architecture import UNetArchitecture
from .._ldm.control import Control, use_up, with_control
from .._ldm.options import check_layer_options, check_options
from .._server.wrapping import wrap
from .._webui.adapter import Adapter
from .._webui.hooks import patch_in, register_callbacks, serve_decoders, serve_layers, wrap_if_present
from .._webui.step_cache import Pass
from . import moves
from .controlnet import wrap_controlnet
from .fork import FORK, code
from .patches import CallPatches, split
from .transformers import wrap_transformers
from .webui import Forge

_patches: WeakKeyDictionary[Pass, CallPatches] = WeakKeyDictionary()
"""What is known of a pass's patches goes with the pass, since it keeps their weights alive."""


def register() -> None:
    register_callbacks(_patched_in_adapter())


@functools.cache
def _patched_in_adapter() -> Adapter:
    adapter = Adapter(Forge())
    patch_in(adapter)
    moves.follow(adapter)
    _wrap_unet(adapter)
    wrap_transformers(adapter)
    wrap_controlnet(adapter)
    _wrap_decoder(adapter)
    return adapter


def _wrap_decoder(adapter: Adapter) -> None:
    def in_tiles(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with adapter.decoding.in_tiles():
            return original(*args, **kwargs)

    serve_decoders(adapter, f"{FORK.vae}.Decoder")
    # The switch for tiles and the retry after running out of memory both end here.
    wrap_if_present(f"{FORK.vae_wrapper}.VAE.decode_tiled_", in_tiles)


def _wrap_unet(adapter: Adapter) -> None:
    def forward(original: Callable[..., Any], unet: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        # A user who has the host compile the UNet gets that, in one piece.
        noise = None if torch.compiler.is_compiling() else _run_unet(adapter, unet, *args, **kwargs)
        return original(unet, *args, **kwargs) if noise is None else noise

    unet_class = getattr(code(FORK.unet), FORK.unet_class)
    # Where there are two, the outer one only runs extensions' wrappers, which must go on running.
    method = "_forward" if hasattr(unet_class, "_forward") else "forward"
    serve_layers(adapter, unet_class, method, functools.partial(check_layer_options, adapter.webui.audit))
    wrap(unet_class, method, forward)


def _run_unet(
    adapter: Adapter,
    unet: torch.nn.Module,
    x: torch.Tensor,
    timesteps: Any = None,
    context: Any = None,
    y: torch.Tensor | None = None,
    control: Control | None = None,
    transformer_options: Mapping[str, object] | None = None,
    **others: object,
) -> torch.Tensor | None:
    known, rest = split(transformer_options or {})

    def make_call(architecture: UNetArchitecture) -> DenoiserCall:
        call = DenoiserCall.checked(architecture, x, timesteps, context, y)
        call = with_control(call, architecture, control) if control else call
        if not any(known):
            return call
        patches = _patches.setdefault(adapter.sampling, CallPatches()) if adapter.sampling else CallPatches()
        return patches.extend(call, architecture, unet, known, rest)

    def check_arguments() -> None:
        check_options(rest, adapter.webui.audit)
        adapter.webui.audit.check_arguments(others)

    with adapter.lock:
        if not (outputs := adapter.run(unet, make_call, check_arguments)):
            return None
        if control:
            architecture = adapter.servers[unet].binding.model.architecture
            assert isinstance(architecture, Denoiser)
            use_up(architecture, control)
        return outputs[0]
