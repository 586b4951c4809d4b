"""Releases a model's weights before the WebUI moves, patches or drops them.

An engine reads those tensors in place, or has parked them. Holding on to the old ones would keep two copies
on the GPU while the host merges LoRAs, and would leave it nothing to free when it offloads a model.
"""

import sys
from collections.abc import Callable
from typing import Any

from modules import sd_models

from .._ldm.patcher import CHANGES, Test
from .._server.wrapping import wrap
from .._webui.adapter import Adapter
from .._webui.hooks import release_before
from .fork import FORK, code


def _has_other_loras(
    loader: Any,
    lora_patches: Any,
    offload_device: object = None,
    force_refresh: bool = False,
    *_: object,
    **__: object,
) -> bool:
    return force_refresh or str(list(lora_patches)) != getattr(loader, "loaded_hash", None)


# The patcher's methods that change weights, and when. Some run in every job, which must not cost an engine
# its weights. Forge has the first two, reForge the others, and Neo either set, by its age.
_CHANGES: dict[str, Test] = {
    "forge_patch_model": lambda _self, target_device=None, *_, **__: target_device is None,  # to swap layers
    "forge_unpatch_model": lambda _self, target_device=None, *_, **__: target_device is not None,
    **CHANGES,
}
# Whatever else these do, Forge goes on to put every weight on the GPU.
_FETCHES = ("forge_patch_model", "forge_unpatch_model")


def follow(adapter: Adapter) -> None:
    def before(owner: object, name: str, changes_weights: Test) -> None:
        def step_aside(original: Callable[..., Any], holder: Any, *args: Any, **kwargs: Any) -> Any:
            model = getattr(holder, "model", None)  # reForge empties the patcher of a model that it drops
            module = getattr(model, "diffusion_model", getattr(model, "decoder", model))
            with adapter.lock:
                for server in adapter.all_servers(module) if module is not None else ():
                    if changes_weights(holder, *args, **kwargs):
                        server.release_weights()
                    elif name in _FETCHES:
                        server.return_weights()
            return original(holder, *args, **kwargs)

        if hasattr(owner, name):
            wrap(owner, name, step_aside)

    def release_for_another(
        original: Callable[..., Any], data: Any, model: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if model is not data.sd_model:  # reForge goes back to a checkpoint in memory without a callback
            adapter.release()
        return original(data, model, *args, **kwargs)

    for name, test in _CHANGES.items():
        before(code(FORK.patcher).ModelPatcher, name, test)
    before(getattr(sys.modules.get("backend.patcher.lora"), "LoraLoader", None), "refresh", _has_other_loras)
    release_before(adapter, code(FORK.memory), "unload_all_models")
    for name in ("unload_model_weights", "complete_model_teardown"):
        if hasattr(sd_models, name):
            release_before(adapter, sd_models, name)
    wrap(type(sd_models.model_data), "set_sd_model", release_for_another)
