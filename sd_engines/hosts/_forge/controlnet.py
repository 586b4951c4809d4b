"""Connects an adapter to the Forge family's ControlNets."""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from .._server.wrapping import wrap
from .._webui.adapter import Adapter
from .._webui.controlnet import run_controlnet
from .._webui.hooks import wrap_if_present
from .fork import FORK, code


def wrap_controlnet(adapter: Adapter) -> None:
    # Forge's units take one list from the model. reForge's take it sorted already, as the UNet does.
    merge = code(FORK.control_units).ControlBase.control_merge
    gives_one_list = "control_output" in inspect.signature(merge).parameters

    def forward(
        original: Callable[..., Any],
        model: torch.nn.Module,
        x: torch.Tensor,
        hint: torch.Tensor,
        timesteps: torch.Tensor,
        context: torch.Tensor,
        y: torch.Tensor | None = None,
        **others: Any,
    ) -> Any:
        residuals = run_controlnet(adapter, model, x, hint, timesteps, context, y)
        if residuals is None:
            return original(model, x, hint, timesteps, context, y, **others)
        *skips, middle = residuals
        return [*skips, middle] if gives_one_list else {"middle": [middle], "output": skips}

    def cleanup(original: Callable[..., Any], unit: Any) -> Any:
        """A Control-LoRA's model lasts for one pass, and its merged weights must go with it."""
        model = getattr(unit, "control_model", None)
        with adapter.lock:
            if model is not None and (server := adapter.servers.pop(model, None)):
                server.close()
        return original(unit)

    wrap(code(FORK.controlnet).ControlNet, "forward", forward)
    wrap_if_present(f"{FORK.control_units}.ControlLora.cleanup", cleanup)
