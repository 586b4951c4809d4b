"""A linear layer for PyTorch whose weight stays in 8 bits, where an engine can read it too."""

from collections.abc import Mapping

import torch

from .quantised import QuantisedWeight, Stored


class QuantisedLinear(torch.nn.Module):
    """Dequantises its weight for each call. It may be moved to another device, but not cast."""

    def __init__(self, weight: QuantisedWeight, layer: torch.nn.Linear) -> None:
        """Takes the place of `layer`, with its bias and the dtype of its weight."""
        super().__init__()
        self.in_features, self.out_features = layer.in_features, layer.out_features
        self.convrot_group = weight.group
        # It has no values. Models look at a layer's weight, or at its first parameter, to find their dtype.
        self.weight = _frozen(weight.values.new_empty(self.out_features, 0, dtype=layer.weight.dtype))
        self.bias = layer.bias
        self.weight_values = _frozen(weight.values)
        self.weight_scale = _frozen(weight.row_scales.to(weight.values.device).contiguous())

    @property
    def quantised(self) -> QuantisedWeight:
        return QuantisedWeight(self.weight_values, self.weight_scale, self.convrot_group)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.linear(x, self.quantised.dequantised().to(x.dtype), self.bias)


def with_quantised_weights(module: torch.nn.Module, tensors: Mapping[str, torch.Tensor]) -> dict[str, Stored]:
    """Joins the values and scales among a module's tensors, so that each layer has one weight."""
    joined: dict[str, Stored] = dict(tensors)
    for name, layer in module.named_modules():
        if isinstance(layer, QuantisedLinear):
            del joined[f"{name}.weight_values"], joined[f"{name}.weight_scale"]
            joined[f"{name}.weight"] = layer.quantised
    return joined


def _frozen(x: torch.Tensor) -> torch.nn.Parameter:
    return torch.nn.Parameter(x, requires_grad=False)
