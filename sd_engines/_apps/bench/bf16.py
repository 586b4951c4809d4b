"""Times PyTorch in bf16 with channels last, which is one line of code for a user whose processor has bf16."""

import torch

from ..._base.errors import EngineError
from ..._base.progress import Progress
from ..._models.call import ModelCall
from ..._runtime.reference import library_module, library_reference
from .contenders import BF16
from .harness import Harness, settled_bytes
from .result import Measurement


def has_bf16(device: torch.device) -> bool:
    """On any other processor, PyTorch computes bf16 in loops that take minutes for one step."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported())
    return bool(torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def measure_bf16(harness: Harness, call: ModelCall, progress: Progress) -> Measurement:
    model, device = harness.binding.model, harness.binding.device
    if not has_bf16(device):
        raise EngineError("This processor has no bf16.", remedy="Leave it out.")
    before = settled_bytes(device)
    module = library_module(model, device, torch.bfloat16)
    for weight in module.parameters():
        if weight.ndim == 4:
            weight.data = weight.data.contiguous(memory_format=torch.channels_last)
    reference = library_reference(model.architecture, module)
    # Its user would not keep the wider weights, which the harness counts for every contender.
    return harness.run(BF16, lambda: reference.run(call), before + harness.weight_bytes, progress)
