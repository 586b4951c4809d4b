"""Where AUTOMATIC1111's WebUI keeps its models, and how it merges LoRAs and casts inputs."""

import contextlib
import sys
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch
from modules import devices, lowvram, sd_hijack, sd_models, sd_unet, shared

from ..._base.device import with_index
from ..._base.errors import Fallback
from ..._base.precision import Precision
from ..._models.architecture import Role, Upsampling
from ..._models.call import Outputs
from ..._models.denoiser import DenoiserCall
from ..._runtime.self_check import Unchecked
from .._webui.components import TRANSFORMER, component_of
from .._webui.webui import WebUI
from .asymmetric_tiling import recognise_asymmetric_tiling
from .audit import A1111Audit
from .freeu import recognise_freeu
from .ip_adapter import recognise_ip_adapters

_LAYERS_WITH_LORAS = (torch.nn.Linear, torch.nn.Conv2d, torch.nn.GroupNorm, torch.nn.LayerNorm)
"""The WebUI merges LoRAs in the `forward` of these classes."""


class A1111(WebUI):
    upsampling = Upsampling.CROP_LAST
    audit = A1111Audit()
    recognisers = (recognise_ip_adapters, recognise_freeu, recognise_asymmetric_tiling, *WebUI.recognisers)
    runs_sd3_on_engines = True

    def __init__(self) -> None:
        self._file_times: dict[str, float] = {}

    @property
    def device(self) -> torch.device:
        return with_index(devices.device)

    def precision(self) -> Precision:
        return Precision.FP32 if devices.dtype_unet == torch.float32 else Precision.FP16

    def loaded_unet(self) -> torch.nn.Module | None:
        return getattr(getattr(sd_models.model_data.sd_model, "model", None), "diffusion_model", None)

    def loaded_decoder(self) -> torch.nn.Module | None:
        return getattr(getattr(sd_models.model_data.sd_model, "first_stage_model", None), "decoder", None)

    def load_selected(self) -> None:
        sd_models.model_data.get_sd_model()
        sd_models.reload_model_weights()
        sd_hijack.model_hijack.apply_circular(False)

    @contextlib.contextmanager
    def on_the_device(self, role: Role) -> Iterator[None]:
        """Under --medvram each model rests on the CPU, and a hook on its wrapper fetches it for each call."""
        model = sd_models.model_data.sd_model
        if not model.lowvram:
            yield
            return
        wrapper = model.first_stage_model if role is Role.VAE_DECODER else model.model
        for hook in wrapper._forward_pre_hooks.values():
            if hook.__module__ == lowvram.__name__:
                hook(wrapper, ())
        try:
            yield
        finally:
            lowvram.send_everything_to_cpu()

    def run(self, module: torch.nn.Module, call: DenoiserCall) -> Outputs:
        forward = type(module).forward
        if call.hint is None:
            return [forward(module, call.latent, call.timesteps, context=call.context, y=call.y)]
        return list(forward(module, call.latent, call.hint, call.timesteps, call.context, y=call.y))

    def run_as_in_a_job(self, module: torch.nn.Module, call: DenoiserCall) -> Outputs:
        if sd_unet.current_unet is not None:
            raise Unchecked("another extension's SD Unet is in use")
        if hasattr(torch.nn.Linear, "org_forward"):
            raise Unchecked("the WebUI casts each layer's inputs on this GPU while it samples")
        cast = call.map(lambda x: x.to(devices.dtype_unet))
        if component_of(module) is TRANSFORMER:
            cast = replace(cast, timesteps=call.timesteps)
        with devices.autocast():
            return self.run(module, cast)

    def decoder_casts(self) -> AbstractContextManager[object]:
        """On a GPU, SD3's VAE computes in fp16 whatever its weights are in."""
        if self.device.type == "cuda" and getattr(sd_models.model_data.sd_model, "is_sd3", False):
            return torch.autocast("cuda", torch.float16)
        return super().decoder_casts()

    @contextlib.contextmanager
    def in_fp32(self, module: torch.nn.Module) -> Iterator[None]:
        """The WebUI's patches round the time embedding, and a ControlNet its inputs, to these dtypes."""
        with (
            _overridden(devices, dtype_unet=torch.float32, unet_needs_upcast=False),
            _overridden(module, dtype=torch.float32),
        ):
            yield

    def check_job(self) -> None:
        if shared.loaded_hypernetworks:
            raise Fallback("the job uses a hypernetwork, which engines do not apply")
        if _loras() and not _merges_loras():
            raise Fallback('the setting "Lora/Networks: use old method" keeps LoRAs out of the weights')

    def wanted_loras(self) -> Hashable:
        return _merges_loras(), _names_of(_loras()), tuple(lora.mtime for lora in _loras())

    def unmerged_layers(self, module: torch.nn.Module) -> list[torch.nn.Module]:
        """On a change of LoRAs the WebUI restores every layer from its backup, whether a LoRA touches it or
        not. That also undoes what an extension has written to the layer, so the same must happen here.
        """
        loras = _loras()
        wanted = _names_of(loras)
        if any(self._file_times.get(lora.name, lora.mtime) != lora.mtime for lora in loras):
            # The WebUI goes by names, and would leave a rewritten file's old values in its layers.
            for layer in module.modules():
                if vars(layer).get("network_current_names"):
                    vars(layer)["network_current_names"] = ("outdated",)
        if module is self.loaded_unet():
            self._file_times |= {lora.name: lora.mtime for lora in loras}

        def is_due(layer: torch.nn.Module) -> bool:
            notes = vars(layer)
            is_merged_into = isinstance(layer, _LAYERS_WITH_LORAS) and "network_layer_name" in notes
            return is_merged_into and notes.get("network_current_names", ()) != wanted

        return list(filter(is_due, module.modules())) if _merges_loras() else []

    def merge_loras(self, layers: list[torch.nn.Module]) -> None:
        # A job is under autocast already. An export must round as a job does, for a baked engine to match.
        with torch.no_grad(), devices.autocast():
            for layer in layers:
                sys.modules["networks"].network_apply_weights(layer)

    def lora_fault(self, names: list[str]) -> str | None:
        loaded = {lora.mentioned_name: lora for lora in _loras()}
        errors = sys.modules["networks"].extra_network_lora.errors
        for name in names:
            if name not in loaded:
                return f"the WebUI could not read {name!r}"
            if loaded[name].name in errors or not any(
                x.startswith("diffusion_model") for x in loaded[name].modules
            ):
                return f"{name!r} is for another family of models, or for the text encoder alone"
        return None

    def offloads_after_a_pass(self) -> bool:
        return bool(getattr(sd_models.model_data.sd_model, "lowvram", False))


@contextlib.contextmanager
def _overridden(owner: object, **values: object) -> Iterator[None]:
    attributes = vars(owner)
    before = {name: attributes[name] for name in values if name in attributes}
    attributes.update(values)
    try:
        yield
    finally:
        for name in values:
            del attributes[name]
        attributes.update(before)


def _loras() -> list[Any]:
    return getattr(sys.modules.get("networks"), "loaded_networks", [])


def _names_of(loras: list[Any]) -> Hashable:
    """The WebUI merges a layer again when this differs from the layer's own note of it."""
    return tuple((lora.name, lora.te_multiplier, lora.unet_multiplier, lora.dyn_dim) for lora in loras)


def _merges_loras() -> bool:
    return not getattr(shared.opts, "lora_functional", False)
