"""sd-webui-controlnet, which replaces the UNet's `forward` with one that calls the blocks itself.

Weights, schedules, modes and masks are locals of that function. So it runs as it is, on a stand-in for the
UNet whose blocks give zeros: whatever reaches the next block is then a finished residual.
"""

import contextlib
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from ..._base.profiles import CallShape
from ..._models.call import Outputs
from ..._models.denoiser import Denoiser, DenoiserCall
from . import freeu
from .origin import is_function

if TYPE_CHECKING:
    from .._webui.adapter import Adapter

MODEL_MODULE = "scripts.cldm"
_HOOK_MODULE = "scripts.hook"
_REFERENCE_PATCHES = ("hacked_basic_transformer_inner_forward", "hacked_group_norm_forward")


def is_its_forward(patch: object) -> bool:
    return is_function(patch, _HOOK_MODULE, "forward_webui")


def behind_patch(layer: torch.nn.Module, patch: Any) -> list[object]:
    """The code that counts in place of a patch, if it is the extension's and changes no block's maths."""
    if is_its_forward(patch):
        # Another extension may have replaced these, to change the skip tensors.
        helpers = (patch.__globals__["th"].cat, patch.__globals__["aligned_adding"])
        return [each for each in helpers if not is_function(each, _HOOK_MODULE, "cat", "aligned_adding")]
    if _is_reference_patch(patch) and _is_idle(patch):
        return [vars(layer).get("original_forward_cn_hijack")]
    return [patch]


def has_reference_unit(unet: torch.nn.Module) -> bool:
    patches = (vars(layer).get(name) for layer in unet.modules() for name in ("forward", "_forward"))
    return any(_is_reference_patch(patch) and not _is_idle(patch) for patch in patches)


def _is_reference_patch(patch: object) -> bool:
    return is_function(patch, _HOOK_MODULE, *_REFERENCE_PATCHES)


def _is_idle(reference_patch: Any) -> bool:
    """A reference unit's patches stay after its job, with nothing to read."""
    hook = inspect.getclosurevars(reference_patch).nonlocals["outer"]
    return hook.control_params is None and hook.attention_auto_machine == hook.gn_auto_machine == "Read"


def run_with_units(
    adapter: "Adapter", unet: Any, x: torch.Tensor, timesteps: Any = None, *args: Any, **kwargs: Any
) -> Any:
    architecture = adapter.server_for(unet).binding.model.architecture
    assert isinstance(architecture, Denoiser)
    recording = contextlib.ExitStack()

    def run(_unet: Any, make_call: Callable[[Denoiser], DenoiserCall]) -> Outputs:
        recording.close()
        if outputs := adapter.run(unet, make_call):
            return outputs
        with adapter.by_layer(unet, stand_in.shape):
            return [stand_in.run_blocks()]

    stand_in = _StandIn(unet, architecture, timesteps, run)
    with recording:
        # FreeU would take the middle block's residual for a backbone, and amplify it.
        recording.enter_context(freeu.lifted(unet.forward.__globals__["th"]))
        return unet.forward.__func__(stand_in, x, timesteps, *args, **kwargs)


class _StandIn:
    """Replaces the UNet for one call of the extension's `forward`, and records the residuals that it adds."""

    def __init__(
        self,
        unet: Any,
        architecture: Denoiser,
        timesteps: torch.Tensor,
        run: Callable[..., Outputs],
    ) -> None:
        self._unet, self._run = unet, run
        self._residuals = architecture.residuals
        self._timesteps = timesteps
        self._y: torch.Tensor | None = None
        self._zeros: list[torch.Tensor] = []
        self._adapter: dict[int, torch.Tensor] = {}
        self._control: dict[int, torch.Tensor] = {}
        self.model_channels = unet.model_channels
        self.input_blocks = [self._encode] * len(unet.input_blocks)
        self.middle_block = self._encode
        self.output_blocks = [self._decode] * len(unet.output_blocks)

    @property
    def shape(self) -> CallShape:
        return DenoiserCall(self._latent, self._timesteps, self._context).shape

    def time_embed(self, sinusoids: torch.Tensor) -> int:
        self._sinusoids = sinusoids
        return 0

    def label_emb(self, y: torch.Tensor) -> int:
        self._y = y
        return 0

    def out(self, _image: torch.Tensor) -> torch.Tensor:
        return self._run(self._unet, self._call)[0]

    def _encode(self, h: torch.Tensor, _time: int, context: torch.Tensor) -> torch.Tensor:
        index = len(self._zeros)
        if index == 0:
            self._latent, self._context = h, context
        elif h is not self._zeros[-1]:
            self._adapter[index - 1] = h.clone()
            h.zero_()  # it is this block's skip tensor too, which should gain the ControlNets' part alone
        channels, level = self._residuals[index]
        batch, _, *size = self._latent.shape
        size = [-(-side // 2**level) for side in size]
        self._zeros.append(self._latent.new_zeros(()).expand(batch, channels, *size))
        return self._zeros[-1]

    def _decode(self, h: torch.Tensor, _time: int, _context: torch.Tensor) -> torch.Tensor:
        if not self._control:
            middle = len(self._zeros) - 1
            channels, _ = self._residuals[middle]
            self._control[middle], h = h[:, :channels], h[:, channels:]
        site = min(self._control) - 1
        self._control[site] = h
        return self._zeros[max(0, site - 1)][:, :0]  # joined to the next skip tensor, it adds no channels

    def _call(self, architecture: Denoiser) -> DenoiserCall:
        call = DenoiserCall.checked(architecture, self._latent, self._timesteps, self._context, self._y)
        return call.with_residuals(architecture, self._control, self._adapter)

    def run_blocks(self) -> torch.Tensor:
        """Runs the UNet's blocks here, since the extension's `forward` would run every ControlNet again."""
        unet, h, skips = self._unet, self._latent, []
        time = unet.time_embed(self._sinusoids)
        time = time if self._y is None else time + unet.label_emb(self._y)
        for site, block in enumerate((*unet.input_blocks, unet.middle_block)):
            h = block(h, time, self._context)
            h = h + self._adapter[site] if site in self._adapter else h
            skips.append(h + self._control[site])
        h, join = skips.pop(), unet.forward.__globals__["th"].cat
        for block in unet.output_blocks:
            h = block(join([h, skips.pop()], dim=1), time, self._context)
        noise: torch.Tensor = unet.out(h.type(self._latent.dtype))
        return noise
