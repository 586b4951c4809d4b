"""The node, and the route that says what it did."""

from typing import Any

import comfy.model_management as memory
import folder_paths
from aiohttp import web
from comfy.patcher_extension import WrappersMP
from server import PromptServer

from ..._base.errors import EngineError
from ..._base.precision import Precision
from ..._base.presets import BUILT_IN
from ..._runtime.step_cache import schedule
from ..._store.presets import all_presets, find_preset
from ..._store.store import Store
from .job import Settings, sample
from .status import STATUS
from .translators import translator_for

_KEY = "sd_engines"
_FOLDER = "engines"
"""The store's name in `extra_model_paths.yaml`."""


def register() -> dict[str, type]:
    """Adds the store's folder and the route to ComfyUI, and returns its `NODE_CLASS_MAPPINGS`."""

    async def status(_request: object) -> Any:
        return web.json_response(STATUS.json)

    folder_paths.add_model_folder_path(_FOLDER, f"{folder_paths.models_dir}/Engines")
    PromptServer.instance.routes.get("/sd-engines/v1/status")(status)
    return {"SDEngines": SDEngines}


class SDEngines:
    CATEGORY = "model/patch"
    DESCRIPTION = (
        "Runs the model on an ONNX Runtime or TensorRT engine, which it exports when a sampler first needs "
        "it. Whatever an engine cannot compute exactly runs on PyTorch, and the node says why."
    )
    FUNCTION = "patch"
    RETURN_TYPES = ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        try:
            presets = all_presets(_store())
        except EngineError:  # a damaged file of presets must not hide the node
            presets = list(BUILT_IN)
        choices = {
            "use": (["automatic", "always"], "automatic uses an engine only if it measured faster."),
            "preset": ([each.name for each in presets], "The sizes that the engine is built for."),
            "step_cache": (
                [schedule.OFF, *schedule.BUILT_IN],
                "Reuses inner blocks on some steps: faster, and a slightly different image.",
            ),
            "precision": (
                ["auto", *map(str, Precision)],
                "auto is the model's own. int8 and fp8 give a slightly different image.",
            ),
        }
        widgets = {name: (names, {"default": names[0], "tooltip": x}) for name, (names, x) in choices.items()}
        return {"required": {"model": ("MODEL",), **widgets}, "hidden": {"node_id": "UNIQUE_ID"}}

    def patch(
        self, model: Any, use: str, preset: str, step_cache: str, precision: str, node_id: str
    ) -> tuple[Any]:
        store = _store()
        settings = Settings(
            node_id,
            store,
            only_faster=use == "automatic",
            preset=find_preset(store, preset),
            schedule=schedule.parse_schedule(step_cache),
            precision=Precision.parse(precision),
        )
        patched = (model.get_non_dynamic_delegate() if _is_worth_unpaging(model) else model).clone()
        patched.remove_wrappers_with_key(WrappersMP.SAMPLER_SAMPLE, _KEY)  # of two nodes, the later counts
        patched.add_wrapper_with_key(
            WrappersMP.SAMPLER_SAMPLE, _KEY, lambda *a, **k: sample(settings, *a, **k)
        )
        return (patched,)


def _store() -> Store:
    return Store(folder_paths.get_folder_paths(_FOLDER)[0])


def _is_worth_unpaging(model: Any) -> bool:
    """An engine needs weights at fixed addresses. A model that can have no engine is faster left paged."""
    if not (model.is_dynamic() and model.cached_patcher_init and translator_for(model.model.diffusion_model)):
        return False
    if model.injections or any(key.startswith("diffusion_model") for key in model.object_patches):
        return False  # They are bound to this model's layers, and one that is loaded again would lack them.
    room = memory.get_total_memory(model.load_device) - memory.minimum_inference_memory()
    return bool(model.model_size() < room)
