"""A pipeline's model as a `LiveModule`: PEFT's LoRAs are merged for the engine, and not in the model."""

import contextlib
import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from ..._base.device import with_index
from ..._base.errors import EngineError, Fallback
from ..._base.precision import Precision
from ..._models.architecture import Architecture
from ..._models.call import ModelCall, Outputs
from ..._models.family import Family
from ..._models.model import Model
from ..._models.unet.architecture import UNetArchitecture
from ..._runtime.binding import Binding
from ..._runtime.dispatch import Choice
from ..._runtime.reference import Reference, library_reference, main_dtype
from ..._weights.lazy import Weights
from ..._weights.quantised_linear import with_quantised_weights
from .._server.layer_watch import LayerWatch
from .._server.live_module import LiveModule, Patches
from .._server.recognised import joined
from . import loras
from .audit import PipelineAudit, live_config
from .fused import recognise_fused_projections, with_projections_split
from .ip_adapter import PROJECTION, IPAdapters, has_ip_adapters
from .motion import MOTION_UNET
from .patches import Reproduced, recognise_freeu, recognise_tiling
from .unwrapping import plain_name

_RECOGNISERS = (recognise_freeu, recognise_tiling, recognise_fused_projections)


class PipelineModule(LiveModule):
    derives_weights = True
    may_park_weights = False  # a pipeline looks at its parameters to tell where it runs

    def __init__(self, component: torch.nn.Module, family: Family) -> None:
        super().__init__(component.get_submodule(family.part))
        self._component, self._family = component, family
        self._audit = PipelineAudit(component, family.part)
        self.ip_adapters: IPAdapters | None = None
        """Those that the latest audit found."""
        # Each call sets these.
        self.forward: Callable[..., Any] = self.module.forward
        self.lora_scale = 1.0
        self.precision: Precision | None = None
        self.only_faster = False

    @property
    def device(self) -> torch.device:
        return with_index(next(self.module.parameters()).device)

    def choice(self, binding: Binding) -> Choice:
        """On a GPU, the precision is the module's own if a back end has it."""
        usual = binding.precision_beside(main_dtype(self.module))
        wanted = self.precision
        if wanted and not binding.model.architecture.blocks:  # it was chosen for the denoiser
            is_lacking = wanted is Precision.BF16 and wanted not in binding.precisions
            wanted = None if wanted.is_quantised or is_lacking else wanted
        return Choice(wanted or usual, only_faster=self.only_faster)

    def audit(self) -> Patches | None:
        if self._family is MOTION_UNET:
            raise Fallback("engines do not reproduce its motion modules")
        module, architecture = self.module, self._architecture()
        found = [recognise(module) for recognise in _RECOGNISERS]
        self.ip_adapters = None
        if isinstance(architecture, UNetArchitecture) and has_ip_adapters(live_config(self._component)):
            self.ip_adapters = IPAdapters(module, architecture, lambda: loras.scaled(module, self.lora_scale))
            found.append(Reproduced(self.ip_adapters.places, Patches()))
        has_own_code = bool(architecture and architecture.bridge.has_own_code)
        self._audit.check_model(
            module, self.forward, has_own_code, {x for each in found for x in each.places}
        )
        return joined(each.patches for each in found)

    def watch_layers(self) -> LayerWatch:
        return self._audit.watch(self.module, loras.tables(self.module))

    def read(self) -> Model:
        return self._read(loras.effective_tensors(self.module, self.lora_scale))

    def reference(self, architecture: Architecture) -> Reference:
        def scaled(run: Callable[[ModelCall], Outputs]) -> Callable[[ModelCall], Outputs]:
            def run_scaled(call: ModelCall) -> Outputs:
                with loras.scaled(self.module, self.lora_scale):
                    return run(call)

            return run_scaled

        plain = library_reference(architecture, _without_surroundings(self.module))
        return replace(
            plain, module=self.module, run=scaled(plain.run), run_widened=scaled(plain.run_widened)
        )

    def tensors(self) -> list[torch.Tensor]:
        return list(filter(_has_plain_values, [*super().tensors(), *loras.scale_tensors(self.module)]))

    def source_tensors(self) -> list[torch.Tensor]:
        module, saved = self.module, loras.saved_tensors(self.module)
        sources = [
            *(x for name, x in module.named_buffers() if name not in saved),
            *loras.scale_tensors(module),
        ]
        with contextlib.suppress(EngineError):  # `read` refuses such an adapter
            sources += loras.merged_tensors(module)
        return list(filter(_has_plain_values, sources))

    def lora_state(self) -> float:
        return self.lora_scale

    def blocks(self) -> Sequence[str]:
        """The blocks that a step cache can skip."""
        return architecture.blocks if (architecture := self._architecture()) else ()

    def _architecture(self) -> Architecture | None:
        """None if the model cannot be read. The audit knows better than the reader what added layers are."""
        with contextlib.suppress(EngineError):
            return self._read(loras.base_tensors(self.module)).architecture
        return None

    def _read(self, tensors: dict[str, torch.Tensor]) -> Model:
        weights = Weights.of(with_quantised_weights(self.module, as_read(self.module, tensors)))
        config = live_config(self._component)
        if has_ip_adapters(config):
            weights = weights.only(lambda name: {PROJECTION, "processor"}.isdisjoint(name.split(".")))
        return self._family.read(weights, config)


def as_read(module: torch.nn.Module, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Names the module's tensors as they are without compiled layers and fused projections."""
    if any(type(x) not in (torch.Tensor, torch.nn.Parameter) for x in tensors.values()):
        raise EngineError("Its weights are quantised.")
    return with_projections_split(module, {plain_name(name): x for name, x in tensors.items()})


def _without_surroundings(module: torch.nn.Module) -> torch.nn.Module:
    """A stand-in that runs the module's own `forward`, without the hooks and wrappers around it.

    Those run around an engine too, so a self-check must neither count their effect nor show them its calls.
    They stay on the module itself, which another thread may be calling.
    """
    stand_in = copy.copy(module)
    vars(stand_in).update(
        _forward_pre_hooks={},
        _forward_hooks={},
        forward=lambda *args, **kwargs: type(module).forward(module, *args, **kwargs),
    )
    return stand_in


def _has_plain_values(x: torch.Tensor) -> bool:
    return type(x) in (torch.Tensor, torch.nn.Parameter) and not x.is_meta
