"""The least of ComfyUI that the node touches. `tests/comfyui` runs the real one."""

import copy
import importlib.util
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace

import torch

from tests.hosts.webui.standin import _with_layers_of

CHECKOUT = Path(__file__).parents[3]
UNET_MODULE = "comfy.ldm.modules.diffusionmodules.openaimodel"


class Interrupted(BaseException):
    pass


class UNetModel(torch.nn.Module):
    def _forward(self, x, timesteps=None, context=None, y=None, control=None, transformer_options=None):
        return self.run(x, timesteps, context)


UNetModel.__module__ = UNET_MODULE


class Patcher:
    """A test makes a subclass, since the node wraps the methods of the class."""

    load_device, cached_patcher_init, is_paged = "cpu", ("loader",), False
    injections = object_patches = ()

    def __init__(self, unet):
        self.model = SimpleNamespace(diffusion_model=unet, model_config=SimpleNamespace(unet_config={}))
        self.wrappers = {}

    def clone(self):
        twin = copy.copy(self)
        twin.wrappers = dict(self.wrappers)
        return twin

    def is_dynamic(self):
        return self.is_paged

    def get_non_dynamic_delegate(self):
        delegate = self.clone()
        delegate.is_paged = False
        return delegate

    def model_size(self):
        return 100

    def add_wrapper_with_key(self, kind, key, wrapper):
        self.wrappers[kind, key] = wrapper

    def remove_wrappers_with_key(self, kind, key):
        self.wrappers.pop((kind, key), None)

    def load(self, *_):
        pass

    detach = partially_unload = unpatch_hooks = unpatch_model = load
    patch_cached_hook_weights = patch_hook_weight_to_device = patch_weight_to_device = load


class ComfyUI:
    def __init__(self, folder, monkeypatch):
        self.texts, self.bar, self.routes, self.is_interrupted, self.vram = [], [], {}, False, 1000
        self.patcher_class = type("ModelPatcher", (Patcher,), {})
        self._server = SimpleNamespace(client_id=None, last_prompt_id=0)
        self._server.send_progress_text = lambda text, node, _client: self.texts.append((node, text))
        self._server.routes = SimpleNamespace(get=lambda path: lambda x: self.routes.update({path: x}))
        folders = {"custom_nodes": [Path(__file__).parent.parent.parent / "support"]}
        modules = {
            "aiohttp": {"web": SimpleNamespace(json_response=dict)},
            "server": {"PromptServer": SimpleNamespace(instance=self._server)},
            "folder_paths": {
                "models_dir": folder,
                "add_model_folder_path": lambda name, path: folders.setdefault(name, []).append(path),
                "get_folder_paths": folders.__getitem__,
            },
            "comfy": {"__path__": [str(Path(__file__).parents[1])]},
            "comfy.ops": {},
            "comfy.ldm.common_dit": {"pad_to_patch_size": None},
            "comfy.model_patcher": {"ModelPatcher": self.patcher_class},
            "comfy.patcher_extension": {"WrappersMP": SimpleNamespace(SAMPLER_SAMPLE="sampler_sample")},
            "comfy.utils": {"ProgressBar": lambda _total: SimpleNamespace(update_absolute=self.bar.append)},
            "comfy.model_management": {
                "throw_exception_if_processing_interrupted": self._throw_if_interrupted,
                "get_total_memory": lambda _device: self.vram,
                "minimum_inference_memory": lambda: 10,
            },
            UNET_MODULE: {},
        }
        for name, members in modules.items():
            monkeypatch.setitem(sys.modules, name, module := ModuleType(name))
            vars(module).update(members, __file__=__file__)
            if name.count(".") == 1:
                setattr(sys.modules["comfy"], name.partition(".")[2], module)
        spec = importlib.util.spec_from_file_location("custom_node", CHECKOUT / "__init__.py")
        monkeypatch.setitem(sys.modules, spec.name, pack := importlib.util.module_from_spec(spec))
        spec.loader.exec_module(pack)
        self.node = pack.NODE_CLASS_MAPPINGS["SDEngines"]

    def load(self, reference):
        unet = _with_layers_of(reference, UNetModel(), "")
        unet.run = lambda *arguments: reference(*arguments).sample
        return self.patcher_class(unet)

    def through_the_node(self, patcher, **inputs):
        widgets = self.node.INPUT_TYPES()["required"]
        defaults = {name: each[1]["default"] for name, each in widgets.items() if name != "model"}
        return self.node().patch(patcher, **defaults | {"use": "always"} | inputs, node_id="7")[0]

    @torch.inference_mode()
    def sample(self, patcher, arguments, model_options=(), steps=1):
        """A queued prompt whose sampler makes the same call at each step. Returns the last result."""

        def sampler(*_):
            return [patcher.model.diffusion_model._forward(*arguments, None, None, {}) for _ in range(steps)][
                -1
            ]

        self._server.last_prompt_id += 1
        (wrapper,) = patcher.wrappers.values()
        guider = SimpleNamespace(inner_model=patcher.model, model_options=model_options, conds={})
        return wrapper(sampler, guider, range(steps + 1), {}, None)

    def _throw_if_interrupted(self):
        if self.is_interrupted:
            raise Interrupted
