"""The measurements behind --loras, --controlnet, --patches and --profile, and how they are shown."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from statistics import median
from typing import Any

from ..._base.errors import EngineError
from ..._base.progress import Progress, SubProgress
from ..._models.call import Outputs
from ..._models.denoiser import DenoiserCall
from ..._models.model import random_model
from ..._models.unet.architecture import UNetArchitecture
from ..._runtime.dispatch import Choice, Dispatcher, Served
from ..._runtime.export import export
from ..._store.engine import WeightMode
from .engine import LoadedEngine
from .harness import settled_bytes
from .patches import PatchedStep, measure_patches
from .profile import StepProfile, profile_step
from .result import Measurement
from .simulated_host import SimulatedHost
from .switch import STEPS_AFTER, Switch, time_switch


@dataclass
class Extras:
    """The optional measurements that were asked for, and their results."""

    host: SimulatedHost
    loras: int | None
    switches: int
    has_controlnet: bool
    wants_profiles: bool
    patch_names: Sequence[str] = ()
    profiles: list[StepProfile] = field(default_factory=list)
    switch: Switch | None = None
    controlled: Measurement | None = None
    patched: list[PatchedStep] = field(default_factory=list)

    def measure(self, loaded: LoadedEngine, progress: Progress) -> None:
        recipe = loaded.engine.recipe
        if self.wants_profiles and (recipe.backend, recipe.device) == ("ort", "cpu"):
            progress.report(1, "Profiling")
            self.profiles.append(profile_step(loaded))
        if recipe.weights is WeightMode.BAKED:
            return
        if self.loras and not self.switch:
            self.switch = time_switch(self.host, loaded, self.loras, self.switches, progress)
        if self.has_controlnet and not self.controlled:
            self.controlled = measure_with_controlnet(self.host, loaded, progress)
        if self.patch_names and not self.patched:
            self.patched = measure_patches(loaded, self.patch_names, progress)

    def to_json(self) -> dict[str, Any]:
        switch, controlled = self.switch, self.controlled
        keys = ("speedup", "seconds", "eager_seconds", "error")
        return {
            "switch": switch and asdict(switch) | {"in_eager_steps": switch.in_eager_steps},
            "controlnet": controlled and {key: getattr(controlled, key) for key in keys},
            "patches": [each.to_json() for each in self.patched],
            "profiles": [profile.to_json() for profile in self.profiles],
        }

    def rows(self) -> list[tuple[str, str]]:
        rows = []
        if switch := self.switch:
            eager = switch.eager_step_seconds
            rows += [
                (
                    f"Switch to {switch.loras} LoRA{'s' * (switch.loras > 1)}",
                    f"{switch.merge_seconds:.2f} s for the host, {switch.bind_seconds:.2f} s to bind",
                ),
                (
                    f"With the next {STEPS_AFTER} steps",
                    f"{switch.in_eager_steps:.2f} eager steps; error {switch.error:.1e}",
                ),
                (
                    "Switch of checkpoint",
                    f"{switch.checkpoint_bind_seconds / eager:.2f} eager steps to bind",
                ),
                (
                    f"After {switch.switches} switches",
                    f"drift {switch.drift:.1e}; memory {switch.growth_bytes / 1e6:+.1f} MB",
                ),
            ]
        if controlled := self.controlled:
            step = f"{median(controlled.seconds):.3g} s a step; error {controlled.error:.1e}"
            rows.append(("With a ControlNet", f"{controlled.speedup:.2f}x eager; {step}"))
        rows += (each.row() for each in self.patched)
        return rows + [row for profile in self.profiles for row in profile.rows()]


def measure_with_controlnet(unet: SimulatedHost, loaded: LoadedEngine, progress: Progress) -> Measurement:
    """Times a step with one ControlNet unit: both models on engines, against both on PyTorch.

    Neither side encodes the control image, though a host without engines does that at every step.
    """
    device, recipe, call = unet.binding.device, loaded.engine.recipe, loaded.dispatcher.call
    assert isinstance(unet.binding.model.architecture, UNetArchitecture)
    assert isinstance(call, DenoiserCall)
    architecture = unet.binding.model.architecture.controlnet()
    controlnet = SimulatedHost(random_model(architecture), device, recipe.backend, recipe.precision)
    own_call = replace(architecture.example(call.shape, device), timesteps=call.timesteps)
    dispatcher = Dispatcher(controlnet.binding, loaded.store)

    def eager() -> Outputs:
        return unet.reference.run(replace(call, control=tuple(controlnet.reference.run(own_call))))

    def step() -> Outputs:
        outcome = dispatcher.run(own_call, Choice(recipe.precision), controlnet.watch)
        if not isinstance(outcome, Served):
            raise EngineError(f"The ControlNet's engine would not be used: {outcome.reason}.")
        return loaded.dispatcher.step(tuple(outcome.outputs))

    def between_images() -> None:
        loaded.dispatcher.between_images()
        dispatcher.end_job()
        dispatcher.begin_job()

    try:
        request = replace(loaded.request, weights=WeightMode.INPUTS)
        export(
            controlnet.binding,
            loaded.store,
            request,
            SubProgress(progress, 0, 0.4, "ControlNet"),
            check_at=call.shape,
        )
        harness = replace(loaded.harness, eager=eager, eager_noise=eager())
        titled = SubProgress(progress, 0, 1, "ControlNet")
        return harness.run(loaded.contender, step, settled_bytes(device), titled, between_images)
    finally:
        controlnet.binding.unload()
