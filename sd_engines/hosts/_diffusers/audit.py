"""Audits a model of a diffusers pipeline.

diffusers can change a model in many ways by itself, so it is not enough that all the code is its own. The
model must also equal a twin without weights that its library builds from the same config.
"""

import copy
import inspect
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from ..._base.errors import Fallback
from ..._models.bridge import on_meta_device
from ..._weights.quantised_linear import QuantisedLinear
from .._server.audit import Audit
from .._server.code_review import CodeReview, Fault
from .._server.layer_watch import Table
from .ip_adapter import has_ip_adapters, is_ip_processor
from .twin import Places, differences

_EXACT_ATTENTION = ("sdpa", "flash_attention_2", "flash_attention_3")
"""transformers' names for exact attention. Its "eager" is a plain function, which the review finds."""


class PipelineAudit(Audit):
    libraries = ("torch", "diffusers", "transformers", "peft")
    harmless_attributes = (
        *(
            "training",
            "gradient_checkpointing",
            "_gradient_checkpointing_func",
        ),
        *("upcast_attention", "upcast_softmax", "fused_projections", "_chunk_size", "_chunk_dim"),
        *("_attention_backend", "slice_size", "attention_op"),
        *("peft_config", "_hf_peft_config_loaded"),  # the adapters are read from their layers
        *("_diffusers_hook", "_hf_hook"),  # a hook that does anything also replaces `forward`
        *("config", "_internal_dict", "processor", "forward"),  # each of these has a check of its own
    )

    def __init__(self, component: Any, part: str) -> None:
        self._component, self._part = component, part
        self._own_code: list[Path] = []
        self._twin: tuple[dict[str, Any], torch.nn.Module] | None = None
        self._reproduced: Places = frozenset()

    @property
    def twin(self) -> torch.nn.Module:
        component, config = self._component, _twins_config(self._component)
        if self._twin is None or self._twin[0] != config:
            kind = type(component)
            if hasattr(kind, "from_config"):
                twin = on_meta_device(lambda: kind.from_config(config))
            else:
                twin = on_meta_device(lambda: kind(copy.deepcopy(component.config)))
            self._twin = copy.deepcopy(config), twin.get_submodule(self._part)
        return self._twin[1]

    def check_model(
        self, module: torch.nn.Module, forward: Callable[..., Any], has_own_code: bool, reproduced: Places
    ) -> None:
        """`forward` is the function that an engine would run in place of."""
        self._own_code = [Path(inspect.getfile(type(module))).parent] if has_own_code else []
        if not is_its_own(forward, module):
            raise Fallback("its forward has been replaced")
        self._compare(module, self.twin, "the model", reproduced)

    def check_separately(self, layer: torch.nn.Module, path: str, reproduced: Places) -> None:
        """Audits one layer of a patched model. Its own hooks run around an engine as around PyTorch."""
        if not is_its_own(layer.forward, layer):
            raise Fallback("its forward has been replaced")
        self._compare(layer, self.twin.get_submodule(path), "it", reproduced)

    def check_layer(self, layer: torch.nn.Module, review: CodeReview) -> None:
        if (layer, "padding_mode") in self._reproduced:
            layer = copy.copy(layer)
            vars(layer)["padding_mode"] = "zeros"
        super().check_layer(layer, review)

    def review(self, module: torch.nn.Module) -> CodeReview:
        review = super().review(module)
        for cls in review.classes:  # a patched constructor would build the twin in the same wrong way
            if "__init__" in vars(cls):
                review.add_function("__init__", vars(cls)["__init__"], sys.modules.get(cls.__module__), False)
        names = {getattr(config, "_attn_implementation", None) or "eager" for config in self._configs(module)}
        for name in names - {"eager"}:
            review.add_function(name, _attention_functions().get(name))
            if name not in _EXACT_ATTENTION:
                review.faults.append(Fault("its attention", None))
        return review

    def tables(self, module: torch.nn.Module) -> Iterator[Table]:
        yield from super().tables(module)
        for each in (*self._configs(module), *_processors(module)):
            yield getattr(each, "__dict__", {})
            if isinstance(each, dict):
                yield each
        for layer in module.modules():
            if not is_ip_processor(layer):  # whose list of scales is read at every step
                yield from (x for x in vars(layer).values() if type(x) is list)
        if hasattr(self._component.config, "_attn_implementation"):
            yield from (getattr(_attention_functions(), x, {}) for x in ("_local_mapping", "_global_mapping"))

    def library_places(self) -> Iterator[Path]:
        yield from super().library_places()
        yield from self._own_code

    def host_places(self) -> Iterator[Path]:
        yield from super().host_places()
        yield Path(inspect.getfile(QuantisedLinear))
        # Since its version 5, transformers leaves hooks on the layers to collect their outputs.
        yield from (place / "utils" / "output_capturing.py" for place in self.places_of("transformers"))

    def helpers(self, module: torch.nn.Module) -> Iterator[object]:
        return _processors(module)

    def _configs(self, module: torch.nn.Module) -> list[Any]:
        """transformers gives many layers a config, which need not be the model's own."""
        return [self._component.config, *(vars(x)["config"] for x in module.modules() if "config" in vars(x))]

    def _compare(
        self, module: torch.nn.Module, twin: torch.nn.Module, title: str, reproduced: Places
    ) -> None:
        """The twin comes first, since it gives the clearer reason."""
        review, self._reproduced = self.review(module), reproduced

        def counts(name: str) -> bool:
            return review.reads(name) and name not in self.harmless_attributes

        if reason := next(differences(module, twin, title, counts, reproduced), None):
            raise Fallback(reason)
        self.check_code(module, review)
        self.check_structure(module, review)


def live_config(component: Any) -> dict[str, Any]:
    """The config as the model's forward pass reads it.

    diffusers holds each entry both as an item and as an attribute. Users set either, and models read the
    attribute.
    """
    config = component.config
    if hasattr(config, "to_dict"):
        return dict(config.to_dict())
    return {name: getattr(config, name, x) for name, x in config.items() if name != "_use_default_values"}


def _twins_config(component: Any) -> dict[str, Any]:
    """The config that builds the model as diffusers' own loaders and pipelines leave it."""
    config = live_config(component)
    if has_ip_adapters(config):  # no constructor builds them
        config["encoder_hid_dim_type"] = None
    # A pipeline gives SD3.5 Large's ControlNet a copy of the transformer's patch embedding.
    if not config.get("use_pos_embed", True) and (added := component.pos_embed) is not None:
        config |= {"use_pos_embed": True, "pos_embed_type": "sincos"}
        config |= {
            "sample_size": added.height * added.patch_size,
            "pos_embed_max_size": added.pos_embed_max_size,
        }
    return config


def is_its_own(forward: Any, module: torch.nn.Module) -> bool:
    """Whether `forward` is the class's own, bound to this module. A pickled module has it as a partial."""
    if inspect.ismethod(forward):
        return forward.__self__ is module and forward.__func__ is type(module).forward
    is_bound = getattr(forward, "args", None) == (module,) and not forward.keywords
    return is_bound and forward.func is type(module).forward


def _processors(module: torch.nn.Module) -> Iterator[object]:
    return (x for layer in module.modules() if (x := vars(layer).get("processor")) is not None)


def _attention_functions() -> Any:
    return getattr(sys.modules.get("transformers.modeling_utils"), "ALL_ATTENTION_FUNCTIONS", {})
