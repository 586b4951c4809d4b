"""Serves the Forge family's diffusion transformers."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ..._base.errors import EngineError, Fallback
from ..._models.architecture import Architecture
from ..._models.bridge import Translation
from ..._models.call import ModelCall, Outputs
from ..._models.model import Model
from ..._runtime.reference import Reference
from ..._weights.lazy import Weights
from .._ldm.kitchen import plain_tensors
from .._ldm.options import check_options
from .._server.arguments import given_arguments, taken_by
from .._server.wrapping import wrap
from .._webui.adapter import Adapter
from .._webui.components import BY_CLASS, Component
from .._webui.live import WebUIModule
from .._webui.webui import WebUI
from .flux import Flux
from .fork import code
from .neo import Anima, Wan, ZImage
from .translator import Translator
from .weights import in_floats, stored_tensors

_TRANSLATORS: tuple[type[Translator[Any]], ...] = (Flux, ZImage, Anima, Wan)


class ForgeTransformer(WebUIModule):
    def __init__(
        self, translator: type[Translator[Any]], module: torch.nn.Module, webui: WebUI, name: str | None
    ) -> None:
        super().__init__(module, webui, name)
        self._translator = translator
        # Parking would move the bytes inside Neo's quantised tensors, which keep a device of their own.
        self.may_park_weights = all(type(x) is torch.nn.Parameter for x in module.parameters())

    def tensors(self) -> list[torch.Tensor]:
        return plain_tensors(stored_tensors(self.module).values())

    def reference(self, architecture: Architecture) -> Reference:
        module, dtype = self.module, self.precision().dtype
        run: Callable[..., Outputs] = functools.partial(self._translator(architecture).run, module)

        def run_widened(call: ModelCall) -> Outputs:
            with in_floats(module):
                return run(call, torch.float32)

        return Reference("the WebUI's transformer", module, dtype, lambda call: run(call, dtype), run_widened)


def wrap_transformers(adapter: Adapter) -> None:
    """Hooks the classes that this WebUI has. A subclass is another model, and stays on PyTorch."""
    for translator in _TRANSLATORS:
        with contextlib.suppress(ImportError, AttributeError):
            module_name, _, class_name = translator.class_path.rpartition(".")
            _wrap(adapter, translator, getattr(code(module_name), class_name))


def _wrap(adapter: Adapter, translator: type[Translator[Any]], module_class: type) -> None:
    def forward(original: Callable[..., Any], module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        is_ours = type(module) is module_class and not torch.compiler.is_compiling()
        result = _run(adapter, translator, module, args, kwargs) if is_ours else None
        return original(module, *args, **kwargs) if result is None else result

    wrap(module_class, translator.method_of(module_class), forward)
    read, live = functools.partial(_read, translator), functools.partial(ForgeTransformer, translator)
    BY_CLASS[module_class] = Component("transformer", translator.first_layer, read, True, live)


def _read(translator: type[Translator[Any]], module: torch.nn.Module) -> Model:
    try:
        model = translator.read(module, Weights.of(stored_tensors(module)))
    except Fallback as fallback:  # an export asks too, and needs a sentence
        raise EngineError(f"{fallback.reason[0].upper()}{fallback.reason[1:]}.") from None
    if model is None:
        raise EngineError(f"The transformer's layers are not those of {translator.family}.")
    return model


def _run(
    adapter: Adapter,
    translator: type[Translator[Any]],
    module: torch.nn.Module,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> object:
    """Returns None when PyTorch must run the call."""
    audit = adapter.webui.audit
    translations: list[Translation] = []

    def make_call(architecture: Any) -> Any:
        given = given_arguments(module, args, kwargs, translator.method_of(type(module)))
        check_options(given.pop("transformer_options", {}), audit, "transformer")
        given = {name: x for name, x in given.items() if name not in audit.harmless_arguments}
        translate = translator(architecture).translate
        translations.append(translate(module, **taken_by(translate, given)))
        return translations[-1].call

    outputs = adapter.run(module, make_call)
    return translations[-1].finish(outputs) if outputs else None
