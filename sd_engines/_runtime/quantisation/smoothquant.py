"""Quantises a denoiser's large layers to W8A8, with a scale for each input channel as in SmoothQuant.

Such a layer computes `(round(x * input_scale) @ weight.T) * weight_scale + bias`. The weight is divided by
the input's scale first, so that a few outlier channels do not round the others away.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from ..._base.errors import EngineError
from ..._base.precision import Precision
from ..._base.profiles import CallShape
from ..._base.progress import Progress
from ..._models.call import ModelCall, Options
from ..._models.denoiser import Denoiser, DenoiserCall
from ..._models.model import Model
from ..._weights.lazy import Weights
from ..._weights.quantised import LARGEST
from ..binding import ReferenceFor
from ..self_check import Unchecked
from .calibration import ActivationStats, calibrate
from .conditioning import PromptEncoder, calibration_set

_ALPHA = 0.5
"""The migration strength. At 0 all channels share one range; at 1 each has its own, at the weights' cost."""
_SMALLEST_RANGE = 1e-3
"""The least range of a channel, as a share of the widest. Other prompts may excite one that stayed at 0."""
_MOST_NOISE = 0.08
"""A layer stays in floats if rounding its input to INT8 would add more than this share to its output."""
_SMALLEST_SCALE, _LARGEST_SCALE = 2.0**-24, 3e4


@dataclass(frozen=True)
class Quantiser:
    """A denoiser, with the PyTorch reference and the text encoder that its calibration needs."""

    model: Model
    device: torch.device
    reference_for: ReferenceFor
    encode_prompts: PromptEncoder | None

    def quantised(
        self,
        precision: Precision,
        shape: CallShape,
        job: ModelCall | None,
        progress: Progress,
        options: Options = (),
    ) -> tuple[Model, str]:
        """Returns the quantised model and the source of its prompts. A job's size overrides `shape`."""
        architecture = self.model.architecture
        assert isinstance(architecture, Denoiser)
        assert job is None or isinstance(job, DenoiserCall)
        progress.report(0, "Encoding prompts")
        prompts = calibration_set(architecture, self.encode_prompts, job)
        try:
            reference = self.reference_for(self.model, self.device, precision)
            like = (
                architecture.calibration_call(job)
                if job
                else architecture.example_with(options, shape, self.device)
            )
            assert isinstance(like, DenoiserCall)
            stats = calibrate(architecture, reference, like, prompts, progress)
        except Unchecked as reason:
            raise EngineError(
                f"The model cannot be calibrated for {precision}, because {reason}.",
                remedy="Mend that, or choose another precision.",
            ) from reason
        return quantised(self.model, stats, precision), prompts.source


def quantised(model: Model, stats: Mapping[str, ActivationStats], precision: Precision) -> Model:
    """Returns a model whose tensors are computed as they are read. Rounded weights come as floats."""
    weights, largest = model.weights, LARGEST[precision]
    input_scales = {name: _as_stored(largest / _ranges(each.peak)) for name, each in stats.items()}
    if precision is Precision.INT8:
        input_scales = {
            name: scale
            for name, scale in input_scales.items()
            if _noise(weights[f"{name}.weight"], stats[name], scale) <= _MOST_NOISE
        }

    @functools.lru_cache(maxsize=1)
    def tensors_of(layer: str) -> dict[str, torch.Tensor]:
        weight = weights[f"{layer}.weight"].detach().cpu().float()
        rows = weight.reshape(*weight.shape[:2], -1) / input_scales[layer][:, None]
        scale = _as_stored(rows.abs().amax((1, 2)) / largest + _SMALLEST_SCALE)
        rows = (rows / scale[:, None, None]).clamp(-largest, largest).reshape(weight.shape)
        rounded = rows.round() if precision is Precision.INT8 else rows.to(torch.float8_e4m3fn).float()
        return {"weight": rounded, "weight_scale": scale, "input_scale": input_scales[layer]}

    def read(name: str) -> torch.Tensor:
        layer, _, kind = name.rpartition(".")
        return tensors_of(layer)[kind] if layer in input_scales and kind != "bias" else weights[name]

    shapes = dict(weights.shapes)
    for layer in input_scales:
        channels, in_channels, *_ = shapes[f"{layer}.weight"]
        shapes |= {f"{layer}.weight_scale": (channels,), f"{layer}.input_scale": (in_channels,)}
    return Model(model.architecture, Weights(shapes, read), model.name)


def _as_stored(scale: torch.Tensor) -> torch.Tensor:
    """Rounds a scale to fp16, as a GPU's engine holds it, so that weights are rounded to the true scale."""
    return scale.clamp(max=_LARGEST_SCALE).half().float()


def _ranges(peak: torch.Tensor) -> torch.Tensor:
    """Returns each channel's range. No weight enters it, so layers with one input share its rounded copy."""
    widest = peak.max().clamp(min=1e-2)
    return widest * (peak / widest).clamp(min=_SMALLEST_RANGE) ** _ALPHA


def _noise(weight: torch.Tensor, stats: ActivationStats, input_scale: torch.Tensor) -> float:
    gain = weight.detach().float().square().sum([0, *range(2, weight.ndim)]).cpu()
    rounding_power = input_scale**-2 / 12
    return float((gain @ rounding_power / (gain @ stats.power / stats.calls)).sqrt())
